"""The signs that fermions get when their sites are put in another order.

With n the occupations, the sign is (-1)^Q(n), where Q(n) = Σ_(i<j) q_ij n_i n_j, and q_ij is 1 for
two sites whose order is reversed.
"""

from functools import cached_property
from itertools import product
from typing import TypeAlias

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.operators.local_sum import LocalSum

# The (site, level) of each site of a cycle, and the phase that the map gives them.
Filling: TypeAlias = tuple[list[tuple[int, int]], complex]

_RUN = 12  # sites that share a table
_STRING = np.diag([1.0, -1.0])


class Exchanges:
    def __init__(self, sites: np.ndarray, flips: np.ndarray) -> None:
        """Site i goes to `sites[i]`, after its occupation is flipped where `flips` is 1."""
        self._pairs = np.triu(sites[:, None] > sites).astype(int)
        self._flips = flips

    def _sign(self, occupations: np.ndarray) -> int:
        return -1 if occupations @ self._pairs @ occupations % 2 else 1

    def change_by(self, flips: np.ndarray) -> tuple[np.ndarray, int]:
        """Flipping those sites multiplies the sign by c Π s_i^n_i. This gives s (sites,) and c."""
        return 1 - 2 * ((self._pairs + self._pairs.T) @ flips % 2), self._sign(flips)

    @cached_property
    def _tables(self) -> tuple[int, list[tuple[int, np.ndarray]], np.ndarray]:
        """As bits of a state's number: the flips, and the sites that each run's particles pass.

        The last table has the sign of a run's count of particles.
        """
        count, passed = len(self._pairs), []
        bits = 1 << np.arange(count)[::-1]
        for low in range(0, count, _RUN):
            table = np.zeros(1, np.int64)
            for sites in (self._pairs @ bits)[::-1][low : low + _RUN]:
                table = np.concatenate([table, table ^ sites])
            passed.append((low, table))
        return int(self._flips @ bits), passed, 1.0 - 2 * (np.bitwise_count(np.arange(2**_RUN)) % 2)

    def signs(self, states: Array, xp: ArrayModule) -> Array:
        """For the product states with these numbers."""
        flips, tables, parities = self._tables
        states = states ^ flips
        passed = folded = 0 * states
        for low, table in tables:
            passed = passed ^ xp.asarray(table)[(states >> low) & (len(table) - 1)]
        for low, _ in tables:
            folded = folded ^ ((passed & states) >> low)
        return xp.asarray(parities)[folded & (len(parities) - 1)]

    def conjugating(self, matrix: LocalSum) -> LocalSum:
        """S M S, with the signs on the diagonal of S. A factor that flips gains a string."""
        terms = []
        for term, coefficient in matrix.terms.items():
            factors = matrix.factors(term)
            kinds = ([f for f in (0, 1) if _part(x, f).any()] for x in factors.values())
            for chosen in product(*kinds):
                flips = np.zeros(matrix.sites, int)
                flips[list(factors)] = chosen
                signs, sign = self.change_by(flips)
                parts = {site: _part(x, flips[site]) for site, x in factors.items()}
                for site in np.flatnonzero(signs < 0).tolist():
                    parts[site] = parts.get(site, np.eye(2)) @ _STRING
                one = LocalSum.product(parts, matrix.sites, 2)
                terms += [(x, sign * coefficient * c) for x, c in one.terms.items()]
        return LocalSum(matrix.sites, 2, terms)

    def in_cycles(self, cycles: list[list[Filling]]) -> list[list[Filling]]:
        """Share the sign of each state that the map keeps among the fillings of its cycles.

        Two cycles pass each other an even number of times, so each filling's share is its own.
        """

        def filled(occupations: np.ndarray, places: list[tuple[int, int]]) -> np.ndarray:
            occupations, (sites, levels) = occupations.copy(), np.transpose(places)
            occupations[sites] = levels ^ self._flips[sites]
            return occupations

        first = filled(0 * self._flips, [place for ways in cycles for place in ways[0][0]])
        return [
            [
                (
                    places,
                    phase * self._sign(filled(first, places)) * (self._sign(first) if k else 1),
                )
                for places, phase in ways
            ]
            for k, ways in enumerate(cycles)
        ]


def _part(factor: np.ndarray, flips: int) -> np.ndarray:
    """What of a one-site matrix keeps the occupation, or with 1 what flips it."""
    return np.asarray(factor * np.eye(2)[:: 1 - 2 * flips])
