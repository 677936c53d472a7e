"""The linear equations (z - K) X = R that give a steady state, its response and its modes.

K is the Liouvillian L of a system without t, and z an exponent. Otherwise it is the one-period map
M, and z = exp(exponent T). K also has the term γ tr(X) 1/n, which moves the steady state's
eigenvalue away from all the others and changes none of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array
from gpuflow.backends.stacks import dagger, frobenius
from gpuflow.dynamics.density.flow import LEVEL_GAIN, LEVEL_RATIO, Flow, Passage
from gpuflow.dynamics.density.stages import ORDER
from gpuflow.linalg.gmres import gmres
from gpuflow.steady.bands import Bands
from gpuflow.steady.elimination import Elimination
from gpuflow.steady.fused_elimination import LARGEST_BLOCK, FusedElimination
from gpuflow.steady.no_jumps import GeneratorWithoutJumps, PeriodWithoutJumps

Operator = Callable[[Array], Array]
PROBE_RESIDUAL = 1e-2  # of a random matrix's part along any one direction
_MOST_ROUNDS, _MOST_LEVELS, _MOST_PILOTS = 40, 8, 6
DIRECT_BASIS = 6
_LARGEST_REDUCTION = 1e-9  # that one round of GMRES is asked for
_AIM = 0.9  # of what is asked
_FULL_ROUND = 1e-3  # of the residual; a round that leaves more is only a restart
_SLOW_ROUND = 0.1  # of the last change
_BASIS_ENTRIES, _SHORTEST_BASIS, _LONGEST_BASIS = 2**26, 24, 300


def basis_length(size: int) -> int:
    """How many matrices GMRES keeps for each column."""
    return min(2 * size**2, max(_SHORTEST_BASIS, min(_LONGEST_BASIS, _BASIS_ENTRIES // size**2)))


def hermitian_part(states: Array) -> Array:
    return (states + dagger(states)) / 2


def random_matrices(count: int, size: int, seed: int = 0) -> np.ndarray:
    """(count, n, n): Hermitian, traceless and of unit norm. They are the same on every machine."""
    entries = np.random.default_rng(seed).standard_normal((count, size, size))
    entries -= entries.trace(0, 1, 2)[:, None, None] * np.eye(size) / size
    entries /= frobenius(entries, np)[:, None, None] + 1e-300
    return hermitian_part((1 + 1j) * entries)


class Solved(NamedTuple):
    x: Array  # (points, columns, n, n)
    change: np.ndarray  # (points, columns): of x in the last round, which had the most steps
    left: np.ndarray  # (points, columns): the residual after that round


class Equation(ABC):
    """At a batch of points, each with its own exponent."""

    is_direct = False  # its preconditioner nearly solves it

    def __init__(self, flow: Flow, exponent: np.ndarray | None = None) -> None:
        self.flow, self.backend, self.xp = flow, flow.backend, flow.backend.xp
        self.exponent = np.zeros(len(flow), complex) if exponent is None else exponent
        self.rate = flow.typical_rate

    @property
    @abstractmethod
    def deflation(self) -> np.ndarray:
        """γ (points,)."""

    @property
    @abstractmethod
    def z(self) -> np.ndarray: ...

    @abstractmethod
    def exponents(self, eigenvalues: np.ndarray) -> np.ndarray:
        """Those (points, count) that eigenvalues of K stand for."""

    @abstractmethod
    def at(self, rows: np.ndarray, exponent: np.ndarray) -> "Equation":
        """At some of the points, which may repeat, with other exponents."""

    @abstractmethod
    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Operator:
        """L, or M with the steps of that level."""

    @property
    @abstractmethod
    def preconditioner(self) -> Operator: ...

    @abstractmethod
    def rounding(self, states: Array) -> np.ndarray:
        """(points, columns): what rounding does to K X."""

    def norms(self, states: Array) -> np.ndarray:
        return self.backend.to_host(frobenius(states, self.xp))

    def deflated(self, level: np.ndarray | int, is_hermitian: bool) -> Operator:
        """K."""
        bare, weights = (
            self.bare(level, is_hermitian),
            self.xp.asarray(self.deflation / self.flow.size),
        )

        def apply(states: Array) -> Array:
            images = self.xp.array(bare(states), order="C")
            diagonal = images.reshape(*states.shape[:2], -1)[:, :, :: self.flow.size + 1]
            diagonal += (weights[:, None] * states.trace(0, 2, 3))[:, :, None]
            return images

        return apply

    def solve(
        self,
        right: Array,
        target: np.ndarray,
        is_hermitian: bool,
        absolute: float = 0,
        relative: float = 0,
    ) -> Solved:
        """X for R (points, columns, n, n), in rounds that each bring the residual within `target`.

        Each round starts from the residual with more steps, so its change shows the error of the
        one before, with all its magnification. They end when that is as small as is allowed.
        """
        x, shape = self.xp.zeros(right.shape, complex), right.shape[:2]
        # GMRES needs only a rough operator, as long as the rounds gain much.
        (level, rough), is_open = np.zeros((2, len(right)), int), np.ones(shape, bool)
        change, left = np.full((2, *shape), math.inf)
        for number in range(_MOST_ROUNDS):
            residual = right - self._shifted(level, is_hermitian)(x) if number else right
            before = self.norms(residual)
            aim = np.where(is_open, np.maximum(target, _LARGEST_REDUCTION * before), math.inf)
            step, after = self._correction(rough, residual, aim, is_hermitian)
            x, moved = x + step, self.norms(step)
            is_reached = after <= np.maximum(aim, _FULL_ROUND * before)
            is_settled = (moved <= absolute + relative * self.norms(x)) & (after <= target)
            is_settled &= (level > 0)[:, None]
            is_futile = ~(moved < change / 2) & (rough > 0)[:, None]
            is_stalled = np.where(is_reached, is_futile, ~(after < before / 2))
            is_slow = (is_open & is_reached & (moved > _SLOW_ROUND * change)).any(axis=1)
            change, left = (
                np.where(is_open & is_reached, moved, change),
                np.where(is_open, after, left),
            )
            is_open &= ~(is_settled | is_stalled) & (level < _MOST_LEVELS)[:, None]
            if not is_open.any():
                break
            rough = np.where(is_slow, level, rough)
            is_done = (is_reached | ~is_open).all(axis=1) & is_open.any(axis=1)
            if (is_first := is_done & (level == 0)).any():
                level = np.where(is_first, self._level_for(x, target, is_hermitian), level)
            level += is_done & ~is_first
        return Solved(x, change, left)

    def _level_for(self, states: Array, target: np.ndarray, is_hermitian: bool) -> np.ndarray:
        """The first level (points,) above 0 whose own error leaves residuals near the target."""
        return np.ones(len(states), int)

    def roughly_solved(self, right: Array, reduction: float, level: int) -> Array:
        """X from a single round, for an R that need not be Hermitian."""
        return self._correction(level, right, reduction * self.norms(right), False)[0]

    def _shifted(self, level: np.ndarray | int, is_hermitian: bool) -> Operator:
        z, deflated = (
            self.xp.asarray(self.z)[:, None, None, None],
            self.deflated(level, is_hermitian),
        )
        # GMRES could not remove a rounding error that is not Hermitian, and would keep trying.
        kept = hermitian_part if is_hermitian else self.xp.asarray
        return lambda states: kept(z * states - deflated(states))

    def _correction(
        self, level: np.ndarray | int, residual: Array, aim: np.ndarray, is_hermitian: bool
    ) -> tuple[Array, np.ndarray]:
        """Hermitian matrices are real vectors to GMRES, so that they stay Hermitian."""
        xp, shape, before = self.xp, residual.shape, self.norms(residual)
        if not (is_open := before > aim).any():
            return xp.zeros_like(residual), before
        operator = self._shifted(level, is_hermitian)

        def preconditioned(states: Array) -> Array:
            found = self.preconditioner(states)
            return hermitian_part(found) if is_hermitian else found

        def as_vectors(states: Array) -> Array:
            flat = xp.ascontiguousarray(states).reshape(shape[0] * shape[1], -1)
            return flat.view(float) if is_hermitian else flat

        def product(vectors: Array) -> Array:
            self.flow.progress.advance(1)
            return as_vectors(operator(preconditioned(vectors.view(complex).reshape(shape))))

        step, mask = xp.zeros_like(residual), xp.asarray(is_open)[:, :, None, None]
        if self.is_direct:
            step = xp.where(mask, preconditioned(residual), 0)
            residual = residual - operator(step)
            if not ((before := self.norms(residual)) > aim).any():
                return step, before
        most = DIRECT_BASIS if self.is_direct else basis_length(self.flow.size)
        found = gmres(product, as_vectors(residual), _AIM * aim.ravel(), most, self.backend)
        more = xp.where(mask, preconditioned(found.view(complex).reshape(shape)), 0)
        # GMRES's own figure leaves out the rounding of a preconditioner that is nearly singular.
        after = self.norms(residual - operator(more))
        is_gain = xp.asarray(after < before)[:, :, None, None]
        return step + xp.where(is_gain, more, 0), np.fmin(after, before)


class StaticEquation(Equation):
    def __init__(self, flow: Flow, bands: Bands | None, exponent: np.ndarray | None = None) -> None:
        """With `bands`, it is solved by elimination."""
        super().__init__(flow, exponent)
        self._bands, self.is_direct = bands, bands is not None

    @property
    def deflation(self) -> np.ndarray:
        return self.rate

    @property
    def z(self) -> np.ndarray:
        return self.exponent

    def exponents(self, eigenvalues: np.ndarray) -> np.ndarray:
        return eigenvalues

    def at(self, rows: np.ndarray, exponent: np.ndarray) -> Equation:
        return StaticEquation(self.flow.take(rows), self._bands, exponent)

    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Operator:
        (own,) = self.flow.segments
        (table,) = own.action.tables(own.static_values()[None])
        return lambda states: own.action.apply(table, states, is_hermitian)

    @cached_property
    def preconditioner(self) -> Operator:
        if self._bands is None:
            return GeneratorWithoutJumps(self.flow, self.rate, self.exponent.imag)
        is_fused = self.backend.launcher is not None and self._bands.sizes.max() <= LARGEST_BLOCK
        method = FusedElimination if is_fused else Elimination
        return method(self._bands, self.flow, self.rate, self.exponent)

    def rounding(self, states: Array) -> np.ndarray:
        (own,) = self.flow.segments
        sums = own.entries.row_sums(own.values(np.zeros((1, len(self.flow))))[0], self.xp)
        of_terms = self.norms(states * (sums[:, None, :, None] + sums[:, None, None, :]))
        return EPSILON * (of_terms + self.deflation[:, None] / math.sqrt(self.flow.size))


class PeriodicEquation(Equation):
    def __init__(
        self, flow: Flow, exponent: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> None:
        super().__init__(flow, exponent)
        self.scale = self._scale_for_any_matrix() if scale is None else scale

    def _scale_for_any_matrix(self) -> np.ndarray:
        """Steps that damp by themselves could hide a second steady state, however empty it is."""
        flow, scale = self.flow, np.ones(len(self.flow))
        states = self.xp.zeros((len(flow), 1, 1, 1)) + self.xp.asarray(
            random_matrices(1, flow.size)
        )
        allowed = np.maximum(PROBE_RESIDUAL / 4 / flow.size * self.deflation, 1e-12)
        for _ in range(_MOST_PILOTS):
            passages = [flow.passage(scale=scale, level=level) for level in (0, 1)]
            distance = self.norms(
                passages[0].apply(states, True) - passages[1].apply(states, True)
            )[:, 0]
            excess = np.where(
                np.isfinite(passages[1].steps), np.nan_to_num(distance / allowed, nan=math.inf), 0
            )
            scale *= np.where(excess > 1, np.clip((2 * excess) ** (1 / ORDER), 1.1, 3), 1)
            if not (excess > LEVEL_GAIN**2).any():
                break
        return scale

    @property
    def deflation(self) -> np.ndarray:
        return np.minimum(self.rate * self.flow.period, 1)

    @property
    def z(self) -> np.ndarray:
        return np.exp(self.exponent * self.flow.period)

    def exponents(self, eigenvalues: np.ndarray) -> np.ndarray:
        return np.log(eigenvalues + 0j) / self.flow.period[:, None]

    def at(self, rows: np.ndarray, exponent: np.ndarray) -> Equation:
        return PeriodicEquation(self.flow.take(rows), exponent, self.scale[rows])

    def period(self, level: np.ndarray | int, frequency: np.ndarray | float = 0.0) -> Passage:
        return self.flow.passage(scale=self.scale, level=level, kept=1.0, frequency=frequency)

    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Operator:
        return partial(self.period(level).apply, is_hermitian=is_hermitian)

    def _level_for(self, states: Array, target: np.ndarray, is_hermitian: bool) -> np.ndarray:
        images = [self.bare(level, is_hermitian)(states) for level in (0, 1)]
        allowed = np.maximum(target, self.rounding(states))
        excess = np.nan_to_num(self.norms(images[1] - images[0]) / (allowed + 1e-300)).max(axis=1)
        levels = np.log(np.maximum(excess, 1)) / (ORDER * math.log(LEVEL_RATIO))
        return np.clip(np.round(levels), 1, _MOST_LEVELS - 2).astype(int)

    @cached_property
    def preconditioner(self) -> Operator:
        return PeriodWithoutJumps(self.period(1), self.rate, self.exponent.imag)

    def rounding(self, states: Array) -> np.ndarray:
        # The phases' errors are spread over many coherences, of which few decay slowly.
        angles = self.flow.radians[:, None] / math.sqrt(self.flow.size)
        of_phases = self.norms(states * (angles[..., :, None] + angles[..., None, :]))
        of_steps = (2 + np.sqrt(self.period(1).steps))[:, None] * self.norms(states)
        return EPSILON * (of_steps + of_phases)
