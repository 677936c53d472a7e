"""Stepping the nodes of an interpolation, and what that and interpolating cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.batches import Batcher
from gpuflow.dynamics.period_map import NodeValues, PeriodMap
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

_COPIES_AT_A_NODE = 16  # of its arrays, while it is stepped


class DeviceCosts(NamedTuple):
    """In seconds on one core, or in what a GPU does meanwhile. They depend on no single machine."""

    launches: float  # of stepping a batch, however small
    entry: float  # of one array operation on one number
    product: float  # of a multiplication and addition in a matrix product
    table_bytes: int  # the most for the patches that one row of the grid crosses
    is_gpu: bool

    @classmethod
    def on(cls, backend: Backend) -> "DeviceCosts":
        if backend.memory_bytes is None:
            return cls(0.015, 2e-9, 2e-10, 128 * 2**20, is_gpu=False)
        return cls(20.0, 1e-8, 3e-10, 2**30, is_gpu=True)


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

    def step(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        backend, joined = self.map.backend, {}
        node_bytes = self._point_bytes + 8 * _COPIES_AT_A_NODE * self.map.entries
        batcher = Batcher(max(1, backend.batch_bytes() // node_bytes), backend)
        parts = batcher.run(
            lambda some: self.map.at_nodes(points.take(some), tolerance), len(points)
        )
        self.count += len(points)
        for name in parts[0]:
            values, *on_host, is_symmetric = zip(*(part[name] for part in parts), strict=True)
            error, allowed, sensitivity = map(np.concatenate, on_host)
            whole = backend.xp.concatenate(values)
            joined[name] = NodeValues(whole, error, allowed, sensitivity, all(is_symmetric))
        return joined
