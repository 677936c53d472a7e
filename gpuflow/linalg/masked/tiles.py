"""Masks cut into tiles of 16 x 16 entries, by which work is skipped, whatever their blocks."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuflow.linalg.masked.masks import Mask, block_counts

TILE = 16
NONE, WHOLE = 0, 1  # the first two patterns
_TILES_AT_ONCE = 2**14


class Tiles(NamedTuple):
    shape: tuple[int, int]
    table: np.ndarray  # (..., tile rows, tile columns): each tile's pattern
    patterns: np.ndarray  # (patterns, 16): a bit for each entry of a row; none past the edge

    @property
    def leading(self) -> tuple[int, ...]:
        return self.table.shape[:-2]

    def at(self, index: Sequence[np.ndarray], row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Whether those entries are kept. None past the matrix's edge is."""
        is_inside = (row < self.shape[0]) & (column < self.shape[1])
        pattern = self.table[*index, row * is_inside // TILE, column * is_inside // TILE]
        bit = self.patterns[pattern, row % TILE] >> column % TILE & 1
        kept: np.ndarray = (bit == 1) & is_inside
        return kept

    def entries(self, patterns: np.ndarray) -> np.ndarray:
        """The kept entries (16 rows, 16 columns) of a table of patterns (rows, columns)."""
        rows = np.ascontiguousarray(self.patterns[patterns].swapaxes(1, 2))
        bits = np.unpackbits(rows.view(np.uint8), axis=-1, bitorder="little")
        return bits.reshape(len(patterns) * TILE, patterns.shape[1] * TILE).view(bool)


def tiled(masks: Sequence[Mask], shape: tuple[int, int]) -> Tiles:
    """What all of the masks keep."""
    counts = block_counts(shape, TILE)
    everything = Mask(shape, np.ones(counts, bool), TILE, TILE)
    touched, whole = everything.squares(TILE)
    for mask in masks:
        own = mask.squares(TILE)
        touched, whole = touched & own[0], whole & own[1]
    partial = np.nonzero(touched & ~whole)
    found = [np.array([[0] * TILE, [2**TILE - 1] * TILE], "<u2")]
    for first in range(0, len(partial[0]), _TILES_AT_ONCE):
        *index, row, column = (x[first : first + _TILES_AT_ONCE, None, None] for x in partial)
        place = row * TILE + np.arange(TILE)[:, None], column * TILE + np.arange(TILE)
        kept = reduce(np.logical_and, (x.at(tuple(index), *place) for x in (everything, *masks)))
        found.append(np.packbits(kept, axis=-1, bitorder="little").view("<u2")[..., 0])
    # The empty pattern sorts first and the whole one last.
    patterns, numbers = np.unique(np.concatenate(found).view("V32").ravel(), return_inverse=True)
    order = np.r_[0, len(patterns) - 1, 1 : len(patterns) - 1]
    table = whole.astype(np.int32)
    table[partial] = np.argsort(order)[numbers[2:]]
    return Tiles(shape, table, patterns[order].view("<u2").reshape(-1, TILE))
