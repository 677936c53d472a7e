"""The work list of attention's kernels.

A span is a patch, where a group of rows of tiles crosses a few columns, and how often it recurs
on the next few columns. So a long stretch that a mask keeps whole takes a single one.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuflow.backends.kernels import Struct
from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP, WHOLE, Tiles

_LONG = 2  # a row is, if it keeps more than so many times the tiles of the median one


@cache
def span_struct(group: int) -> Struct:
    return Struct(
        column="int[4]",
        used="int[4]",  # for each column, a bit for each key that any row of the group keeps
        pattern=f"int[{group}][4]",
        repetitions="int",
        takers="int",  # a bit for each four rows of tiles that keep any of it
        has_gaps="int",  # whether a column has both used and unused keys
        padding="int",
    )


class Spans(NamedTuple):
    spans: np.ndarray
    firsts: np.ndarray  # the number of each group's first, and one more for the end
    members: np.ndarray  # (variants, groups × group): the rows of tiles that make up each group

    @property
    def patches(self) -> np.ndarray:
        """How many each group has."""
        return np.diff(np.append(0, self.spans["repetitions"].cumsum())[self.firsts])


def _members(tiles: Tiles, group: int) -> np.ndarray:
    """Groups are of neighbours, unless setting long rows apart saves work. The longest is first.

    A row that keeps every column would make its whole group take them all.
    """
    (down, across), lengths = tiles.counts, tiles.runs.ends - tiles.runs.starts
    kept = np.bincount(tiles.runs.starts // (across + 1), lengths, tiles.variants * down)
    kept = np.pad(kept.reshape(-1, down), ((0, 0), (0, -down % group)))
    is_long = kept > _LONG * np.median(kept[:, :down], axis=1, keepdims=True)
    order = np.broadcast_to(np.arange(kept.shape[1]), kept.shape)

    def columns_taken(order: np.ndarray) -> int:
        taken = runs.covered([tiles.with_rows(order).in_groups(group)])
        return int((taken.ends - taken.starts).sum())

    if is_long.any():
        order = min(order, is_long.argsort(axis=1, kind="stable"), key=columns_taken)
    shape = len(kept), -1, group
    longest = np.take_along_axis(kept, order, axis=1).reshape(shape).max(axis=2, keepdims=True)
    turns = np.argsort(-longest, axis=1, kind="stable")
    return np.take_along_axis(order.reshape(shape), turns, axis=1).reshape(kept.shape)


def spans_of(tiles: Tiles, side: int, group: int = GROUP) -> Spans:
    """For patches of `group` rows and `side` columns of tiles."""
    tiles = tiles.with_rows(members := _members(tiles, group))
    (down, across), grouped = tiles.counts, tiles.in_groups(group)
    groups, edges = math.ceil(down / group), np.unique(np.concatenate(grouped))
    # A stretch is some neighbouring columns in which no row of the group changes its pattern.
    (line, first), length = divmod(edges[:-1], across + 1), np.diff(edges)
    rows = line[:, None] % groups * group + np.arange(group)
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
    spans = np.zeros(len(span_lines) + 1, span_struct(group).dtype)  # the kernel reads ahead
    spans["repetitions"] = np.concatenate([repetitions[long], np.ones(gathered.sum() + 1)])
    spans["column"][: len(long), :side] = first[long, None] + np.arange(side)
    spans["pattern"][: len(long), :, :side] = pattern[long, :, None]
    spans["column"][len(long) + number, place] = single_column
    spans["pattern"][len(long) + number, :, place] = pattern[single]
    keys_of = np.bitwise_or.reduce(tiles.patterns, axis=1)
    spans["used"] = np.bitwise_or.reduce(keys_of[spans["pattern"]], axis=1)
    spans["has_gaps"] = ~np.isin(spans["used"], (0, 2**TILE - 1)).all(axis=1)
    takes = spans["pattern"].reshape(len(spans), group // GROUP, -1).any(axis=2)
    spans["takers"] = takes @ (1 << np.arange(group // GROUP))
    spans[:-1] = spans[np.argsort(span_lines, kind="stable")]
    firsts = np.concatenate([[0], np.bincount(span_lines, minlength=lines).cumsum()])
    return Spans(spans, firsts.astype(np.int32), members.astype(np.int32))
