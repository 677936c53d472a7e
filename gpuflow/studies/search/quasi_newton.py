"""The method of Broyden, Fletcher, Goldfarb and Shanno within bounds, for many varied numbers."""

import numpy as np

from gpuflow.outputs import Arrays
from gpuflow.studies.search.descent import (
    LARGEST_RADIUS,
    Descent,
    Searches,
    Verdict,
    held_by_a_bound,
)
from gpuflow.studies.search.surroundings import Surroundings

_QUIET_STEPS = 10  # in a row; fewer may come before the method has learnt of a soft direction
_KICK = 1e-3


class QuasiNewton(Descent):
    """It keeps the inverse of its estimate of the Hessian."""

    @property
    def most_steps(self) -> int:
        return 2000 + 20 * self.quest.count

    def begin(self, numbers: np.ndarray, places: np.ndarray, guide: Arrays) -> Searches:
        searches, count = super().begin(numbers, places, guide), len(numbers)
        steepest = abs(searches.site.jacobian).max(axis=2, keepdims=True)
        scale = np.where(steepest > 0, searches.radius[:, None, None] / steepest, 1.0)
        searches.memory = {
            "inverse": scale * np.eye(self.quest.count),
            "quiet steps": np.zeros(count, int),
            "to beat": np.full(count, np.inf),
        }
        return searches

    def step(self, searches: Searches) -> None:
        site, memory = searches.site, searches.memory
        gradient, inverse = site.jacobian[:, 0].copy(), memory["inverse"]
        is_held = held_by_a_bound(site.place, -gradient)
        while True:
            wanted = -(inverse @ (gradient * ~is_held)[:, :, None])[:, :, 0] * ~is_held
            if not (is_blocked := held_by_a_bound(site.place, wanted)).any():
                break
            is_held |= is_blocked
        share = np.fmin(1, searches.radius / abs(wanted).max(axis=1))
        places = (site.place + share[:, None] * wanted).clip(0, 1)
        step, new = places - site.place, self.tried(searches, places)
        expected, fall = -(gradient * step).sum(axis=1), site.objective - new.objective
        change = np.where(new.is_good[:, None], new.jacobian[:, 0] - gradient, 0) * ~is_held
        noise, length = site.objective_noise, abs(step).max(axis=1)
        # Where rounding hides the fall, the slopes at both ends still tell it.
        by_slopes = expected - (change * step).sum(axis=1) / 2
        is_taken = new.is_good & (np.where(abs(fall) > noise, fall, by_slopes) > 0)
        _update(inverse, step, change, is_taken)
        wider = np.minimum(np.maximum(searches.radius, 2 * length), LARGEST_RADIUS)
        searches.radius = np.where(is_taken, wider, np.minimum(searches.radius, length) / 3)
        is_quiet = (abs(expected) <= noise) | (length <= self.quest.within)
        memory["quiet steps"] = (memory["quiet steps"] + 1) * is_quiet
        searches.verdict[memory["quiet steps"] >= _QUIET_STEPS] = Verdict.RESTING
        site[is_taken] = new[is_taken]

    def judge(self, searches: Searches) -> None:
        """It may rest on a saddle, so it is kicked until it comes to rest no lower than before."""
        site, memory = searches.site, searches.memory
        gradient = site.jacobian[:, 0] * ~held_by_a_bound(site.place, -site.jacobian[:, 0])
        steepest = np.nan_to_num(gradient / np.linalg.norm(gradient, axis=1, keepdims=True))
        around = Surroundings(
            self, searches, steepest[:, :, None], np.full((len(gradient), 1), _KICK / 4)
        )
        searches.verdict = np.where(around.is_rough(True), Verdict.ROUGH, Verdict.FOUND)
        searches.verdict[around.is_blocked()] = Verdict.BLOCKED
        is_lower, places = around.lowest()
        is_kicked = ~is_lower & (site.objective < memory["to beat"])
        kick = np.random.default_rng(0).uniform(-_KICK, _KICK, self.quest.count)
        places[is_kicked] = (site.place[is_kicked] + kick).clip(0, 1)
        rested, noise = site.objective.copy(), site.objective_noise.copy()
        if len(rows := np.flatnonzero(is_lower | is_kicked)):
            self.set_off(searches, rows, places[rows])
        margin = 10 * noise + _KICK * abs(site.objective - rested)
        memory["to beat"][is_kicked], memory["quiet steps"][:] = (rested - margin)[is_kicked], 0


def _update(
    inverse: np.ndarray, step: np.ndarray, change: np.ndarray, is_taken: np.ndarray
) -> None:
    """From a step and the change of the gradient over it.

    Where the objective is flatter than the estimate had it, all of the estimate is scaled, as
    Al-Baali proposed. Otherwise it would take a step for each direction to learn that.
    """
    product, image = (step * change).sum(axis=1), (inverse @ change[:, :, None])[:, :, 0]
    is_convex = product > 1e-12 * np.linalg.norm(step, axis=1) * np.linalg.norm(change, axis=1)
    weight = (image * change).sum(axis=1)
    growth = np.where(is_convex, (product / weight).clip(1, 100), 1 + is_taken)
    inverse *= growth[:, None, None]
    image, weight = image * growth[:, None], weight * growth
    rate = np.where(is_convex, 1 / product, 0)[:, None]
    other = rate * ((1 + rate * weight[:, None]) / 2 * step - image)
    inverse += np.stack([step, other], axis=2) @ np.stack([other, step], axis=1)
