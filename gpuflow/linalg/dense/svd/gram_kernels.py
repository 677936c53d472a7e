"""Singular values of single-precision matrices, from their Gram matrices (`kernels/gram*.cu`)."""

import numpy as np

from gpuflow.backends.base import WARP, Array, Backend, Launcher, in_double
from gpuflow.backends.cuda.teams import TeamKernel

LARGEST = 2048  # above it, each team would spend too long adding up the others' parts
_LARGEST_ALONE = 512  # above it, cuSOLVER is faster for a single matrix
# Up to these sizes, forming the Gram matrix in the kernel is faster than cuBLAS.
_FUSED_COLUMNS, _FUSED_ROWS = 32, 512
_STRIP, _ROWS_FOR_A_TEAM = 8, 128
_MOST_STEP_LANES, _BISECTION_LANES = 512, 128
_LINK_BYTES = 16


def _entry_bytes(is_complex: bool) -> int:
    return 16 if is_complex else 8


def small(rows: int, size: int, is_complex: bool) -> TeamKernel:
    is_fused = size <= _FUSED_COLUMNS and rows <= _FUSED_ROWS
    macros = {"N": size, "COMPLEX": is_complex, "ROWS": rows * is_fused}
    shared = size * (((size | 1) + 3) * _entry_bytes(is_complex) + _LINK_BYTES) + 8 * -(
        -size // WARP
    )
    return TeamKernel("gram_small.cu", macros, size, shared)


def step(size: int, is_complex: bool) -> TeamKernel:
    parts = -(-size // _ROWS_FOR_A_TEAM)
    own_rows, lanes = -(-size // (_STRIP * parts)) * _STRIP, min(size, _MOST_STEP_LANES)
    warps = -(-lanes // WARP)
    shared = own_rows * (3 * parts + warps) * _entry_bytes(is_complex) + 8 * warps
    macros = {"N": size, "COMPLEX": is_complex, "PARTS": parts}
    return TeamKernel("gram_step.cu", macros, lanes, shared)


def bisection(size: int) -> TeamKernel:
    macros = {"N": size, "COMPLEX": False, "PARTS": -(-size // _BISECTION_LANES)}
    return TeamKernel("gram_bisect.cu", macros, _BISECTION_LANES, size * _LINK_BYTES)


def is_fastest(count: int, size: int, is_complex: bool, launcher: Launcher) -> bool:
    largest = LARGEST if count > 1 else _LARGEST_ALONE
    return size <= largest and step(size, is_complex).team_bytes <= launcher.shared_limit


def singular_values(matrices: Array, backend: Backend, launcher: Launcher) -> Array:
    xp, (count, rows, size) = backend.xp, matrices.shape
    is_complex = matrices.dtype.kind == "c"
    values, kernel = xp.empty((count, size), np.float32), small(rows, size, is_complex)
    given = xp.ascontiguousarray(
        matrices if kernel.macros["ROWS"] else backend.gram(in_double(matrices))
    )
    if kernel.team_bytes <= launcher.shared_limit:
        kernel.run(launcher, count, given, values)
        return values
    kernel, links = step(size, is_complex), xp.empty((count, size, 2))
    parts = kernel.macros["PARTS"]
    handovers, launch = xp.zeros((count, 2, parts + 2, size), given.dtype), kernel.bound(launcher)
    for k in range(size):
        launch(count * parts, np.int32(k), given, handovers, links)
    kernel = bisection(size)
    kernel.run(launcher, count * kernel.macros["PARTS"], links, values)
    return values
