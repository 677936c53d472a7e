"""Running a work list with the package's CUDA kernels.

A patch is where four neighbouring rows of tiles cross up to four columns that any of them keeps.
"""

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import WARP, Kernel, Launcher, Struct
from gpuflow.linalg.masked.operands import PICK, Operands, accumulated_in
from gpuflow.linalg.masked.tiles import NONE, TILE, WHOLE
from gpuflow.linalg.masked.work import Work

TYPES = "efd"
LEAST_CAPABILITY = 80  # for tensor cores of all three types
_SIDE, _STAGES = 4, 4
_KEPT, _ZERO, _ABSENT = range(3)

_PATCH = Struct(
    **dict.fromkeys(("first_term", "end_term", "row"), "int"),
    kept="int",  # only so many of its columns, the first, have tiles to compute
    column=f"int[{_SIDE}]",
    offset=f"int[{_SIDE}][{_SIDE}]",  # of each tile in the result, or -1 for no tile
    pattern=f"int[{_SIDE}][{_SIDE}]",
)
# A tile of a. Each term of the product has one for each of a patch's rows.
_TERM = Struct(offset="int", pattern="int", inner="int", padding="int")
# A row's list of them ends with one that has no pattern.
_KEPT_TILE = Struct(offset="int", pattern="int")
_PRODUCT_ARGUMENTS = Struct(
    **dict.fromkeys(("a_size", "b_size", "out_size", "a_stride", "b_stride", "out_stride"), "int"),
    **dict.fromkeys(("out_rows", "out_columns", "patches_each", "b_tiles", "tile_columns"), "int"),
    **dict.fromkeys(("patterns", "a_patterns", "b_patterns"), "const Pattern*"),
    **dict.fromkeys(("a", "b"), "const Entry*"),
    scale="double",
    picks="const Pick*",
    patches="const Patch*",  # (variants, patches_each)
    terms="const Term*",  # (terms, rows of a patch)
    b_table="const int*",  # (variants, inner tiles, tile_columns): each tile's pattern
    out="Out*",
    invalid="bool*",
)
_SOFTMAX_ARGUMENTS = Struct(
    **dict.fromkeys(("tile_rows", "row_length", "size", "stride"), "int"),
    picks="const Pick*",
    tiles="const KeptTile*",  # (variants, tile_rows, row_length)
    patterns="const Pattern*",
    scores="Entry*",
)
_TILE_MACROS = {"TILE": TILE, "NO_PATTERN": NONE, "WHOLE_PATTERN": WHOLE, "PICK": PICK}


def product_kernel(dtype: np.dtype, out: np.dtype, **switches: Any) -> Kernel:
    macros = {"BITS": 8 * dtype.itemsize, "OUT_BITS": 8 * out.itemsize, **switches, **_TILE_MACROS}
    macros |= {"SIDE": _SIDE, "STAGES": _STAGES, "PATCH": _PATCH, "TERM": _TERM}
    macros["ARGUMENTS"] = _PRODUCT_ARGUMENTS
    return Kernel(Path(__file__).with_name("masked_product.cu"), macros, _SIDE * WARP, _SIDE * WARP)


def softmax_kernel(dtype: np.dtype, is_aligned: bool) -> Kernel:
    macros = {"BITS": 8 * dtype.itemsize, "ALIGNED": is_aligned, **_TILE_MACROS}
    macros |= {"KEPT_TILE": _KEPT_TILE, "ARGUMENTS": _SOFTMAX_ARGUMENTS}
    return Kernel(Path(__file__).with_name("masked_softmax.cu"), macros, WARP)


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
    terms = np.zeros((len(inner) + _STAGES, _SIDE), _TERM.dtype)  # the kernel reads ahead
    used = terms[: len(inner)]
    used["offset"], used["pattern"] = offset[group, inner], pattern[variant, group, inner]
    used["inner"] = inner[:, None]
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
    counts = np.bincount(variant, minlength=len(pattern))
    patches = np.zeros((len(pattern), counts.max()), _PATCH.dtype)
    patches["offset"] = -1
    place = variant, np.arange(len(variant)) - (np.cumsum(counts) - counts)[variant]
    patches["first_term"][place], patches["row"][place] = first, group * _SIDE
    patches["end_term"][place] = first + np.where(kept > 0, term_counts[variant, group], 0)
    patches["kept"][place], patches["column"][place] = kept, column
    patches["offset"][place] = offset[own[1:]].swapaxes(1, 2)
    patches["pattern"][place] = pattern[own].swapaxes(1, 2)
    return patches


