"""Launching any of attention's kernels over a problem's spans."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import ArrayModule
from gpuflow.backends.kernels import Kernel, Launcher, Struct, address_or_number
from gpuflow.linalg.attending.problem import AttentionProblem
from gpuflow.linalg.attending.spans import Spans, spans_of
from gpuflow.linalg.masked.patches import as_bytes
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import Tiles

_CACHED_BYTES = 2**25  # of the keys and values of matrices that are worked on together
_UNEVEN = 1.5  # the most patches of a group, over their mean

ARGUMENTS = Struct(
    **dict.fromkeys(("rows", "columns", "padded_rows", "groups", "band"), "int"),
    **dict.fromkeys(("bias_size", "bias_row_stride", "bias_column_stride"), "long long"),
    **dict.fromkeys(("q", "k", "v", "gradient"), "const Entry*"),
    scale="double",
    bias="const Sum*",
    slopes="const double*",
    picks="const Pick*",
    spans="const Span*",
    first_spans="const int*",  # of each group of each variant, and one more for the end
    members="const int*",  # of each of those groups, its rows of tiles
    patterns="const Pattern*",
    **dict.fromkeys(("out", "q_gradient", "k_gradient", "v_gradient"), "Entry*"),
    statistics="Sum*",  # (matrices, 2, padded rows), in the kernel's own terms; or null
    deltas="Sum*",  # (matrices, padded rows)
    bias_gradient="Sum*",  # this and the next are added to, or are null
    slopes_gradient="double*",
    invalid="bool*",  # or null
)


class Pass(IntEnum):
    CHECKED = 0
    FOR_TRAINING = 1  # it keeps each row's statistics, and flags nothing
    BY_QUERIES = 2
    BY_KEYS = 3


def _tiles(problem: AttentionProblem, which: Pass) -> Tiles:
    is_transposed = which == Pass.BY_KEYS
    return (
        problem.derived("transposed", problem.tiles.transposed) if is_transposed else problem.tiles
    )


def spans_for(problem: AttentionProblem, which: Pass, side: int, group: int) -> Spans:
    key = "spans", which == Pass.BY_KEYS, side, group
    return problem.derived(key, lambda: spans_of(_tiles(problem, which), side, group))


def _tables(
    problem: AttentionProblem,
    which: Pass,
    side: int,
    group: int,
    launcher: Launcher,
    xp: ArrayModule,
) -> dict[str, Any]:
    tiles, spans = _tiles(problem, which), spans_for(problem, which, side, group)
    is_uneven = spans.patches.max() > _UNEVEN * spans.patches.mean()
    streamed_bytes = 2 * tiles.shape[1] * (problem.key_size + problem.value_size)
    arrays = {"spans": spans.spans, "first_spans": spans.firsts, "patterns": tiles.patterns}
    arrays["members"] = spans.members
    return {name: as_bytes(x, xp) for name, x in arrays.items()} | {
        "rows": problem.rows,
        "columns": problem.columns,
        "padded_rows": problem.padded_rows,
        "groups": math.ceil(tiles.counts[0] / group),
        "band": max(1, _CACHED_BYTES // streamed_bytes) if is_uneven else 1,
    }


class _Launch(NamedTuple):
    kernel: Kernel
    picks: np.ndarray
    start: Callable[..., None]


def launch_for(
    problem: AttentionProblem,
    picks: np.ndarray,
    which: Pass,
    kernel: Kernel,
    launcher: Launcher,
    xp: ArrayModule,
) -> Callable[..., None]:
    """What it returns takes the stacks, the scale and the results."""
    last: list[_Launch] = problem.derived((launcher, which), list)
    for launch in last:
        if launch.kernel is kernel and (
            launch.picks is picks or np.array_equal(launch.picks, picks)
        ):
            return launch.start
    shape = kernel.macros["SIDE"], kernel.macros["GROUP"]
    make = partial(_tables, problem, which, *shape, launcher, xp)
    tables = problem.derived((launcher, which == Pass.BY_KEYS, *shape), make)
    tables = tables | {"picks": as_bytes(picks, xp), "band": min(tables["band"], len(picks))}
    start = launcher.prepared(kernel, len(picks) * tables["groups"], **tables)
    launcher.wait()  # a later call may use the tables on another stream
    if kernel.architecture:
        counts = [int(picks[name].max()) + 1 for name in "qkv"] + [len(picks)]
        lengths = problem.rows, problem.columns, problem.columns, problem.rows
        shapes = tuple((*x, problem.key_size) for x in zip(counts, lengths, strict=True))
        start = partial(_with_tensor_maps, start, launcher, shapes)
    last[:] = [_Launch(kernel, picks, start)]
    return start


def _with_tensor_maps(
    start: Callable[..., None], launcher: Launcher, shapes: tuple[Any, ...], /, **fields: Any
) -> None:
    # Going forward there is no gradient, and its map is not used.
    stacks = fields["q"], fields["k"], fields["v"], fields.get("gradient", fields["q"])
    start(launcher.tensor_maps(tuple(map(address_or_number, stacks)), shapes, TILE), **fields)
