"""The pieces of a period between evenly spaced times, as the points of one more axis."""

from dataclasses import replace

from gpuflow.dynamics.system import Segment, System
from gpuflow.expr import real
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO, constant

_SLACK = 1e-9  # of a piece: a kick that is so little before a time counts as being at it


class Pieces:
    """Piece j leads from the time j T / times to the next. The last one is left out."""

    def __init__(self, whole: System, times: int) -> None:
        self.count = times - 1
        self._axis = Axis("<piece>", self.count, 0, self.count - 1, step=1)
        number, length = real.along(self._axis), real.divide(whole.period, constant(times))
        first = real.multiply(number, length)
        last = real.add(first, length)

        def within(segment: Segment) -> Segment:
            if segment.is_kick:
                own = real.add(real.divide(segment.start, length), constant(_SLACK))
                distance = real.apply("abs", real.subtract(real.apply("floor", own), number))
                return replace(segment, duration=real.exceeds(constant(1), distance))
            start = real.apply("maximum", segment.start, first)
            end = real.apply("minimum", real.add(segment.start, segment.duration), last)
            duration = real.apply("maximum", real.subtract(end, start), ZERO)
            start = real.apply("minimum", start, end)
            return replace(segment, start=start, duration=duration, is_periodic=False)

        segments = tuple(map(within, whole.segments))
        # What must hold of the whole system is checked with its own map.
        closed = whole.closed and replace(whole.closed, segments=())
        self.system = replace(whole, segments=segments, guards=(), periodicity=(), closed=closed)

    def of(self, points: Points) -> Points:
        """All the pieces of the first point, then those of the next."""
        grid, xp = Grid((*points.grid.axes, self._axis), points.grid.stand_ins), points.backend.xp
        numbers = points.numbers[:, None] * self.count + xp.arange(self.count)
        return Points(grid, numbers.ravel(), points.backend)