def _as_bytes(table: np.ndarray, xp: ArrayModule) -> Array:
    return xp.asarray(np.ascontiguousarray(table).view(np.uint8))


def _product_tables(work: Work, xp: ArrayModule) -> dict[str, Any]:
    """The arguments that do not change from call to call, which takes well under a millisecond."""
    offset, b = work.out.tile_offsets(), work.table(work.b_kept)
    b = b.swapaxes(1, 2) if work.transpose_b else b
    rows, columns = (size + -size % _SIDE for size in offset.shape)
    terms, counts = _terms(work, rows)
    pattern = _grouped(work.table(work.kept), (rows, columns), NONE)
    patches = _patches(_grouped(offset, (rows, columns), -1), pattern, counts)
    tables = {"patches": patches, "terms": terms, "b_table": b, "patterns": work.kept.patterns}
    tables |= {"a_patterns": work.a_kept.patterns, "b_patterns": work.b_kept.patterns}
    sizes = {"patches_each": patches.shape[1], "b_tiles": b[0].size, "tile_columns": b.shape[2]}
    sizes["out_rows"], sizes["out_columns"] = work.out.extent
    for name, held in (("a", work.a), ("b", work.b), ("out", work.out)):
        sizes[f"{name}_size"] = math.prod(held.array_shape)
        sizes[f"{name}_stride"] = held.array_shape[-1]
    return sizes | {name: _as_bytes(table, xp) for name, table in tables.items()}


def _softmax_tables(work: Work, xp: ArrayModule) -> dict[str, Any]:
    pattern = work.table(work.kept)
    offset = work.out.tile_offsets()[None, : pattern.shape[1]]
    most = int((pattern > NONE).sum(axis=2).max())
    column = np.argsort(pattern == NONE, axis=2, kind="stable")[..., :most]
    tiles = np.zeros((*pattern.shape[:2], most + 1), _KEPT_TILE.dtype)
    for field, table in (("offset", offset), ("pattern", pattern)):
        tiles[field][..., :most] = np.take_along_axis(table, column, axis=2)
    return {"tiles": _as_bytes(tiles, xp), "tile_rows": tiles.shape[1], "row_length": most + 1}


def _kernels(work: Work, dtype: np.dtype, out: np.dtype) -> tuple[Kernel, Kernel]:
    is_aligned = all(held.array_shape[-1] % 4 == 0 for held in (work.a, work.b, work.out))
    switches = {
        "TRANSPOSED": work.transpose_b,
        "A_IS_MASKED": (work.a_kept.table > WHOLE).any(),
        "B_IS_MASKED": (work.b_kept.table != WHOLE).any(),
    }
    product = product_kernel(dtype, out, ALIGNED=is_aligned, **switches)
    return product, softmax_kernel(out, is_aligned)


@lru_cache(4)
def _on_device(picks: bytes, launcher: Launcher, xp: ArrayModule) -> Array:
    """A launcher stands for its device."""
    return xp.asarray(np.frombuffer(picks, np.int32))


def multiply(operands: Operands, launcher: Launcher, xp: ArrayModule) -> None:
    """Fill `out` with scale * (a @ b) where it is kept, or with its softmax, and set `invalid`."""
    work, count, dtype = operands.work, len(operands.out), operands.out.dtype
    # Scores that are to be normalised keep the accumulator's precision until then.
    wanted = accumulated_in(dtype) if operands.softmax else dtype
    out = operands.out if wanted == dtype else xp.empty(operands.out.shape, wanted)
    product, softmax = work.derived((dtype, wanted), partial(_kernels, work, dtype, wanted))
    tables = work.derived(("product", launcher), partial(_product_tables, work, xp))
    picks = _on_device(operands.picks.tobytes(), launcher, xp)
    arrays = {"a": operands.a, "b": operands.b, "out": out, "invalid": operands.invalid}
    patches = count * tables["patches_each"]
    launcher.run(product, patches, scale=operands.scale, picks=picks, **arrays, **tables)
    if operands.softmax:
        rows = work.derived(("softmax", launcher), partial(_softmax_tables, work, xp))
        arrays = {"picks": picks, "patterns": tables["patterns"], "scores": out}
        sizes = {"size": tables["out_size"], "stride": tables["out_stride"]}
        launcher.run(softmax, count * rows["tile_rows"], **arrays, **sizes, **rows)
    if out is not operands.out:
        operands.out[...] = out
