"""The package's own solvers for small Hermitian matrices, and the last step to unitary spectra."""

import numpy as np

from gpuflow.backends.base import WARP, Array, ArrayModule, Launcher
from gpuflow.backends.cuda.teams import TeamKernel

_LARGEST_FOR_A_THREAD = 4
_LARGEST = 64  # by 96, cuSOLVER is as fast
LARGEST_UNITARY = WARP


def eigh_variant(size: int, is_complex: bool) -> TeamKernel:
    shared = size * (((size | 1) + 4) * (16 if is_complex else 8) + 48) + 96
    return TeamKernel("eigh.cu", {"N": size, "COMPLEX": is_complex}, size, shared)


def can_take(size: int, is_complex: bool, launcher: Launcher) -> bool:
    return size <= _LARGEST and eigh_variant(size, is_complex).team_bytes <= launcher.shared_limit


def eigh(matrices: Array, launcher: Launcher, xp: ArrayModule) -> tuple[Array, Array]:
    (count, size, _), is_complex = matrices.shape, matrices.dtype.kind == "c"
    matrices = xp.ascontiguousarray(matrices)
    values, vectors = xp.empty((count, size)), xp.empty_like(matrices)
    if size > _LARGEST_FOR_A_THREAD:
        eigh_variant(size, is_complex).run(launcher, count, matrices, values, vectors)
    else:
        macros = {"N": str(size), "COMPLEX": str(int(is_complex))}
        launch = launcher.kernel("eigh_thread.cu", "eigh", macros)
        launch(count, np.int64(count), matrices, values, vectors)
    return values, vectors


def unitary_variant(size: int, is_complex: bool, vectors: bool) -> TeamKernel:
    shared = size * (size * (32 if is_complex else 24) + 24)
    macros = {"N": size, "COMPLEX": is_complex, "VECTORS": vectors}
    return TeamKernel("unitary.cu", macros, size, shared)


def unitary_spectrum(
    u: Array, v: Array, slight_mixing: float, vectors: bool, launcher: Launcher, xp: ArrayModule
) -> tuple[Array, Array, Array | None]:
    """Values, errors and vectors, from nearly the vectors."""
    count, size, _ = u.shape
    given = xp.ascontiguousarray(u, complex), xp.ascontiguousarray(v), np.float64(slight_mixing)
    values, errors = xp.empty((count, size), complex), xp.empty(count)
    unmixed = xp.empty(u.shape if vectors else 1, complex)
    kernel = unitary_variant(size, v.dtype.kind == "c", vectors)
    kernel.run(launcher, count, *given, values, errors, unmixed)
    return values, errors, unmixed if vectors else None
