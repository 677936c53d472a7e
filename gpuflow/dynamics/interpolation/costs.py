"""Stepping the nodes of an interpolation, and what a sweep says that this costs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.batches import Batcher
from gpuflow.backends.tuning import Tuning
from gpuflow.dynamics.period_map import NodeValues, PeriodMap
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

_COPIES_AT_A_NODE = 16  # of its arrays, while it is stepped


class SweepCosts(NamedTuple):
    """What interpolation must know of a sweep."""

    grid: Grid
    order: Sequence[int]  # the axes from slowest to fastest, as the chunks have them
    step_seconds: float  # the part of a point's cost on one core that interpolation saves
    point_bytes: int  # in a batch


class NodeStepper:
    def __init__(self, period_map: PeriodMap, costs: SweepCosts) -> None:
        self.map, self.step_seconds, self._point_bytes = (
            period_map,
            costs.step_seconds,
            costs.point_bytes,
        )
        self.count = 0  # of the points that it has stepped

    @property
    def tuning(self) -> Tuning:
        return self.map.backend.tuning

    def step(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        backend, joined = self.map.backend, {}
        node_bytes = self._point_bytes + 8 * _COPIES_AT_A_NODE * self.map.entries
        batcher = Batcher(max(1, backend.batch_bytes() // node_bytes), backend)
        parts = batcher.run(
            partial(self.map.at_nodes, tolerance=tolerance), points.take, len(points)
        )
        self.count += len(points)
        for name in parts[0]:
            values, *on_host, symmetric, rounding = zip(*(x[name] for x in parts), strict=True)
            error, allowed, sensitivity = map(np.concatenate, on_host)
            whole = backend.xp.concatenate(values)
            joined[name] = NodeValues(
                whole, error, allowed, sensitivity, all(symmetric), max(rounding)
            )
        return joined
