"""The package's own solvers for small Hermitian matrices."""

from functools import cache
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel
from gpuflow.backends.stacks import NEARLY_LARGEST

_TEAM_SOURCE = Path(__file__).with_name("eigh.cu")
_LARGEST_FOR_A_THREAD = 4
_LARGEST = 64  # by 96, cuSOLVER is as fast


@cache
def kernel_for(size: int, is_complex: bool) -> Kernel:
    if size <= _LARGEST_FOR_A_THREAD:
        macros = {"N": size, "COMPLEX": is_complex}
        return Kernel(Path(__file__).with_name("eigh_thread.cu"), macros)
    return team_kernel(_TEAM_SOURCE, size, N=size, COMPLEX=is_complex, SINGLE=False, CHECKS=False)


@cache
def checking_kernel(size: int, dtype: np.dtype) -> Kernel:
    macros = {"COMPLEX": dtype.kind == "c", "SINGLE": np.finfo(dtype).bits == 32, "CHECKS": True}
    return team_kernel(_TEAM_SOURCE, size, N=size, NEARLY_LARGEST=NEARLY_LARGEST, **macros)


def can_take(size: int, entry_bytes: int, launcher: Launcher) -> bool:
    return size <= _LARGEST and launcher.has_room_for(size, entry_bytes)


def eigh(matrices: Array, launcher: Launcher, xp: ArrayModule) -> tuple[Array, Array]:
    """Solve A v = w v for A (batch, n, n). Returns ascending w (batch, n) and v (batch, n, n)."""
    (count, size, _), matrices = matrices.shape, xp.ascontiguousarray(matrices)
    values, vectors = xp.empty((count, size)), xp.empty_like(matrices)
    launcher.run(kernel_for(size, matrices.dtype.kind == "c"), count, matrices, values, vectors)
    return values, vectors


def checked_eigh(
    matrices: Array, departure: float, launcher: Launcher, xp: ArrayModule
) -> tuple[Array, Array, np.ndarray]:
    """The same in one pass, in the input's own precision and with fixed phases.

    The flags mark the matrices that it left: those that are not finite, are further from Hermitian
    than the relative departure, have an extreme scale, or did not converge.
    """
    (count, size, _), matrices = matrices.shape, xp.ascontiguousarray(matrices)
    values, vectors = xp.empty((count, size), matrices.real.dtype), xp.empty_like(matrices)
    is_left, kernel = launcher.host_flags(count), checking_kernel(size, matrices.dtype)
    flags = np.uint64(is_left.ctypes.data)
    launcher.run(kernel, count, matrices, values, vectors, np.float64(departure), flags)
    launcher.wait()
    return values, vectors, is_left
