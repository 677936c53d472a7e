"""The steady state of a classical master equation."""

from typing import NamedTuple

from gpuflow.backends.base import EPSILON, Array, ArrayModule
from gpuflow.backends.stacks import solved_or_nan


class Populations(NamedTuple):
    values: Array  # (points, n)
    error: Array  # (points,)
    response: Array  # (points, n): the most that a unit of flow into each level moves any of them


def steady_populations(rates: Array, errors: Array, xp: ArrayModule) -> Populations:
    """The p (points, n) with Σ_a p_a rate[a, b] = p_b Σ_a rate[b, a], and a bound on its error.

    The rates (points, a, b) go from a to b, and are off by up to `errors`. If p is not unique, the
    bound is near 1 or above, or NaN.
    """
    size, one = rates.shape[1], xp.eye(rates.shape[1])
    largest = xp.maximum(rates.max(axis=(1, 2), keepdims=True), 1e-300)
    rates, errors = rates / largest, errors / largest * (1 - one)
    leaving = rates.sum(axis=2)
    # Adding 1/n to every entry makes the generator invertible, and says that p sums to 1.
    matrix = rates.swapaxes(1, 2) - leaving[:, :, None] * one + 1 / size
    inverse = solved_or_nan(matrix, xp.zeros_like(matrix) + one, xp)
    populations = inverse.mean(axis=2)
    flows = abs(populations)[:, :, None] * errors
    imbalance = flows.sum(axis=1) + flows.sum(axis=2) + 4 * size * EPSILON
    bound = (abs(inverse) * imbalance[:, None]).sum(axis=2).max(axis=1)
    return Populations(
        xp.maximum(populations, 0.0), bound, abs(inverse).max(axis=1) / largest[:, 0]
    )
