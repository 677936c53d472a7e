"""Running a work list with the package's CUDA kernels (`kernels/masked_*.cu`).

A strip is up to four tiles of one row of the result, in any columns. A warp computes one.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import WARP, Array, ArrayModule, Launcher
from gpuflow.linalg.masked.job import Job, accumulated_in
from gpuflow.linalg.masked.tiles import NONE, TILE, WHOLE
from gpuflow.linalg.masked.work import Work

TYPES = {"float16": "16", "float32": "32", "float64": "64"}
LEAST_CAPABILITY = 80  # for tensor cores of all three types
_WIDTH, _WARPS = 4, 4  # tiles in a strip, and strips in a block
_KEPT, _ZERO, _ABSENT = range(3)


class Tables(NamedTuple):
    """In the order of the kernel's arguments. All but the patterns are int32."""

    strips: Array  # (variants, strips, 16)
    terms: Array  # (terms, 4)
    b_table: Array  # (variants, inner tiles, tile columns)
    patterns: Array
    a_patterns: Array
    b_patterns: Array


class Prepared(NamedTuple):
    tables: Tables
    row_tiles: Array  # (variants, tile rows, most kept + 1, 2): offset and pattern, for the softmax
    macros: dict[str, bool]


def prepared(work: Work, xp: ArrayModule) -> Prepared:
    a, b = work.table(work.a_kept), work.table(work.b_kept)
    variant, row, inner = np.nonzero(a)
    terms = np.stack([work.a.tile_offsets()[row, inner], a[variant, row, inner], inner, inner], 1)
    # The kernel looks one term ahead.
    terms = np.pad(terms, ((0, 1), (0, 0))).astype(np.int32)
    offsets = work.out.tile_offsets()
    shape = -(-len(offsets) // _WARPS) * _WARPS, -(-offsets.shape[1] // _WIDTH) * _WIDTH
    offsets, own = _padded(offsets, shape, -1), _padded(work.table(work.kept), shape, NONE)
    kinds = np.where(own > NONE, _KEPT, np.where(offsets >= 0, _ZERO, _ABSENT)).astype(np.int8)
    column = np.argsort(kinds, axis=2, kind="stable").astype(np.int32)
    offset, pattern = (np.take_along_axis(x, column, axis=2) for x in (offsets[None], own))
    counts = _padded((a > NONE).sum(axis=2)[..., None], (shape[0], 1), 0)[..., 0]
    ends = np.cumsum(counts).reshape(counts.shape)
    heights = np.minimum(TILE, work.out.extent[0] - TILE * np.arange(shape[0]))
    strips = _strips(ends - counts, ends, heights, offset, pattern, column)
    most = int((pattern > NONE).sum(axis=2).max())
    row_tiles = np.stack([offset[..., :most], pattern[..., :most]], axis=3)
    row_tiles = np.pad(row_tiles, ((0, 0), (0, 0), (0, 1), (0, 0)))
    b_table = b.swapaxes(1, 2) if work.transpose_b else b
    patterns = (tiles.patterns for tiles in (work.kept, work.a_kept, work.b_kept))
    tables = (np.ascontiguousarray(x) for x in (strips, terms, b_table, *patterns))
    macros = {
        "TRANSPOSED": work.transpose_b,
        "A_IS_MASKED": bool((a > WHOLE).any()),
        "B_IS_MASKED": bool((b != WHOLE).any()),
        "ALIGNED": all(x.array_shape[-1] % 4 == 0 for x in (work.a, work.b, work.out)),
    }
    return Prepared(Tables(*map(xp.asarray, tables)), xp.asarray(row_tiles), macros)


def _padded(table: np.ndarray, shape: tuple[int, int], value: int) -> np.ndarray:
    padded = np.full(table.shape[:-2] + shape, value, np.int32)
    padded[..., : table.shape[-2], : table.shape[-1]] = table
    return padded


def _strips(
    starts: np.ndarray, ends: np.ndarray, heights: np.ndarray, *tiles: np.ndarray
) -> np.ndarray:
    """Neighbouring rows come together: they often keep the same columns, which stay in cache."""
    variants, rows = starts.shape
    offset, pattern, column = (x.reshape(variants, rows, -1, _WIDTH) for x in tiles)
    exists = (offset[..., 0] >= 0).reshape(variants, -1, _WARPS, offset.shape[2]).swapaxes(2, 3)
    variant, group, rank, within = np.nonzero(exists)
    row = group * _WARPS + within
    own = variant, row, rank
    head = [starts[own[:2]], ends[own[:2]], heights[row], (pattern[own] > NONE).sum(axis=1)]
    counts = np.bincount(variant, minlength=variants)
    strips = np.zeros((variants, counts.max(), 4 + 3 * _WIDTH), np.int32)
    strips[..., 4 : 4 + _WIDTH] = -1
    place = np.arange(len(variant)) - (np.cumsum(counts) - counts)[variant]
    strips[variant, place] = np.column_stack([*head, offset[own], pattern[own], column[own]])
    return strips


def multiply(job: Job, launcher: Launcher, xp: ArrayModule) -> None:
    """Fills the job's `out` and `invalid`."""
    work, count, dtype = job.work, len(job.out), job.out.dtype
    tables, row_tiles, macros = work.derived(str(job.out.device), partial(prepared, work, xp))
    # Scores that are to be normalised keep the accumulator's precision until then.
    wanted = accumulated_in(dtype) if job.softmax else dtype
    out = job.out if wanted == dtype else xp.empty(job.out.shape, wanted)
    definitions = {name: str(int(value)) for name, value in macros.items()}
    definitions |= {"BITS": TYPES[dtype.name], "OUT_BITS": TYPES[wanted.name]}
    picks, each = xp.asarray(job.picks), tables.strips.shape[1]
    sizes = (count, each, job.a[0].size, job.b[0].size, out[0].size, tables.b_table[0].size)
    strides = (job.a.shape[-1], job.b.shape[-1], out.shape[-1], work.out.extent[1])
    launcher.kernel("masked_product.cu", "masked_product", definitions, _WARPS * WARP)(
        count * each * WARP,
        *map(np.int32, (*sizes, tables.b_table.shape[2], *strides)),
        np.float64(job.scale),
        picks,
        *tables,
        job.a,
        job.b,
        out,
        job.invalid,
    )
    if job.softmax:
        _, rows, most, _ = row_tiles.shape
        definitions = {"BITS": definitions["OUT_BITS"], "ALIGNED": definitions["ALIGNED"]}
        launcher.kernel("masked_softmax.cu", "masked_softmax", definitions)(
            count * rows * WARP,
            *map(np.int32, (count, rows, most, out[0].size, out.shape[-1])),
            picks,
            row_tiles,
            tables.patterns,
            out,
        )
    if out is not job.out:
        job.out[...] = out
