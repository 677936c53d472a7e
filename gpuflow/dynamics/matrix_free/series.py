"""exp(-i ∫ H dt) on states by polynomials in H, for any sparse H(t).

Their lengths follow from bounds on the norms of H's parts. So the error is bounded for every state,
and all states get the very same linear map.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from gpuflow.backends.base import EPSILON, Array
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.matrix_free.terms import Combination
from gpuflow.expr.drives import Drives

DRIVE_TERMS = 14  # of the polynomial that stands for a drive during a step
MOST_STEPS = 2**20
_RADIANS_PER_STEP = 3.0  # a longer step would lose digits to the size of its terms
_MOST_ORDER, _MOST_HALVINGS = 80, 12
_NODES = chebyshev.chebpts1(DRIVE_TERMS + 2)


class ChebyshevSeries:
    """exp(-iHt) = Σ_k (2 - δ_k0) (-i)^k J_k(rt) T_k(H / r), for a static H of norm at most r."""

    def __init__(self, h: Combination, duration: np.ndarray, tolerance: float, sign: int) -> None:
        """With `sign` -1 it is the inverse."""
        from scipy.special import jv  # slow to import, and only large systems need it

        xp, (centre, radius) = h.terms.backend.xp, h.extent
        radians = np.nan_to_num(radius * duration)
        is_hopeless = radians > MOST_STEPS
        radians[is_hopeless] = 0
        orders = np.arange(math.ceil(radians.max() + 16 * radians.max() ** (1 / 3) + 20))
        terms = (2 - (orders == 0)) * jv(orders, radians[:, None])
        tails = abs(terms)[:, ::-1].cumsum(axis=1)[:, ::-1]
        is_kept = tails > max(tolerance, EPSILON)
        self.work, counts = int(is_kept.sum(axis=1).max()), is_kept.sum(axis=1)
        self.error = tails.max(axis=1, where=~is_kept, initial=0) + EPSILON * (
            4 * counts + 2 * abs(centre) * duration
        )
        self.error[is_hopeless] = math.inf
        turns = (-1j * sign) ** (orders % 4) * np.exp(-1j * sign * centre * duration)[:, None]
        self._terms = xp.asarray((terms * is_kept * turns).T[: self.work, :, None, None])
        self._h, self._centre = h, xp.asarray(centre[:, None, None])
        self._scale = xp.asarray(2 / np.maximum(radius, 1e-300)[:, None, None])

    def apply(self, states: Array, progress: Progress) -> Array:
        total, earlier = self._terms[0] * states, None
        for term in self._terms[1:]:
            following = self._h.apply(states)
            following -= self._centre * states
            following *= self._scale if earlier is not None else self._scale / 2
            if earlier is not None:
                following -= earlier
            earlier, states = states, following
            total += term * states
            progress.advance(1)
        return total


class Steps(NamedTuple):
    """Stretches of time at one point, on each of which the drives are polynomials."""

    start: np.ndarray  # (steps,)
    width: np.ndarray
    series: np.ndarray  # (steps, drives, DRIVE_TERMS): Chebyshev's, over the step
    misfit: np.ndarray  # (steps,): ∫‖δH‖dt of those

    @classmethod
    def resolving(
        cls,
        drives: Drives,
        inputs: np.ndarray,
        slices: tuple[np.ndarray, np.ndarray],
        norms: np.ndarray,
        radians: float,
        tolerance: float,
    ) -> "Steps | None":
        """Cut slices (starts, widths) into steps of so many radians; None if too many are needed.

        `norms` are those of each drive's matrix, and then of the static one.
        """
        (start, width), total = slices, max(slices[1].sum(), 1e-300)
        found: list[Steps] = []
        for halvings in range(_MOST_HALVINGS + 1):
            times = start + (_NODES[:, None] + 1) / 2 * width
            values = np.array(drives.values(inputs, times, np)).reshape(len(drives), *times.shape)
            series = (_to_chebyshev() @ values).transpose(2, 0, 1)
            peaks, tails = abs(series).sum(axis=2), abs(series[:, :, DRIVE_TERMS:]).sum(axis=2)
            action, misfit = (
                (peaks @ norms[:-1] + norms[-1]) * width,
                2 * tails @ norms[:-1] * width,
            )
            noise = 16 * EPSILON * (action + peaks @ norms[:-1] * abs(start))
            is_rough = misfit > np.maximum(tolerance * width / total, noise)
            # A drive that turns far within a step has large powers, which lose digits too.
            powers = abs(series[:, :, :DRIVE_TERMS] @ _to_powers()) @ (
                1 / np.arange(1, DRIVE_TERMS + 1)
            )
            is_rough |= powers @ norms[:-1] * width > radians
            is_rough &= halvings < _MOST_HALVINGS
            pieces = np.maximum(np.ceil(action / radians), 1 + is_rough)
            if not pieces.sum() + sum(len(x.start) for x in found) <= MOST_STEPS:
                return None
            is_done = (pieces == 1) | (halvings == _MOST_HALVINGS)
            found.append(
                cls(*(x[is_done] for x in (start, width, series[:, :, :DRIVE_TERMS], misfit)))
            )
            counts = np.where(is_done, 0, pieces).astype(int)
            parent, width = np.repeat(np.arange(len(counts)), counts), width / pieces
            start = (
                start[parent]
                + (np.arange(len(parent)) - (counts.cumsum() - counts)[parent]) * width[parent]
            )
            if not len(width := width[parent]):
                break
        joined = cls(*map(np.concatenate, zip(*found, strict=True)))
        return cls(*(x[joined.start.argsort()] for x in joined))


class TaylorSeries:
    """Steps of x_(k+1) = -ih/(k+1) Σ_d Σ_j f_dj H_d x_(k-j), where x = Σ x_k, at one point.

    The same recurrence on the norms of the f and the H bounds every term that is left out.
    """

    def __init__(
        self,
        parts: Sequence[Combination],
        drives: Drives,
        inputs: np.ndarray,
        slices: tuple[np.ndarray, np.ndarray],
        tolerance: float,
        sign: int,
    ) -> None:
        """`parts` has each drive's matrix, then the static one. `sign` -1 gives the inverse."""
        *self._driven, self._static = parts
        self._xp, (centre, radius) = parts[0].terms.backend.xp, self._static.extent
        self._centre, norms = (
            float(centre[0]),
            np.array([*(x.norm[0] for x in self._driven), radius[0]]),
        )
        steps = Steps.resolving(drives, inputs, slices, norms, _RADIANS_PER_STEP, tolerance / 2)
        self._steps: list[tuple[complex, Array, int]] = []
        self.work, self.error = 0, np.full(1, math.inf)
        if steps is None or not len(steps.start):
            self.error[:] = 0 if steps else math.inf
            return
        series = steps.series * sign ** np.arange(DRIVE_TERMS)  # going back reverses each step
        is_noise = abs(series) <= 2 * EPSILON * abs(series).max(axis=2, keepdims=True)
        powers = np.where(is_noise, 0, series) @ _to_powers()
        rates = np.einsum("sdj,d->sj", abs(powers), norms[:-1]) + norms[-1] * (
            np.arange(DRIVE_TERMS) == 0
        )
        bounds = _majorants(rates * steps.width[:, None])
        tails = bounds[:, ::-1].cumsum(axis=1)[:, ::-1]
        allowed = np.maximum(tolerance / 2 * steps.width / steps.width.sum(), EPSILON)
        orders = np.minimum((tails > allowed[:, None]).sum(axis=1), _MOST_ORDER - 1)
        left_out = tails[np.arange(len(orders)), orders] + _MOST_ORDER * bounds[:, -1]
        rounding = EPSILON * (4 * tails[:, 0] + 2 * abs(self._centre) * steps.width)
        self.work, self.error[:] = int(orders.sum()), (left_out + rounding + steps.misfit).sum()
        planned = zip(
            (-1j * sign * steps.width).tolist(),
            self._xp.asarray(powers + 0j),
            orders.tolist(),
            strict=True,
        )
        self._steps = list(planned)[::sign]

    def apply(self, states: Array, progress: Progress) -> Array:
        xp, shape = self._xp, states.shape
        terms = xp.zeros((DRIVE_TERMS, states.size), complex)  # x_k is in the row k % DRIVE_TERMS
        ages = xp.asarray((np.arange(DRIVE_TERMS)[:, None] - np.arange(DRIVE_TERMS)) % DRIVE_TERMS)
        for h, powers, order in self._steps:
            term, states, weights = states, states.copy(), powers[:, ages]
            for k in range(order - 1):
                terms[k % DRIVE_TERMS], known = term.ravel(), min(k + 1, DRIVE_TERMS)
                mixtures = weights[:, k % DRIVE_TERMS, :known] @ terms[:known]
                following = self._static.apply(term)
                following -= self._centre * term
                for part, mixture in zip(self._driven, mixtures, strict=True):
                    following += part.apply(mixture.reshape(shape))
                following *= h / (k + 1)
                states += (term := following)
                progress.advance(1)
            states *= np.exp(h * self._centre)
        return states


def _majorants(rates: np.ndarray) -> np.ndarray:
    """Bounds (steps, order) on ‖x_k‖, from those (steps, terms) on hH's Taylor coefficients."""
    bounds = np.zeros((len(rates), _MOST_ORDER))
    bounds[:, 0] = 1
    for k in range(_MOST_ORDER - 1):
        known = min(k + 1, rates.shape[1])
        bounds[:, k + 1] = (rates[:, :known] * bounds[:, k::-1][:, :known]).sum(axis=1) / (k + 1)
    return bounds


@cache
def _to_chebyshev() -> np.ndarray:
    return np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))


@cache
def _to_powers() -> np.ndarray:
    """Row j has T_j(2u - 1) in powers of u."""
    rows = (
        chebyshev.Chebyshev.basis(j, [0, 1]).convert(kind=polynomial.Polynomial).coef
        for j in range(DRIVE_TERMS)
    )
    return np.array([np.pad(row, (0, DRIVE_TERMS - len(row))) for row in rows])
