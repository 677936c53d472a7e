"""M^N x for many N, at the cost of their logarithms, and what that does to an error in M."""

import math

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.exponential import norms
from gpuflow.backends.stacks import matmul


def states_after(matrix: Array, initial: Array, periods: np.ndarray, xp: ArrayModule) -> Array:
    """(points, n, periods), for maps (points, n, n), states (points, n) and rising periods.

    The bits of N are taken from the lowest up, and periods that agree so far share their state.
    """
    known, states = np.zeros(1, int), initial[:, :, None]

    def columns(residues: np.ndarray) -> Array:
        places = np.searchsorted(known, residues)
        is_leading = np.array_equal(places, np.arange(len(places)))
        return states[:, :, : len(places)] if is_leading else states[:, :, xp.asarray(places)]

    for bit in range(int(periods[-1]).bit_length()):
        matrix = matmul(matrix, matrix, xp) if bit else matrix
        wanted = np.unique(periods % (2 << bit))
        low, high = np.split(wanted, [np.searchsorted(wanted, 1 << bit)])
        if len(high):
            moved = matmul(matrix, columns(high - (1 << bit)), xp)
            states = xp.concatenate([columns(low), moved], axis=2)
        known = wanted
    return states


def damped_periods(matrix: Array, count: int, xp: ArrayModule) -> Array:
    """How many periods' errors (points,) are left after so many, under Lindblad maps.

    An error has no trace, so its trace norm never grows, and it dies away as the state relaxes.
    """
    levels = math.isqrt(matrix.shape[1])
    unit = xp.eye(levels).ravel() / levels**0.5
    total = xp.ones(len(matrix))
    for bit in range(max(count - 1, 0).bit_length()):
        matrix = matmul(matrix, matrix, xp) if bit else matrix
        traceless = matrix - (matrix @ unit)[:, :, None] * unit
        total *= 1 + xp.minimum(1, levels**0.5 * norms(traceless))
    return xp.minimum(total, count)
