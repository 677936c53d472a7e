"""Static steps whose terms commute and act on one or two sites each, as products of exact gates."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.matrix_free.gate_passes import FEWEST_QUBITS, GatePasses
from gpuflow.dynamics.matrix_free.terms import Terms

Sites = tuple[int, ...]  # rising
_COMMUTE_WITHIN = 1e-14
_LARGEST_GATE, _LARGEST_MERGED = 256, 16


class Gate(NamedTuple):
    sites: Sites
    matrix: np.ndarray  # (points, size, size)


class Generators(NamedTuple):
    """H = Σ a_j(point) h[sites][j], over terms j and over groups of sites that commute."""

    sites: int
    levels: int
    groups: dict[Sites, dict[int, np.ndarray]]

    @classmethod
    def of(cls, terms: Terms) -> "Generators | None":
        """None if the terms are not of that kind."""
        if terms.others or terms.written_diagonal or terms.basis is not None or not terms.local:
            return None
        lattice = next(iter(terms.local.values()))
        sums = [*terms.diagonal.items(), *terms.local.items()]
        supports = {tuple(site for site, _ in term) for _, x in sums for term in x.terms} - {()}
        if any(len(x) > 2 or lattice.levels ** len(x) > _LARGEST_GATE for x in supports):
            return None
        # A site's own terms join a pair that holds it, since they need not commute with that.
        pairs = sorted(x for x in supports if len(x) == 2)
        homes: dict[Sites, Sites] = {(site,): pair for pair in pairs for site in pair}
        homes[()] = homes.get(min(supports), min(supports))
        groups: dict[Sites, dict[int, np.ndarray]] = defaultdict(dict)
        for number, matrix in sums:
            for term, coefficient in matrix.terms.items():
                own = tuple(site for site, _ in term)
                home = homes.get(own, own)
                on_home = coefficient * _on_sites(matrix.factors(term), home, lattice.levels)
                groups[home][number] = groups[home].get(number, 0) + on_home
        found = cls(lattice.sites, lattice.levels, dict(sorted(groups.items(), reverse=True)))
        return found if all(found._commute(*pair) for pair in combinations(groups, 2)) else None

    def _commute(self, first: Sites, second: Sites) -> bool:
        if set(first).isdisjoint(second):
            return True
        together = sorted({*first, *second})
        columns = (
            np.random.default_rng(0).standard_normal((1, 1, self.levels ** len(together))) + 0j
        )
        for pair in product(self.groups[first].values(), self.groups[second].values()):
            gates = [
                Gate(tuple(map(together.index, x)), h[None])
                for x, h in zip((first, second), pair, strict=True)
            ]
            ab, ba = (by_products(order, columns, self.levels) for order in (gates, gates[::-1]))
            if np.linalg.norm(ab - ba) > _COMMUTE_WITHIN * np.linalg.norm(columns) * np.prod(
                list(map(np.linalg.norm, pair))
            ):
                return False
        return True

    def gates(self, amplitudes: np.ndarray, duration: np.ndarray) -> tuple[list[Gate], np.ndarray]:
        """exp(-iHt), for amplitudes (points, terms); and the radians (points,) that it takes."""
        gates, radians = [], np.zeros(len(duration))
        for sites, parts in self.groups.items():
            h = np.tensordot(amplitudes[:, list(parts)] * duration[:, None], [*parts.values()], 1)
            angles, basis = np.linalg.eigh(np.nan_to_num(h + dagger(h)) / 2)
            gates.append(Gate(sites, basis * np.exp(-1j * angles[:, None]) @ dagger(basis)))
            radians += abs(angles).max(axis=1)
        return gates, radians


def _on_sites(factors: dict[int, np.ndarray], sites: Sites, levels: int) -> np.ndarray:
    return reduce(np.kron, [factors.get(site, np.eye(levels)) for site in sites])


def by_products(gates: Sequence[Gate], states: Array, levels: int) -> Array:
    """The gates, the first one first, on states (points, columns, n)."""
    shape = states.shape
    for sites, matrix in gates:
        size, before = matrix.shape[-1], shape[1] * levels ** sites[0]
        if sites[-1] - sites[0] >= len(sites):
            between = levels ** (sites[1] - sites[0] - 1)
            apart = states.reshape(shape[0], before, levels, between, levels, -1).swapaxes(2, 3)
            image = matrix[:, None] @ apart.reshape(shape[0], before * between, size, -1)
            states = image.reshape(apart.shape).swapaxes(2, 3)
        elif before * size == shape[1] * shape[2]:  # the last sites are one wide product
            states = states.reshape(shape[0], before, size) @ matrix.swapaxes(1, 2)
        else:
            states = matrix[:, None] @ states.reshape(shape[0], before, size, -1)
    return states.reshape(shape)


class Circuit:
    """Gates in their order, ready for the device."""

    def __init__(self, gates: Sequence[Gate], sites: int, levels: int, backend: Backend) -> None:
        self._levels, self._passes, xp = levels, None, backend.xp
        if self.is_fused(sites, levels, backend):
            bits = tuple(tuple(sites - 1 - site for site in gate.sites) for gate in gates)
            self._passes = _planned(bits, sites, backend)
            self._entries = xp.asarray(
                np.hstack([x.matrix.reshape(len(x.matrix), -1) for x in gates])
            )
        else:
            self._gates = [Gate(x.sites, xp.asarray(x.matrix)) for x in _merged(gates)]

    @staticmethod
    def is_fused(sites: int, levels: int, backend: Backend) -> bool:
        return backend.launcher is not None and levels == 2 and sites >= FEWEST_QUBITS

    def apply(
        self, states: Array, before: Array | None, after: Array | None, added: Array | None
    ) -> Array:
        """after · gates · before · x + added, for diagonals (points or 1, n)."""
        if self._passes is not None:
            return self._passes.apply(self._entries, states, before, after, added)
        states = by_products(
            self._gates, states if before is None else before[:, None] * states, self._levels
        )
        if after is not None:
            states *= after[:, None]
        if added is not None:
            states += added
        return states


_planned: Callable[..., GatePasses] = lru_cache(64)(GatePasses)


def _merged(gates: Sequence[Gate]) -> list[Gate]:
    """Gates that follow each other on the next sites down are one, while that saves time."""
    merged: list[Gate] = []
    for gate in gates:
        sites = gate.sites + merged[-1].sites if merged else ()
        is_run = bool(sites) and sites == tuple(range(sites[0], sites[0] + len(sites)))
        if (
            is_run
            and (size := gate.matrix.shape[1] * merged[-1].matrix.shape[1]) <= _LARGEST_MERGED
        ):
            both = gate.matrix[:, :, None, :, None] * merged.pop().matrix[:, None, :, None, :]
            gate = Gate(sites, both.reshape(-1, size, size))
        merged.append(gate)
    return merged
