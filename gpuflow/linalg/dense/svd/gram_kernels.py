"""Singular values of single-precision matrices, from their Gram matrices, by CUDA kernels."""

import math
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel
from gpuflow.backends.stacks import in_double

LARGEST = 2048  # above it, each team would spend too long adding up the others' parts
_LARGEST_ALONE = 512  # above it, cuSOLVER is faster for a single matrix
# Up to these sizes, forming the Gram matrix in the kernel is faster than cuBLAS.
_FUSED_COLUMNS, _FUSED_ROWS = 32, 512
_ROWS_FOR_A_TEAM, _MOST_STEP_LANES, _BISECTION_LANES = 128, 512, 128
_FOLDER = Path(__file__).parent


def small_kernel(rows: int, size: int, is_complex: bool) -> Kernel:
    rows = rows if size <= _FUSED_COLUMNS and rows <= _FUSED_ROWS else 0
    return team_kernel(_FOLDER / "gram_small.cu", size, N=size, COMPLEX=is_complex, ROWS=rows)


def step_kernel(size: int, is_complex: bool) -> Kernel:
    lanes, parts = min(size, _MOST_STEP_LANES), math.ceil(size / _ROWS_FOR_A_TEAM)
    return team_kernel(_FOLDER / "gram_step.cu", lanes, N=size, COMPLEX=is_complex, PARTS=parts)


def bisection_kernel(size: int) -> Kernel:
    parts = math.ceil(size / _BISECTION_LANES)
    return team_kernel(_FOLDER / "gram_bisect.cu", _BISECTION_LANES, N=size, PARTS=parts)


def is_fastest(count: int, size: int, dtype: np.dtype, launcher: Launcher) -> bool:
    """Whether these kernels beat cuSOLVER, and a step's few vectors fit in shared memory."""
    has_room = (4 * size + LARGEST) * 2 * dtype.itemsize <= launcher.shared_limit
    return has_room and size <= (LARGEST if count > 1 else _LARGEST_ALONE)


def singular_values(matrices: Array, backend: Backend, launcher: Launcher) -> Array:
    """The falling roots (batch, n) of the eigenvalues of A†A, for A (batch, rows, n)."""
    xp, (count, rows, size) = backend.xp, matrices.shape
    is_complex = matrices.dtype.kind == "c"
    values, small = xp.empty((count, size), np.float32), small_kernel(rows, size, is_complex)
    given = matrices if small.macros["ROWS"] else backend.gram(in_double(matrices))
    given = xp.ascontiguousarray(given)
    if launcher.has_room_for(size, 2 * matrices.itemsize):
        launcher.run(small, count, given, values)
        return values
    step, bisection = step_kernel(size, is_complex), bisection_kernel(size)
    handovers, tridiagonal = (launcher.workspace(x, count, xp) for x in (step, bisection))
    handovers.fill(0)
    for k in range(size):
        launcher.run(step, count * step.macros["PARTS"], np.int32(k), given, handovers, tridiagonal)
    launcher.run(bisection, count * bisection.macros["PARTS"], tridiagonal, values)
    return values
