"""Units for the components of x' = A(t) x in which none dwarfs the others.

A position and a velocity may differ by any factor. Step counts and error norms would depend on
it, so the equation is solved for y = x / units. The units are powers of two, which round nothing.
"""

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import any_of, squared_modulus, with_fixed_phases
from gpuflow.dynamics.means import mean_peaks
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE

_MOST_SWEEPS = 200
_SETTLED_BITS = 0.05


def balanced_units(system: System, points: Points) -> Array:
    """Units d (points, n) with like row and column sums in d⁻¹ ∫|A|dt d, by Osborne's iteration."""
    xp, size = points.backend.xp, system.size
    action = xp.zeros((len(points), size, size))
    for segment in system.segments:
        start, duration = points.value(segment.start), points.value(segment.duration)
        means = mean_peaks(segment.drives, start, duration, points)
        weights = {ONE: 1.0} | dict(zip(segment.drives.functions, means, strict=True))
        for drive, matrix in segment.matrices.items():
            action += (weights[drive] * duration)[:, None, None] * abs(points.matrix(matrix))
    action *= 1 - xp.eye(size)
    bits = xp.zeros((len(points), size))
    for _ in range(_MOST_SWEEPS):
        scaled = in_units(action, xp.exp2(bits))
        # Couplings below 1 cost no steps. Adding it also ends the scaling of a triangular A.
        change = xp.log2((scaled.sum(axis=2) + 1) / (scaled.sum(axis=1) + 1)) / 4
        is_moving = xp.isfinite(change.sum(axis=1)) & (abs(change).max(axis=1) > _SETTLED_BITS)
        if not any_of(is_moving):
            break
        bits += xp.where(is_moving[:, None], change, 0.0)
    return xp.exp2(xp.rint(bits - bits[:, :1]))


def in_units(matrices: Array, units: Array) -> Array:
    """A_ij d_j / d_i, which acts on x / d as A (points, n, n) acts on x, for d (points, n)."""
    return matrices * (units[:, None, :] / units[:, :, None])


def users_modes(modes: Array, units: Array, xp: ArrayModule) -> Array:
    """d y / ‖d y‖, the user's eigenvectors (points, n, n), from those y of the balanced map."""
    modes = modes * units[:, :, None]
    modes /= abs(modes).max(axis=1, keepdims=True)
    return with_fixed_phases(modes / squared_modulus(modes).sum(axis=1, keepdims=True) ** 0.5, xp)
