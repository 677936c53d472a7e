"""Masks cut into tiles of 16 x 16 entries, by which work is skipped, whatever their blocks."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.kinds import TILE, Edge, Index, Mask, block_counts
from gpuflow.linalg.masks.runs import Runs

NONE, WHOLE = 0, 1  # the first two patterns
GROUP = 4  # rows of tiles that a block of a kernel works on together
_TILES_AT_ONCE = 2**14
_MOST_LISTED = 2**26  # lines, or tiles that are kept in part


class Tiles(NamedTuple):
    """A variant is one index of the leading dimensions, counted in row-major order."""

    shape: tuple[int, int]
    leading: tuple[int, ...]
    runs: Runs  # of kept tiles with one pattern, in order
    pattern: np.ndarray  # of each run
    patterns: np.ndarray  # (patterns, 16): a bit for each entry of a row; none past the edge

    @property
    def counts(self) -> tuple[int, int]:
        return block_counts(self.shape, TILE)

    @property
    def variants(self) -> int:
        return math.prod(self.leading)

    @property
    def kept_count(self) -> int:
        return int((self.runs.ends - self.runs.starts).sum())

    def position(
        self, variant: np.ndarray | int, row: np.ndarray, column: np.ndarray
    ) -> np.ndarray:
        down, across = self.counts
        return np.asarray((np.asarray(variant, np.int64) * down + row) * (across + 1) + column)

    def lookup(self, variant: np.ndarray | int, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The patterns of those tiles. There is none past the matrix's edge."""
        found = self.runs.find(self.position(variant, row, column))
        is_kept = (found >= 0) & (row < self.counts[0]) & (column < self.counts[1])
        return np.where(is_kept, self.pattern[found] if len(self.pattern) else NONE, NONE)

    def columns(self, variant: int, rows: range) -> np.ndarray:
        """Those in which any of these rows keeps a tile."""
        ends = self.position(variant, np.array([rows.start, rows.stop]), np.array(0))
        own = self.runs.chosen(np.arange(*np.searchsorted(self.runs.starts, ends)))
        return np.unique(own.positions() % (self.counts[1] + 1))

    def lines(self, first: int, end: int) -> np.ndarray:
        """Every tile's pattern in these rows, which are counted on through the variants."""
        width = self.counts[1] + 1
        which = np.arange(*np.searchsorted(self.runs.starts, [first * width, end * width]))
        own, table = self.runs.chosen(which), np.zeros((end - first, width), "<i4")
        table.flat[own.positions() - first * width] = self.pattern[which].repeat(
            own.ends - own.starts
        )
        return table[:, :-1]

    def table(self) -> np.ndarray:
        """Every tile's pattern, (variants, rows, columns). Only for a matrix that is held dense."""
        return self.lines(0, self.variants * self.counts[0]).reshape(-1, *self.counts)

    def broadcast(self, leading: tuple[int, ...]) -> "Tiles":
        if leading == self.leading:
            return self
        down, across = self.counts
        _require_few(math.prod(leading) * down, "rows of tiles")
        found, which = runs.broadcast(self.runs, self.leading, leading, down * (across + 1))
        return self._replace(leading=leading, runs=found, pattern=self.pattern[which])

    def at(self, variant: np.ndarray | int, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Whether those entries are kept."""
        pattern = self.lookup(variant, row // TILE, column // TILE)
        return np.asarray(self.patterns[pattern, row % TILE] >> column % TILE & 1 == 1)

    def entries(self, patterns: np.ndarray) -> np.ndarray:
        """The kept entries (16 rows, 16 columns) of a table of patterns (rows, columns)."""
        rows = np.ascontiguousarray(self.patterns[patterns].swapaxes(1, 2))
        bits = np.unpackbits(rows.view(np.uint8), axis=-1, bitorder="little")
        return bits.reshape(len(patterns) * TILE, patterns.shape[1] * TILE).view(bool)

    def in_groups(self, rows: int = GROUP) -> Runs:
        """The runs, each on the line of its group of rows, so that those of a group overlap."""
        down, across = self.counts
        line, first = divmod(self.runs.starts, across + 1)
        group = line // down * math.ceil(down / rows) + line % down // rows
        starts = group * (across + 1) + first
        return Runs(starts, starts + self.runs.ends - self.runs.starts)

    def with_rows(self, order: np.ndarray) -> "Tiles":
        """`order` (variants, rows) lists each variant's rows anew. One past the edge is empty."""
        (down, across), rows = self.counts, order.shape[1]
        line, first = divmod(self.runs.starts, across + 1)
        variant, row = divmod(line, down)
        starts = (variant * rows + order.argsort(axis=1)[variant, row]) * (across + 1) + first
        moved, which = Runs(starts, starts + self.runs.ends - self.runs.starts), starts.argsort()
        shape = rows * TILE, self.shape[1]
        return self._replace(shape=shape, runs=moved.chosen(which), pattern=self.pattern[which])

    def outline(self) -> tuple[Runs, Runs]:
        """With this and `bits`, it serves as a mask itself."""
        return runs.covered([self.runs]), self.runs.chosen(self.pattern == WHOLE)

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        own = tuple(index[len(index) - len(self.leading) :])
        variant = np.ravel_multi_index(own, self.leading, mode="wrap") if own else 0
        return np.asarray(self.patterns[self.lookup(variant, row, column)])

    def transposed(self) -> "Tiles":
        """Only the tiles at which a pattern starts or ends down a column are listed on the way."""
        (down, across), lengths = self.counts, self.runs.ends - self.runs.starts
        # Each pattern gets a table of its own, with an empty line after each variant.
        shape = len(self.patterns), self.variants, down + 1, across + 1
        line, first = divmod(self.runs.starts, across + 1)
        starts = np.ravel_multi_index((self.pattern, *divmod(line, down), first), shape)
        order = starts.argsort()
        own, edges = Runs(starts[order], (starts + lengths)[order]), []
        for shift in (across + 1, -across - 1):
            continued = runs.covered([own, Runs(own.starts + shift, own.ends + shift)], 2)
            found = runs.without(own, continued).positions()
            kind, variant, row, column = np.unravel_index(found, shape)
            places = (variant * across + column) * (down + 1) + row
            edges.append((np.sort(places), kind[places.argsort()].astype(np.int32)))
        (tops, pattern), (bottoms, _) = edges
        bits = np.unpackbits(self.patterns.view(np.uint8), bitorder="little")
        flipped = np.packbits(
            bits.reshape(-1, TILE, TILE).swapaxes(1, 2).ravel(), bitorder="little"
        )
        patterns = flipped.view("<u2").reshape(-1, TILE)
        return Tiles(self.shape[::-1], self.leading, Runs(tops, bottoms + 1), pattern, patterns)

    def kept_blocks(self, side: int) -> Runs:
        """In one table of square blocks, those in which any variant keeps an entry."""
        down, across = self.counts
        line, first = divmod(self.runs.starts, across + 1)
        row, end = line % down, first + self.runs.ends - self.runs.starts
        columns = block_counts(self.shape, side)[1]
        if side % TILE == 0:
            each = side // TILE
            found = runs.along_lines(row // each, first // each, -(-end // each), columns)
            return runs.covered([found])
        # Such blocks cut tiles, so each row of entries is looked at.
        is_whole, rows = self.pattern == WHOLE, row[:, None] * TILE + np.arange(TILE)
        left, right = first[is_whole, None] * TILE // side, -(-end[is_whole, None] * TILE // side)
        found = runs.covered([runs.along_lines(rows[is_whole] // side, left, right, columns)])
        run = np.repeat(np.flatnonzero(~is_whole), (end - first)[~is_whole])
        tiles = runs.spread(first[~is_whole], (end - first)[~is_whole])
        for start in range(0, len(run), _TILES_AT_ONCE):
            some = run[start : start + _TILES_AT_ONCE]
            tile, i, j = np.nonzero(
                self.patterns[self.pattern[some], :, None] >> np.arange(TILE) & 1
            )
            column = (tiles[start + tile] * TILE + j) // side
            blocks = np.unique(rows[some[tile], i] // side * (columns + 1) + column)
            found = runs.covered([found, Runs(blocks, blocks + 1)])
        return found


def leading_of(masks: Sequence[Mask]) -> tuple[int, ...]:
    shapes = [mask.leading for mask in masks]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the masks' leading dimensions {shapes} do not broadcast") from None


def tiled(masks: Sequence[Mask], shape: tuple[int, int]) -> Tiles:
    """What all of the masks keep. Only the tiles on their outlines are looked into."""
    masks, leading, (down, across) = (
        [Edge(shape), *masks],
        leading_of(masks),
        block_counts(shape, TILE),
    )
    _require_few(math.prod(leading) * down, "rows of tiles")
    outlines = [
        [runs.broadcast(x, mask.leading, leading, down * (across + 1))[0] for x in mask.outline()]
        for mask in masks
    ]
    touched, whole = (runs.covered(sets, len(masks)) for sets in zip(*outlines, strict=True))
    doubtful = runs.without(touched, whole)
    _require_few(int((doubtful.ends - doubtful.starts).sum()), "tiles that are kept in part")
    positions = doubtful.positions()
    found = [np.array([[0] * TILE, [2**TILE - 1] * TILE], "<u2")]
    for first in range(0, len(positions), _TILES_AT_ONCE):
        line, column = divmod(positions[first : first + _TILES_AT_ONCE], across + 1)
        *index, row = np.unravel_index(line, (*leading, down))
        found.append(reduce(np.bitwise_and, (x.bits(index, row, column) for x in masks)))
    # The empty pattern sorts first and the whole one last.
    patterns, numbers = np.unique(np.concatenate(found).view("V32").ravel(), return_inverse=True)
    order = np.r_[0, len(patterns) - 1, 1 : len(patterns) - 1]
    pattern = np.concatenate([np.full(len(whole.starts), WHOLE), np.argsort(order)[numbers[2:]]])
    starts = np.concatenate([whole.starts, positions])
    ends = np.concatenate([whole.ends, positions + 1])
    kept = np.flatnonzero(pattern != NONE)
    kept = kept[np.argsort(starts[kept], kind="stable")]
    joined, pattern = _joined(Runs(starts[kept], ends[kept]), pattern[kept].astype(np.int32))
    return Tiles(shape, leading, joined, pattern, patterns[order].view("<u2").reshape(-1, TILE))


def _joined(found: Runs, pattern: np.ndarray) -> tuple[Runs, np.ndarray]:
    """Neighbours with one pattern become one run, so that the same tiles give the same runs."""
    is_first = np.ones(len(pattern), bool)
    is_first[1:] = (found.starts[1:] != found.ends[:-1]) | (pattern[1:] != pattern[:-1])
    return Runs(found.starts[is_first], found.ends[np.roll(is_first, -1)]), pattern[is_first]


def _require_few(count: int, what: str) -> None:
    if count > _MOST_LISTED:
        raise ValueError(f"the masks have {count:,} {what}, over the limit of {_MOST_LISTED:,}")
