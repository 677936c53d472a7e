"""Running a work list with the package's CUDA kernels (`kernels/masked_*.cu`).

A patch is where four neighbouring rows of tiles cross up to four columns that any of them keeps.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import WARP, Array, ArrayModule, Launch, Launcher
from gpuflow.linalg.masked.job import Job, accumulated_in
from gpuflow.linalg.masked.tiles import NONE, TILE, WHOLE
from gpuflow.linalg.masked.work import Work

BITS = {"e": "16", "f": "32", "d": "64"}
LEAST_CAPABILITY = 80  # for tensor cores of all three types
_SIDE, _STAGES = 4, 4
_KEPT, _ZERO, _ABSENT = range(3)


class Tables(NamedTuple):
    """In the order of the kernel's arguments. All but the patterns are int32."""

    patches: Array  # (variants, patches, 40)
    terms: Array  # (terms, 4 rows, 4)
    b_table: Array  # (variants, inner tiles, tile columns)
    patterns: Array
    a_patterns: Array
    b_patterns: Array


def _grouped(table: np.ndarray, shape: tuple[int, int], value: int) -> np.ndarray:
    """Padded to a shape, with the rows in fours: (..., groups, columns, 4)."""
    padded = np.full(table.shape[:-2] + shape, value, np.int32)
    padded[..., : table.shape[-2], : table.shape[-1]] = table
    return padded.reshape(*table.shape[:-2], -1, _SIDE, shape[1]).swapaxes(-1, -2)


