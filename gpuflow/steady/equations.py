"""The linear equations (z - K) X = R that give a steady state, its response and its modes.

K is the Liouvillian L of a system without t, and z an exponent. Otherwise it is the one-period map
M, and z = exp(exponent T). K also has the term γ tr(X) 1/n, which moves the steady state's
eigenvalue away from all the others and changes none of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import frobenius, hermitian_part
from gpuflow.dynamics.density.flow import Flow
from gpuflow.linalg.gmres import gmres

Superoperator = Callable[[Array], Array]
PROBE_RESIDUAL = 1e-2  # of a random matrix's part along any one direction
_MOST_ROUNDS, MOST_LEVELS = 40, 8
DIRECT_BASIS = 6
_LARGEST_REDUCTION = 1e-9  # that one round of GMRES is asked for
_AIM = 0.9  # of what is asked
_FULL_ROUND = 1e-3  # of the residual; a round that leaves more is only a restart
_SLOW_ROUND = 0.1  # of the last change
_BASIS_ENTRIES, _SHORTEST_BASIS, _LONGEST_BASIS = 2**26, 24, 300


def basis_length(size: int) -> int:
    """How many matrices GMRES keeps for each column."""
    return min(2 * size**2, max(_SHORTEST_BASIS, min(_LONGEST_BASIS, _BASIS_ENTRIES // size**2)))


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
    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Superoperator:
        """L, or M with the steps of that level."""

    @property
    @abstractmethod
    def preconditioner(self) -> Superoperator: ...

    @abstractmethod
    def rounding(self, states: Array) -> np.ndarray:
        """(points, columns): what rounding does to K X."""

    def at_each_point(self, matrices: Array) -> Array:
        """(points, columns, n, n), from (columns, n, n)."""
        return self.xp.zeros((len(self.flow), 1, 1, 1), complex) + self.xp.asarray(matrices)

    def norms(self, states: Array) -> np.ndarray:
        return self.backend.to_host(frobenius(states, self.xp))

    def deflated(self, level: np.ndarray | int, is_hermitian: bool) -> Superoperator:
        """K."""
        bare = self.bare(level, is_hermitian)
        weights = self.xp.asarray(self.deflation / self.flow.size)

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
            change = np.where(is_open & is_reached, moved, change)
            left = np.where(is_open, after, left)
            is_open &= ~(is_settled | is_stalled) & (level < MOST_LEVELS)[:, None]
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

    def _shifted(self, level: np.ndarray | int, is_hermitian: bool) -> Superoperator:
        z = self.xp.asarray(self.z)[:, None, None, None]
        deflated = self.deflated(level, is_hermitian)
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
