"""Symmetries whose eigenspaces can be written down: charges, and maps of product states."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import sum_of
from gpuflow.operators.exchanges import Exchanges, Filling
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix, WrittenOut, require_writable

DIGITS = 9  # to which two charges, or two phases, are the same
_LARGEST_TABLE = 4096  # of the states of some neighbouring sites
_LARGEST_GROUP = 1024


class Monomial:
    """Takes the level a on site i to `levels[i, a]` on site `sites[i]`, times `phases[i, a]`.

    If it `is_fermionic`, each pair of particles whose order it reverses also gives a factor of -1.
    Those are counted once the levels have changed.
    """

    def __init__(
        self, sites: np.ndarray, levels: np.ndarray, phases: np.ndarray, is_fermionic: bool = False
    ) -> None:
        self.sites, self.levels, self.phases, self.is_fermionic = (
            sites,
            levels,
            phases,
            is_fermionic,
        )

    @classmethod
    def moving(cls, sites: Sequence[int], levels: int, is_fermionic: bool = False) -> "Monomial":
        same = np.tile(np.arange(levels), (len(sites), 1))
        return cls(np.array(sites), same, np.ones(same.shape, complex), is_fermionic)

    @cached_property
    def _exchanges(self) -> Exchanges | None:
        return Exchanges(self.sites, self.levels[:, 0]) if self.is_fermionic else None

    @classmethod
    def of(cls, matrix: FixedMatrix) -> "tuple[Monomial, complex] | None":
        """The matrix as a map times a number, if it is one. The map gives each level 0 no phase."""
        if isinstance(matrix, LatticeMap):
            return matrix.map, matrix.factor
        if not isinstance(matrix, LocalSum) or len(matrix.terms) != 1 or not any(matrix.terms):
            return None
        ((term, factor),), found = (
            matrix.terms.items(),
            cls.moving(range(matrix.sites), matrix.levels),
        )
        for site, x in matrix.factors(term).items():
            targets = abs(x).argmax(axis=0)
            entries = x[targets, np.arange(len(x))]
            is_unitary = np.allclose(
                x.conj().T @ x / abs(entries[0]) ** 2, np.eye(len(x)), 0, 1e-14
            )
            if not is_unitary or np.count_nonzero(x) != len(x):
                return None
            found.levels[site], found.phases[site] = targets, entries / entries[0]
            factor *= entries[0]
        return found, factor

    @property
    def key(self) -> tuple[bytes, ...]:
        return (
            self.sites.tobytes(),
            self.levels.tobytes(),
            (self.phases.round(DIGITS) + 0j).tobytes(),
        )

    def after(self, first: "Monomial") -> "tuple[Monomial, complex]":
        """The product of the two, as a map times a phase."""
        middle = first.sites[:, None], first.levels
        phases, sign = first.phases * self.phases[middle], 1
        if first._exchanges is not None:
            # The product counts the first map's exchanges only after the second has changed levels.
            signs, sign = first._exchanges.change_by(self.levels[first.sites, 0])
            phases = phases * signs[:, None] ** first.levels
        sites, is_fermionic = self.sites[first.sites], self.is_fermionic or first.is_fermionic
        product = Monomial(sites, self.levels[middle], phases / phases[:, :1], is_fermionic)
        return product, sign * complex(phases[:, 0].prod())

    def conjugating(self, matrix: LocalSum) -> LocalSum:
        """g M g†."""

        def changed(site: int, factor: np.ndarray) -> tuple[int, np.ndarray]:
            unitary = np.eye(len(factor))[:, self.levels[site]] * self.phases[site]
            return site, unitary @ factor @ unitary.conj().T

        matrix = matrix.mapped(changed, matrix.sites)
        if self._exchanges is not None and any(matrix.terms):
            matrix = self._exchanges.conjugating(matrix)
        return matrix.mapped(lambda site, factor: (int(self.sites[site]), factor), matrix.sites)

    @cached_property
    def _tables(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For runs of sites: the stride of their state, and by that, their share of the image."""
        (length, size), tables = self.levels.shape, []
        run = max(1, int(math.log(_LARGEST_TABLE, size)))
        for first in range(0, length, run):
            numbers, phases = np.zeros(1, np.int64), np.ones(1, complex)
            for site in range(first, end := min(first + run, length)):
                shares = self.levels[site] * size ** int(length - 1 - self.sites[site])
                numbers, phases = (
                    np.add.outer(numbers, shares).ravel(),
                    np.outer(phases, self.phases[site]).ravel(),
                )
            tables.append((size ** (length - end), numbers, phases))
        return tables

    def images(self, states: Array, xp: ArrayModule) -> Array:
        """The numbers of the product states to which it takes these."""
        return sum_of(xp.asarray(x)[states // stride % len(x)] for stride, x, _ in self._tables)

    def phases_at(self, states: Array, xp: ArrayModule) -> Array:
        found = xp.ones(len(states), complex)
        for stride, _, phases in () if (self.phases == 1).all() else self._tables:
            found *= xp.asarray(phases)[states // stride % len(phases)]
        return found if self._exchanges is None else found * self._exchanges.signs(states, xp)

    def cycles(self) -> list[list[Filling]]:
        """For each cycle of sites, the fillings (site, level) that it keeps, and their phases."""
        found, waiting = [], set(range(len(self.sites)))
        while waiting:
            first, ways = min(waiting), []
            for start in range(self.levels.shape[1]):
                site, level, phase = first, start, 1 + 0j
                filled: list[tuple[int, int]] = []
                while not filled or site != first:
                    filled.append((site, level))
                    phase *= self.phases[site, level]
                    site, level = int(self.sites[site]), int(self.levels[site, level])
                ways += [(filled, phase)] if level == start else []
            waiting -= {site for site, _ in filled}
            found.append(ways)
        return self._exchanges.in_cycles(found) if self._exchanges and all(found) else found


class LatticeMap(FixedMatrix):
    """A `Monomial` times a number, such as a translation. Products of them stay in this form."""

    def __init__(self, monomial: Monomial, factor: complex = 1) -> None:
        length, levels = monomial.levels.shape
        super().__init__((levels**length,) * 2)
        self.map, self.factor = monomial, factor

    @property
    def is_zero(self) -> bool:
        return not self.factor

    def __mul__(self, factor: complex) -> FixedMatrix:
        return LatticeMap(self.map, self.factor * factor)

    def __matmul__(self, other: FixedMatrix) -> FixedMatrix:
        first = Monomial.of(other)
        if first is None or first[0].levels.shape != self.map.levels.shape:
            return super().__matmul__(other)
        product, phase = self.map.after(first[0])
        return LatticeMap(product, self.factor * first[1] * phase)

    @cached_property
    def entries(self) -> Any:
        require_writable(self.shape[0])
        states = np.arange(self.shape[0])
        values = self.factor * self.map.phases_at(states, np)
        return WrittenOut(
            sparse.coo_array((values, (self.map.images(states, np), states)), self.shape)
        ).entries


def group_of(
    generators: Sequence[tuple[Monomial, complex]], identity: Monomial
) -> list[tuple[Monomial, complex]] | None:
    """All their products, each with its eigenvalue. It is empty if those contradict each other.

    None says that the group is too large.
    """
    elements, known = [(identity, 1 + 0j)], {identity.key: 1 + 0j}
    for element, value in elements:  # which grow meanwhile
        for generator, eigenvalue in generators:
            product, phase = generator.after(element)
            wanted = eigenvalue * value / phase
            if product.key not in known:
                known[product.key] = wanted
                elements.append((product, wanted))
            elif abs(known[product.key] - wanted) > 1e-6 * len(elements):
                return []
        if len(elements) > _LARGEST_GROUP:
            return None
    # The values may have been typed with few digits, and each is a root of unity up to its phases.
    return [(element, _exact_eigenvalue(element, value, identity)) for element, value in elements]


def _exact_eigenvalue(element: Monomial, value: complex, identity: Monomial) -> complex:
    power, phase, order = element, 1 + 0j, 1
    while power.key != identity.key:
        power, more = element.after(power)
        phase, order = phase * more, order + 1
    roots = np.exp(1j * (np.angle(phase) + math.tau * np.arange(order)) / order)
    root = roots[abs(roots - value).argmin()]
    return complex(root.real.round()) if abs(root.imag) < 1e-14 else complex(root)


class Charge(NamedTuple):
    """A conserved Σ_i q[i, level of site i] = 0, with the largest |q| scaled to about 1."""

    table: np.ndarray  # (sites, levels)

    @classmethod
    def of(cls, matrix: FixedMatrix, value: complex) -> "Charge | None":
        if (
            not isinstance(matrix, LocalSum)
            or not matrix.is_diagonal
            or max(map(len, matrix.terms), default=0) != 1
        ):
            return None
        table = np.zeros((matrix.sites, matrix.levels), complex)
        for term, coefficient in matrix.terms.items():
            for site, factor in matrix.factors(term).items():
                table[site] += coefficient * factor.diagonal()
        scale = 2.0 ** math.ceil(math.log2(abs(table).max()))
        table[0] += matrix.terms.get((), 0) - value
        return None if table.imag.any() else cls(table.real / scale)

    @property
    def operator(self) -> LocalSum:
        length, levels = self.table.shape
        terms = (
            LocalSum.product({i: np.diag(x)}, length, levels) for i, x in enumerate(self.table)
        )
        return LocalSum(length, levels, (term for matrix in terms for term in matrix.terms.items()))

    def is_kept_by(self, monomial: Monomial) -> bool:
        """Whether the map takes it to itself or to its negative, and so keeps its zeros."""
        image = self.table[monomial.sites[:, None], monomial.levels]
        differences = (image - sign * self.table for sign in (1, -1))
        return any(
            np.ptp(x, axis=1).max() + abs(x[:, 0].sum()) < 10.0**-DIGITS for x in differences
        )


def trace_within(monomial: Monomial, charges: np.ndarray, most: int) -> complex | None:
    """Its trace over the product states whose charges (sites, levels, count) add up to 0.

    None says that more than `most` partial sums would have to be kept.
    """
    sums: dict[tuple[float, ...], complex] = {(0.0,) * charges.shape[2]: 1}
    for ways in monomial.cycles():
        earlier, sums = sums, defaultdict(complex)
        for filled, phase in ways:
            charge = np.sum([charges[place] for place in filled], axis=0)
            totals = (np.array(list(earlier)).reshape(len(earlier), len(charge)) + charge).round(
                DIGITS + 3
            )
            for total, weight in zip(totals.tolist(), earlier.values(), strict=True):
                sums[tuple(total)] += weight * phase
        if len(sums) > most:
            return None
    return sum(x for total, x in sums.items() if max(map(abs, total), default=0) < 10.0**-DIGITS)
