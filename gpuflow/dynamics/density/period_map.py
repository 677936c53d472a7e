"""The one-period map of an open system, as its action on density matrices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.batches import even_parts
from gpuflow.backends.progress import Progress
from gpuflow.backends.stacks import frobenius
from gpuflow.dynamics.action_map import ActionMap
from gpuflow.dynamics.density.flow import LEVEL_GAIN, Flow
from gpuflow.dynamics.density.lindbladian import Lindbladian
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.density.passage import Passage
from gpuflow.dynamics.density.stages import ORDER
from gpuflow.dynamics.propagation import Propagation, Snapshot
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.states import WholeDensityMatrices
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real

RUNS = 4  # in first steps: two levels, each with more of them
_FIRST_SHARE = 0.4  # of the tolerance, for the first period. Damping often keeps the error there
_AIM = 0.5  # of what is allowed
_MOST_TRIES = 5
_LARGEST_REFINEMENT = 4.0  # at a time


class DensityMap(ActionMap["DensityPropagation"]):
    """M ρ without M."""

    def __init__(
        self, system: OpenSystem, tolerance: float, backend: Backend, measured: Sequence[Real] = ()
    ) -> None:
        super().__init__(system.without_jumps, tolerance, backend)
        self._lindbladian = Lindbladian(system, backend, measured)
        self.methods |= self._lindbladian.methods

    def _stepped_together(self, rows: np.ndarray) -> Iterable[np.ndarray]:
        most = max(1, self.backend.tuning.panel_bytes // (32 * self.system.size**2))
        return (rows[x] for x in even_parts(len(rows), most))

    def _action(self, points: Points, fault: np.ndarray) -> "DensityPropagation":
        xp, flow = self.backend.xp, None if fault.any() else Flow(self._lindbladian, points)
        error = xp.full(len(points), math.inf)
        return DensityPropagation(
            self.system, points, error, xp.asarray(fault), flow=flow, tolerance=self.tolerance
        )


@dataclass(kw_only=True)
class DensityPropagation(Propagation):
    """Its `error` is infinite, since only the use that is made of it decides that."""

    flow: Flow | None  # None for points with a fault
    tolerance: float

    def evolve(self, initial: Array, schedule: Schedule) -> Iterator[Snapshot]:
        """A run with fewer steps goes alongside, and their distance gives the error.

        After 1, 2, 4, ... periods and at the end, points whose error grows too fast get more steps.
        If one is already too far off, all start again, and the snapshots come again too.
        """
        if (flow := self.flow) is None:
            return
        if initial.ndim == 2:
            initial = initial[:, :, None] * initial[:, None].conj()
        budget = _ErrorBudget(len(flow), schedule.length, self.tolerance)
        steps = max(sum(x.count for x in flow.passage().legs), schedule.times)
        flow.progress = Progress(len(flow), RUNS * schedule.length * steps, flow.backend)
        while True:
            run = _Run(flow, initial[:, None], budget.start(), schedule)
            for elapsed, snapshot in run.stops():
                if snapshot is not None:
                    yield snapshot
                if budget.is_due(elapsed) and not budget.lets_go_on(run, elapsed):
                    break
            else:
                return


class _ErrorBudget:
    """Each point's steps follow from its own errors alone, in units of the tolerance."""

    def __init__(self, points: int, length: float, tolerance: float) -> None:
        self._scale, self._tries = np.ones(points), np.zeros(points, int)
        self._length, self._tolerance = length, tolerance

    def start(self) -> np.ndarray:
        """The scale of a new run's first steps."""
        self._checked, self._used = 0.0, np.zeros(len(self._scale))
        return self._scale

    def is_due(self, elapsed: float) -> bool:
        return elapsed >= min(max(2 * self._checked, 1), self._length)

    def lets_go_on(self, run: "_Run", elapsed: float) -> bool:
        used, rounding = (x / self._tolerance for x in run.errors())
        ahead, is_first = self._length - elapsed, not self._checked
        room = _FIRST_SHARE if is_first and ahead else 1 - rounding
        if (is_off := (used > np.maximum(room, rounding)) & (self._tries < _MOST_TRIES)).any():
            aim = _AIM * (_FIRST_SHARE if is_first else elapsed / self._length)
            self._scale = np.where(is_off, run.scale * _refinement(used / aim), self._scale)
            self._tries += is_off
            return False
        if ahead and not is_first:
            with np.errstate(all="ignore"):
                expected = (used - self._used) / (elapsed - self._checked) * ahead
                excess = expected / (_AIM * (room - used))
            run.refine(np.where((excess > 1) & (used > rounding), _refinement(excess), 1))
        self._checked, self._used = elapsed, used
        return True


def _refinement(excess: np.ndarray) -> np.ndarray:
    """The factor on the steps that lowers their error so many times."""
    return np.clip(abs(excess) ** (1 / ORDER), 1.1, _LARGEST_REFINEMENT)


class _Run:
    """The states at two levels, on their way through a schedule."""

    def __init__(self, flow: Flow, initial: Array, scale: np.ndarray, schedule: Schedule) -> None:
        self._flow, self.scale, self._schedule = flow, scale, schedule
        self._states, self._passages = [initial, initial], cache(self._new_passages)
        self.stepping_error = flow.backend.xp.zeros(len(flow))
        self.rounding = np.full(len(flow), EPSILON)
        self._radians = flow.backend.to_host(flow.radians.max(axis=1))

    def errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Those (points,) of the steps and of rounding so far."""
        of_steps = self._flow.backend.to_host(self.stepping_error)
        return np.where(np.isnan(of_steps), math.inf, of_steps), self.rounding

    def refine(self, factor: np.ndarray) -> None:
        if (factor > 1).any():
            self.scale = self.scale * factor
            self._passages.cache_clear()

    def _new_passages(self, start: float, end: float) -> list[Passage]:
        # Tables are worth keeping only for a passage that a later period takes again.
        kept = 0.25 * (end - start) * (self._schedule.length > 1)
        times = self._flow.period * start, self._flow.period * end
        return [self._flow.passage(*times, self.scale, level, kept) for level in (0, 1)]

    def _advance(self, start: float, end: float) -> None:
        """From one fraction of the period to another."""
        xp, passages = self._flow.backend.xp, self._passages(start, end)
        self._states = [
            passage.apply(x, True) for passage, x in zip(passages, self._states, strict=True)
        ]
        distance = frobenius(self._states[1] - self._states[0], xp)[:, 0] / LEVEL_GAIN
        self.stepping_error = xp.maximum(self.stepping_error, distance)
        radians = self._radians * (end - start)
        self.rounding = self.rounding + EPSILON * (passages[1].steps + radians)

    def stops(self) -> Iterator[tuple[float, Snapshot | None]]:
        """The periods that have passed, and the snapshot if the schedule has that time."""
        flow, schedule, number = self._flow, self._schedule, 0
        xp, closed = flow.backend.xp, flow.lindbladian.system.closed
        for place, wanted in enumerate(schedule.periods.tolist()):
            while number < wanted:
                yield number, None
                self._advance(0, 1)
                number += 1
            for time, (fraction, end) in enumerate(pairwise([*schedule.fractions.tolist(), 1.0])):
                columns = self._states[1].reshape(len(flow), -1, 1)
                periods = schedule.periods[place : place + 1]
                states = WholeDensityMatrices(
                    closed, flow.points, columns, periods=periods, fraction=fraction
                )
                error = self.stepping_error + xp.asarray(self.rounding)
                yield number + fraction, Snapshot(time, states, error)
                if number + fraction >= schedule.length:
                    return
                self._advance(fraction, end)
            number += 1
