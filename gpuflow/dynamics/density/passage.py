"""Carrying matrices from one time to another, by steps that are fixed beforehand."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.density.actions import Table
from gpuflow.dynamics.density.segment import SegmentFlow
from gpuflow.dynamics.density.stages import STAGES, runge_kutta, tableau
from gpuflow.dynamics.slices import Slices, ranks

# It is shown each stage's time (points,), weight in an integral (points,) and matrices. Whatever it
# returns is added to their derivative.
Observer = Callable[[np.ndarray, np.ndarray, Array], Array | None]


class Leg:
    """A passage's steps in one segment. A point with fewer than another waits with steps of 0."""

    def __init__(self, own: SegmentFlow, parts: Slices, counts: np.ndarray, kept: float) -> None:
        self.own, action, points = own, own.action, len(own.start)
        parent = np.repeat(np.arange(len(counts)), counts)
        steps, place = parts.take(parent), ranks(parts.point[parent], np)
        self.count = int(place.max(initial=-1)) + 1
        length = steps.width / counts[parent]
        earliest, latest = steps.inside(0.0, np), steps.inside(1.0, np)
        # A waiting point stays at a time at which its drives are finite.
        self._steps = np.zeros((4, self.count, points))
        for row in (0, 2, 3):
            self._steps[row][:, own.slices.point] = own.slices.inside(0.5, np)
        start = steps.start + ranks(parent, np) * length
        self._steps[:, place, steps.point] = start, length, earliest, latest
        self.origin = np.zeros(points)
        self.origin[steps.point[place == 0]] = start[place == 0]
        self.elapsed = parts.total(parts.width * (counts > 0), points, np)
        tuning, stage_bytes = action.backend.tuning, 16 * points * action.table_entries(own.entries)
        self._block = max(1, tuning.panel_bytes // stage_bytes)
        self._is_kept = self.count * STAGES * stage_bytes <= kept * tuning.table_bytes

    def stages(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Blocks of stages: their numbers in a step, and their times and steps (stages, points)."""
        for first in range(0, self.count * STAGES, self._block):
            step, stage = np.divmod(
                np.arange(first, min(first + self._block, self.count * STAGES)), STAGES
            )
            start, length, earliest, latest = self._steps[:, step]
            times = start + tableau().nodes[stage, None] * length
            yield stage, np.minimum(np.maximum(times, earliest), latest), length

    def values(self) -> Iterator[Array]:
        return (self.own.turned_values(x, self.origin, h) for _, x, h in self.stages())

    def _new_tables(self) -> Iterator[Table]:
        return chain.from_iterable(map(self.own.action.tables, self.values()))

    @cached_property
    def _kept_tables(self) -> list[Table]:
        return list(self._new_tables())

    def tables(self) -> Iterator[Table]:
        return iter(self._kept_tables) if self._is_kept else self._new_tables()

    @cached_property
    def final_phases(self) -> Array:
        return self.own.phases(self.elapsed)


class Passage(NamedTuple):
    """A fixed linear map. It gives NaN at a point whose `steps` (points,) are too many."""

    legs: list[Leg]
    steps: np.ndarray
    size: int
    backend: Backend
    progress: Progress

    def apply(self, states: Array, is_hermitian: bool, observer: Observer | None = None) -> Array:
        """The images of matrices (points, columns, n, n). The observer sees no kicks."""
        for leg in self.legs:
            action, tables, steps = leg.own.action, leg.tables(), self._counted(leg)
            if observer is None or leg.own.segment.is_kick:
                states = action.stepped(states, tables, steps, is_hermitian)
            else:
                slope = _observed_slope(leg, tables, is_hermitian, observer)
                states = runge_kutta(slope, states, steps, action.xp)
            states = _turned(states, leg.final_phases)
        if np.isinf(self.steps).any():
            lost = self.backend.xp.asarray(np.where(np.isinf(self.steps), math.nan, 1.0))
            states = states * lost[:, None, None, None]
        return states

    def without_jumps(self) -> Array:
        """V (points, n, n), with V' = G V."""
        xp = self.backend.xp
        matrices = xp.zeros((len(self.steps), 1, 1), complex) + xp.eye(self.size)
        for leg in self.legs:
            drifts = (leg.own.entries.drift(x, xp) for block in leg.values() for x in block)
            slope = partial(_times_next, drifts)
            matrices = runge_kutta(slope, matrices, self._counted(leg), xp)
            matrices *= leg.final_phases[:, :, None]
        return matrices

    def _counted(self, leg: Leg) -> Iterable[int]:
        for step in range(leg.count):
            yield step
            self.progress.advance(1)


def _times_next(factors: Iterator[Array], matrices: Array) -> Array:
    return next(factors) @ matrices


def _turned(states: Array, phases: Array) -> Array:
    """P X P†, for the diagonal P (points, n)."""
    return states * phases[:, None, :, None] * phases.conj()[:, None, None, :]


def _observed_slope(
    leg: Leg, tables: Iterator[Table], is_hermitian: bool, observer: Observer
) -> Callable[[Array], Array]:
    action, stages = leg.own.action, (x for block in leg.stages() for x in zip(*block, strict=True))

    def slope(states: Array) -> Array:
        stage, time, length = next(stages)
        image = action.apply(next(tables), states, is_hermitian)
        phases = leg.own.phases(time - leg.origin)
        source = observer(time, length * tableau().weights[-1, stage], _turned(states, phases))
        if source is not None:
            image += _turned(source, phases.conj()) * action.xp.asarray(length)[:, None, None, None]
        return image

    return slope
