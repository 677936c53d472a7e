"""The eigenvalues of a one-period map that need not be normal, and which of them are known."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, MaybeArray
from gpuflow.backends.exponential import Scaled
from gpuflow.backends.stacks import dagger, squared_modulus
from gpuflow.dynamics.dissipative.monodromy import Monodromy
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.eig.perturbation import Accuracy, CoarserMatrices, norm_below
from gpuflow.linalg.ordering import order_with_ties, reordered

NEAR_ROUNDING = 4  # more steps are of no use for an error within this factor of the rounding
_TIES = 1e-10  # between the logarithms of two moduli
_DEAD = 10  # times √tolerance: no step is spent on a mode that falls below this in one period


class Multipliers(NamedTuple):
    """The first three are by falling modulus, and then by rising argument."""

    multiplier: Array  # (points, n): NaN unless it holds to √tolerance of the largest
    logarithm: Array  # NaN unless it holds to √tolerance, but finite for a multiplier out of range
    modes: MaybeArray  # (points, n, n)
    has_mode: Array  # (points, n): it holds to √tolerance
    is_leading_known: Array  # (points,)
    shortfall: Array  # (points,): how many times too large the errors are for the living modes
    failed: Array  # (points,)


def multipliers(
    found: Monodromy, size: int, tolerance: float, modes: bool, backend: Backend
) -> Multipliers:
    """Solve M φ = μ φ for the maps M (points, size, size), which have any rows of averages below.

    Where their error is only rounding, multipliers within it are degenerate.
    """
    maps, error, coarser = (
        Scaled(found.maps.matrix[:, :size, :size], found.maps.log),
        found.of_maps,
        None,
    )
    if found.coarser is not None:
        scale = backend.xp.exp(found.coarser.log - maps.log)[:, None, None]
        coarser = CoarserMatrices(
            backend.xp.nan_to_num(found.coarser.matrix[:, :size, :size] * scale), found.rounding
        )
    is_final = error <= NEAR_ROUNDING * found.rounding
    xp, within = backend.xp, math.sqrt(tolerance)

    def allowed(values: Array) -> Array:
        moduli = abs(values)
        largest = moduli.max(axis=1, keepdims=True)
        return within * xp.where(moduli < _DEAD * within * largest, largest, moduli)

    # An error that spares the multipliers can still turn the modes.
    accuracy = Accuracy(allowed, error, None if modes else coarser)
    solved = eigen.solve(maps.matrix, backend, "general", False, modes, accuracy)
    logarithms = xp.log(xp.maximum(abs(solved.values), np.finfo(float).tiny)) + maps.log[:, None]
    angles = xp.arctan2(solved.values.imag + 0.0, solved.values.real)  # so that -0 gives π
    order = order_with_ties(-logarithms, angles, _TIES, xp)
    values, logarithms = (
        reordered(x, order, xp) for x in (solved.values, logarithms + 1j * angles)
    )
    errors = reordered(solved.errors, order, xp) * norm_below(maps.matrix, values, xp)
    moduli, excess, vectors = abs(values), errors / allowed(values), None
    has_logarithm = has_mode = errors <= within * moduli
    if modes:
        vectors = reordered(solved.right, order, xp)
        turn = _mode_errors(values, vectors, errors, has_logarithm & is_final[:, None], xp)
        has_mode = turn <= within / 2
        is_living = moduli >= _DEAD * within * moduli[:, :1]
        excess = xp.fmax(excess, xp.where(is_living, 2 * turn / within, 0.0))
    is_leading = moduli >= moduli[:, :1] * (1 - _TIES) - errors[:, :1]
    unknown = complex(math.nan, math.nan)
    return Multipliers(
        xp.where(errors <= within * moduli[:, :1], values * xp.exp(maps.log)[:, None], unknown),
        xp.where(has_logarithm, logarithms, unknown),
        vectors,
        has_mode,
        (1.0 * (is_leading & ~(has_logarithm & has_mode))).max(axis=1) == 0,
        excess.max(axis=1),
        solved.failed | solved.invalid,
    )


def _mode_errors(
    values: Array, vectors: Array, errors: Array, may_be_degenerate: Array, xp: ArrayModule
) -> Array:
    """The angles (points, n) by which unit eigenvectors may be off, from the values' errors.

    Each gains a share of every other, which turns it only as far as the two are not parallel.
    """
    gaps = abs(values[:, :, None] - values[:, None])
    sines = xp.sqrt(xp.maximum(1 - squared_modulus(dagger(vectors) @ vectors), 0.0))
    is_degenerate = may_be_degenerate[:, :, None] & (gaps <= errors[:, :, None] + errors[:, None])
    is_same = is_degenerate | (xp.eye(values.shape[1]) > 0)
    return xp.where(is_same, 0.0, xp.fmin(errors[:, None] / gaps, 1.0) * sines).sum(axis=2)
