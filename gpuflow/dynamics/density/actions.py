"""Ways to form GX + XG† + Σ CXC† for matrices X (points, columns, n, n)."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.density.stages import runge_kutta

Table = Any  # the operators at one time, as an action wants them
GATHER_COST = 12  # of a product with a gathered number, in those of a dense matrix product


class Action(ABC):
    """For one segment. With `is_hermitian`, each X equals its adjoint, which can save half."""

    method: str

    def __init__(self, entries: Entries, backend: Backend) -> None:
        self.entries, self.backend, self.xp = entries, backend, backend.xp

    @classmethod
    def table_entries(cls, entries: Entries) -> int:
        """The complex numbers in one point's table."""
        return len(entries)

    def tables(self, values: Array) -> Iterable[Table]:
        """One for each time, from the entries' values (times, points, entries)."""
        return values

    @abstractmethod
    def apply(self, table: Table, states: Array, is_hermitian: bool) -> Array: ...

    def stepped(
        self, states: Array, tables: Iterator[Table], steps: Iterable[int], is_hermitian: bool
    ) -> Array:
        """After a step for each of `steps`. Each stage has a table, scaled to a step of 1."""
        return runge_kutta(
            lambda x: self.apply(next(tables), x, is_hermitian), states, steps, self.xp
        )

    def drift_norms(self, values: Array) -> Array:
        """About ‖G‖₂ (...), or more, from values (..., entries)."""
        return self.entries.row_sums(values, self.xp).max(axis=-1)


class DenseAction(Action):
    """Σ A_m X B_m† over the pairs (G, 1), (1, G) and (C, C), as two matrix products."""

    method = "dense products"

    def __init__(self, entries: Entries, backend: Backend) -> None:
        super().__init__(entries, backend)
        size, pairs, number = entries.size, entries.jumps + 2, entries.operator
        levels, width = np.arange(size), pairs * size
        # The B† stand side by side. Row i of X B_m† is then row i * pairs + m of the product, if
        # that is read as n columns, and the columns of the A are interleaved to match.
        left = entries.row * width + entries.column * pairs + np.where(number, number + 1, 0)
        right = entries.column * width + (number + 1) * size + entries.row
        ones = levels * (width + pairs) + 1, levels * (width + 1)
        self._places = [
            tuple(map(self.xp.asarray, x)) for x in zip((left, right), ones, strict=True)
        ]

    @classmethod
    def table_entries(cls, entries: Entries) -> int:
        return 2 * (entries.jumps + 2) * entries.size**2

    def tables(self, values: Array) -> Iterable[Table]:
        (times, count, _), size = values.shape, self.entries.size
        sides = self.xp.zeros((2, times, count, self.table_entries(self.entries) // 2), complex)
        for side, own, (places, ones) in zip(
            sides, (values, values.conj()), self._places, strict=True
        ):
            side[..., places], side[..., ones] = own, 1
        return zip(*sides.reshape(2, times, count, 1, size, -1), strict=True)

    def apply(self, table: Table, states: Array, is_hermitian: bool) -> Array:
        count, columns, size, _ = states.shape
        return table[0] @ (states @ table[1]).reshape(count, columns, -1, size)

    def drift_norms(self, values: Array) -> Array:
        """The sum of a full row is up to √n times too large, and that of (G†G)² far less so."""
        xp, bound = self.xp, super().drift_norms(values) + 1e-300
        drift = self.entries.drift(values / bound[..., None], xp)
        square = dagger(drift) @ drift
        return bound * xp.minimum(abs(square @ square).sum(axis=-1).max(axis=-1) ** 0.25, 1.0)


class SparseAction(Action):
    """For the CPU. Σ C ⊗ conj(C) is listed, since it has few entries for each entry of X."""

    method = "sparse products"

    @cached_property
    def _jumps(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """The sum as a sparse matrix, and the places of each entry's two factors."""
        products = self.entries.superoperator(with_drift=False)
        size = self.entries.size**2
        starts = np.searchsorted(products.targets, np.arange(size + 1))
        pattern = np.ones(len(products.sources), complex), products.sources, starts
        return sparse.csr_array(pattern, (size, size)), products.first, products.second

    @cached_property
    def _drift(self) -> Any:
        entries, own = self.entries, self.entries.of_operator(0)
        pattern = (
            np.ones(own.stop, complex),
            entries.column[own],
            entries.starts[: entries.size + 1],
        )
        return sparse.csr_array(pattern, (entries.size, entries.size))

    @staticmethod
    def has_dense_drift(entries: Entries) -> bool:
        in_a_row = entries.of_operator(0).stop / entries.size
        return entries.size <= GATHER_COST * in_a_row

    @classmethod
    def table_entries(cls, entries: Entries) -> int:
        drift = entries.size**2 if cls.has_dense_drift(entries) else len(entries)
        return drift + int(entries.jump_products * entries.size**2)

    def tables(self, values: Array) -> Iterable[Table]:
        drifts = values[..., self.entries.of_operator(0)]
        if self.has_dense_drift(self.entries):
            drifts = self.entries.drift(values, np)
        _, first, second = self._jumps
        jumps = values.take(first, axis=2)
        jumps *= (values.conj() / 2).take(second, axis=2)
        # Each action puts its entries into these, so they may not be shared between threads.
        return zip(drifts, jumps, repeat((copy(self._drift), copy(self._jumps[0]))), strict=False)

    def apply(self, table: Table, states: Array, is_hermitian: bool) -> Array:
        images, (sparse_drift, jumps) = np.empty(states.shape, complex), table[2]
        for point in range(len(states)):
            drift, jumps.data = table[0][point], table[1][point]
            if drift.ndim == 1:
                drift, sparse_drift.data = sparse_drift, drift
            for column in range(states.shape[1]):
                matrix, image = states[point, column], images[point, column]
                # With half the jumps on each side a Hermitian image is exactly so. Otherwise the
                # rest, which starts as rounding, would have their gain and none of the losses.
                jumped = (jumps @ matrix.ravel()).reshape(image.shape)
                left = drift @ matrix
                left += jumped
                right = left if is_hermitian else drift @ dagger(matrix) + dagger(jumped)
                np.conjugate(right.T, out=image)
                image += left
        return images
