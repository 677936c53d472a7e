"""S(ν) = ∫ exp(-iντ) ⟨⟨δO†(t + τ) δO(t)⟩⟩ dτ, from one linear solve for each frequency.

It is 2 Re ⟨⟨tr(O† Y)⟩⟩, where Y is the steady solution of Y' = (L - iν) Y + δO ρ.
"""

import math

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.batches import even_parts
from gpuflow.backends.stacks import dagger
from gpuflow.expr.observables import Observable
from gpuflow.steady.equations import Equation
from gpuflow.steady.periodic import PeriodicEquation
from gpuflow.steady.refinement import refined
from gpuflow.steady.state import Settled

_RESIDUAL, _CHANGE = 1e-3, 0.1  # as shares of the tolerance


def emission(
    state: Settled, observable: Observable, frequencies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """S (points, frequencies), and where (points,) it holds to the tolerance."""
    size, xp = state.size_of(observable), state.equation.xp
    found, errors = _spectra(state, state.whole(), state.is_unique, observable, frequencies)
    with np.errstate(all="ignore"):
        # A line of the operator's size and of a typical width is so high.
        allowed = state.tolerance * np.maximum(
            abs(found).max(axis=1), size**2 / state.equation.rate
        )
        # The state's own error feeds the narrowest lines. Where that may matter, it is tried.
        is_doubtful = 2 * size**2 * state.error * state.lifetime > _CHANGE * allowed
    shifted = state.whole() + xp.asarray(state.error)[:, None, None, None] * state.likely_error
    other, _ = _spectra(state, shifted, is_doubtful & state.is_unique, observable, frequencies)
    errors += np.where(is_doubtful[:, None], abs(other - found), 0)
    return found, errors.max(axis=1) <= allowed


def _spectra(
    state: Settled,
    matrices: Array,
    where: np.ndarray,
    observable: Observable,
    frequencies: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """S and its error, each (points, frequencies), from these states at some of the points."""
    found, errors = np.full((2, len(where), len(frequencies)), math.nan)
    points = np.flatnonzero(where)
    for part in even_parts(len(points) * len(frequencies), state.rows_at_once):
        row, column = np.divmod(np.arange(part.start, part.stop), len(frequencies))
        equation, row = state.equation.at(points[row], 1j * frequencies[column]), points[row]
        response = _Response(
            equation, matrices[equation.xp.asarray(row)], observable, state.tolerance
        )
        solve = response.periodic if isinstance(equation, PeriodicEquation) else response.static
        found[row, column], errors[row, column] = solve(state.size_of(observable)[row])
    return found, errors


class _Response:
    """For a batch of points with one frequency each. Results come with their errors."""

    def __init__(
        self, equation: Equation, state: Array, observable: Observable, tolerance: float
    ) -> None:
        self._equation, self._state, self._observable = equation, state, observable
        self._points, self._tolerance = equation.flow.points, tolerance

    def _source(self, state: Array, time: np.ndarray) -> Array:
        """δO ρ."""
        product = self._observable.times(state, time, self._points)
        return product - product.trace(0, 1, 2)[:, None, None] * state

    def _overlap(self, response: Array, time: np.ndarray) -> Array:
        """tr(O† Y)."""
        return self._observable.trace_with(dagger(response), time, self._points).conj()

    def _solved(self, right: Array, size: np.ndarray) -> tuple[Array, np.ndarray]:
        """Y, and what its error can do to S."""
        equation, tolerance = self._equation, self._tolerance
        length = equation.norms(right)
        x, change, left = equation.solve(
            right, _RESIDUAL * tolerance * length, False, relative=_CHANGE * tolerance
        )
        error = change + left / (length + 1e-300) * equation.norms(x) / _CHANGE
        return x, 2 * size * np.where(length > 0, error, 0)[:, 0]

    def static(self, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        time = np.zeros(len(size))
        response, error = self._solved(self._source(self._state[:, 0], time)[:, None], size)
        return 2 * self._equation.backend.to_host(self._overlap(response[:, 0], time)).real, error

    def periodic(self, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """W = exp(iνt) Y obeys W' = L W + exp(iνt) δO ρ, and goes through the period beside ρ."""
        equation, xp, tolerance = self._equation, self._equation.xp, _CHANGE * self._tolerance
        to_host, period = equation.backend.to_host, equation.flow.period

        def from_nothing(level: int) -> np.ndarray:
            return to_host(self._through_a_period(xp.zeros_like(self._state), level)[0])

        right, is_good = refined(
            from_nothing,
            lambda x: tolerance * np.maximum(abs(x).max(axis=(1, 2, 3)), _RESIDUAL * size * period),
        )
        response, error = self._solved(xp.asarray(right), size)
        floor = size**2 / equation.rate
        found, has_converged = refined(
            lambda level: 2 * to_host(self._through_a_period(response, level)[1]).real / period,
            lambda x: tolerance * np.maximum(abs(x), floor),
        )
        return found, np.where(is_good & has_converged, error, math.inf)

    def _through_a_period(self, start: Array, level: int) -> tuple[Array, Array]:
        """W at the end, and ∫ tr(O† Y) dt."""
        equation, xp, frequency = self._equation, self._equation.xp, self._equation.exponent.imag
        assert isinstance(equation, PeriodicEquation)
        total = xp.zeros(len(start), complex)

        def observe(time: np.ndarray, weight: np.ndarray, both: Array) -> Array:
            phase, sources = np.exp(1j * frequency * time), xp.zeros_like(both)
            total[...] += xp.asarray(weight / phase) * self._overlap(both[:, 1], time)
            sources[:, 1] = xp.asarray(phase)[:, None, None] * self._source(both[:, 0], time)
            return sources

        both = xp.concatenate([self._state, start], axis=1)
        return equation.period(level, frequency).apply(both, False, observe)[:, 1:], total
