"""Attention by the package's CUDA kernel.

A span is a patch, where a group of rows of tiles crosses a few columns, and how often it recurs
on the next few columns. So a long stretch that a mask keeps whole takes a single one.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import WARP, Kernel, Launcher, Struct
from gpuflow.linalg.attending.problem import BFLOAT16, PICK, AttentionOperands, AttentionProblem
from gpuflow.linalg.masked.patches import LEAST_CAPABILITY, TILE_MACROS, as_bytes
from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP, WHOLE, Tiles

LARGEST_HEAD = 256
# By an entry's bytes: the most columns in a patch. With more, a thread runs out of registers.
_WIDEST = {2: 4, 4: 2, 8: 2}
_CHUNK_BYTES = 16
_SPAN = Struct(
    column="int[4]",
    used="int[4]",  # for each column, a bit for each key that any row of the group keeps
    pattern=f"int[{GROUP}][4]",
    repetitions="int",
    padding="int[3]",
)
_ARGUMENTS = Struct(
    **dict.fromkeys(("rows", "columns", "groups"), "int"),
    **dict.fromkeys(("bias_size", "bias_row_stride", "bias_column_stride"), "long long"),
    **dict.fromkeys(("q", "k", "v"), "const Entry*"),
    scale="double",
    bias="const Sum*",
    slopes="const double*",
    picks="const Pick*",
    spans="const Span*",
    first_spans="const int*",  # of each group of each variant, and one more for the end
    patterns="const Pattern*",
    out="Entry*",
    invalid="bool*",
)


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


@lru_cache(64)
def kernel_for(
    dtype: np.dtype,
    key_size: int,
    value_size: int,
    shared_limit: int,
    has_bias: bool,
    has_alibi: bool,
) -> Kernel | None:
    """None if the heads are too large."""
    per_chunk = _CHUNK_BYTES // dtype.itemsize
    key_chunks, width = _rounded_up(key_size, TILE) // per_chunk, _rounded_up(value_size, TILE)
    value_chunks, spare = width // per_chunk, int(dtype.itemsize == 2)
    # Wide rows must start in different quarters of the banks, unless their chunks are permuted.
    stride = value_chunks + (spare or 2 * (value_chunks % 8 == 4))

    def shared_bytes(side: int, stages: int) -> int:
        chunks = (GROUP + side * stages) * (key_chunks + spare) + side * stages * stride
        return TILE * _CHUNK_BYTES * chunks

    # A second block on the multiprocessor is worth more than a wider patch.
    shapes = [(side, 2) for side in (4, 2, 1) if side <= _WIDEST[dtype.itemsize]] + [(1, 1)]
    fitting = [x for share in (2, 1) for x in shapes if share * shared_bytes(*x) <= shared_limit]
    if not fitting or max(key_size, value_size) > LARGEST_HEAD:
        return None
    side, stages = fitting[0]
    sum_registers = width // 2 * (2 if dtype.itemsize == 8 else 1)
    macros = {
        **TILE_MACROS,
        "BITS": 8 * dtype.itemsize,
        "BFLOAT": dtype == BFLOAT16,
        "ALIGNED": key_size % per_chunk == value_size % per_chunk == 0,
        "GROUP": GROUP,
        "SIDE": side,
        "STAGES": stages,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEY_CHUNKS": key_chunks,
        "VALUE_CHUNKS": value_chunks,
        "VALUE_STRIDE": stride,
        "WIDE": math.gcd(per_chunk, width // 8),
        "HAS_BIAS": has_bias,
        "HAS_ALIBI": has_alibi,
        "BLOCKS": min(_blocks(dtype, sum_registers), shared_limit // shared_bytes(side, stages)),
        "PICK": PICK,
        "SPAN": _SPAN,
        "ARGUMENTS": _ARGUMENTS,
    }
    return Kernel(Path(__file__).with_name("attention.cu"), macros, GROUP * WARP, GROUP * WARP)


def _blocks(dtype: np.dtype, sum_registers: int) -> int:
    """As many as leave a thread its registers, of a multiprocessor's 65,536."""
    others = {2: 96, 4: 128, 8: 192}[dtype.itemsize]
    return max(1, 65536 // (GROUP * WARP * (sum_registers + others)))


def suitable_kernel(
    problem: AttentionProblem,
    dtype: np.dtype,
    launcher: Launcher | None,
    has_bias: bool,
    has_alibi: bool,
) -> Kernel | None:
    if launcher is None or launcher.capability < LEAST_CAPABILITY:
        return None
    sizes = problem.key_size, problem.value_size, launcher.shared_limit
    return kernel_for(dtype, *sizes, has_bias, has_alibi)


def spans_of(tiles: Tiles, side: int) -> tuple[np.ndarray, np.ndarray]:
    """With the number of each group's first."""
    (down, across), grouped = tiles.counts, tiles.in_groups()
    groups, edges = math.ceil(down / GROUP), np.unique(np.concatenate(grouped))
    # A stretch is some neighbouring columns in which no row of the group changes its pattern.
    (line, first), length = divmod(edges[:-1], across + 1), np.diff(edges)
    rows = line[:, None] % groups * GROUP + np.arange(GROUP)
    pattern = tiles.lookup(line[:, None] // groups, rows, first[:, None])
    repetitions, left_over = divmod(length * pattern.any(axis=1), side)
    long = np.flatnonzero(repetitions)
    # What is left over is gathered, with the whole columns first, since whole patches are faster.
    order = np.argsort(2 * line + (pattern != WHOLE).any(axis=1), kind="stable")
    single = order.repeat(left_over[order])
    single_column = runs.spread((first + side * repetitions)[order], left_over[order])
    lines = tiles.variants * groups
    singles = np.bincount(line[single], minlength=lines)
    gathered = -(-singles // side)
    number, place = divmod(runs.spread((gathered.cumsum() - gathered) * side, singles), side)
    span_lines = np.concatenate([line[long], np.arange(lines).repeat(gathered)])
    spans = np.zeros(len(span_lines) + 1, _SPAN.dtype)  # the kernel reads ahead
    spans["repetitions"] = np.concatenate([repetitions[long], np.ones(gathered.sum() + 1)])
    spans["column"][: len(long), :side] = first[long, None] + np.arange(side)
    spans["pattern"][: len(long), :, :side] = pattern[long, :, None]
    spans["column"][len(long) + number, place] = single_column
    spans["pattern"][len(long) + number, :, place] = pattern[single]
    keys_of = np.bitwise_or.reduce(tiles.patterns, axis=1)
    spans["used"] = np.bitwise_or.reduce(keys_of[spans["pattern"]], axis=1)
    spans[:-1] = spans[np.argsort(span_lines, kind="stable")]
    firsts = np.concatenate([[0], np.bincount(span_lines, minlength=lines).cumsum()])
    return spans, firsts.astype(np.int32)


def _tables(tiles: Tiles, side: int, xp: ArrayModule) -> dict[str, Any]:
    arrays = zip(
        ("spans", "first_spans", "patterns"), (*spans_of(tiles, side), tiles.patterns), strict=True
    )
    sizes = {"rows": tiles.shape[0], "columns": tiles.shape[1]}
    sizes["groups"] = math.ceil(tiles.counts[0] / GROUP)
    return sizes | {name: as_bytes(x, xp) for name, x in arrays}


class _Launch(NamedTuple):
    kernel: Kernel
    picks: np.ndarray
    start: Callable[..., None]


def launch_for(
    problem: AttentionProblem,
    picks: np.ndarray,
    kernel: Kernel,
    launcher: Launcher,
    xp: ArrayModule,
) -> _Launch:
    side = kernel.macros["SIDE"]
    last: list[_Launch] = problem.derived(launcher, list)
    for launch in last:
        if launch.kernel is kernel and (
            launch.picks is picks or np.array_equal(launch.picks, picks)
        ):
            return launch
    tables = problem.derived((side, launcher), partial(_tables, problem.tiles, side, xp))
    start = launcher.prepared(
        kernel, len(picks) * tables["groups"], picks=as_bytes(picks, xp), **tables
    )
    last[:] = [launch := _Launch(kernel, picks, start)]
    return launch


def attend(
    operands: AttentionOperands, out: Array, kernel: Kernel, launcher: Launcher, xp: ArrayModule
) -> np.ndarray:
    """Fill `out`. Returns which matrices met NaN or Inf."""
    fields = {
        "q": operands.q,
        "k": operands.k,
        "v": operands.v,
        "scale": operands.scale,
        "out": out,
    }
    if operands.bias is not None:
        _, rows, columns = operands.bias.shape
        fields |= {"bias": operands.bias, "bias_size": rows * columns}
        fields |= {"bias_row_stride": columns * (rows > 1), "bias_column_stride": int(columns > 1)}
    if operands.slopes is not None:
        fields["slopes"] = xp.asarray(operands.slopes)
    invalid = launcher.host_flags(len(out))
    launch_for(operands.problem, operands.picks, kernel, launcher, xp).start(
        invalid=invalid, **fields
    )
    launcher.wait()
    return invalid
