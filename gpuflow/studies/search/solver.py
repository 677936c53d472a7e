"""Running the searches of a batch, and giving each point its results at the values found."""

import math
from typing import Any, cast

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.tasks.activity import note
from gpuflow.engine.tasks.checkpoints import Checkpoint
from gpuflow.engine.workload import Batch, LineSolver, Workload
from gpuflow.outputs import Arrays
from gpuflow.solution import Solution, Status
from gpuflow.studies.search.descent import CAUSES, Searches, Verdict
from gpuflow.studies.search.landscape import Landscape, Quest
from gpuflow.studies.search.newton import MOST_FOR_A_HESSIAN, Newton, standard_errors
from gpuflow.studies.search.quasi_newton import QuasiNewton
from gpuflow.studies.search.scanning import scan
from gpuflow.text import counted

OBJECTIVE = "objective"
OUTSIDE = "the search's start is outside its bounds"
_ON_A_BOUND = "ended on a bound"


class SearchSolver:
    """A point that is asked for brings in all the others that share its search."""

    def __init__(self, quest: Quest, whole: Workload, backend: Backend) -> None:
        self._quest, self._whole, self._backend = quest, whole, backend
        self._inner = cast(LineSolver, quest.inner.solver(backend))
        self.methods: set[str] = set()
        # From a search's first point to each of its members, with a tracked axis running fastest.
        self._offsets, sizes = np.zeros(1, np.int64), list(whole.sizes.items())
        for axis in sorted(whole.joint_axes, key=lambda x: x == quest.inner.line_axis):
            stride = math.prod(n for _, n in sizes[list(whole.sizes).index(axis) + 1 :])
            self._offsets = np.add.outer(
                self._offsets, stride * np.arange(whole.sizes[axis])
            ).ravel()

    def _members(self, batch: Batch) -> tuple[Batch, np.ndarray]:
        """The points (searches, members), and the flat place of each of the batch's among them."""
        if not self._whole.joint_axes:
            return batch.map(lambda x: x[:, None]), np.arange(len(batch.points))
        firsts, offsets = self._whole.groups(batch.points), self._offsets
        keys = np.column_stack([firsts, *(batch.free or {}).values()])
        _, rows, search = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        points = firsts[rows, None] + offsets
        members = batch._replace(inputs={}).take(rows.repeat(len(offsets)))
        members = members._replace(
            points=points.ravel(), inputs=self._whole.batch(points.ravel()).inputs
        )
        order = np.argsort(offsets)
        member = order[np.searchsorted(offsets, batch.points - firsts, sorter=order)]
        shaped = members.map(lambda x: x.reshape(*points.shape, *x.shape[1:]))
        return shaped, search.ravel() * len(offsets) + member

    def compute(self, batch: Batch) -> Solution:
        (members, places), guide = self._members(batch), {}
        if axis := self._quest.inner.line_axis:  # then it is among the joint axes
            lines = members.map(lambda x: x.reshape(-1, self._whole.sizes[axis], *x.shape[2:]))
            guide = self._inner.follow(lines._replace(guide={}), None)[0].guide
        return self._searched(members, guide).take(places)

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """Tracking orders the levels at the searches' starts."""
        (members, places), length = (
            self._members(lines.map(lambda x: x[:, 0])),
            lines.points.shape[1],
        )
        whole = members.flat().map(lambda x: x[:, None].repeat(length, axis=1))
        whole = whole._replace(points=whole.points + (lines.points[0] - lines.points[0, 0]))
        tracked, state = self._inner.follow(whole._replace(guide={}), state)
        by_line = np.arange(whole.points.size).reshape(*members.points.shape, length)
        order = by_line.swapaxes(1, 2).reshape(-1, len(self._offsets))
        found = self._searched(whole.flat().take(order), tracked.take(order.ravel()).guide)
        return found.take(order.ravel().argsort().reshape(-1, length)[places].ravel()), state

    def state_after(self, points: np.ndarray, stored: Arrays) -> None:
        """A store holds the levels where the searches ended, and not where they started."""

    def _searched(self, members: Batch, guide: Arrays) -> Solution:
        quest, (count, size) = self._quest, members.points.shape
        landscape, everyone = (
            Landscape(quest, self._inner, members, self._backend),
            np.arange(count),
        )
        guide = {name: x.reshape(count, size, *x.shape[1:]) for name, x in guide.items()}
        is_inside = ((landscape.start >= 0) & (landscape.start <= 1) & (landscape.width > 0)).all(1)
        start = np.nan_to_num(landscape.start).clip(0, 1)
        if quest.levels and not guide:
            guide = landscape.sample(everyone, start, {}).guide
        is_long = quest.goal == "minimize" and quest.count > MOST_FOR_A_HESSIAN
        descent = (QuasiNewton if is_long else Newton)(landscape)
        searches = descent.begin(everyone, start, guide)
        searches.verdict[~is_inside] = Verdict.NOT_STARTED
        with Checkpoint(self._whole, members, searches.arrays()) as checkpoint:

            def report(searches: Searches) -> None:
                note(self._progress(searches))
                checkpoint.offer()

            descent.run(searches, report)
            if quest.goal == "zero" and quest.count == 1:
                scan(descent, searches, guide, report)
            batch, found = landscape.solved(everyone, searches.site.place, searches.site.guide)
        for output in (x for x in self._whole.outputs if x.name in quest.stored):
            reading = quest.stored[output.name]
            values = reading.values(batch, reading.arrays(found)) + np.zeros(output.shape)
            found.results[output.name] = values.reshape(-1, *output.shape)
        self._add_results(found, landscape, searches)
        found.flag((~is_inside).repeat(size), OUTSIDE, Status.INVALID)
        method = "BFGS" if is_long else "Newton steps in a trust region"
        slopes = "the adjoint" if any(x.has_adjoint for x in quest.varied) else "differences"
        self.methods = self._inner.methods | {f"searches by {method}, with slopes by {slopes}"}
        found.guide, found.stepped, found.interpolated = {}, 0, 0
        return found

    def _objective(self, searches: Searches) -> np.ndarray:
        """For a root it is the expression, or the length of a list of them."""
        site = searches.site
        if self._quest.goal != "zero":
            return site.objective
        return site.values[:, 0] if self._quest.count == 1 else np.sqrt(site.objective)

    def _progress(self, searches: Searches) -> str:
        is_open, count = searches.verdict <= Verdict.RESTING, len(searches.number)
        values = self._objective(searches)[is_open if is_open.any() else ...]
        values = abs(values) if self._quest.goal == "zero" else values
        text = (
            f"objective {np.fmax.reduce(values):.6g} after {counted(searches.steps.max(), 'step')}"
        )
        return (
            text if count == 1 else f"{is_open.sum():,} of {count:,} searches open, highest {text}"
        )

    def _add_results(self, found: Solution, landscape: Landscape, searches: Searches) -> None:
        site, verdict, size = searches.site, searches.verdict, len(self._offsets)
        shared = landscape.numbers(searches.number, site.place) | {
            OBJECTIVE: self._objective(searches)
        }
        if self._quest.goal == "fit":
            errors = landscape.by_name(standard_errors(site) * landscape.width)
            shared |= {f"{name}_error": x for name, x in errors.items()}
        for output in (x for x in self._whole.outputs if x.name in shared):
            values = shared[output.name].reshape(-1, *output.shape).copy()
            values[verdict == Verdict.NOT_STARTED] = math.nan
            found.results[output.name] = values.repeat(size, axis=0)
        is_good = found.status == Status.GOOD
        is_spoilt = (~is_good.reshape(-1, size) & landscape.is_usable).any(axis=1)
        verdict[is_spoilt & (verdict == Verdict.FOUND)] = Verdict.BLOCKED
        for value, cause in CAUSES.items():
            found.flag(is_good & (verdict == value).repeat(size), cause)
        is_on_a_bound = ((site.place == 0) | (site.place == 1)).any(axis=1)
        firsts = np.flatnonzero(is_on_a_bound & (verdict == Verdict.FOUND))
        found.flag(firsts * size + landscape.is_usable[firsts].argmax(1), _ON_A_BOUND, Status.GOOD)
