"""Taking a batch through a period: by interpolation where that is good enough, else by stepping."""

from collections.abc import Callable

import numpy as np

from gpuflow.dynamics.interpolation.costs import SweepCosts
from gpuflow.dynamics.interpolation.interpolated_map import InterpolatedMap
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.propagation import Propagation
from gpuflow.engine.plan import slowest_first
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.measure.flags import Measured
from gpuflow.solution import Status


def sweep_costs(
    grid: Grid, line_axis: str | None, step_seconds: float, point_bytes: int
) -> SweepCosts | None:
    """None if interpolation would save nothing, or is not allowed."""
    order = slowest_first(grid.names, line_axis)
    return SweepCosts(grid, order, step_seconds, point_bytes) if step_seconds else None


class Propagating:
    def __init__(self, period_map: PeriodMap, costs: SweepCosts | None) -> None:
        self.map = period_map
        self._interpolated = None if costs is None else InterpolatedMap(period_map, costs)

    def measured(self, points: Points, measure: Callable[[Propagation], Measured]) -> Measured:
        """A point that interpolation would flag is stepped, so it flags no more than stepping."""
        backend, count, found = points.backend, len(points), None
        rest, stepped = np.arange(count), 0
        for period_map in filter(None, (self._interpolated, self.map)):
            if found is not None and not len(rest := np.flatnonzero(found.status != Status.GOOD)):
                break
            some = points if found is None else points.take(backend.xp.asarray(rest))
            for rows, propagation in period_map.batches(some):
                part = measure(propagation)
                stepped += part.stepped if propagation.interpolated else len(rows)
                if found is None:
                    found = part.spread(rest[rows], count, backend)
                else:
                    found.put(rest[rows], part, backend)
        assert found is not None
        found.stepped = stepped + (
            self._interpolated.take_node_count() if self._interpolated else 0
        )
        found.interpolated = count - len(rest)
        return found
