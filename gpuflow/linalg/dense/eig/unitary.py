"""Eigenvalues and orthonormal eigenvectors of unitary matrices, from a Hermitian solver.

U shares its eigenvectors with the Hermitian part of exp(iθ) U, whose eigenvalues are cos(φ + θ).
Two phases placed symmetrically about -θ collide there and their vectors mix. V†UV shows by how
much. Slight mixing is harmless to the eigenvalues and is rotated out of the vectors; for anything
worse the matrix is solved again at another θ.
"""

import cmath
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.backends.cuda import eigh_kernels
from gpuflow.backends.kernels import WARP, Kernel, team_kernel
from gpuflow.backends.stacks import dagger, squared_modulus

# No simple fraction of π, since symmetric spectra would collide there.
_ANGLES = (0.8471, 2.0113, 1.3309, 2.7137, 0.3559)
# The largest mixing that a first-order rotation removes with vectors still orthonormal to rounding.
_SLIGHT_MIXING = 1e-7
_TINY = 1e-300


class UnitarySpectrum(NamedTuple):
    values: Array  # (batch, n), in no order
    error: Array  # (batch,): a bound on the error of the values, and on the vectors' residuals
    vectors: MaybeArray  # (batch, n, n), in columns


def eig_unitary(
    u: Array, backend: Backend, *, accuracy: float, vectors: bool, symmetric: bool = False
) -> UnitarySpectrum:
    """Solve U v = w v for U (batch, n, n). If every U is `symmetric`, the problem is real."""
    xp = backend.xp
    best = _attempt(u, _ANGLES[0], backend, vectors, symmetric)
    for angle in _ANGLES[1:]:
        missed = xp.flatnonzero(best.error > accuracy)
        if not len(missed):
            break
        again = _attempt(u[missed], angle, backend, vectors, symmetric)
        better = xp.flatnonzero(again.error < best.error[missed])
        for kept, new in zip(best, again, strict=True):
            if kept is not None and new is not None:
                kept[missed[better]] = new[better]
    return best


@cache
def kernel_for(size: int, is_complex: bool, vectors: bool) -> Kernel:
    macros = {"N": size, "COMPLEX": is_complex, "VECTORS": vectors, "TINY": _TINY}
    path = Path(__file__).with_name("unitary.cu")
    return team_kernel(path, size, SLIGHT_MIXING=_SLIGHT_MIXING, **macros)


def compile_ahead(size: int, vectors: bool, backend: Backend) -> None:
    """The kernels for a real and a complex problem, since which it is shows only at the points."""
    if (launcher := backend.dense_launcher) is not None:
        for is_complex in (False, True):
            if eigh_kernels.can_take(size, 16 if is_complex else 8, launcher):
                launcher.compile_ahead([eigh_kernels.kernel_for(size, is_complex)])
            if size <= WARP:
                launcher.compile_ahead([kernel_for(size, is_complex, vectors)])


def _attempt(
    u: Array, angle: float, backend: Backend, vectors: bool, symmetric: bool
) -> UnitarySpectrum:
    xp = backend.xp
    cosines, v = backend.eigh(_hermitian_part(u, angle, symmetric))
    if backend.launcher and u.shape[-1] <= WARP:
        values, error = xp.empty(u.shape[:2], complex), xp.empty(len(u))
        unmixed = xp.empty(u.shape if vectors else 1, complex)
        given = xp.ascontiguousarray(u, complex), xp.ascontiguousarray(v)
        kernel = kernel_for(u.shape[-1], v.dtype.kind == "c", vectors)
        backend.launcher.run(kernel, len(u), *given, values, error, unmixed)
        return UnitarySpectrum(values, error, unmixed if vectors else None)
    # exp(iθ) V†UV = diag(cosines) + i mixing, where the mixing is real if U is symmetric.
    mixing = dagger(v) @ (_hermitian_part(u, angle - math.pi / 2, symmetric) @ v)
    sines = mixing.diagonal(0, 1, 2).real.copy()
    mixing *= 1 - xp.eye(u.shape[-1])
    values = (cosines + 1j * sines) * cmath.exp(-1j * angle)
    size, apart = squared_modulus(mixing), _gaps(cosines) ** 2
    apart += _gaps(sines) ** 2
    # A coupling c across a gap g moves an eigenvalue by at most c²/g, and never by more than c.
    shifts = (size / xp.sqrt(xp.maximum(size, apart) + _TINY)).sum(axis=2)
    if not vectors:
        return UnitarySpectrum(values, shifts.max(axis=1), None)
    slight = size < _SLIGHT_MIXING**2 * apart
    slight = slight & slight.swapaxes(1, 2)
    rotation = mixing * xp.where(slight, _gaps(sines) / (apart + _TINY), 0)
    residuals = xp.sqrt(xp.where(slight, 0, size).sum(axis=2))
    unmixed = v + v @ ((rotation - dagger(rotation)) / 2)
    error = xp.maximum(shifts, residuals).max(axis=1)
    return UnitarySpectrum(values, error, unmixed.astype(complex, copy=False))


def _hermitian_part(u: Array, angle: float, symmetric: bool) -> Array:
    """Of exp(iθ) U."""
    if symmetric:
        return u.real * math.cos(angle) - u.imag * math.sin(angle)
    half = u * (cmath.exp(1j * angle) / 2)
    half += dagger(half)
    return half


def _gaps(levels: Array) -> Array:
    """(batch, n, n): the column's level minus the row's."""
    return levels[:, None, :] - levels[:, :, None]
