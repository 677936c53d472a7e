"""Carrying density matrices through any part of a period, by steps that are fixed beforehand.

The steps are taken in the frame that turns with the drift's static diagonal energies E. There each
entry of an operator gains the phase exp(i (E_row - E_column) t), so steps follow only the gaps that
some operator bridges, and not the width of the spectrum.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.backends.stacks import squared_modulus, sum_of
from gpuflow.dynamics.density.actions import Action, Table
from gpuflow.dynamics.density.lindbladian import Lindbladian
from gpuflow.dynamics.density.stages import STAGES, runge_kutta, tableau
from gpuflow.dynamics.means import drive_peaks
from gpuflow.dynamics.slices import Slices, cut, ranks
from gpuflow.dynamics.system import Segment
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points

LEVEL_RATIO = 1.5  # of the steps at neighbouring levels
# The finer of two levels is this much nearer the truth than to the coarser, even at order 4.
LEVEL_GAIN = 4
_MOST_STEPS = 2**22  # of one point in one passage
# The most in one of the first steps. The method is stable up to six radians of the norm.
_RADIANS_OF_THE_NORM, _RADIANS_OF_A_PHASE = 4.5, 2.0
_STEPS_WITHOUT_BANDWIDTH = 4  # in a slice
_SLACK = 1e-12  # of the period: a kick that is so little before a time counts as being at it

# It is shown each stage's time (points,), weight in an integral (points,) and matrices. Whatever it
# returns is added to their derivative.
Observer = Callable[[np.ndarray, np.ndarray, Array], Array | None]


class SegmentFlow:
    """One segment at a batch of points. What decides the steps is on the host."""

    def __init__(
        self, segment: Segment, action: Action, followed: Drives, points: Points, host: Points
    ) -> None:
        self.segment, self.action, self.entries = segment, action, action.entries
        backend, entries = action.backend, action.entries
        xp, self._inputs = backend.xp, entries.drives.inputs(host)
        self._row, self._column = xp.asarray(entries.row), xp.asarray(entries.column)
        self._diagonal = xp.asarray(entries.diagonal)
        self._coefficients = entries.coefficients(points)
        static = self._coefficients[STATIC]
        self.energies = -static[:, self._diagonal].imag
        static[:, self._diagonal] = static[:, self._diagonal].real
        self.start, self.duration = host.value(segment.start), host.value(segment.duration)

        inputs, first = followed.inputs(host), self.start * (not segment.is_kick)
        self.slices, self.is_unresolved = cut(followed, inputs, first, self.duration, CPU)
        point, norm = (
            self.slices.point,
            self._at_peaks(backend.to_host(action.drift_norms(self._coefficients))),
        )
        turning = self._fastest_phase()[point]
        # The jumps can add as much again as the losses in the drift.
        norm = 2 * (norm + backend.to_host((-static[:, self._diagonal].real).max(axis=1))[point])
        if followed.bandwidth is None:
            turning += _STEPS_WITHOUT_BANDWIDTH * _RADIANS_OF_A_PHASE / self.slices.width
        else:
            turning += host.value(followed.bandwidth)[point]
        self.steps_per_time = np.maximum(norm / _RADIANS_OF_THE_NORM, turning / _RADIANS_OF_A_PHASE)

    def _fastest_phase(self) -> np.ndarray:
        """A jump's phases come as C ⊗ conj(C), so only their spread counts."""
        gaps = self.energies[:, self._row] - self.energies[:, self._column]
        fastest = abs(gaps[:, self.entries.of_operator(0)]).max(axis=1)
        for own in (gaps[:, self.entries.of_operator(k + 1)] for k in range(self.entries.jumps)):
            if own.size:
                fastest = self.action.xp.maximum(fastest, own.max(axis=1) - own.min(axis=1))
        return self.action.backend.to_host(fastest)

    def values(self, times: np.ndarray) -> Array:
        """The entries (times, points, entries) at times (times, points), without the energies."""
        xp = self.action.xp
        total = xp.empty((len(times), *self._coefficients.shape[1:]), complex)
        total[...] = self._coefficients[STATIC]
        for f, own in zip(
            self.entries.drives.values(self._inputs, times, np), self._coefficients, strict=False
        ):
            total += xp.asarray(f)[:, :, None] * own
        return total

    def total_loss(self) -> np.ndarray:
        """About ∫ tr(Σ C†C) / n dt (points,), or more."""
        jumps = self._coefficients[..., self.entries.of_operator(0).stop :]
        sizes = self.action.backend.to_host(squared_modulus(jumps).sum(axis=-1)) / self.entries.size
        rates = self._at_peaks(np.sqrt(sizes)) ** 2
        return self.slices.total(rates * self.slices.width, len(self.start), np)

    def _at_peaks(self, sizes: np.ndarray) -> np.ndarray:
        """A sum's size in each slice, from those (drives + 1, points) of the coefficients."""
        peaks = [*drive_peaks(self.entries.drives, self._inputs, self.slices, np), np.ones(1)]
        return sum_of(peak * x[self.slices.point] for peak, x in zip(peaks, sizes, strict=True))

    def static_values(self) -> Array:
        """The entries (points, entries) as they are, for a segment without t."""
        values = self._coefficients[STATIC].copy()
        values[:, self._diagonal] -= 1j * self.energies
        return values

    def phases(self, elapsed: np.ndarray) -> Array:
        """exp(-iEt) (..., points, n) after times (..., points)."""
        xp = self.action.xp
        return xp.exp(-1j * (xp.asarray(elapsed)[..., None] * self.energies))

    def turned_values(self, times: np.ndarray, origin: np.ndarray, lengths: np.ndarray) -> Array:
        """`values` in the frame that starts at `origin`, in units of steps of these lengths."""
        xp, values, phases = self.action.xp, self.values(times), self.phases(times - origin)
        values *= phases[..., self._column]
        values *= phases.conj()[..., self._row]
        drift = self.entries.of_operator(0).stop
        values[..., :drift] *= xp.asarray(lengths[..., None])
        values[..., drift:] *= xp.asarray(np.sqrt(lengths)[..., None])
        return values


