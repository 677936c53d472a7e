"""Stepping the nodes of an interpolation, and what a sweep says that this costs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import ArrayModule
from gpuflow.backends.batches import Batcher, even_parts
from gpuflow.backends.teamwork import current_team
from gpuflow.backends.tuning import Tuning
from gpuflow.dynamics.period_map import NodeValues, PeriodMap
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.expr.real import digest

_COPIES_AT_A_NODE = 16  # of its arrays, while it is stepped
_CALLS_IN_A_PIECE, _MOST_PIECES = 20, 1000  # of the nodes that workers divide among them


class SweepCosts(NamedTuple):
    """What interpolation must know of a sweep."""

    grid: Grid
    order: Sequence[int]  # the axes from slowest to fastest, as the chunks have them
    step_seconds: float  # the part of a point's cost on one core that interpolation saves
    point_bytes: int  # in a batch


class NodeStepper:
    def __init__(self, period_map: PeriodMap, costs: SweepCosts) -> None:
        self.map, self.step_seconds = period_map, costs.step_seconds
        self._point_bytes = costs.point_bytes
        self.count = 0  # of the points that it has stepped

    @property
    def tuning(self) -> Tuning:
        return self.map.backend.tuning

    @property
    def call_seconds(self) -> float:
        """Of stepping a batch, however small. A GPU is then mostly idle."""
        idle_points = 0 if self.tuning.computes_on_the_host else self.map.least_batch
        return self.tuning.launch_seconds + idle_points * self.step_seconds

    def node_seconds(self, tolerance: float) -> float:
        return self.map.node_cost(tolerance) * self.step_seconds

    def step(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        """At listed points. Each worker of a run needs them all, so many are divided among them."""
        backend, team = self.map.backend, current_team()
        least = _CALLS_IN_A_PIECE * self.call_seconds / self.node_seconds(tolerance)
        parts = even_parts(len(points), math.ceil(max(least, len(points) / _MOST_PIECES)))
        if team is None or len(parts) == 1:
            return self._stepped(points, tolerance)
        values = points.grid.stand_ins.values()
        key = digest(tolerance.hex().encode(), *values, backend.to_host(points.numbers)).hex()
        pieces = [partial(self._on_the_host, points.take(x), tolerance) for x in parts]
        return _joined(team.results(f"{key} in {len(parts)}", pieces), backend.xp)

    def _stepped(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        backend, at_nodes = self.map.backend, partial(self.map.at_nodes, tolerance=tolerance)
        node_bytes = self._point_bytes + 8 * _COPIES_AT_A_NODE * self.map.entries
        batcher = Batcher(max(1, backend.batch_bytes() // node_bytes), backend)
        parts = batcher.run(at_nodes, points.take, len(points))
        self.count += len(points)
        return _joined(parts, backend.xp)

    def _on_the_host(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        found, to_host = self._stepped(points, tolerance), self.map.backend.to_host
        return {name: x._replace(values=to_host(x.values)) for name, x in found.items()}


def _joined(parts: Sequence[dict[str, NodeValues]], xp: ArrayModule) -> dict[str, NodeValues]:
    joined = {}
    for name in parts[0]:
        values, *on_host, symmetric, rounding = zip(*(x[name] for x in parts), strict=True)
        error, allowed, sensitivity = map(np.concatenate, on_host)
        whole = xp.concatenate([xp.asarray(x) for x in values])
        joined[name] = NodeValues(whole, error, allowed, sensitivity, all(symmetric), max(rounding))
    return joined
