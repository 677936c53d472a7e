"""The slowest decay rates -Re λ, at whatever frequency their modes turn.

A small system has all its exponents found. For a large one, Arnoldi's method on the evolution finds
the modes that last longest, and inverse iteration then makes their exponents accurate. Inverse
iteration alone would find those nearest 0, and miss a slow mode that turns fast.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpuflow.backends.base import EPSILON, Array
from gpuflow.backends.batches import even_parts
from gpuflow.backends.stacks import dagger, hermitian_part
from gpuflow.dynamics.dissipative.lindblad import as_real_vectors, density_matrices
from gpuflow.linalg.dense.eig import eigen
from gpuflow.steady.equations import Equation, Superoperator
from gpuflow.steady.lasting_modes import Search
from gpuflow.steady.periodic import PeriodicEquation
from gpuflow.steady.refinement import refined
from gpuflow.steady.state import Settled

ALL_AT_ONCE = 24  # up to so many levels
MOST_RATES = 32  # of a larger system
# A mode counts as a candidate up to this far beyond the last one that is wanted.
_WINDOW, _WINDOW_OF_TYPICAL = 0.2, 1e-3
_SPLITTING_STEPS, _SHARES_OF_A_LOSS = 8, (0.5, 0.17, 0.05)
_OFFSET, _INNER_RESIDUAL = 1e-5, 1e-4  # of a shift from its eigenvalue, in γ; and of its solve


def decay_rates(state: Settled, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rates (points, count), ascending, and where (points,) they hold to the tolerance."""
    equation, size = state.equation, state.equation.flow.size
    rates = np.full((len(state.points), count), math.nan)
    is_good = np.zeros(len(state.points), bool)
    most = max(1, state.rows_at_once // size**2) if size <= ALL_AT_ONCE else 1
    points = np.flatnonzero(state.is_unique)
    for rows in (points[part] for part in even_parts(len(points), most)):
        own = equation.at(rows, np.zeros(len(rows), complex))
        method = _of_all_modes if size <= ALL_AT_ONCE else _of_lasting_modes
        rates[rows], is_good[rows] = method(own, count, state.tolerance)
    return rates, is_good


def _allowed(equation: Equation, tolerance: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda rates: tolerance * np.maximum(rates.max(axis=1), equation.rate)


def _of_all_modes(
    equation: Equation, count: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    backend, xp, entries = equation.backend, equation.xp, equation.flow.size**2
    basis = equation.at_each_point(density_matrices(xp.eye(entries)))

    def at(level: int) -> np.ndarray:
        images = equation.deflated(level, True)(basis)
        # Rounding them anew shows the eigenvalues that it could move, as where two of them meet.
        noise = np.random.default_rng(level).standard_normal((entries, entries))
        matrices = (images.real + images.imag).reshape(-1, entries, entries)
        matrices = matrices * xp.asarray(1 + 4 * EPSILON * noise)
        values = backend.to_host(eigen.solve(matrices, backend, "general", False, False).values)
        with np.errstate(divide="ignore"):
            return np.sort(-equation.exponents(values).real)[:, 1 : count + 1]

    return refined(at, _allowed(equation, tolerance))


def _of_lasting_modes(
    equation: Equation, count: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """At a single point. A search whose rates turn out to be far off is made again, more finely."""
    rates = np.full((1, count), math.nan)
    for own, time in _evolutions(equation):
        evolve, window = partial(_on_the_host, equation, own), partial(_window, equation)
        if (found := Search(evolve, time, equation.flow.size, count, window).run()) is None:
            break
        rough, modes = found
        polished, is_good = refined(
            _InverseIteration(equation, modes, count), _allowed(equation, tolerance)
        )
        rates, room = polished[:, :count], _window(equation, rough[count - 1]) / 4
        if is_good[0] and abs(rates - rough[:count]).max() <= room:
            return rates, is_good
    return rates, np.zeros(1, bool)


def _evolutions(equation: Equation) -> Iterator[tuple[Superoperator, float]]:
    if isinstance(equation, PeriodicEquation):
        yield equation.bare(0, True), equation.flow.period[0]
    else:
        yield from (_split_steps(equation, share) for share in _SHARES_OF_A_LOSS)


def _window(equation: Equation, rate: float) -> float:
    return float(_WINDOW * abs(rate) + _WINDOW_OF_TYPICAL * equation.rate[0])


def _split_steps(equation: Equation, share: float) -> tuple[Superoperator, float]:
    """A rough evolution and its time. H is exact in it, so only the losses limit its steps."""
    backend, xp, (own,) = equation.backend, equation.xp, equation.flow.segments
    drift, liouvillian = own.entries.drift(own.static_values(), xp), equation.bare(0, True)
    hamiltonian = 0.5j * (drift - dagger(drift))
    step = share / float(abs(drift + dagger(drift)).sum(axis=2).max())
    energies, vectors = backend.eigh(hamiltonian)
    half = (vectors * xp.exp(-0.5j * step * energies)[:, None]) @ dagger(vectors)

    def damping(states: Array) -> Array:
        states = hermitian_part(states)  # the commutators cancel for no other part
        product = 1j * (hamiltonian @ states)
        return step * (liouvillian(states) + product + dagger(product))

    def evolve(states: Array) -> Array:
        for _ in range(_SPLITTING_STEPS):
            states = half @ states @ dagger(half)
            states = half @ (states + damping(states + damping(states) / 2)) @ dagger(half)
        return states

    return evolve, _SPLITTING_STEPS * step


def _on_the_host(equation: Equation, evolve: Superoperator, vector: np.ndarray) -> np.ndarray:
    equation.flow.progress.advance(1)
    states = density_matrices(equation.xp.asarray(vector)[None])[None]
    return equation.backend.to_host(as_real_vectors(evolve(states)[0]))[0]


class _InverseIteration:
    """Each call improves the modes once, each with a shift beside its own exponent."""

    def __init__(self, equation: Equation, basis: np.ndarray, count: int) -> None:
        self._equation, self._count = equation, count
        self._modes = density_matrices(equation.xp.asarray(basis.T))

    def __call__(self, level: int) -> np.ndarray:
        """The slowest rates (1, count) after it."""
        equation = self._equation
        values, modes, residuals = self._ritz_pairs(level)
        if not np.isfinite(values).all():
            return np.full((1, self._count), math.nan)
        shifts = equation.exponents(values[None] + _OFFSET * equation.deflation)[0]
        for k, shift in enumerate(shifts):
            own, right = equation.at(np.zeros(1, int), shift[None]), residuals[None, None, k]
            modes[k] += own.roughly_solved(right, _INNER_RESIDUAL, level)[0, 0]
        self._modes = modes
        return np.sort(-equation.exponents(self._ritz_pairs(level)[0][None]).real)[:, : self._count]

    def _ritz_pairs(self, level: int) -> tuple[np.ndarray, Array, Array]:
        """K's eigenvalues within the modes' span, with their modes and residuals (modes, n, n)."""
        backend, xp, shape = self._equation.backend, self._equation.xp, self._modes.shape
        basis = xp.ascontiguousarray(xp.linalg.qr(self._modes.reshape(shape[0], -1).T)[0].T)
        deflated = self._equation.deflated(level, False)
        images = deflated(basis.reshape(1, *shape)).reshape(basis.shape)
        projected = backend.to_host(basis.conj() @ images.T)
        if not np.isfinite(projected).all():
            return projected[0] * math.nan, self._modes, self._modes
        values, vectors = np.linalg.eig(projected)
        modes, images = (xp.asarray(vectors.T) @ x for x in (basis, images))
        residuals = images - xp.asarray(values)[:, None] * modes
        return values, modes.reshape(shape), residuals.reshape(shape)
