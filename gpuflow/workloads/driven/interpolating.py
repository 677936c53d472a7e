"""Solving a batch by interpolation where that meets the tolerance, and by stepping elsewhere."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.plan import slowest_first
from gpuflow.engine.tasks.batches import Batcher
from gpuflow.engine.workload import Effort, Status
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.coefficients import Watched
from gpuflow.floquet.interpolation.interpolator import Interpolated, Interpolator
from gpuflow.floquet.interpolation.source import Stepped
from gpuflow.workloads.common.levels import Levels

_COPIES_AT_A_NODE = 16  # of its arrays, while it is stepped


class Terrain(NamedTuple):
    """What interpolation must know of a sweep."""

    grid: Grid
    line_axis: str | None
    tolerance: float
    step_seconds: float  # the part of a point's cost on one core that it saves; 0 forbids it
    working_bytes: int  # of one point in a batch


class InterpolatingSolver(ABC):
    """A subclass solves points both ways, and is the `Source` of its own nodes."""

    watched: Watched
    entries: int
    node_cost: float
    least_batch: int

    def __init__(self, terrain: Terrain, backend: Backend) -> None:
        self.grid, line_axis, self.tolerance, self.step_seconds, self._working_bytes = terrain
        self.backend = backend
        self._efforts: deque[Effort] = deque()  # threads may add and take at the same time
        self._interpolator = None
        if self.step_seconds:
            order = slowest_first(self.grid.names, line_axis)
            self._interpolator = Interpolator(self, self.grid, order, backend)

    @abstractmethod
    def by_stepping(self, points: Points) -> Levels: ...

    @abstractmethod
    def by_interpolation(self, points: Points, found: Interpolated) -> Levels: ...

    @abstractmethod
    def at_nodes(self, points: Points, tolerance: float) -> dict[str, Stepped]: ...

    @abstractmethod
    def tolerance_for(self, typical: Points) -> float: ...

    def step(self, points: Points, tolerance: float) -> dict[str, Stepped]:
        backend = self.backend

        def batch(some: slice) -> dict[str, Stepped]:
            return self.at_nodes(points.take(some), tolerance)

        node_bytes = self._working_bytes + 8 * _COPIES_AT_A_NODE * self.entries
        batcher = Batcher(max(1, backend.batch_bytes() // node_bytes), backend)
        parts = batcher.run(batch, len(points))
        self._efforts.append(Effort(stepped=len(points)))
        joined = {}
        for name in parts[0]:
            values, *on_host = zip(*(part[name] for part in parts), strict=True)
            joined[name] = Stepped(backend.xp.concatenate(values), *map(np.concatenate, on_host))
        return joined

    def take_efforts(self) -> Iterator[Effort]:
        try:
            while True:
                yield self._efforts.popleft()
        except IndexError:
            return

    def solve_points(self, numbers: np.ndarray) -> Levels:
        """A point that interpolation would flag is stepped, so it flags no more than stepping."""
        backend, xp = self.backend, self.backend.xp
        points = Points(self.grid, numbers, backend)
        found = self._interpolator.at(points) if self._interpolator else None
        if found is None:
            stepped = self.by_stepping(points)
            self._efforts.append(Effort(stepped=len(points)))
            return stepped
        levels = self.by_interpolation(points.take(found.rows), found)
        rows = backend.to_host(found.rows)
        if not np.array_equal(rows, np.arange(len(numbers))):
            source = np.zeros(len(numbers), int)
            source[rows] = np.arange(len(rows))
            status = np.zeros(len(numbers), np.uint8)
            status[rows] = levels.status
            levels = _taken(levels, xp.asarray(source), status)
        rest = np.flatnonzero(levels.status != Status.GOOD)
        if len(rest):
            stepped = self.by_stepping(Points(self.grid, numbers[rest], backend))
            levels = levels.with_rows(rest, stepped, backend)
        self._efforts.append(Effort(stepped=len(rest), interpolated=len(numbers) - len(rest)))
        return levels


def _taken(levels: Levels, rows: Array, status: np.ndarray) -> Levels:
    """Only good points will stay, and those have no causes."""
    arrays, doubts = ({k: x[rows] for k, x in y.items()} for y in (levels.arrays, levels.doubts))
    vectors = None if levels.vectors is None else levels.vectors[rows]
    return Levels(arrays, status, vectors, 0 * status, doubts)
