"""How a matrix is held: dense, or as some of its square blocks."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.operations import put_rows
from gpuflow.linalg.masks.kinds import TILE, Scattered, block_counts


@dataclass(frozen=True, eq=False)
class Dense:
    shape: tuple[int, int]

    @property
    def array_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def extent(self) -> tuple[int, int]:
        """The rows and columns that have a place."""
        return self.shape

    def held_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        """Their rows and columns."""
        down, across = block_counts(self.shape, TILE)
        return np.arange(down).repeat(across), np.tile(np.arange(across), down)

    def tile_offsets(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Where those tiles start in the array, or -1 for one that is not held."""
        is_inside = (row * TILE < self.shape[0]) & (column * TILE < self.shape[1])
        return np.where(is_inside, (row * self.shape[1] + column) * TILE, -1)

    def gather(self, stack: Array, rows: np.ndarray, columns: np.ndarray, xp: ArrayModule) -> Array:
        """Where some rising rows and columns of tiles cross, as a stack of matrices."""
        for axis, tiles in ((1, rows), (2, columns)):
            parts = [stack[(slice(None),) * axis + (own,)] for own, _ in _runs(tiles)]
            if axis == 2 and len(parts) > 1 and self.shape[1] % TILE == 0:  # the same, but faster
                cut = stack.reshape(*stack.shape[:2], -1, TILE)
                return cut.take(xp.asarray(tiles), axis).reshape(*stack.shape[:2], -1)
            stack = parts[0] if len(parts) == 1 else xp.concatenate(parts, axis)
        return stack

    def scatter(
        self, panel: Array, stack: Array, rows: np.ndarray, columns: np.ndarray, xp: ArrayModule
    ) -> None:
        """The reverse of `gather`."""
        across = _runs(columns)
        for own_rows, panel_rows in _runs(rows):
            for own_columns, panel_columns in across:
                stack[:, own_rows, own_columns] = panel[:, panel_rows, panel_columns]


def _runs(tiles: np.ndarray) -> list[tuple[slice, slice]]:
    """The entries of each run of neighbouring tiles: in the matrix, and side by side."""
    ends = [0, *(np.flatnonzero(np.diff(tiles) > 1) + 1).tolist(), len(tiles)]
    return [
        (slice(TILE * int(tiles[a]), TILE * int(tiles[b - 1] + 1)), slice(TILE * a, TILE * b))
        for a, b in pairwise(ends)
    ]


@dataclass(frozen=True, eq=False)
class Blocked:
    """The methods that take tiles need blocks that are made of whole ones."""

    shape: tuple[int, int]
    block: int
    block_row: np.ndarray
    block_column: np.ndarray

    def __post_init__(self) -> None:
        places = np.stack([self.block_row, self.block_column], axis=1)
        is_inside = ((places >= 0) & (places < block_counts(self.shape, self.block))).all()
        if not is_inside or len(np.unique(places, axis=0)) < len(places):
            raise ValueError(
                "block_row and block_column must name different blocks of a "
                f"{self.shape[0]} x {self.shape[1]} matrix"
            )

    @property
    def array_shape(self) -> tuple[int, ...]:
        return len(self.block_row), self.block, self.block

    @property
    def extent(self) -> tuple[int, int]:
        down, across = block_counts(self.shape, self.block)
        return down * self.block, across * self.block

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The blocks' rising keys and their slots, each with a last that stands for no block."""
        keys = self._key(self.block_row, self.block_column)
        order = np.argsort(keys)
        return np.append(keys[order], np.iinfo(np.int64).max), np.append(order, -1)

    @staticmethod
    def _key(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return np.asarray(row, np.int64) * 2**31 + np.asarray(column, np.int64)

    def mask(self) -> Scattered:
        row, column = (np.asarray(x, np.int64) for x in (self.block_row, self.block_column))
        return Scattered.at(self.shape, self.block, row, column)

    def _places(self, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
        """Each tile's slot, or -1, and its row and column of tiles in that block."""
        (row, down), (column, across) = (divmod(x, self.block // TILE) for x in (rows, columns))
        (keys, slots), wanted = self._sorted, self._key(row, column)
        found = np.searchsorted(keys, wanted)
        slot = np.where(keys[found] == wanted, slots[found], -1)
        return list(np.broadcast_arrays(slot, down, across))

    def _tiles(self, stack: Array) -> Array:
        each = self.block // TILE
        return stack.reshape(*stack.shape[:2], each, TILE, each, TILE).swapaxes(3, 4)

    def held_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        each = self.block // TILE
        down, across = np.indices((each, each)).reshape(2, -1)
        row, column = self.block_row[:, None] * each, self.block_column[:, None] * each
        return (row + down).ravel(), (column + across).ravel()

    def tile_offsets(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        slot, down, across = self._places(row, column)
        first_row = slot * self.block + down * TILE
        return np.where(slot < 0, -1, first_row * self.block + across * TILE)

    def gather(self, stack: Array, rows: np.ndarray, columns: np.ndarray, xp: ArrayModule) -> Array:
        """Gather tiles as `Dense.gather` does. Those that are not held come out as rubbish."""
        tiles = self._tiles(stack)[:, *map(xp.asarray, self._places(*np.ix_(rows, columns)))]
        panel = tiles.swapaxes(2, 3).reshape(len(stack), len(rows) * TILE, len(columns) * TILE)
        return cropped(panel, rows, columns, self.shape)

    def scatter(
        self, panel: Array, stack: Array, rows: np.ndarray, columns: np.ndarray, xp: ArrayModule
    ) -> None:
        tiles, places = _squares(panel, TILE, xp), self._places(*np.ix_(rows, columns))
        if not (is_held := places[0] >= 0).all():
            tiles = tiles[:, *map(xp.asarray, np.nonzero(is_held))]
            places = [x[is_held] for x in places]
        put_rows(self._tiles(stack), (slice(None), *map(xp.asarray, places)), tiles, xp)

    def expanded(self, stack: Array, xp: ArrayModule) -> Array:
        """From (..., blocks, block, block) to (..., rows, columns)."""
        leading, (down, across) = stack.shape[:-3], block_counts(self.shape, self.block)
        dense = xp.zeros((*leading, down, self.block, across, self.block), stack.dtype)
        places = xp.asarray(self.block_row), xp.asarray(self.block_column)
        dense.swapaxes(-3, -2)[..., *places, :, :] = stack
        return dense.reshape(*leading, *self.extent)[..., : self.shape[0], : self.shape[1]]

    def compressed(self, dense: Array, xp: ArrayModule) -> Array:
        places = xp.asarray(self.block_row), xp.asarray(self.block_column)
        return _squares(dense, self.block, xp)[:, *places]


def cropped(panel: Array, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Array:
    """Without what lies past the matrix's edge."""
    return panel[..., : entry_count(rows, shape[0]), : entry_count(columns, shape[1])]


def entry_count(tiles: np.ndarray, size: int) -> int:
    """In some rising tiles of a dimension of that size."""
    return len(tiles) and (len(tiles) - 1) * TILE + min(TILE, size - TILE * int(tiles[-1]))


def _squares(stack: Array, side: int, xp: ArrayModule) -> Array:
    """Cut a stack into (count, down, across, side, side), padded with zeros."""
    count, rows, columns = stack.shape
    if rows % side or columns % side:
        stack = xp.pad(stack, ((0, 0), (0, -rows % side), (0, -columns % side)))
    down, across = block_counts((rows, columns), side)
    return stack.reshape(count, down, side, across, side).swapaxes(2, 3)


Storage = Dense | Blocked
