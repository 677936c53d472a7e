"""The pieces of a period between given times, as the points of one more axis."""

from dataclasses import replace

import numpy as np

from gpuflow.dynamics.system import KICK_SLACK, Segment, System
from gpuflow.expr import real
from gpuflow.expr.grid import Axis
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO, constant


class Pieces:
    """Piece j leads from one of these fractions of the period to the next."""

    def __init__(self, whole: System, fractions: np.ndarray) -> None:
        self.count = len(fractions) - 1
        self._axis = Axis("<piece>", self.count, 0, self.count - 1, step=1)
        # The end of the period comes after a kick that ends it.
        first, last, past_the_last = (
            real.multiply(real.lookup(x, real.along(self._axis)), whole.period)
            for x in (fractions[:-1], fractions[1:], fractions[1:] + (fractions[1:] == 1))
        )

        def within(segment: Segment) -> Segment:
            if segment.is_kick:
                time = real.add(segment.start, real.multiply(constant(KICK_SLACK), whole.period))
                bounds = (
                    real.apply("less_equal", first, time),
                    real.apply("less", time, past_the_last),
                )
                return replace(segment, duration=real.multiply(*bounds))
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
        grid, xp = replace(points.grid, axes=(*points.grid.axes, self._axis)), points.backend.xp
        numbers = points.numbers[:, None] * self.count + xp.arange(self.count)
        return Points(grid, numbers.ravel(), points.backend)
