"""What all methods of searching share: a batch that advances until each search has its verdict."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpuflow.outputs import Arrays
from gpuflow.studies.search.landscape import FIRST_SPACING, Landscape, PerSearch, Site

FIRST_RADIUS, LARGEST_RADIUS = 0.05, 0.25  # of the bounds' width
_SHORTEST_TO_RESOLVE_A_CROSSING = 1e-5


class Verdict(IntEnum):
    MOVING = 0
    RESTING = 1  # its steps have become negligible, and its surroundings are yet to be looked at
    FOUND = 2
    NOT_STARTED = 3
    TOO_SLOW = 4
    BLOCKED = 5
    ROUGH = 6
    NO_ROOT = 7
    FLAT = 8
    INDISTINCT = 9


CAUSES = {
    Verdict.NOT_STARTED: "the search cannot start: the objective is not finite at the start, or "
    "that or a point beside it is flagged",
    Verdict.TOO_SLOW: "the search did not converge",
    Verdict.BLOCKED: "the search ran into flagged points, or lost a level that it follows",
    Verdict.ROUGH: "the search ended at a jump or a kink, or the objective is too noisy",
    Verdict.NO_ROOT: "no root was found within the bounds",
    Verdict.FLAT: "the expression is zero within its error all around, so it has no single root",
    Verdict.INDISTINCT: "the data cannot tell the fit's parameters apart",
}


@dataclass
class Searches(PerSearch):
    number: np.ndarray  # in the landscape
    site: Site
    radius: np.ndarray  # of the next step
    verdict: np.ndarray
    steps: np.ndarray
    memory: Arrays  # the method's own


class Descent(ABC):
    with_hessian = False

    def __init__(self, landscape: Landscape) -> None:
        self.landscape, self.quest = landscape, landscape.quest

    @property
    @abstractmethod
    def most_steps(self) -> int: ...

    @abstractmethod
    def step(self, searches: Searches) -> None:
        """Try one step of each."""

    @abstractmethod
    def judge(self, searches: Searches) -> None:
        """Give each of these resting searches its verdict, or set it moving again."""

    def begin(self, numbers: np.ndarray, places: np.ndarray, guide: Arrays) -> Searches:
        spacing, count = np.full(places.shape, FIRST_SPACING), len(numbers)
        site = self.landscape.site(numbers, places, guide, spacing, self.with_hessian)
        verdict = np.where(site.is_good, Verdict.MOVING, Verdict.NOT_STARTED)
        return Searches(numbers, site, np.full(count, FIRST_RADIUS), verdict, 0 * numbers, {})

    def tried(self, searches: Searches, places: np.ndarray) -> Site:
        """A place that a search could go to is good."""
        site, spacing = searches.site, searches.site.next_spacing()
        new = self.landscape.site(searches.number, places, site.guide, spacing, self.with_hessian)
        is_long = abs(places - site.place).max(axis=1) > _SHORTEST_TO_RESOLVE_A_CROSSING
        new.is_good &= ~(new.has_jumped_a_crossing & is_long)
        return new

    def set_off(self, searches: Searches, rows: np.ndarray, places: np.ndarray) -> None:
        """Move some of the searches to these places, from which they go on."""
        new, site = self.tried(searches[rows], places), searches.site
        distance = np.linalg.norm(places - site.place[rows], axis=1)
        searches.radius[rows] = np.minimum(4 * distance, LARGEST_RADIUS)
        searches.verdict[rows] = np.where(new.is_good, Verdict.MOVING, Verdict.BLOCKED)
        site[rows[new.is_good]] = new[new.is_good]

    def run(self, searches: Searches, report: Callable[[Searches], None]) -> None:
        verdict = searches.verdict
        while True:
            is_open = verdict <= Verdict.RESTING
            verdict[is_open & (searches.site.objective < self.quest.below)] = Verdict.FOUND
            verdict[(verdict == Verdict.MOVING) & (searches.steps >= self.most_steps)] = (
                Verdict.TOO_SLOW
            )
            if (state := verdict.min()) > Verdict.RESTING:
                return
            some = searches[rows := np.flatnonzero(verdict == state)]
            (self.step if state == Verdict.MOVING else self.judge)(some)
            some.steps += 1
            searches[rows] = some
            report(searches)


def held_by_a_bound(places: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return ((places <= 0) & (directions < 0)) | ((places >= 1) & (directions > 0))
