"""The modes that last longest under an evolution, by Arnoldi's method, with none left out.

That a Ritz value has converged does not show that no slower mode is still hidden, and one Krylov
space holds only one of several equal modes. So the search is repeated beside the modes that it has.
It ends when Arnoldi's polynomials are so large, all round a circle, that a mode outside it could
not have had its share of the random start.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from gpuflow.dynamics.dissipative.lindblad import as_real_vectors
from gpuflow.steady.equations import PROBE_RESIDUAL, basis_length, random_matrices

_MOST_MODES, _MOST_DOUBLINGS = 128, 8
_CONVERGED = 1e-7  # a Ritz pair's residual, relative to its value
_FIRST_CHECK, _CHECKS_APART = 8, 1.25
_ANGLES_PER_DEGREE = 2


class LastingModes(NamedTuple):
    rates: np.ndarray  # ascending
    basis: np.ndarray  # (n², modes): orthonormal, of the real vectors of Hermitian matrices


class Search:
    """`evolve` takes such a vector through `time`. A mode counts if its rate is within `window` of
    the last that is wanted, and the search makes sure of the nearer half of that.
    """

    def __init__(
        self,
        evolve: Callable[[np.ndarray], np.ndarray],
        time: float,
        size: int,
        count: int,
        window: Callable[[float], float],
    ) -> None:
        self._evolve = evolve
        self._time = time
        self._size = size
        self._count = count
        self._window = window
        self._found, self._repeats = LastingModes(np.empty(0), np.zeros((size**2, 0))), 1

    def run(self) -> LastingModes | None:
        """None if it gives up."""
        while len(self._found.rates) <= _MOST_MODES and self._repeats <= 2**_MOST_DOUBLINGS:
            try:
                new = self._next_modes()
            except np.linalg.LinAlgError:  # the evolution is not finite
                break
            if new is None:
                self._repeats *= 2  # a longer evolution sets the moduli further apart
            elif not new.size:
                return self._found
            else:
                images = np.stack([self._product(x) for x in new.T], axis=1)
                rates = np.append(self._found.rates, self._rates(np.linalg.eigvals(new.T @ images)))
                self._found = LastingModes(np.sort(rates), np.hstack([self._found.basis, new]))
        return None

    def _beside(self, vector: np.ndarray) -> np.ndarray:
        """Without a trace, and without the modes that have been found."""
        vector = vector - self._found.basis @ (vector @ self._found.basis)
        vector[:: self._size + 1] -= vector[:: self._size + 1].mean()
        return vector

    def _product(self, vector: np.ndarray) -> np.ndarray:
        for _ in range(self._repeats):
            vector = self._beside(self._evolve(vector))
        return vector

    def _rates(self, multipliers: np.ndarray) -> np.ndarray:
        return -np.log(abs(multipliers) + 1e-300) / (self._time * self._repeats)

    def _next_modes(self) -> np.ndarray | None:
        """A basis (n², modes) of some more, which is empty if there are none. None if undecided."""
        known = len(self._found.rates)
        length = min(basis_length(self._size), self._size**2 - 1 - known)
        vectors, hessenberg = np.empty((length + 1, self._size**2)), np.zeros((length + 1, length))
        start = self._beside(as_real_vectors(random_matrices(1, self._size, seed=known))[0])
        vectors[0], check = start / np.linalg.norm(start), _FIRST_CHECK
        for k in range(1, length + 1):
            vector = self._product(vectors[k - 1])
            for _ in range(2):
                hessenberg[:k, k - 1] += (overlaps := vectors[:k] @ vector)
                vector = self._beside(vector - overlaps @ vectors[:k])
            hessenberg[k, k - 1] = norm = max(float(np.linalg.norm(vector)), 1e-150)
            vectors[k] = vector / norm
            if k >= min(check, length):
                check = math.ceil(_CHECKS_APART * k)
                if (weights := self._verdict(hessenberg[: k + 1, :k])) is not None:
                    return vectors[:k].T @ weights
        return None if length else vectors[:0].T

    def _verdict(self, hessenberg: np.ndarray) -> np.ndarray | None:
        """The same, in terms of the Krylov vectors."""
        values, weights = np.linalg.eig(hessenberg[:-1])
        rates, known = self._rates(values), self._found.rates
        has_converged = hessenberg[-1, -1] * abs(weights[-1]) <= _CONVERGED * abs(values)
        last = np.sort(np.append(known, rates))[: self._count][-1]
        is_wanted = rates <= last + self._window(last)
        if is_wanted.any() and has_converged[is_wanted].all():
            return orth(
                np.hstack([weights[:, is_wanted].real, weights[:, is_wanted].imag]), rcond=1e-10
            )
        limit = last + self._window(last) / 2
        if len(known) < self._count or (rates <= limit).any():
            return None
        angles = np.linspace(0, math.pi, _ANGLES_PER_DEGREE * len(values))
        circle = np.exp(
            -limit * self._time * self._repeats + 1j * np.append(angles, np.angle(values))
        )
        is_sure = _largest_share(hessenberg, circle) <= PROBE_RESIDUAL / self._size
        return weights[:, :0].real if is_sure else None


def _largest_share(hessenberg: np.ndarray, values: np.ndarray) -> float:
    """Of the start, that a mode with one of these eigenvalues μ could have.

    Its share of Krylov vector k is p_k(μ) times as large, and their squares add up to at most 1.
    """
    polynomials = np.ones((len(hessenberg), len(values)), complex)
    with np.errstate(all="ignore"):
        for k in range(1, len(hessenberg)):
            earlier = hessenberg[:k, k - 1] @ polynomials[:k]
            polynomials[k] = (values * polynomials[k - 1] - earlier) / hessenberg[k, k - 1]
        return float(1 / np.fmax.reduce(abs(polynomials), axis=0).min())
