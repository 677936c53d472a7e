"""A Lindblad equation at a batch of points, and the steps through any part of its period."""

import math
from functools import cached_property

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.backends.stacks import sum_of
from gpuflow.dynamics.density.lindbladian import Lindbladian
from gpuflow.dynamics.density.passage import Leg, Passage
from gpuflow.dynamics.density.segment import RADIANS_OF_A_PHASE, SegmentFlow
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.system import KICK_SLACK
from gpuflow.expr.points import Points

LEVEL_RATIO = 1.5  # of the steps at neighbouring levels
# The finer of two levels is this much nearer the truth than to the coarser, even at order 4.
LEVEL_GAIN = 4
_MOST_STEPS, _BYTES_PER_STEP = 2**22, 100  # of one point in one passage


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
    ) -> Passage:
        """The steps between two times in the period, or in any time for a static system.

        There are `scale` times as many as are surely stable and follow a further `frequency`, and
        then more by the ratio for each `level`. For a passage that is used often, `kept` is the
        share of the back end's room for tables that it may fill.
        """
        end, each = self.period if end is None else end, np.zeros(len(self))
        start, scale, frequency = start + each, scale + each, abs(each + frequency)
        legs, ratio = [], LEVEL_RATIO ** (level + each)
        for own in self.segments:
            (point, *_), (first, last) = own.slices, self._within(own, start, end)
            density = own.steps_per_time + frequency[point] / RADIANS_OF_A_PHASE
            wanted = scale[point] * density * (last - first)
            steps = np.where(last > first, np.maximum(np.ceil(wanted), 1), 0)
            parts = Slices(point, first, last - first)
            legs.append((own, parts, np.ceil(steps * ratio[point])))
        steps = sum_of(parts.total(counts, len(self), np) for _, parts, counts in legs)
        is_lost = ~(steps <= _MOST_STEPS) | np.any([x.is_unresolved for x in self.segments], axis=0)
        table_bytes = _BYTES_PER_STEP * len(self) * steps.max(where=~is_lost, initial=0)
        if len(self) > 1 and table_bytes > self.backend.tuning.table_bytes:
            raise MemoryError("these points have too many steps to share a batch")
        found = []
        for own, parts, counts in legs:
            counts = np.where(is_lost[parts.point], 0, counts).astype(int)
            found += [Leg(own, parts, counts, kept / len(legs))] if counts.any() else []
        return Passage(
            found, np.where(is_lost, math.inf, steps), self.size, self.backend, self.progress
        )

    def _within(
        self, own: SegmentFlow, start: np.ndarray, end: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The ends of what lies between those times of each of the segment's slices."""
        point, first, width = own.slices
        if self.lindbladian.is_static:
            return start, end
        if not own.segment.is_kick:
            return np.maximum(first, start[point]), np.minimum(first + width, end[point])
        time = own.start + KICK_SLACK * self.period
        is_inside = (start <= time) & ((time < end) | (end >= self.period)) & (start < end)
        return first, 1.0 * is_inside
