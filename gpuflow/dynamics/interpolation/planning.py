"""Deciding for a box whether to interpolate it, to halve it or to step it.

The decision follows from the workflow and the kind of device. It never depends on which points a
worker is given, so neither do the results.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.interpolation import boxes, node_counts
from gpuflow.dynamics.interpolation.boxes import Box, volume
from gpuflow.dynamics.interpolation.chebyshev import Span, lebesgue_constant
from gpuflow.dynamics.interpolation.coefficients import CoefficientGroup, coefficient_groups
from gpuflow.dynamics.interpolation.costs import NodeStepper
from gpuflow.dynamics.interpolation.tables import Nodes, as_rows
from gpuflow.dynamics.period_map import MAP, typical_allowance
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

_SHORTEST_AXIS = 12
_FEWEST_NODES, _FIRST_NODES, _MOST_NODES = 4, 17, 257
_USUAL_NODES = 20  # along an axis: where so many would not pay, nothing is spent on finding out
_MOST_SHARE = 0.85  # of an axis's points, as nodes
_SHORT_STRETCH = 48  # of an axis: if it is rough even over so few points, halving will not help
_SPARE_NODE_EVERY = 20  # since the inside of a box may need more than the lines through it
_SAMPLED_POINTS = 16
_CALLS = 3  # that a patch takes to plan and step
_LEAST_GAIN, _LEAST_SURE_GAIN = 2.0, 1.3  # over stepping, before and after the nodes are known
_PASSES = 6  # over an interpolated array
# A node's share of the tolerance is 1 / (_MARGIN * _LEBESGUE^axes).
_MARGIN, _LEBESGUE, _MOST_AXES = 3.0, 3.5, 4
_MOST_SECONDS = 60.0  # for a patch's nodes on one core, since a kill loses them


class Region(NamedTuple):
    box: Box
    table_bytes: float  # the most that its nodes' arrays may take
    known: Mapping[int, int | None]  # from a larger box: an axis's nodes, or None if it is rough


class Halves(NamedTuple):
    axis: int
    regions: tuple[Region, ...]


class NodePlan(NamedTuple):
    nodes: Nodes
    groups: list[CoefficientGroup]
    tolerance: float  # at the nodes


class Planner:
    """Plans one region. `order` lists the axes from slowest to fastest, as the chunks do."""

    def __init__(
        self,
        region: Region,
        stepper: NodeStepper,
        grid: Grid,
        order: Sequence[int],
        backend: Backend,
    ) -> None:
        self._region, self._box, self._stepper, self._grid = region, region.box, stepper, grid
        self._backend, self._costs = backend, stepper.tuning
        self._slowest = next((k for k in order if len(self._box[k]) > 1), 0)
        # A GPU would take longer to launch the work on a few numbers than the host takes to do it.
        self._for_coefficients = backend if stepper.map.dependencies.has_varying_matrices else CPU
        self._stepping_seconds = volume(self._box) * stepper.step_seconds
        self._call_seconds = stepper.call_seconds
        self._axes = [k for k in range(len(self._box)) if self._is_long(k)]
        self._margin = _MARGIN * _LEBESGUE ** min(len(self._axes), _MOST_AXES)
        self._node_seconds = stepper.node_seconds(stepper.map.tolerance / self._margin)  # at least
        self._known_counts = {k: x for k, x in region.known.items() if x and k in self._axes}
        self._nodes_error = 0.0  # in an interpolant, as a share of what is allowed

    def plan(self) -> NodePlan | Halves | None:
        """None says to step all of its points."""
        region = self._region
        if not self._axes or self._stepping_seconds < _LEAST_GAIN * _CALLS * self._call_seconds:
            return None
        usual = {k: min(_USUAL_NODES, len(self._box[k]) // 3) for k in self._axes}
        if not self._is_worthwhile(usual | self._known_counts, _CALLS):
            return None
        unknown = [k for k in self._axes if k not in region.known]
        least = self._for_smooth_coefficients(self._box, unknown)
        for axis in (k for k in unknown if k not in least):
            if self._is_smooth_in_places(axis) and (parts := self.halved(axis)):
                return parts
        counts = self._known_counts.copy()
        if not (self._is_worthwhile(counts | least, _CALLS) and self._tolerance > 0):
            return None
        self._node_seconds = self._stepper.node_seconds(self._tolerance)
        likely = {k: max(least[k], usual[k]) for k in least}
        if not self._is_worthwhile(counts | likely, _CALLS, _LEAST_SURE_GAIN):
            return None
        counts |= self._for_smooth_maps(least, counts)
        if self._is_out_of_reach:
            return None
        too_long = [k for k in least if k not in counts and len(self._box[k]) > 4 * self._most(k)]
        if too_long and self._nodes_error <= 1 / _MARGIN:
            return self.halved(too_long[0])
        return self.with_nodes(counts)

    def with_nodes(self, counts: Mapping[int, int]) -> NodePlan | Halves | None:
        counts = {k: x for k, x in sorted(counts.items()) if x <= _MOST_SHARE * len(self._box[k])}
        if not self._is_worthwhile(counts, gain=_LEAST_SURE_GAIN):
            return None
        nodes = self._nodes(self._box, counts)
        count = math.prod(nodes.shape)
        seconds = count * self._stepper.step_seconds
        is_slow = self._costs.computes_on_the_host and seconds > _MOST_SECONDS
        # Halves are worth less than the whole, so a slow patch is halved only while they still pay.
        is_slow = is_slow and self._is_worthwhile(counts, gain=2 * _LEAST_GAIN)
        if is_slow or 8 * count * self._stepper.map.entries > self._region.table_bytes:
            known = {k: counts.get(k) for k in self._axes if k != self._slowest or k not in counts}
            return self.halved(self._slowest, known)
        return NodePlan(nodes, self._groups, self._tolerance)

    def halved(self, axis: int, known: Mapping[int, int | None] | None = None) -> Halves | None:
        if self._stepping_seconds < 4 * _LEAST_GAIN * _CALLS * self._call_seconds:
            return None
        # Work moves along the slowest axis, so only across that one is a single half in use.
        each = self._region.table_bytes / (1 if axis == self._slowest else 2)
        return Halves(
            axis, tuple(Region(x, each, known or {}) for x in boxes.halves(self._box, axis))
        )

    def _nodes(self, box: Box, counts: Mapping[int, int]) -> Nodes:
        return Nodes(self._grid, box, counts, self._frequencies)

    @cached_property
    def _frequencies(self) -> list[int]:
        """The axes along which x T is the same at both ends and in the middle of the box."""
        period, found = self._stepper.map.system.period, []
        for axis in (k for k in self._axes if self._grid.axes[k] in period.axes):
            values = node_counts.lines(Nodes(self._grid, self._box, {}), axis, 3)[:, 0]
            turns = values[axis] * Points.listed(self._grid, list(values), CPU).value(period)
            if values[axis, 0] * values[axis, -1] > 0 and np.ptp(turns) < 1e-9 * abs(turns[0]):
                found.append(axis)
        return found

    def _is_long(self, axis: int) -> bool:
        span = Span.of(self._grid.axes[axis], self._box[axis])
        return len(self._box[axis]) >= _SHORTEST_AXIS and span.low < span.high

    def _most(self, axis: int) -> int:
        """The nodes of a line that would still pay, and fit."""
        lines = len(self._axes) * node_counts.line_starts(self._box, axis).shape[1]
        fitting = self._costs.table_bytes // (8 * self._stepper.map.entries * lines)
        return max(
            _FEWEST_NODES, min(int(_MOST_SHARE * len(self._box[axis])), _MOST_NODES, fitting)
        )

    def _typical_values(self, *more: np.ndarray) -> list[np.ndarray]:
        own = boxes.corners(self._box), boxes.scattered(self._box, _SAMPLED_POINTS)
        return boxes.values_at(self._grid, np.concatenate([*own, *more], axis=1))

    @cached_property
    def _groups(self) -> list[CoefficientGroup]:
        """Sizes are those of the whole grid, so that the far tail of a bump counts for nothing."""
        anywhere = boxes.scattered(tuple(map(range, self._grid.shape)), _SAMPLED_POINTS)
        sample = Points.listed(self._grid, self._typical_values(anywhere), self._for_coefficients)
        typical = Points.listed(self._grid, self._typical_values(), self._for_coefficients)
        return coefficient_groups(self._stepper.map.dependencies, sample, typical)

    @cached_property
    def _tolerance(self) -> float:
        typical = Points.listed(self._grid, self._typical_values(), self._backend)
        return self._stepper.map.node_tolerance(typical) / self._margin

    def _for_smooth_coefficients(self, box: Box, axes: list[int]) -> dict[int, int]:
        negligible = self._stepper.map.tolerance / self._margin

        def coefficients(points: Points) -> list[tuple[Array, float]]:
            return [(group.values(points), negligible) for group in self._groups]

        most = {k: min(self._most(k), 2 * len(box[k]) // 3) for k in axes}
        first = {k: min(2 * _FIRST_NODES, most[k]) for k in axes}
        nodes = self._nodes(box, first)
        return node_counts.nodes_needed(coefficients, nodes, most, self._for_coefficients)

    def _is_smooth_in_places(self, axis: int) -> bool:
        box, length = self._box, len(self._box[axis])
        for first in (
            (0, length // 3, length - _SHORT_STRETCH) if length >= 2 * _SHORT_STRETCH else ()
        ):
            stretch = box[axis][first : first + _SHORT_STRETCH]
            if self._for_smooth_coefficients((*box[:axis], stretch, *box[axis + 1 :]), [axis]):
                return True
        return False

    def _for_smooth_maps(self, least: dict[int, int], known: dict[int, int]) -> dict[int, int]:
        def maps(points: Points) -> Iterator[tuple[Array, float]]:
            for name, stepped in self._stepper.step(points, self._tolerance).items():
                allowed = typical_allowance(stepped.allowed, name != MAP)
                if name == MAP:
                    self._nodes_error = stepped.interpolation_error(lebesgue) / allowed
                yield as_rows(stepped.values, self._backend.xp), allowed / self._margin / 2

        lebesgue = lebesgue_constant(_FIRST_NODES) ** len(least | known)
        # Nodes that cost less than a call are better stepped now than in a second one.
        lines = max(1, sum(node_counts.line_starts(self._box, k).shape[1] for k in least))
        free = int(self._call_seconds / (lines * self._node_seconds))
        most = {k: self._most(k) for k in least}
        first = {k: min(max(least[k], _FIRST_NODES, free), most[k]) for k in least}
        is_worthwhile = partial(self._could_be_worthwhile, known)
        found = node_counts.nodes_needed(
            maps, self._nodes(self._box, first), most, self._backend, is_worthwhile
        )
        return {k: max(count + count // _SPARE_NODE_EVERY, least[k]) for k, count in found.items()}

    def _could_be_worthwhile(self, known: dict[int, int], least: dict[int, int]) -> bool:
        return not self._is_out_of_reach and self._is_worthwhile(known | least, 2, _LEAST_SURE_GAIN)

    @property
    def _is_out_of_reach(self) -> bool:
        """Rounding keeps the nodes from the tolerance. A node that failed may be a local fault."""
        return 1 < self._nodes_error < math.inf

    def _is_worthwhile(
        self, counts: Mapping[int, int], calls: int = 1, gain: float = _LEAST_GAIN
    ) -> bool:
        """Whether what is still to be done with these nodes beats stepping."""
        if not counts:
            return False
        costs, stepper, points = self._costs, self._stepper, volume(self._box)
        nodes = math.prod(Nodes(self._grid, self._box, counts).shape)
        seconds = calls * self._call_seconds + nodes * self._node_seconds
        seconds += (
            points
            * stepper.map.entries
            * (_PASSES * costs.entry_seconds + max(counts.values()) * costs.product_seconds)
        )
        if gain * seconds > self._stepping_seconds:  # which spares working out the groups
            return False
        work = sum(x.work_on(self._box, self._grid) for x in self._groups)
        return gain * (seconds + work * costs.entry_seconds) <= self._stepping_seconds
