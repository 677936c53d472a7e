"""The package's kernels for a range of levels, by way of the tridiagonal form."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, MaybeArray
from gpuflow.backends.kernels import WARP, Kernel, Launcher, team_kernel

LARGEST = 2048  # above it, each team would spend too long adding up the others' parts
MOST_LEVELS = 1024  # each has a thread of one block
_LARGEST_ALONE = 512  # above it, cuSOLVER is faster for a single matrix
_ROWS_FOR_A_TEAM, _MOST_STEP_LANES = 128, 512
_LARGEST_FOR_PART_OF_A_WARP = 128  # each team has its own copy of the matrix
_ROWS_FOR_A_LANE, _ENTRIES_FOR_A_LANE, _TRANSFORM_THREADS = 16, 32, 256
_FOLDER = Path(__file__).parent


def is_fastest(count: int, size: int, entry_bytes: int, launcher: Launcher) -> bool:
    """Whether these kernels beat cuSOLVER, and a step's few vectors fit in shared memory."""
    has_room = (4 * size + LARGEST) * entry_bytes <= launcher.shared_limit
    return has_room and size <= (LARGEST if count > 1 else _LARGEST_ALONE)


@cache
def small_kernel(size: int, is_complex: bool, keeps: bool) -> Kernel:
    return team_kernel(_FOLDER / "reduce_small.cu", size, N=size, COMPLEX=is_complex, KEEPS=keeps)


@cache
def step_kernel(size: int, is_complex: bool, keeps: bool) -> Kernel:
    # With two columns for each lane, a long one and a short one, the warps finish together.
    lanes, parts = min(max(WARP, size // 2), _MOST_STEP_LANES), math.ceil(size / _ROWS_FOR_A_TEAM)
    macros = {"N": size, "COMPLEX": is_complex, "PARTS": parts, "KEEPS": keeps}
    return team_kernel(_FOLDER / "reduce_step.cu", lanes, **macros)


@cache
def levels_kernel(size: int, count: int, vectors: bool) -> Kernel:
    lanes = max(count, WARP // 4 if size <= _LARGEST_FOR_PART_OF_A_WARP else WARP)
    macros = {"N": size, "COMPLEX": False, "LEVELS": count, "VECTORS": vectors}
    return team_kernel(_FOLDER / "tridiagonal_levels.cu", lanes, **macros)


@cache
def transform_kernel(size: int, count: int, is_complex: bool) -> Kernel:
    doubles = 2 if is_complex else 1
    team = min(WARP, 1 << (math.ceil(size * doubles / _ROWS_FOR_A_LANE) - 1).bit_length())
    columns = min(count, max(1, _ENTRIES_FOR_A_LANE // (math.ceil(size / team) * doubles)))
    macros = {"N": size, "COMPLEX": is_complex, "LEVELS": count, "COLUMNS": columns, "TEAM": team}
    # A few columns of a few matrices must still spread over the multiprocessors.
    block = max(WARP, min(_TRANSFORM_THREADS, team * math.ceil(count / columns) // WARP * WARP))
    return Kernel(_FOLDER / "back_transform.cu", macros, team, block)


def reduced(
    matrices: Array, keeps: bool, launcher: Launcher, xp: ArrayModule
) -> tuple[Array, Array]:
    """The tridiagonal forms of contiguous doubles (batch, n, n), and with `keeps` the reflectors.

    The matrices may be overwritten.
    """
    (count, size, _), is_complex = matrices.shape, matrices.dtype.kind == "c"
    links, reflectors = xp.empty((count, size, 2)), xp.empty_like(matrices) if keeps else matrices
    if launcher.has_room_for(size, matrices.itemsize):
        launcher.run(small_kernel(size, is_complex, keeps), count, matrices, links, reflectors)
        return links, reflectors
    step = step_kernel(size, is_complex, keeps)
    handovers, teams = launcher.workspace(step, count, xp), count * step.macros["PARTS"]
    handovers.fill(0)
    start, blocks, items = launcher.compiled(step).start, step.blocks_for(teams), np.int64(teams)
    for k in range(size):
        start(blocks, (items, np.int32(k), matrices, handovers, links, reflectors))
    return links, reflectors


def levels(
    matrices: Array, wanted: range, gap: float | None, launcher: Launcher, xp: ArrayModule
) -> tuple[Array, MaybeArray]:
    """The values (batch, k), and with a `gap` the vectors (batch, n, k). A failed value is NaN.

    Vectors whose values are closer than the gap, relative to the largest, are made orthogonal.
    """
    (count, size, _), has_vectors = matrices.shape, gap is not None
    links, reflectors = reduced(matrices, has_vectors, launcher, xp)
    kernel, values = levels_kernel(size, len(wanted), has_vectors), xp.empty((count, len(wanted)))
    real = xp.empty((count if has_vectors else 0, size, len(wanted)))
    workspace = launcher.workspace(kernel, count, xp)
    launcher.run(
        kernel, count, np.int32(wanted.start), np.float64(gap or 0), links, workspace, values, real
    )
    if not has_vectors:
        return values, None
    kernel = transform_kernel(size, len(wanted), matrices.dtype.kind == "c")
    teams = count * math.ceil(len(wanted) / kernel.macros["COLUMNS"])
    launcher.run(kernel, teams, reflectors, real, vectors := xp.empty(real.shape, matrices.dtype))
    return values, vectors
