"""Singular values of single-precision matrices, from their Gram matrices, by CUDA kernels."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel
from gpuflow.backends.stacks import in_double
from gpuflow.linalg.dense.hermitian import tridiagonal

# Up to these sizes, forming the Gram matrix in the kernel is faster than cuBLAS.
_FUSED_COLUMNS, _FUSED_ROWS = 32, 512
_BISECTION_LANES = 128
_FOLDER = Path(__file__).parent


@cache
def small_kernel(rows: int, size: int, is_complex: bool) -> Kernel:
    rows = rows if size <= _FUSED_COLUMNS and rows <= _FUSED_ROWS else 0
    return team_kernel(_FOLDER / "gram_small.cu", size, N=size, COMPLEX=is_complex, ROWS=rows)


@cache
def bisection_kernel(size: int) -> Kernel:
    parts = math.ceil(size / _BISECTION_LANES)
    return team_kernel(
        _FOLDER / "gram_bisect.cu", _BISECTION_LANES, N=size, COMPLEX=False, PARTS=parts
    )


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
    links, bisection = tridiagonal.reduced(given, False, launcher, xp)[0], bisection_kernel(size)
    launcher.run(bisection, count * bisection.macros["PARTS"], links, values)
    return values
