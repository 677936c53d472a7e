"""Newton's method in a trust region, and for a root or a fit that of Gauss and Newton."""

from typing import NamedTuple

import numpy as np

from gpuflow.studies.search.descent import (
    LARGEST_RADIUS,
    Descent,
    Searches,
    Verdict,
    held_by_a_bound,
)
from gpuflow.studies.search.landscape import Landscape, Site
from gpuflow.studies.search.surroundings import VISIBLE, Surroundings

MOST_FOR_A_HESSIAN = 6  # varied numbers; it takes a point for each pair
_FURTHEST_PROBE = 0.05


class _Quadratic(NamedTuple):
    """The objective near a site, along its principal directions."""

    directions: np.ndarray  # (searches, numbers, directions)
    slopes: np.ndarray  # (searches, directions)
    curvatures: np.ndarray

    def step(self, radius: np.ndarray) -> np.ndarray:
        """The lowest point within the radius, by the iteration of Moré and Sorensen."""
        slopes, radius = self.slopes, radius[:, None]
        shifted = self.curvatures - self.curvatures.min(axis=1, keepdims=True).clip(max=0)
        damping = (abs(slopes) / radius - shifted).max(axis=1, keepdims=True).clip(min=0)
        for _ in range(8):
            divisor = np.where(slopes == 0, 1, shifted + damping)
            step = -slopes / divisor
            length = np.linalg.norm(step, axis=1, keepdims=True)
            rate = (step**2 / divisor).sum(axis=1, keepdims=True)
            damping = damping + np.where(
                length > radius, (length / radius - 1) * length**2 / rate, 0
            )
        return np.asarray(np.einsum("snd,sd->sn", self.directions, step))

    def fall(self, step: np.ndarray) -> np.ndarray:
        along = np.einsum("snd,sn->sd", self.directions, step)
        return np.asarray(-(along * (self.slopes + along * self.curvatures / 2)).sum(axis=1))


