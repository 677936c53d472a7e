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
from gpuflow.dynamics.density.entries import Entries

_ONE_BLOCK = 6  # up to so many levels
_MOST_PAIRS = 2**24


class BlockTerms(NamedTuple):
    """A block's entries are sums of v[first] conj(v[second]), for the values v with 1 and 0."""

    shape: tuple[int, int]
    places: np.ndarray  # (entries,)
    first: np.ndarray  # (terms, entries)
    second: np.ndarray

    def filled(self, values: Array, conjugates: Array, xp: ArrayModule) -> Array:
        block = xp.zeros((len(values), self.shape[0] * self.shape[1]), complex)
        places, first, second = map(xp.asarray, self[1:])
        block[:, places] = (values[:, first] * conjugates[:, second]).sum(axis=1)
        return block.reshape(len(values), *self.shape)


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
    def _layout(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each entry's block and its place in it, and the entries of each block."""
        block = self._block_of(self._rank[:, None] - self._rank).ravel()
        order = np.argsort(np.where(block < 0, len(self.sizes), block), kind="stable")
        members, place = np.split(order, np.cumsum(self.sizes))[:-1], np.zeros_like(block)
        for own in members:
            place[own] = np.arange(len(own))
        return block, place, members

    @property
    def members(self) -> list[np.ndarray]:
        """The flat places in ρ of each block, from the centre outwards."""
        return self._layout[2]

    @property
    def mirrored_centre(self) -> np.ndarray:
        """For each entry of the central block, the place in it of the transposed one."""
        row, column = np.divmod(self.members[0], self._entries.size)
        return self._layout[1][column * self._entries.size + row]

    @cached_property
    def terms(self) -> dict[tuple[int, int], BlockTerms]:
        """By the blocks of their rows and of their columns."""
        block, place, _ = self._layout
        target, source, first, second = self._products()
        is_upper = (block[target] >= 0) & (block[source] >= 0)
        kinds = np.where(is_upper, 2 * block[target] + block[source], -1)
        order, found = np.argsort(kinds, kind="stable"), {}
        for rows in range(len(self.sizes)):
            for columns in range(max(0, rows - 1), min(rows + 2, len(self.sizes))):
                kind, shape = 2 * rows + columns, (int(self.sizes[rows]), int(self.sizes[columns]))
                own = order[slice(*np.searchsorted(kinds, [kind, kind + 1], sorter=order))]
                places = place[target[own]] * shape[1] + place[source[own]]
                found[rows, columns] = self._gathered(shape, places, first[own], second[own])
        return found

    def _products(self) -> np.ndarray:
        """The target, source and two factors of each term of G ⊗ 1, 1 ⊗ conj(G) and C ⊗ conj(C)."""
        entries, size = self._entries, self._entries.size
        # The identity's entries come after the others.
        row, column = (np.append(x, np.arange(size)) for x in (entries.row, entries.column))
        drift, ones = np.divmod(np.arange(entries.of_operator(0).stop * size), size)
        pairs = [(drift, len(entries) + ones), (len(entries) + ones, drift), entries.jump_pairs()]
        first, second = np.concatenate(pairs, axis=1)
        places = (x[first] * size + x[second] for x in (row, column))
        return np.stack([*places, *np.minimum([first, second], len(entries))])

    def _gathered(
        self, shape: tuple[int, int], places: np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> BlockTerms:
        order = np.argsort(places, kind="stable")
        distinct, starts, entry = np.unique(places[order], return_index=True, return_inverse=True)
        term = np.arange(len(order)) - starts[entry]
        factors = np.full((2, term.max(initial=0) + 1, len(distinct)), len(self._entries) + 1)
        factors[:, term, entry] = first[order], second[order]
        return BlockTerms(shape, distinct, *factors)
