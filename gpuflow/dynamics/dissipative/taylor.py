"""Long steps of x' = A(t) x by the Taylor series of x, for tolerances near rounding.

With A = A_0 + Σ_d f_d(t) A_d, and each f_d as a polynomial Σ_j f_dj s^j over a step s from 0 to 1,

    (k + 1) X_(k+1) = h (A_0 X_k + Σ_d A_d Σ_j f_dj X_(k-j))
"""

from collections.abc import Sequence

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.exponential import Scaled

RADIANS_PER_STEP = 4
_TERMS = 26  # the first that is left out is 2e-12 at that many radians
_DRIVE_TERMS = 9  # in more of them, rounding would grow faster than the series falls
# Where in a step the drives are wanted: Chebyshev's points, none of which is an end.
FRACTIONS = np.sin(np.pi * (np.arange(_DRIVE_TERMS) + 0.5) / (2 * _DRIVE_TERMS)) ** 2


def steps(matrices: Sequence[Array], drives: Sequence[Array], size: int, xp: ArrayModule) -> Scaled:
    """The maps (steps, m, m), from h A_0 and each h A_d (steps, m, m), and f_d (FRACTIONS, steps).

    Only the first `size` columns of the matrices may have entries.
    """
    count, whole, _ = matrices[0].shape
    side_by_side = xp.concatenate([a[:, :, :size] for a in matrices], axis=2)
    # A solve, unlike a product with the inverse, keeps the polynomial true to the samples.
    powers = xp.asarray(np.vander(FRACTIONS))
    falling = xp.stack([xp.linalg.solve(powers, f).T for f in drives], axis=1)
    series = xp.empty((count, _TERMS + 1, size * size))
    series[:, 0] = xp.eye(size).ravel()
    argument, total = xp.empty((count, len(matrices), size * size)), xp.zeros((count, whole, size))
    for k in range(_TERMS):
        known = min(k + 1, _DRIVE_TERMS)
        argument[:, 0] = series[:, k]
        xp.matmul(falling[:, :, -known:], series[:, k + 1 - known : k + 1], out=argument[:, 1:])
        term = side_by_side @ argument.reshape(count, -1, size)
        term *= 1 / (k + 1)
        series[:, k + 1] = term.reshape(count, -1)[:, : size * size]
        total += term
    maps = Scaled.identity(count, whole, total.dtype, xp)
    maps.matrix[:, :, :size] += total
    return maps
