"""The package's own solvers for small Hermitian matrices."""

from pathlib import Path

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel

_LARGEST_FOR_A_THREAD = 4
_LARGEST = 64  # by 96, cuSOLVER is as fast


def kernel_for(size: int, is_complex: bool) -> Kernel:
    if size <= _LARGEST_FOR_A_THREAD:
        macros = {"N": size, "COMPLEX": is_complex}
        return Kernel(Path(__file__).with_name("eigh_thread.cu"), macros)
    return team_kernel(Path(__file__).with_name("eigh.cu"), size, N=size, COMPLEX=is_complex)


def can_take(size: int, entry_bytes: int, launcher: Launcher) -> bool:
    return size <= _LARGEST and launcher.has_room_for(size, entry_bytes)


def eigh(matrices: Array, launcher: Launcher, xp: ArrayModule) -> tuple[Array, Array]:
    """Solve A v = w v for A (batch, n, n). Returns ascending w (batch, n) and v (batch, n, n)."""
    (count, size, _), matrices = matrices.shape, xp.ascontiguousarray(matrices)
    values, vectors = xp.empty((count, size)), xp.empty_like(matrices)
    launcher.run(kernel_for(size, matrices.dtype.kind == "c"), count, matrices, values, vectors)
    return values, vectors
