"""Running a work list with the package's CUDA kernels.

A patch is where four neighbouring rows of tiles cross up to four columns that any of them keeps.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import WARP, Kernel, Launcher, Struct
from gpuflow.linalg.masked.operands import PICK, Operands, accumulated_in
from gpuflow.linalg.masked.work import Work
from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP, NONE, WHOLE

TYPES = "efd"
LEAST_CAPABILITY = 80  # for tensor cores of all three types
_SIDE, _STAGES = GROUP, 4
_BLOCKS = {2: 5, 4: 4, 8: 2}  # on a multiprocessor, by an entry's bytes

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
TILE_MACROS: dict[str, Any] = {"TILE": TILE, "NO_PATTERN": NONE, "WHOLE_PATTERN": WHOLE}


def product_kernel(dtype: np.dtype, out: np.dtype, **switches: Any) -> Kernel:
    macros = {"BITS": 8 * dtype.itemsize, "OUT_BITS": 8 * out.itemsize, **switches, **TILE_MACROS}
    macros |= {"BFLOAT": False, "SIDE": _SIDE, "STAGES": _STAGES, "PATCH": _PATCH, "TERM": _TERM}
    macros |= {"PICK": PICK, "ARGUMENTS": _PRODUCT_ARGUMENTS, "BLOCKS": _BLOCKS[dtype.itemsize]}
    return Kernel(Path(__file__).with_name("masked_product.cu"), macros, _SIDE * WARP, _SIDE * WARP)


def softmax_kernel(dtype: np.dtype, is_aligned: bool) -> Kernel:
    macros = {"BITS": 8 * dtype.itemsize, "ALIGNED": is_aligned, **TILE_MACROS}
    macros |= {"PICK": PICK, "KEPT_TILE": _KEPT_TILE, "ARGUMENTS": _SOFTMAX_ARGUMENTS}
    return Kernel(Path(__file__).with_name("masked_softmax.cu"), macros, WARP)


def _rows_of(group: np.ndarray) -> np.ndarray:
    return np.asarray(group[..., None] * _SIDE + np.arange(_SIDE))


def _terms(work: Work, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The tiles of a that any row of a group keeps, and how many each of `groups` has."""
    tiles = work.tiles[1]
    line, inner = divmod(runs.covered([tiles.in_groups()]).positions(), tiles.counts[1] + 1)
    variant, group = divmod(line, math.ceil(tiles.counts[0] / _SIDE))
    terms = np.zeros((len(inner) + _STAGES, _SIDE), _TERM.dtype)  # the kernel reads ahead
    used, place = terms[: len(inner)], (_rows_of(group), inner[:, None])
    used["offset"] = work.a.tile_offsets(*place)
    used["pattern"], used["inner"] = tiles.lookup(variant[:, None], *place), inner[:, None]
    counts = np.bincount(variant * groups + group, minlength=tiles.variants * groups)
    return terms, counts.reshape(-1, groups)


