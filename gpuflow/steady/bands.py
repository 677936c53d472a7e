"""A Liouvillian without t as a block tridiagonal matrix, for operators with narrow bands.

A block is a few neighbouring diagonals of ρ, and the central one holds the populations. The blocks
below the centre mirror those above it, and the blocks shrink outwards. So this takes a quarter of
the work that blocks of ρ's rows would.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import sum_of
from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.density.flow import Flow

_ONE_BLOCK = 6  # up to so many levels
_MOST_PAIRS = 2**24


class Pattern(NamedTuple):
    """The Liouvillian's entries between the unknowns, sorted by row and column."""

    rows: np.ndarray
    columns: np.ndarray
    by_column: np.ndarray  # their order by column and row
    # (terms, entries): each is Σ v[first] conj(v[second]), for the operators' entries v, 1 and 0.
    first: np.ndarray
    second: np.ndarray


class Bands:
    def __init__(self, entries: Entries) -> None:
        self._entries, size = entries, entries.size
        links = sparse.csr_array(
            (np.ones(len(entries)), (entries.row, entries.column)), (size,) * 2
        )
        # A product space is often far narrower in another order of its levels.
        orders = np.arange(size), np.argsort(reverse_cuthill_mckee(links))
        self._rank = min(orders, key=self._width)
        self._reach = max(1, self._width(self._rank)) if size > _ONE_BLOCK else 2 * size
        diagonals = np.arange(size)
        counts = np.where(diagonals <= self._reach // 2, 2, 1) * (size - diagonals)
        counts[0] = size
        self.sizes = np.bincount(self._block_of(diagonals), counts).astype(int)
        self.firsts = np.append(0, np.cumsum(self.sizes))  # of each block's unknowns

    def _width(self, rank: np.ndarray) -> int:
        """The most diagonals by which the Liouvillian moves an entry of ρ."""
        entries = self._entries
        moves = rank[entries.row] - rank[entries.column]
        drift, *jumps = (moves[entries.of_operator(k)] for k in range(entries.jumps + 1))
        return int(max([abs(drift).max(), *(np.ptp(x) for x in jumps if len(x))]))

    def _block_of(self, diagonal: np.ndarray) -> np.ndarray:
        beyond = np.maximum(abs(diagonal) - self._reach // 2, 0)
        return np.sign(diagonal) * -(-beyond // self._reach)

    @property
    def products(self) -> float:
        """The complex multiplications of an elimination."""
        if self._entries.products * self._entries.size**2 > _MOST_PAIRS:
            return np.inf
        return 3 * float((self.sizes.astype(float) ** 3).sum())

    @property
    def kept_entries(self) -> int:
        return 3 * int((self.sizes**2).sum())

    @cached_property
    def places(self) -> np.ndarray:
        """In ρ, of each unknown. They go by their blocks, from the centre outwards."""
        block = self._block_of(self._rank[:, None] - self._rank).ravel()
        return np.flatnonzero(block >= 0)[np.argsort(block[block >= 0], kind="stable")]

    @cached_property
    def transposed(self) -> np.ndarray:
        row, column = np.divmod(self.places, self._entries.size)
        return column * self._entries.size + row

    @cached_property
    def _unknowns(self) -> np.ndarray:
        """The reverse of `places`, with -1 below the centre."""
        numbers = np.full(self._entries.size**2, -1)
        numbers[self.places] = np.arange(len(self.places))
        return numbers

    @property
    def mirrored_centre(self) -> np.ndarray:
        """For each unknown of the central block, the transposed one."""
        return self._unknowns[self.transposed[: self.sizes[0]]]

    @cached_property
    def pattern(self) -> Pattern:
        products, count = self._entries.superoperator(with_drift=True), len(self.places)
        target, source = self._unknowns[products.targets], self._unknowns[products.sources]
        kept = np.flatnonzero((target >= 0) & (source >= 0))
        kept = kept[np.argsort((keys := target * count + source)[kept], kind="stable")]
        distinct, starts, entry = np.unique(keys[kept], return_index=True, return_inverse=True)
        term = np.arange(len(kept)) - starts[entry]
        terms = np.full((2, term.max() + 1, len(distinct)), len(self._entries) + 1)
        terms[:, term, entry] = products.first[kept], products.second[kept]
        rows, columns = np.divmod(distinct, count)
        return Pattern(rows, columns, np.argsort(columns, kind="stable"), *terms)

    def values(self, flow: Flow) -> Array:
        """The pattern's entries (points, entries)."""
        xp, own = flow.backend.xp, flow.segments[0].static_values()
        own = xp.concatenate([own, xp.zeros((len(flow), 1)) + xp.asarray([1.0, 0.0])], axis=1)
        terms = zip(*map(xp.asarray, (self.pattern.first, self.pattern.second)), strict=True)
        return sum_of(own[:, first] * own.conj()[:, second] for first, second in terms)

    def block(self, values: Array, rows: int, columns: int, xp: ArrayModule) -> Array:
        """(points, m, m'), between the blocks with these numbers."""
        top, bottom = self.firsts[rows : rows + 2]
        left, right = self.firsts[columns : columns + 2]
        own = np.arange(*np.searchsorted(self.pattern.rows, [top, bottom]))
        own = own[(self.pattern.columns[own] >= left) & (self.pattern.columns[own] < right)]
        places = self.pattern.rows[own] - top, self.pattern.columns[own] - left
        block = xp.zeros((len(values), int(bottom - top), int(right - left)), complex)
        block[:, *map(xp.asarray, places)] = values[:, xp.asarray(own)]
        return block