class Newton(Descent):
    def __init__(self, landscape: Landscape) -> None:
        super().__init__(landscape)
        self.with_hessian = self.quest.goal == "minimize"

    @property
    def most_steps(self) -> int:
        return 200 + 10 * self.quest.count

    def _held(self, site: Site) -> np.ndarray:
        weights = np.ones_like(site.values) if self.with_hessian else site.values
        return held_by_a_bound(site.place, -np.einsum("se,sen->sn", weights, site.jacobian))

    def _model(self, site: Site, is_held: np.ndarray) -> _Quadratic:
        """A number that is held gets a direction of its own, with no slope and a high curvature."""
        free, count = ~is_held[:, None], self.quest.count
        matrix = (
            site.hessian * free * free.swapaxes(1, 2) if self.with_hessian else site.jacobian * free
        )
        size = np.linalg.norm(matrix, axis=(1, 2), keepdims=True) + 1e-150
        stiff = size * is_held[:, None] * np.diag(2.0 + np.arange(count))
        if self.with_hessian:
            curvatures, directions = np.linalg.eigh(matrix + stiff)
            slopes = rates = (site.jacobian * free @ directions)[:, 0]
        else:
            left, rates, right = np.linalg.svd(np.hstack([matrix, stiff]), full_matrices=False)
            directions, curvatures = right.swapaxes(1, 2), 2 * rates**2
            slopes = 2 * rates * (site.values[:, None] @ left[:, :-count])[:, 0]
        blur = np.linalg.norm(directions / site.spacing[:, :, None], axis=1)
        is_real = abs(rates) > np.linalg.norm(site.noise, axis=1)[:, None] * blur / 4
        return _Quadratic(directions, slopes * is_real, curvatures)

    def step(self, searches: Searches) -> None:
        site, is_held = searches.site, self._held(searches.site)
        while True:
            model = self._model(site, is_held)
            step = model.step(searches.radius) * ~is_held
            if not (is_blocked := held_by_a_bound(site.place, step)).any():
                break
            is_held |= is_blocked
        room = np.where(step == 0, np.inf, ((step > 0) - site.place) / step)
        share = room.min(axis=1, keepdims=True).clip(max=1)
        places = np.where(room <= share, step > 0, site.place + share * step).clip(0, 1)
        step, new = places - site.place, self.tried(searches, places)
        expected, fall = model.fall(step), site.objective - new.objective
        is_negligible = expected <= site.objective_noise
        least = np.where(is_negligible, -site.objective_noise, 0.1 * expected)
        is_taken, length = new.is_good & (fall >= least), np.linalg.norm(step, axis=1)
        wider = np.maximum(searches.radius, 2 * length * (fall > 0.75 * expected))
        searches.radius = np.where(is_taken, np.minimum(wider, LARGEST_RADIUS), length / 4)
        is_small = is_negligible | (abs(step).max(axis=1) <= self.quest.within)
        searches.verdict[is_small & ~(is_taken & (share[:, 0] < 1))] = Verdict.RESTING
        site[is_taken] = new[is_taken]

    def judge(self, searches: Searches) -> None:
        site, count = searches.site, len(searches.number)
        directions, slopes, curvatures = self._model(site, self._held(site))
        visible = np.sqrt(VISIBLE * site.objective_noise[:, None] / abs(curvatures))
        stencil = 2 * (abs(directions) * site.spacing[:, :, None]).max(axis=1)
        around = Surroundings(
            self, searches, directions, np.fmin(visible, _FURTHEST_PROBE).clip(stencil)
        )
        # Where the model is level, the nearest probes would only show noise.
        is_sloping = abs(slopes) > abs(curvatures) * around.reach
        verdict = np.where(around.is_rough(is_sloping), Verdict.ROUGH, Verdict.FOUND)
        if self.quest.goal == "zero":
            verdict[around.is_flat()] = Verdict.FLAT
        verdict[around.is_blocked()] = Verdict.BLOCKED
        if self.quest.goal == "zero":
            is_settled = _is_a_root(site, self.quest.within)
            verdict[~is_settled & (verdict != Verdict.BLOCKED)] = Verdict.NO_ROOT
        else:
            is_settled = np.zeros(count, bool)
            if self.quest.goal == "fit":
                verdict[(verdict == Verdict.FOUND) & _is_singular(site)] = Verdict.INDISTINCT
        searches.verdict = verdict
        is_lower, places = around.lowest()
        if len(rows := np.flatnonzero(is_lower & ~is_settled)):
            self.set_off(searches, rows, places[rows])


def _is_a_root(site: Site, within: float) -> np.ndarray:
    """Whether each residual is within its error, or a step of `within` would remove it."""
    step = (np.linalg.pinv(site.jacobian) @ site.values[:, :, None])[:, :, 0]
    left = site.values - (site.jacobian @ step[:, :, None])[:, :, 0]
    is_removed = abs(left) <= site.noise + 0.01 * abs(site.jacobian).sum(axis=2) * within
    is_near = is_removed.all(axis=1) & (abs(step).max(axis=1) <= within)
    return np.asarray(is_near | (abs(site.values) <= site.noise).all(axis=1))


def _is_singular(site: Site) -> np.ndarray:
    """Whether the Jacobian's columns could be dependent, for all that its differences can tell."""
    lengths = np.linalg.norm(site.jacobian, axis=1) + 1e-300
    noise = np.linalg.norm(site.noise, axis=1)[:, None] / site.spacing / lengths
    truncation = (site.spacing * np.linalg.norm(site.bend, axis=1) / lengths) ** 2
    unsure = np.maximum(noise + truncation, 10 * site.spacing**2).max(axis=1)
    singular = np.linalg.svd(site.jacobian / lengths[:, None], compute_uv=False)
    return np.asarray((singular[:, -1] <= unsure) | (singular.shape[1] < lengths.shape[1]))


def standard_errors(site: Site) -> np.ndarray:
    """The root of the diagonal of (JᵀJ)⁻¹, in the units of a place."""
    _, singular, right = np.linalg.svd(np.nan_to_num(site.jacobian), full_matrices=False)
    return np.asarray(np.linalg.norm(right / singular[:, :, None], axis=1))
