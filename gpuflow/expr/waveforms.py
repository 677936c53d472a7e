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
        position = x * self.cells
        cell = xp.floor(position + NUDGE * abs(position))
        return _polynomial(self._coefficients(cell, row, xp), position - cell) + 0 * row

    def enclose(self, low: Array, high: Array, row: Array, xp: ArrayModule) -> tuple[Array, Array]:
        """Bounds for x from `low` to `high`. They are close only if that is within one cell."""
        middle, reach = (low + high) * (self.cells / 2), (high - low) * (self.cells / 2)
        cell = xp.floor(middle)
        is_within = abs(middle - cell - 0.5) + reach <= 0.5 + _OVERHANG
        coefficients = self._coefficients(cell, row, xp)
        value = _polynomial(coefficients, middle - cell)
        change = reach * (abs(coefficients) * xp.arange(self.terms)).sum(axis=-1)
        is_within &= xp.isfinite(row)
        least, most = self.bounds
        return xp.where(is_within, value - change, least), xp.where(is_within, value + change, most)

    def has_knot_between(self, low: Array, high: Array, xp: ArrayModule) -> Array:
        return (xp.floor(high * self.cells) >= xp.ceil(low * self.cells)) & (low < high)

    def _coefficients(self, cell: Array, row: Array, xp: ArrayModule) -> Array:
        index = row * self.cells + cell % self.cells
        return self.table(xp)[xp.where(abs(index) < math.inf, index, 0.0).astype(np.int64)]


def _polynomial(coefficients: Array, u: Array) -> Array:
    value = 0 * u
    for power in reversed(range(coefficients.shape[-1])):
        value = value * u + coefficients[..., power]
    return value
