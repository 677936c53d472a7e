"""The kinds of mask. Each outlines its tiles cheaply, and gives the entries of any one exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.runs import Runs

TILE = 16
_IN_TILE = np.arange(TILE)
Index = Sequence[np.ndarray]  # along the leading dimensions of all the masks together


class Mask(Protocol):
    @property
    def leading(self) -> tuple[int, ...]: ...

    def outline(self) -> tuple[Runs, Runs]:
        """Tiles that include all with a kept entry, and some of those that are kept whole."""

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """For these tiles (tiles, 16): a bit for each kept entry of each row.

        Past the matrix's edge they may be anything.
        """


def block_counts(shape: tuple[int, int], side: int) -> tuple[int, int]:
    return math.ceil(shape[0] / side), math.ceil(shape[1] / side)


def _own(index: Index, leading: tuple[int, ...], new_axes: int) -> list[np.ndarray]:
    pairs = zip(index[len(index) - len(leading) :], leading, strict=True)
    return [(i % size).reshape(-1, *[1] * new_axes) for i, size in pairs]


def _entries(tiles: np.ndarray, size: int) -> np.ndarray:
    """(tiles, 16). The last entry stands in for those past it."""
    return np.asarray(np.minimum(tiles[:, None] * TILE + _IN_TILE, size - 1))


def _packed(kept: np.ndarray) -> np.ndarray:
    return np.packbits(kept, axis=-1, bitorder="little").view("<u2")[..., 0]


@dataclass(frozen=True, eq=False)
class Intervals:
    """Each row keeps the columns from `first` up to `end`. Neither falls from row to row."""

    shape: tuple[int, int]
    first: np.ndarray  # (..., rows), or (..., 1) if all rows are alike
    end: np.ndarray

    @property
    def leading(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.first.shape, self.end.shape)[:-1]

    def _bounds(self) -> list[np.ndarray]:
        return [np.broadcast_to(x, (*self.leading, self.shape[0])) for x in (self.first, self.end)]

    def outline(self) -> tuple[Runs, Runs]:
        (first, end), (down, across) = self._bounds(), block_counts(self.shape, TILE)
        top, bottom = _entries(np.arange(down), self.shape[0])[:, [0, -1]].T
        lines = np.arange(math.prod(self.leading) * down).reshape(*self.leading, down)
        outer = first[..., top] // TILE, -(-end[..., bottom] // TILE)
        inner = -(-first[..., bottom] // TILE), end[..., top] // TILE
        return runs.along_lines(lines, *outer, across), runs.along_lines(lines, *inner, across)

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        place = *_own(index, self.leading, 1), _entries(row, self.shape[0])
        first, end = ((x[place] - column[:, None] * TILE).clip(0, TILE) for x in self._bounds())
        return np.asarray(((1 << end) - 1) >> first << first, "<u2")


@dataclass(frozen=True, eq=False)
class Edge:
    """It keeps every entry that the matrix has."""

    shape: tuple[int, int]
    leading: tuple[int, ...] = ()

    def outline(self) -> tuple[Runs, Runs]:
        (down, across), zero = block_counts(self.shape, TILE), np.array(0)
        whole = np.arange(self.shape[0] // TILE), zero, np.array(self.shape[1] // TILE)
        touched = np.arange(down), zero, np.array(across)
        return runs.along_lines(*touched, across), runs.along_lines(*whole, across)

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        width = np.minimum(TILE, self.shape[1] - column * TILE)
        is_inside = row[:, None] * TILE + _IN_TILE < self.shape[0]
        return np.asarray(is_inside * ((1 << width[:, None]) - 1), "<u2")


@dataclass(frozen=True, eq=False)
class Cells:
    """A Boolean array, each of whose cells stands for a square of entries."""

    shape: tuple[int, int]
    cells: np.ndarray  # (..., rows, columns); either may be 1 for all
    unit: int

    @property
    def leading(self) -> tuple[int, ...]:
        return self.cells.shape[:-2]

    def outline(self) -> tuple[Runs, Runs]:
        touched = whole = self.cells
        for axis, size in zip((-1, -2), self.shape[::-1], strict=True):
            if self.cells.shape[axis] > 1 and self.unit != TILE:
                first, last = _entries(np.arange(math.ceil(size / TILE)), size)[:, [0, -1]].T
                touched = _over_cells(np.logical_or, touched, first, last, self.unit, axis)
                whole = _over_cells(np.logical_and, whole, first, last, self.unit, axis)
        shape = self.leading + block_counts(self.shape, TILE)
        return _runs_of(touched, shape), _runs_of(whole, shape)

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        cells = np.broadcast_to(self.cells, self.leading + block_counts(self.shape, self.unit))
        rows, columns = _entries(row, self.shape[0]), _entries(column, self.shape[1])
        place = rows[:, :, None] // self.unit, columns[:, None, :] // self.unit
        return _packed(cells[*_own(index, self.leading, 2), *place])


def _over_cells(
    join: np.ufunc, cells: np.ndarray, first: np.ndarray, last: np.ndarray, unit: int, axis: int
) -> np.ndarray:
    """For each tile along an axis, join the cells that hold its entries from first to last."""
    found = cells.take(first // unit, axis)
    for step in range(1, int((last // unit - first // unit).max()) + 1):
        join(found, cells.take(np.minimum(first // unit + step, last // unit), axis), out=found)
    return np.asarray(found)


def _runs_of(table: np.ndarray, shape: tuple[int, ...]) -> Runs:
    """A padding mask has one row for all, which is not repeated before it is made into runs."""
    own = *shape[:-2], table.shape[-2]
    found = runs.of_table(np.broadcast_to(table, (*own, shape[-1])))
    return runs.broadcast(found, own, shape[:-1], shape[-1] + 1)[0]


@dataclass(frozen=True, eq=False)
class Scattered:
    """Runs of square blocks, where an array of them would be nearly empty."""

    shape: tuple[int, int]
    block: int
    kept: Runs  # in order, in the table of blocks
    leading: tuple[int, ...] = ()

    @classmethod
    def at(
        cls, shape: tuple[int, int], block: int, row: np.ndarray, column: np.ndarray
    ) -> "Scattered":
        singles = runs.along_lines(row, column, column + 1, block_counts(shape, block)[1])
        return cls(shape, block, runs.covered([singles]))

    def outline(self) -> tuple[Runs, Runs]:
        row, first = divmod(self.kept.starts, block_counts(self.shape, self.block)[1] + 1)
        end = first + self.kept.ends - self.kept.starts
        top, bottom, left, right = (x * self.block for x in (row, row + 1, first, end))
        outer = top // TILE, -(-bottom // TILE), left // TILE, -(-right // TILE)
        inner = -(-top // TILE), bottom // TILE, -(-left // TILE), right // TILE
        return self._rectangles(*outer), self._rectangles(*inner)

    def _rectangles(
        self, top: np.ndarray, bottom: np.ndarray, left: np.ndarray, right: np.ndarray
    ) -> Runs:
        down, across = block_counts(self.shape, TILE)
        heights = (np.minimum(bottom, down) - top).clip(0)
        lines = runs.spread(top, heights)
        found = runs.along_lines(lines, left.repeat(heights), right.repeat(heights), across)
        return runs.covered([found])

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        rows, columns = _entries(row, self.shape[0]), _entries(column, self.shape[1])
        width = block_counts(self.shape, self.block)[1] + 1
        positions = rows[:, :, None] // self.block * width + columns[:, None, :] // self.block
        return _packed(self.kept.find(positions) >= 0)


@dataclass(frozen=True, eq=False)
class Segments:
    """It keeps the entries whose row and column have the same number."""

    shape: tuple[int, int]
    of_rows: np.ndarray  # (..., rows)
    of_columns: np.ndarray  # (..., columns)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.of_rows.shape[:-1]

    def outline(self) -> tuple[Runs, Runs]:
        # A kind is a number within one matrix of the stack.
        numbers = np.concatenate([self.of_rows, self.of_columns], axis=-1)
        ranks = np.unique(numbers, return_inverse=True)[1].reshape(-1, numbers.shape[-1])
        kinds = ranks + np.arange(len(ranks))[:, None] * (ranks.max() + 1)
        rows, columns = (
            side[:, _entries(np.arange(math.ceil(size / TILE)), size)]
            for side, size in zip(np.split(kinds, self.shape[:1], axis=1), self.shape, strict=True)
        )
        return _crossings(rows, columns, are_pure=False), _crossings(rows, columns, are_pure=True)

    def bits(self, index: Index, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        own = _own(index, self.leading, 1)
        rows = self.of_rows[*own, _entries(row, self.shape[0])]
        columns = self.of_columns[*own, _entries(column, self.shape[1])]
        return _packed(rows[:, :, None] == columns[:, None, :])


def _crossings(rows: np.ndarray, columns: np.ndarray, are_pure: bool) -> Runs:
    """Where a row of tiles meets the columns that share a kind with it, or hold only that one.

    The arrays are (matrices, tiles, 16).
    """

    def holders(kinds: np.ndarray) -> np.ndarray:
        """Sorted positions in a table with a line for each kind and a column for each tile."""
        positions = kinds * (kinds.shape[1] + 1) + np.arange(kinds.shape[1])[:, None]
        return np.unique(positions[np.ptp(kinds, axis=2) == 0] if are_pure else positions)

    down, across = rows.shape[1], columns.shape[1]
    stretches = runs.covered([Runs(found := holders(columns), found + 1)])
    kind, row = divmod(holders(rows), down + 1)
    first, end = (np.searchsorted(stretches.starts, x * (across + 1)) for x in (kind, kind + 1))
    matrix = np.searchsorted(np.minimum(rows.min((1, 2)), columns.min((1, 2))), kind, "right") - 1
    shift = np.repeat((matrix * down + row - kind) * (across + 1), end - first)
    starts, ends = stretches.chosen(runs.spread(first, end - first))
    return runs.covered([Runs(starts + shift, ends + shift)])
