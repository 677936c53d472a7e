"""A sector of a lattice, built from its symmetries with nothing of the whole space's size.

Each state of the sector is the projection of a *representative*: the product state that has the
right charges, and the lowest number among those to which the group's maps take it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.operators.hops import Hops
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import (
    Action,
    FixedMatrix,
    WrittenOut,
    require_writable,
    sparse_product,
)
from gpuflow.operators.symmetries import DIGITS, Charge, Monomial, group_of, trace_within

_MOST_PARTIAL_SUMS = 20_000
_AT_ONCE = 2**22  # product states


class SectorBasis(FixedMatrix):
    """The orthonormal columns E (states of the whole space, states of the sector)."""

    def __init__(
        self,
        generators: Sequence[tuple[Monomial, complex]],
        group: Sequence[tuple[Monomial, complex]],
        charges: Sequence[Charge],
        size: int,
    ) -> None:
        self.generators, self.group, self.charges = generators, group, charges
        self.sites, self.levels = group[0][0].levels.shape
        super().__init__((self.levels**self.sites, size))
        self._representatives: dict[Backend, tuple[Array, Array]] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: x for name, x in super().__getstate__().items() if name != "entries"}
        return kept | {"_representatives": {}}

    @classmethod
    def of(cls, symmetries: Sequence[tuple[FixedMatrix, complex]]) -> "SectorBasis | None":
        """None unless the symmetries are charges and maps of the same sites. It may be empty."""
        charges, generators = [], []
        for matrix, value in symmetries:
            if (charge := Charge.of(matrix, value)) is not None:
                charges.append(charge)
            elif (found := Monomial.of(matrix)) is not None:
                generators.append((found[0], value / found[1]))
            else:
                return None
        shapes = {x.table.shape for x in charges} | {x.levels.shape for x, _ in generators}
        if len(shapes) > 1 or not all(x.is_kept_by(g) for x in charges for g, _ in generators):
            return None
        ((sites, levels),) = shapes
        identity = Monomial.moving(range(sites), levels)
        if levels < 2 or (group := group_of(generators, identity)) is None:
            return None
        # The sector's size is the trace of its projector, which is the mean of the group.
        table, size = _table(charges, sites, levels), 0j
        for element, value in group:
            if (trace := trace_within(element, table, _MOST_PARTIAL_SUMS)) is None:
                return None
            size += trace / value / len(group)
        exact = {element.key: value for element, value in group}
        generators = [(element, exact.get(element.key, value)) for element, value in generators]
        return cls(generators, group or [(identity, 1)], charges, round(size.real))

    @property
    def is_real(self) -> bool:
        return all(
            abs((x.phases * value).imag).max() + abs(value.imag) < 1e-14 for x, value in self.group
        )

    def representatives(self, backend: Backend) -> tuple[Array, Array]:
        """Their rising numbers (size,), and the norms of their projections."""
        if backend not in self._representatives:
            xp, kept = backend.xp, []
            for states in self._with_the_charges(backend):
                for element, _ in self.group[1:]:
                    states = states[element.images(states, xp) >= states]
                weights = xp.ones(len(states), complex)
                for element, value in self.group[1:]:
                    same = xp.flatnonzero(element.images(states, xp) == states)
                    weights[same] += element.phases_at(states[same], xp) / value
                rows = xp.flatnonzero(weights.real > 0.5)
                kept.append((states[rows], xp.sqrt(weights.real[rows] / len(self.group))))
            numbers, norms = map(xp.concatenate, zip(*kept, strict=True))
            assert len(numbers) == self.shape[1]
            self._representatives[backend] = numbers, norms
        return self._representatives[backend]

    def _with_the_charges(self, backend: Backend) -> Iterator[Array]:
        """The rising numbers of those product states, a part at a time. No dead end is entered."""
        xp, table = backend.xp, _table(self.charges, self.sites, self.levels)
        # Backwards: the sums of the sites from each one on, and how a level leads between them.
        sums = np.zeros((1, table.shape[2]))
        moves: list[Array] = []
        for charges in table[::-1]:
            candidates = (charges[:, None] + sums).round(DIGITS + 3) + 0.0
            earlier, inverse = np.unique(
                candidates.reshape(len(charges) * len(sums), -1), axis=0, return_inverse=True
            )
            move = np.full((len(earlier), self.levels), -1)
            move[inverse.reshape(self.levels, -1), np.arange(self.levels)[:, None]] = np.arange(
                len(sums)
            )
            sums, moves = earlier, [xp.asarray(move), *moves]
        starts = xp.asarray(np.flatnonzero(abs(sums).max(axis=1) < 10.0**-DIGITS))

        def completed(site: int, states: Array, needs: Array) -> Iterator[Array]:
            if site == self.sites:
                yield states
                return
            for first in range(0, len(states), length := max(1, _AT_ONCE // self.levels)):
                following = moves[site][needs[first : first + length]]
                rows, levels = xp.nonzero(following >= 0)
                yield from completed(
                    site + 1, states[first + rows] * self.levels + levels, following[rows, levels]
                )

        found = completed(0, xp.zeros(len(starts), np.int64), starts)
        return found if len(starts) == 1 else iter([xp.sort(xp.concatenate(list(found)))])

    def locate(self, states: Array, backend: Backend) -> tuple[Array, Array]:
        """For product states s: the column j that holds each, and E[s, j], or 0 if none does."""
        xp, (numbers, norms) = backend.xp, self.representatives(backend)
        lowest, phases = states.copy(), xp.ones(len(states), complex)
        for element, value in self.group[1:]:
            images = element.images(states, xp)
            rows = xp.flatnonzero(images < lowest)
            lowest[rows], phases[rows] = images[rows], value / element.phases_at(states[rows], xp)
        columns = xp.minimum(xp.searchsorted(numbers, lowest), len(numbers) - 1)
        return columns, xp.where(numbers[columns] == lowest, phases * norms[columns], 0)

    def restrict(self, matrix: LocalSum, backend: Backend) -> Any:
        """E† M E as a sparse matrix on the device."""
        xp, (numbers, norms) = backend.xp, self.representatives(backend)
        hops = Hops([self.symmetrised(matrix)], backend)
        parts = [(xp.zeros(0, complex), *xp.zeros((2, 0), np.int32))]
        for hop, coefficient in zip(hops.hops, hops.coefficients[0], strict=True):
            sources, values = hops.sources(hop, numbers)
            rows = xp.flatnonzero(values != 0)
            columns, entries = rows, norms[rows]
            if any(factor.shift for factor in hop):
                columns, entries = self.locate(sources[rows], backend)
            kept = xp.flatnonzero(entries != 0)
            values = (complex(coefficient) * values[rows] * entries / norms[rows])[kept]
            parts.append((values, rows[kept].astype(np.int32), columns[kept].astype(np.int32)))
        values, rows, columns = map(xp.concatenate, zip(*parts, strict=True))
        return backend.sparse_matrix((values, (rows, columns)), (self.shape[1],) * 2)

    def symmetrised(self, matrix: LocalSum) -> LocalSum:
        """Its mean over the group. That is the same in the sector, and commutes with the maps."""
        images = (element.conjugating(matrix) for element, _ in self.group)
        terms = ((x, c / len(self.group)) for image in images for x, c in image.terms.items())
        return LocalSum(matrix.sites, matrix.levels, terms) if len(self.group) > 1 else matrix

    def leak(self, matrix: LocalSum) -> FixedMatrix:
        """For a Hermitian M it is anti-Hermitian, and 0 if M commutes with all the symmetries."""
        changes = [(g.conjugating(matrix) + matrix * -1) * 1j for g, _ in self.generators]
        changes += [x.operator @ matrix + (matrix @ x.operator) * -1 for x in self.charges]
        return sum((x * math.sqrt(2 + k) for k, x in enumerate(changes[1:])), start=changes[0])

    def holds(self, state: int) -> bool:
        """Whether this product state lies in it."""
        table, states = _table(self.charges, self.sites, self.levels), np.array([state])
        charges = sum(x[state // self.levels**k % self.levels] for k, x in enumerate(table[::-1]))
        return bool(np.all(abs(charges) < 10.0**-DIGITS)) and all(
            element.images(states, np)[0] == state
            and abs(element.phases_at(states, np)[0] - value) < 10.0**-DIGITS
            for element, value in self.generators
        )

    def _on(self, backend: Backend) -> Any:
        require_writable(self.shape[0])
        xp, parts = backend.xp, []
        for states in self._with_the_charges(backend):
            columns, entries = self.locate(states, backend)
            kept = xp.flatnonzero(entries != 0)
            parts.append(
                (entries[kept], states[kept].astype(np.int32), columns[kept].astype(np.int32))
            )
        values, rows, columns = map(xp.concatenate, zip(*parts, strict=True))
        return backend.sparse_matrix((values, (rows, columns)), self.shape)

    @cached_property
    def entries(self) -> Any:
        return WrittenOut(self._on(CPU)).entries

    def _action(self, backend: Backend) -> Action:
        return partial(sparse_product, self._on(backend))


def _table(charges: Sequence[Charge], sites: int, levels: int) -> np.ndarray:
    """(sites, levels, count). With no charges it has one that is 0 throughout."""
    return np.stack([x.table for x in charges] or [np.zeros((sites, levels))], axis=2)


class Restricted(FixedMatrix):
    """E† M E in a large sector. It travels as its local terms, and is written out on the device."""

    def __init__(self, whole: LocalSum, basis: SectorBasis) -> None:
        super().__init__((basis.shape[1],) * 2)
        self.whole, self.basis = whole, basis
        self._matrices: dict[Backend, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_matrices": {}}

    def on(self, backend: Backend) -> Any:
        if backend not in self._matrices:
            self._matrices[backend] = self.basis.restrict(self.whole, backend)
        return self._matrices[backend]

    @property
    def entries(self) -> Any:
        return self.on(CPU)

    @property
    def is_zero(self) -> bool:
        return self.whole.is_zero

    @property
    def is_diagonal(self) -> bool:
        return False  # to know would take the entries

    @property
    def root_mean_square(self) -> float:
        return self.whole.root_mean_square

    def norm_bound(self, backend: Backend) -> float:
        sizes, ones = abs(self.on(backend)), backend.xp.ones(self.shape[0])
        return math.sqrt(float((sizes @ ones).max() * (sizes.T @ ones).max()))

    def __mul__(self, factor: complex) -> FixedMatrix:
        return restricted_to(self.basis, self.whole * factor)

    def __add__(self, other: FixedMatrix) -> FixedMatrix:
        if isinstance(other, Restricted):
            return restricted_to(self.basis, self.whole + other.whole)
        return super().__add__(other)

    def _action(self, backend: Backend) -> Action:
        return partial(sparse_product, self.on(backend))


def restricted_to(embedding: FixedMatrix, matrix: FixedMatrix) -> FixedMatrix:
    """E† M E, for the orthonormal columns E of any sector."""
    if not fits(embedding, matrix):
        return embedding.adjoint() @ (matrix @ embedding)
    assert isinstance(embedding, SectorBasis)
    assert isinstance(matrix, LocalSum)
    inside = Restricted(matrix, embedding)
    return inside if inside.shape[0] > limits.MATRIX_SIZE else WrittenOut(inside.entries)


def fits(embedding: FixedMatrix, matrix: object) -> bool:
    """Whether a sector and a sum of local terms are on the same sites."""
    if not isinstance(embedding, SectorBasis) or not isinstance(matrix, LocalSum):
        return False
    return matrix.levels == embedding.levels or not any(matrix.terms)