def _patches(work: Work) -> tuple[np.ndarray, np.ndarray]:
    """With their terms. A group's kept columns come first, then those to fill with zeros."""
    tiles, (down, across) = work.tiles[0], (math.ceil(x / TILE) for x in work.out.extent)
    row, column = work.out.held_tiles()
    group, column = divmod(np.unique(row // _SIDE * across + column), across)
    terms, term_counts = _terms(work, groups := math.ceil(down / _SIDE))
    variants = np.arange(tiles.variants)[:, None, None]
    pattern = tiles.lookup(variants, _rows_of(group), column[:, None])
    order = np.argsort(2 * group + ~pattern.any(axis=2), axis=1, kind="stable")
    column, pattern = column[order], np.take_along_axis(pattern, order[..., None], axis=1)
    # Each group's columns are cut into patches, of which the last may have empty places.
    held = np.bincount(group, minlength=groups)
    counts = -(-held // _SIDE)
    number, place = divmod(runs.spread((counts.cumsum() - counts) * _SIDE, held), _SIDE)
    patches = np.zeros((tiles.variants, counts.sum()), _PATCH.dtype)
    patches["offset"] = -1
    patches["column"][:, number, place] = column
    offset = work.out.tile_offsets(_rows_of(group), column[..., None])
    patches["offset"].swapaxes(2, 3)[:, number, place] = offset
    patches["pattern"].swapaxes(2, 3)[:, number, place] = pattern
    patches["kept"] = patches["pattern"].any(axis=2).sum(axis=2)
    own_group = np.arange(groups).repeat(counts)
    first = (term_counts.cumsum().reshape(term_counts.shape) - term_counts)[:, own_group]
    patches["row"], patches["first_term"] = own_group * _SIDE, first
    patches["end_term"] = first + np.where(patches["kept"] > 0, term_counts[:, own_group], 0)
    return patches, terms


def as_bytes(table: np.ndarray, xp: ArrayModule) -> Array:
    return xp.asarray(np.ascontiguousarray(table).view(np.uint8))


def _product_tables(work: Work, xp: ArrayModule) -> dict[str, Any]:
    """The arguments that do not change from call to call."""
    (patches, terms), b = _patches(work), work.b_table()
    tables = {"patches": patches, "terms": terms, "b_table": b, "patterns": work.kept.patterns}
    tables |= {"a_patterns": work.a_kept.patterns, "b_patterns": work.b_kept.patterns}
    sizes = {"patches_each": patches.shape[1], "b_tiles": b[0].size, "tile_columns": b.shape[2]}
    sizes["out_rows"], sizes["out_columns"] = work.out.extent
    for name, held in (("a", work.a), ("b", work.b), ("out", work.out)):
        sizes[f"{name}_size"] = math.prod(held.array_shape)
        sizes[f"{name}_stride"] = held.array_shape[-1]
    return sizes | {name: as_bytes(table, xp) for name, table in tables.items()}


def _softmax_tables(work: Work, xp: ArrayModule) -> dict[str, Any]:
    kept = work.tiles[0]
    down, across = kept.counts
    line, column = divmod(kept.runs.positions(), across + 1)
    counts = np.bincount(line, minlength=kept.variants * down)
    most, place = int(counts.max()), runs.spread(0 * counts, counts)
    tiles = np.zeros((kept.variants, down, most + 1), _KEPT_TILE.dtype)
    own = *divmod(line, down), place
    tiles["offset"][own] = work.out.tile_offsets(line % down, column)
    tiles["pattern"][own] = kept.pattern.repeat(kept.runs.ends - kept.runs.starts)
    return {"tiles": as_bytes(tiles, xp), "tile_rows": tiles.shape[1], "row_length": most + 1}


def kernels_for(work: Work, dtype: np.dtype, out: np.dtype) -> tuple[Kernel, Kernel]:
    is_aligned = all(held.array_shape[-1] % 4 == 0 for held in (work.a, work.b, work.out))
    switches = {
        "TRANSPOSED": work.transpose_b,
        "A_IS_MASKED": (work.a_kept.pattern > WHOLE).any(),
        "B_IS_MASKED": (work.b_kept.table() != WHOLE).any(),
    }
    product = product_kernel(dtype, out, ALIGNED=is_aligned, **switches)
    return product, softmax_kernel(out, is_aligned)


class _Launches(NamedTuple):
    picks: np.ndarray  # that they were prepared for
    product: Callable[..., None]
    softmax: Callable[..., None] | None
    unread_flags: Array


def product_launch(
    work: Work, picks: Array, kernel: Kernel, launcher: Launcher, xp: ArrayModule
) -> Callable[..., None]:
    tables = work.derived(("product", launcher), partial(_product_tables, work, xp))
    return launcher.prepared(kernel, len(picks) * tables["patches_each"], picks=picks, **tables)


def _launches(
    operands: Operands, wanted: np.dtype, launcher: Launcher, xp: ArrayModule
) -> _Launches:
    work, count, picks = operands.work, len(operands.picks), xp.asarray(operands.picks)
    kernels = kernels_for(work, operands.out.dtype, wanted)
    product = product_launch(work, picks, kernels[0], launcher, xp)
    softmax = None
    if operands.softmax:
        tables = work.derived(("product", launcher), partial(_product_tables, work, xp))
        rows = work.derived(("softmax", launcher), partial(_softmax_tables, work, xp))
        fields = {"picks": picks, "patterns": tables["patterns"], **rows}
        fields |= {"size": tables["out_size"], "stride": tables["out_stride"]}
        softmax = launcher.prepared(kernels[1], count * rows["tile_rows"], **fields)
    return _Launches(operands.picks, product, softmax, xp.empty(count, bool))


def multiply(operands: Operands, launcher: Launcher, xp: ArrayModule) -> np.ndarray:
    """Fill `out` with scale * (a @ b) where it is kept, or with its softmax. Returns `invalid`."""
    picks, dtype = operands.picks, operands.out.dtype
    # Scores that are to be normalised keep the accumulator's precision until then.
    wanted = accumulated_in(dtype) if operands.softmax else dtype
    out = operands.out if wanted == dtype else xp.empty(operands.out.shape, wanted)
    last: list[_Launches] = operands.work.derived((dtype, operands.softmax, launcher), list)
    if not last or not (
        (launches := last[0]).picks is picks or np.array_equal(launches.picks, picks)
    ):
        last[:] = [launches := _launches(operands, wanted, launcher, xp)]
    invalid = launcher.host_flags(len(picks)) if operands.is_checked else launches.unread_flags
    launches.product(a=operands.a, b=operands.b, scale=operands.scale, out=out, invalid=invalid)
    if launches.softmax is not None:
        launches.softmax(scores=out)
    if out is not operands.out:
        operands.out[...] = out
    if not operands.is_checked:
        return np.zeros(0, bool)
    launcher.wait()
    return invalid
