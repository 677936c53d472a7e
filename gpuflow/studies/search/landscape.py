"""What the searches of a batch see: their objective, and its slopes, wherever they stand.

A place (searches, numbers) gives each varied number as a share of the way between its bounds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch, Solver, Workload
from gpuflow.expr.free import Free
from gpuflow.expr.real import Real
from gpuflow.outputs import Arrays
from gpuflow.solution import Solution, Status
from gpuflow.studies.gradients import gradients
from gpuflow.studies.readings import Reading
from gpuflow.workloads.common import guides

Goal = Literal["minimize", "zero", "fit"]
FIRST_SPACING, _LEAST_SPACING, _MOST_SPACING = 1e-4, 1e-8, 0.02
_LEAST_RELATIVE_NOISE = 1e-13
_LEAST_KEPT_WEIGHT = 0.75
_MOST_PASSED_WEIGHT = 1e-6  # a crossing that is wider than 0.2% of the step is not jumped
_GRADIENT_ACCURACY = 1e-4


class Varied(NamedTuple):
    node: Free
    low: Real
    high: Real
    has_adjoint: bool


@dataclass(frozen=True)
class Quest:
    """What `find` asks for. It is built once, and sent to the workers."""

    inner: Workload
    goal: Goal
    reading: Reading
    varied: Sequence[Varied]
    levels: Sequence[int]  # that must keep their identity
    within: float
    below: float
    stored: Mapping[str, Reading]  # further results at each point

    @property
    def count(self) -> int:
        """Of the varied numbers."""
        return sum(x.node.size for x in self.varied)


@dataclass
class PerSearch:
    """Arrays whose first dimension runs over searches, and mappings or records of such."""

    def arrays(self) -> Arrays:
        found: Arrays = {}
        for name, x in vars(self).items():
            inner = x.arrays() if isinstance(x, PerSearch) else x
            is_nested = isinstance(inner, dict)
            found |= {f"{name}.{k}": y for k, y in inner.items()} if is_nested else {name: x}
        return found

    def __getitem__(self, rows: np.ndarray) -> Self:
        def taken(x: Any) -> Any:
            return {k: y[rows] for k, y in x.items()} if isinstance(x, dict) else x[rows]

        return type(self)(*(taken(getattr(self, x.name)) for x in fields(self)))

    def __setitem__(self, rows: np.ndarray, other: Self) -> None:
        new = other.arrays()
        for name, x in self.arrays().items():
            x[rows] = new[name]


@dataclass
class Sample(PerSearch):
    place: np.ndarray
    values: np.ndarray  # (searches, entries): the objective, or the residuals
    noise: np.ndarray
    objective: np.ndarray  # (searches,): the value, or else the sum of squares
    objective_noise: np.ndarray
    is_good: np.ndarray  # nothing is flagged, and every level was found again
    has_jumped_a_crossing: np.ndarray
    guide: Arrays  # (searches, members, ...)


@dataclass
class Site(Sample):
    """A sample with its slopes."""

    jacobian: np.ndarray  # (searches, entries, numbers)
    bend: np.ndarray  # the same for the second derivative along each number
    hessian: np.ndarray  # (searches, numbers, numbers) of the objective, if it is wanted
    spacing: np.ndarray  # (searches, numbers): of the differences

    def next_spacing(self) -> np.ndarray:
        """That at which noise spoils a slope as much as the higher derivatives do."""
        change = np.linalg.norm(self.jacobian, axis=1) + np.linalg.norm(self.bend, axis=1)
        share = np.linalg.norm(self.noise, axis=1)[:, None] / change
        return np.nan_to_num(np.cbrt(share), nan=1).clip(_LEAST_SPACING, _MOST_SPACING)


class Landscape:
    """`members` (searches, members) are the points that share each search's values."""

    def __init__(self, quest: Quest, solver: Solver, members: Batch, backend: Backend) -> None:
        self.quest, self._solver, self._members, self._backend = quest, solver, members, backend
        self.is_usable = ~quest.inner.lacks_numbers(members.points)
        first = members.map(lambda x: x[np.arange(len(x)), self.is_usable.argmax(axis=1)])
        points = first.on(quest.reading.grid, CPU)
        sizes = [x.node.size for x in quest.varied]
        bounds = np.array([[points.value(x.low), points.value(x.high)] for x in quest.varied])
        self.low, high = bounds.repeat(sizes, axis=0).transpose(1, 2, 0)
        self._high, self.width = high, high - self.low
        self._start = np.hstack([points.value(x.node) for x in quest.varied])
        self.start = (self._start - self.low) / self.width
        self._ends = np.cumsum(sizes)

    def numbers(self, searches: np.ndarray, places: np.ndarray) -> Arrays:
        """The varied names' values. A start and a bound are given back exactly."""
        found = np.minimum(self.low[searches] + places * self.width[searches], self._high[searches])
        found = np.where(places == 1, self._high[searches], found)
        found = np.where(places == self.start[searches], self._start[searches], found)
        return self.by_name(found)

    def by_name(self, numbers: np.ndarray) -> Arrays:
        parts = np.split(numbers, self._ends[:-1], axis=1)
        return {x.node.name: part for x, part in zip(self.quest.varied, parts, strict=True)}

    def solved(
        self, searches: np.ndarray, places: np.ndarray, guide: Arrays
    ) -> tuple[Batch, Solution]:
        """All the members of each search, one search after another."""
        count = self._members.points.shape[1]
        numbers = {k: x.repeat(count, axis=0) for k, x in self.numbers(searches, places).items()}
        is_guided = bool(guide or self.quest.levels)
        batch = self._members.take(searches)._replace(guide=guide if is_guided else None)
        batch = batch.flat().with_free(numbers)
        return batch, self._solver.compute(batch)

    def sample(self, searches: np.ndarray, places: np.ndarray, guide: Arrays) -> Sample:
        return self._sample(searches, places, *self.solved(searches, places, guide))

    def _sample(
        self, searches: np.ndarray, places: np.ndarray, batch: Batch, solution: Solution
    ) -> Sample:
        quest, is_usable = self.quest, self.is_usable[searches]
        values, noise = quest.reading.read(batch, solution)
        noise = np.maximum(noise, _LEAST_RELATIVE_NOISE * abs(values))
        values = self._joined(searches, values)
        noise = self._joined(searches, noise * (1 + 1j) if quest.reading.is_complex else noise)
        objective, its_noise = values[:, 0].copy(), noise[:, 0].copy()
        if quest.goal != "minimize":
            objective, its_noise = (values**2).sum(1), (noise * (2 * abs(values) + noise)).sum(1)
        is_good, has_jumped = solution.status == Status.GOOD, np.zeros(len(batch.points), bool)
        if (guide := solution.guide) and (levels := list(quest.levels)):
            is_good &= (guide[guides.KEPT_WEIGHT][:, levels] >= _LEAST_KEPT_WEIGHT).all(axis=1)
            has_jumped |= (
                guide[guides.PASSED_KEPT_WEIGHT][:, levels].max(axis=1) > _MOST_PASSED_WEIGHT
            )
        return Sample(
            places.copy(),
            values,
            noise,
            objective,
            its_noise,
            (is_good.reshape(is_usable.shape) | ~is_usable).all(axis=1) & np.isfinite(objective),
            (has_jumped.reshape(is_usable.shape) & is_usable).any(axis=1),
            {name: x.reshape(*is_usable.shape, *x.shape[1:]) for name, x in guide.items()},
        )

    def _joined(self, searches: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From (searches x members, entries, ...) to the real (searches, entries, ...)."""
        if self.quest.reading.is_complex:
            values = np.concatenate([values.real, values.imag], axis=1)
        is_usable = self.is_usable[searches].reshape(len(searches), -1, *[1] * (values.ndim - 1))
        values = np.where(is_usable, values.reshape(*is_usable.shape[:2], *values.shape[1:]), 0)
        if self.quest.goal == "fit":
            return values.reshape(len(searches), -1, *values.shape[3:])
        return np.asarray(values.sum(axis=1) / is_usable.sum(axis=1))

    def site(
        self,
        searches: np.ndarray,
        places: np.ndarray,
        guide: Arrays,
        spacing: np.ndarray,
        with_hessian: bool = False,
    ) -> Site:
        """The points beside each place are solved along with it, and stay within the bounds."""
        quest, count = self.quest, len(searches)
        has_adjoint = np.repeat([x.has_adjoint for x in quest.varied], np.diff([0, *self._ends]))
        own = np.flatnonzero(~has_adjoint)
        ahead = np.where(places + spacing <= 1, spacing, -spacing)
        behind = np.where((places >= spacing) & (ahead > 0), -ahead, 2 * ahead)
        units = np.eye(quest.count)[own, None] if len(own) else np.zeros((0, 1, quest.count))
        i, j = np.triu_indices(len(own) * with_hessian, 1)
        offsets = [0 * ahead[None], units * ahead, units * behind, (units[i] + units[j]) * ahead]
        around = (places + np.concatenate(offsets)).reshape(-1, quest.count)
        rows = np.tile(np.arange(count), len(around) // count)
        batch, solution = self.solved(
            searches[rows], around, {k: x[rows] for k, x in guide.items()}
        )
        found = self._sample(searches[rows], around, batch, solution)
        centre = found[np.arange(count)]
        centre.is_good &= found.is_good.reshape(-1, count).all(axis=0)
        rises = found.values.reshape(-1, *centre.values.shape)[1:] - centre.values
        first, second, mixed = np.split(rises.transpose(1, 2, 0), [len(own), 2 * len(own)], axis=2)
        a, b = ahead[:, None, own], behind[:, None, own]
        jacobian, bend = np.zeros((2, *centre.values.shape, quest.count))
        bend[:, :, own] = 2 * (first / a - second / b) / (a - b)
        jacobian[:, :, own] = first / a - a / 2 * bend[:, :, own]
        hessian = bend[:, :1] * np.eye(quest.count) if with_hessian else np.zeros((count, 0, 0))
        if len(i):
            mixed = (mixed - first[:, :, i] - first[:, :, j]) / (a[:, :, i] * a[:, :, j])
            hessian[:, i, j] = hessian[:, j, i] = mixed[:, 0]
        if has_adjoint.any() and len(good := np.flatnonzero(centre.is_good)):
            members = np.arange(count * self.is_usable.shape[1]).reshape(count, -1)[good].ravel()
            slopes = self._by_adjoint(searches[good], batch.take(members), solution.take(members))
            jacobian[np.ix_(good, np.arange(jacobian.shape[1]), has_adjoint)] = slopes
        centre.is_good &= np.isfinite(jacobian).all(axis=(1, 2))
        return Site(
            **vars(centre), jacobian=jacobian, bend=bend, hessian=hessian, spacing=spacing.copy()
        )

    def _by_adjoint(self, searches: np.ndarray, batch: Batch, solution: Solution) -> np.ndarray:
        quest, widths = self.quest, self.by_name(self.width[searches])
        scales = {
            x.node: widths[x.node.name][:, 0].repeat(self.is_usable.shape[1])
            for x in quest.varied
            if x.has_adjoint
        }
        assert quest.inner.adjoint is not None
        asked = batch, solution, scales, _GRADIENT_ACCURACY, self._backend
        found = gradients(quest.inner.adjoint, quest.reading, *asked)
        parts = [x.slopes * y[:, None, None] for x, y in zip(found, scales.values(), strict=True)]
        return self._joined(searches, np.concatenate(parts, axis=2))