class Flow:
    """A Lindblad equation at a batch of points that have no fault."""

    def __init__(self, lindbladian: Lindbladian, points: Points) -> None:
        self.lindbladian, self.points, self.host = lindbladian, points, points.to(CPU)
        self.backend, self.size = points.backend, lindbladian.system.size
        closed = lindbladian.system.closed
        self.period = self.host.value(closed.period)
        parts = zip(closed.segments, lindbladian.actions, lindbladian.followed, strict=True)
        self.segments = [SegmentFlow(*x, points, self.host) for x in parts]
        self.progress = Progress(0, 1, self.backend)

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def typical_rate(self) -> np.ndarray:
        """About the mean of Σ C†C (points,), over the levels and the period."""
        total = np.zeros(len(self))
        for own in (x for x in self.segments if not x.segment.is_kick):
            total += own.total_loss()
        return total / self.period

    @cached_property
    def radians(self) -> Array:
        """∫ |E| dt (points, n) over the period, for each level."""
        xp = self.backend.xp
        return sum_of(abs(x.energies) * xp.asarray(x.duration)[:, None] for x in self.segments)

    def take(self, rows: np.ndarray) -> "Flow":
        """At some of the points, which may repeat."""
        other = Flow(self.lindbladian, self.points.take(self.backend.xp.asarray(rows)))
        other.progress = self.progress
        return other

    def passage(
        self,
        start: np.ndarray | float = 0.0,
        end: np.ndarray | None = None,
        scale: np.ndarray | float = 1.0,
        level: np.ndarray | int = 0,
        kept: float = 0.0,
        frequency: np.ndarray | float = 0.0,
    ) -> "Passage":
        """The steps between two times in the period, or in any time for a static system.

        There are `scale` times as many as are surely stable and follow a further `frequency`, and
        then more by the ratio for each `level`. For a passage that is used often, `kept` is the share
        of the back end's room for tables that it may fill.
        """
        end, each = self.period if end is None else end, np.zeros(len(self))
        start, scale, frequency = start + each, scale + each, abs(each + frequency)
        legs, ratio = [], LEVEL_RATIO ** (level + each)
        for own in self.segments:
            (point, *_), (first, last) = own.slices, self._within(own, start, end)
            density = own.steps_per_time + frequency[point] / _RADIANS_OF_A_PHASE
            steps = np.maximum(np.ceil(scale[point] * density * (last - first)), 1) * (last > first)
            parts = Slices(point, first, last - first)
            legs.append((own, parts, np.ceil(steps * ratio[point])))
        steps = sum_of(parts.total(counts, len(self), np) for _, parts, counts in legs)
        is_lost = ~(steps <= _MOST_STEPS) | np.any([x.is_unresolved for x in self.segments], axis=0)
        found = [
            _Leg(
                own, parts, np.where(is_lost[parts.point], 0, counts).astype(int), kept / len(legs)
            )
            for own, parts, counts in legs
        ]
        return Passage(self, [x for x in found if x.count], np.where(is_lost, math.inf, steps))

    def _within(
        self, own: SegmentFlow, start: np.ndarray, end: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The ends of what lies between those times of each of the segment's slices."""
        point, first, width = own.slices
        if self.lindbladian.is_static:
            return start, end
        if not own.segment.is_kick:
            return np.maximum(first, start[point]), np.minimum(first + width, end[point])
        time = own.start + _SLACK * self.period
        is_inside = (start <= time) & ((time < end) | (end >= self.period)) & (start < end)
        return first, 1.0 * is_inside


class _Leg:
    """A passage's steps in one segment. A point that has fewer than another waits with steps of 0."""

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

    flow: Flow
    legs: list[_Leg]
    steps: np.ndarray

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
            lost = self.flow.backend.xp.asarray(np.where(np.isinf(self.steps), math.nan, 1.0))
            states = states * lost[:, None, None, None]
        return states

    def without_jumps(self) -> Array:
        """V (points, n, n), with V' = G V."""
        xp = self.flow.backend.xp
        matrices = xp.zeros((len(self.flow), 1, 1), complex) + xp.eye(self.flow.size)
        for leg in self.legs:
            drifts = (leg.own.entries.drift(x, xp) for block in leg.values() for x in block)
            slope = partial(_times_next, drifts)
            matrices = runge_kutta(slope, matrices, self._counted(leg), xp)
            matrices *= leg.final_phases[:, :, None]
        return matrices

    def _counted(self, leg: _Leg) -> Iterable[int]:
        for step in range(leg.count):
            yield step
            self.flow.progress.advance(1)


def _times_next(factors: Iterator[Array], matrices: Array) -> Array:
    return next(factors) @ matrices


def _turned(states: Array, phases: Array) -> Array:
    """P X P†, for the diagonal P (points, n)."""
    return states * phases[:, None, :, None] * phases.conj()[:, None, None, :]


def _observed_slope(
    leg: _Leg, tables: Iterator[Table], is_hermitian: bool, observer: Observer
) -> Callable[[Array], Array]:
    action, stages = leg.own.action, (x for block in leg.stages() for x in zip(*block, strict=True))

    def slope(states: Array) -> Array:
        (stage, time, length), image = (
            next(stages),
            action.apply(next(tables), states, is_hermitian),
        )
        phases = leg.own.phases(time - leg.origin)
        source = observer(time, length * tableau().weights[-1, stage], _turned(states, phases))
        if source is not None:
            image += _turned(source, phases.conj()) * action.xp.asarray(length)[:, None, None, None]
        return image

    return slope