def _terms(work: Work, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The tiles of a that any row of a group keeps, and how many each group has."""
    table = work.table(work.a_kept)
    pattern = _grouped(table, (rows, table.shape[2]), NONE)
    offset = _grouped(work.a.tile_offsets()[:rows, : table.shape[2]], (rows, table.shape[2]), 0)
    variant, group, inner = np.nonzero(is_kept := pattern.any(axis=3))
    terms = np.zeros((len(inner) + _STAGES, _SIDE, 4), np.int32)
    fields = offset[group, inner], pattern[variant, group, inner], inner[:, None]
    terms[: len(inner), :, :3] = np.stack(np.broadcast_arrays(*fields), axis=2)
    return terms, is_kept.sum(axis=2)


def _patches(offset: np.ndarray, pattern: np.ndarray, term_counts: np.ndarray) -> np.ndarray:
    """From grouped tables. A group's kept columns come first, and then those to fill with zeros."""
    kinds = np.where(pattern.any(axis=3), _KEPT, np.where(offset.max(axis=2) < 0, _ABSENT, _ZERO))
    columns = np.argsort(kinds, axis=2, kind="stable").reshape(*kinds.shape[:2], -1, _SIDE)
    variant, group, rank = np.nonzero(np.sort(kinds)[..., ::_SIDE] != _ABSENT)
    column = columns[variant, group, rank]
    own = variant[:, None], group[:, None], column
    kept = (kinds[own] == _KEPT).sum(axis=1)
    first = (np.cumsum(term_counts).reshape(term_counts.shape) - term_counts)[variant, group]
    head = first, first + term_counts[variant, group] * (kept > 0), group * _SIDE, kept
    tiles = (x.swapaxes(1, 2).reshape(-1, _SIDE**2) for x in (offset[own[1:]], pattern[own]))
    counts = np.bincount(variant, minlength=len(pattern))
    patches = np.zeros((len(pattern), counts.max(), 4 + _SIDE + 2 * _SIDE**2), np.int32)
    patches[..., 4 + _SIDE : -(_SIDE**2)] = -1
    place = np.arange(len(variant)) - (np.cumsum(counts) - counts)[variant]
    patches[variant, place] = np.column_stack([*head, column, *tiles])
    return patches


def _tables(work: Work, xp: ArrayModule) -> Tables:
    offset, b = work.out.tile_offsets(), work.table(work.b_kept)
    rows, columns = (size + -size % _SIDE for size in offset.shape)
    terms, counts = _terms(work, rows)
    pattern = _grouped(work.table(work.kept), (rows, columns), NONE)
    patches = _patches(_grouped(offset, (rows, columns), -1), pattern, counts)
    patterns = (tiles.patterns for tiles in (work.kept, work.a_kept, work.b_kept))
    tables = (patches, terms, b.swapaxes(1, 2) if work.transpose_b else b, *patterns)
    return Tables(*(xp.asarray(np.ascontiguousarray(x)) for x in tables))


def _row_tiles(work: Work, xp: ArrayModule) -> Array:
    """(variants, tile rows, most kept + 1, 2): each kept tile's offset and pattern."""
    pattern = work.table(work.kept)
    most = int((pattern > NONE).sum(axis=2).max())
    column = np.argsort(pattern == NONE, axis=2, kind="stable")[..., :most]
    offset = work.out.tile_offsets()[None, : pattern.shape[1]]
    tiles = np.stack([np.take_along_axis(x, column, axis=2) for x in (offset, pattern)], axis=3)
    return xp.asarray(np.pad(tiles, ((0, 0), (0, 0), (0, 1), (0, 0))).astype(np.int32, order="C"))


class _Prepared(NamedTuple):
    """All that does not change from call to call, since a call takes well under a millisecond."""

    launch: Launch
    sizes: tuple[Any, ...]
    tables: Tables
    definitions: dict[str, str]


def _prepared(work: Work, types: tuple[str, str], launcher: Launcher, xp: ArrayModule) -> _Prepared:
    tables, held = _tables(work, xp), [x.array_shape for x in (work.a, work.b, work.out)]
    macros = {
        "TRANSPOSED": work.transpose_b,
        "A_IS_MASKED": (work.a_kept.table > WHOLE).any(),
        "B_IS_MASKED": (work.b_kept.table != WHOLE).any(),
        "ALIGNED": all(shape[-1] % 4 == 0 for shape in held),
    }
    definitions = {name: str(int(value)) for name, value in macros.items()}
    definitions |= {"BITS": BITS[types[0]], "OUT_BITS": BITS[types[1]]}
    shared = _STAGES * 2 * _SIDE * TILE**2 * np.dtype(types[0]).itemsize
    launch = launcher.kernel(
        "masked_product.cu", "masked_product", definitions, _SIDE * WARP, shared
    )
    sizes = (tables.patches.shape[1], *map(np.prod, held), tables.b_table[0].size)
    strides = (tables.b_table.shape[2], *(shape[-1] for shape in held), *work.out.extent)
    return _Prepared(launch, tuple(map(np.int32, sizes + strides)), tables, definitions)


@lru_cache(4)
def _on_device(picks: bytes, launcher: Launcher, xp: ArrayModule) -> Array:
    """A launcher stands for its device."""
    return xp.asarray(np.frombuffer(picks, np.int32))


def multiply(job: Job, launcher: Launcher, xp: ArrayModule) -> None:
    """Fills the job's `out` and `invalid`."""
    work, count, dtype = job.work, len(job.out), job.out.dtype
    # Scores that are to be normalised keep the accumulator's precision until then.
    wanted = accumulated_in(dtype) if job.softmax else dtype
    out = job.out if wanted == dtype else xp.empty(job.out.shape, wanted)
    types = dtype.char, wanted.char
    launch, sizes, tables, definitions = work.derived(
        (types, launcher), partial(_prepared, work, types, launcher, xp)
    )
    picks, threads = _on_device(job.picks.tobytes(), launcher, xp), int(sizes[0]) * _SIDE * WARP
    launch(
        count * threads,
        *sizes,
        np.float64(job.scale),
        picks,
        *tables,
        job.a,
        job.b,
        out,
        job.invalid,
    )
    if job.softmax:
        tiles = work.derived(("softmax", launcher), partial(_row_tiles, work, xp))
        definitions = {"BITS": definitions["OUT_BITS"], "ALIGNED": definitions["ALIGNED"]}
        sizes = tuple(map(np.int32, (count, *tiles.shape[1:3], out.size // count, out.shape[-1])))
        launch = launcher.kernel("masked_softmax.cu", "masked_softmax", definitions)
        launch(count * tiles.shape[1] * WARP, *sizes, picks, tiles, tables.patterns, out)
    if out is not job.out:
        job.out[...] = out
