"""Functions of period 1 that are a polynomial on each of N equal cells."""

import hashlib
import math
from functools import cached_property
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, ArrayModule

# Relative to x. Without it, rounding would put some x = k/N into the cell before.
NUDGE = 4e-16
_OVERHANG = 1e-6  # of a cell: an interval that ends at a knot may pass it by rounding


class Waveforms:
    """`pieces` (rows, cells, terms) holds each cell's polynomial in 0 ≤ u < 1, lowest power first.

    The ends of the cells are the knots. There the function or a derivative may jump.
    """

    def __init__(self, pieces: np.ndarray) -> None:
        self.pieces = np.ascontiguousarray(pieces, float)
        _, self.cells, self.terms = self.pieces.shape
        self._tables: dict[str, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": {}}

    def __repr__(self) -> str:
        """This goes into the keys of nodes, so it tells all waveforms apart."""
        return f"Waveforms{self.pieces.shape}#{hashlib.sha256(self.pieces.data).hexdigest()}"

    def table(self, xp: ArrayModule) -> Array:
        """The pieces as (rows x cells, terms). They are sent to a device once."""
        if xp.__name__ not in self._tables:
            self._tables[xp.__name__] = xp.asarray(self.pieces.reshape(-1, self.terms))
        return self._tables[xp.__name__]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        first, rest = self.pieces[..., 0], self.pieces[..., 1:]
        low, high = first + rest.clip(max=0).sum(axis=2), first + rest.clip(min=0).sum(axis=2)
        return float(low.min()), float(high.max())

    @cached_property
    def variation(self) -> float:
        """A bound on ∫|dw| over a period, jumps included."""
        jumps = self.pieces.sum(axis=2) - np.roll(self.pieces[..., 0], -1, axis=1)
        return float((abs(self.pieces[..., 1:]).sum(axis=2) + abs(jumps)).sum(axis=1).max())

    def at(self, x: Array, row: Array, xp: ArrayModule) -> Array:
        cell, within = self._located(x, xp)
        return _polynomial(self._coefficients(cell, row, xp), within) + 0 * row

    def _located(self, x: Array, xp: ArrayModule) -> tuple[Array, Array]:
        position = x * self.cells
        cell = xp.floor(position + NUDGE * abs(position))
        return cell, position - cell

    def enclose(
        self, low: Array, high: Array, rows: tuple[Array, Array], xp: ArrayModule
    ) -> tuple[Array, Array]:
        """Bounds for x from `low` to `high`. They are close only if that is within one cell."""
        row = xp.where(rows[0] == rows[1], rows[0], math.nan)
        return self._enclosed(low, high, row, xp.isfinite(row), xp)

    def _enclosed(
        self, low: Array, high: Array, row: Array, is_known: Array | bool, xp: ArrayModule
    ) -> tuple[Array, Array]:
        middle, reach = (low + high) * (self.cells / 2), (high - low) * (self.cells / 2)
        cell = xp.floor(middle)
        is_within = abs(middle - cell - 0.5) + reach <= 0.5 + _OVERHANG
        coefficients = self._coefficients(cell, row, xp)
        value = _polynomial(coefficients, middle - cell)
        change = reach * (abs(coefficients) * xp.arange(self.terms)).sum(axis=-1)
        is_within &= is_known
        least, most = self.bounds
        return xp.where(is_within, value - change, least), xp.where(is_within, value + change, most)

    def has_knot_between(self, low: Array, high: Array, xp: ArrayModule) -> Array:
        return (xp.floor(high * self.cells) >= xp.ceil(low * self.cells)) & (low < high)

    def _coefficients(self, cell: Array, row: Array, xp: ArrayModule) -> Array:
        index = row * self.cells + cell % self.cells
        return self.table(xp)[xp.where(abs(index) < math.inf, index, 0.0).astype(np.int64)]


class PointWaveforms(Waveforms):
    """Each point has pieces of its own, which come as (cells x terms, points) in place of a row."""

    def __init__(self, cells: int, terms: int) -> None:
        super().__init__(np.zeros((0, cells, terms)))
        self.bounds = -math.inf, math.inf

    def at(self, x: Array, row: Array, xp: ArrayModule) -> Array:
        cell, within = self._located(x, xp)
        return _polynomial(self._coefficients(cell, row, xp), within)

    def enclose(
        self, low: Array, high: Array, rows: tuple[Array, Array], xp: ArrayModule
    ) -> tuple[Array, Array]:
        if not rows[0].ndim:  # the bounds over all points are asked for
            return xp.asarray(-math.inf), xp.asarray(math.inf)
        return self._enclosed(low, high, rows[0], True, xp)

    def pulled_back(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """From gradients (count, ..., points) in the values to (cells x terms, count, points)."""
        cell, within = self._located(x, np)
        found = np.zeros((self.cells * self.terms, len(gradients), gradients.shape[-1]))
        first, points = self._first_term(cell, np), np.arange(gradients.shape[-1])
        for power in range(self.terms):
            for k, own in enumerate(gradients):
                np.add.at(found[:, k], (first + power, points), own * within**power)
        return found

    def _first_term(self, cell: Array, xp: ArrayModule) -> Array:
        return xp.where(abs(cell) < math.inf, cell % self.cells, 0.0).astype(np.int64) * self.terms

    def _coefficients(self, cell: Array, row: Array, xp: ArrayModule) -> Array:
        points = xp.arange(row[0].size).reshape(*row.shape[1:], 1)
        places = self._first_term(cell, xp)[..., None] + xp.arange(self.terms)
        return row.reshape(len(row), -1)[places, points]


def _polynomial(coefficients: Array, u: Array) -> Array:
    value = 0 * u
    for power in reversed(range(coefficients.shape[-1])):
        value = value * u + coefficients[..., power]
    return value
