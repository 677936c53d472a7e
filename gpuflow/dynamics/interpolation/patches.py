"""A box of the grid with its stepped nodes, from which its points are interpolated."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.dynamics.interpolation import boxes
from gpuflow.dynamics.interpolation.boxes import Box
from gpuflow.dynamics.interpolation.coefficients import CoefficientGroup
from gpuflow.dynamics.interpolation.costs import NodeStepper
from gpuflow.dynamics.interpolation.planning import NodePlan
from gpuflow.dynamics.interpolation.tables import Rule, as_rows, evaluated, row_norms
from gpuflow.dynamics.period_map import MAP, NodeValues, typical_allowance
from gpuflow.dynamics.propagation import Estimate
from gpuflow.expr.points import Points

_CHECKED_POINTS = 9
_ROUNDING = 2 * EPSILON
_COMPARED_AT_ONCE = 2**16  # numbers of H: so few take no longer for a whole patch than for a batch
_SHARE = 0.8  # of what is allowed; the rest is for H's own deviation and for the eigensolver


class UnfitError(Exception):
    """The nodes do not serve. More of them along `axes` might, or else a smaller box."""

    def __init__(self, axes: list[int], is_local: bool = True) -> None:
        self.axes = axes
        self.is_local = is_local  # if not, the tolerance is out of reach, and halving is in vain


class _NodeTable(NamedTuple):
    rows: Array  # (nodes along each axis..., entries), real
    shape: tuple[int, ...]  # of one point's array
    dtype: np.dtype
    error: float
    sensitivity: float
    most_allowed: float


class _CoefficientTable(NamedTuple):
    group: CoefficientGroup
    rows: Array  # (nodes along each axis..., entries)
    rounding: float  # of the comparison with it. The nodes' errors already allow for so much in H


class Patch:
    def __init__(self, design: NodePlan, stepper: NodeStepper, backend: Backend) -> None:
        """Steps the nodes. Raises `UnfitError` if they cannot meet the tolerance."""
        self._nodes, self._backend = design.nodes, backend
        self._grid, shape = design.nodes.grid, design.nodes.shape
        self._coefficients = self._coefficient_tables(design.groups, stepper.map.tolerance)
        self._deviations: dict[int, Array] = {}  # of some of those, over the whole patch
        checked = boxes.thinned(design.nodes.box, _CHECKED_POINTS)
        indices = np.array([x.ravel() for x in np.meshgrid(*checked, indexing="ij")])
        at_nodes = np.meshgrid(*map(design.nodes.values, range(len(shape))), indexing="ij")
        pairs = zip(at_nodes, boxes.values_at(self._grid, indices), strict=True)
        points = Points.listed(self._grid, [np.append(*pair) for pair in pairs], backend)
        stepped = stepper.step(points, design.tolerance)
        self._tables = {name: self._table(name, x) for name, x in stepped.items()}
        self.is_symmetric = stepped[MAP].is_symmetric
        self._compare_with_stepping(checked, stepped)

    @property
    def nbytes(self) -> int:
        return sum(x.rows.nbytes for x in self._tables.values()) + sum(
            x.rows.nbytes for x in self._coefficients
        )

    @property
    def most_allowed(self) -> float:
        """A larger error of the map is of no use at any point."""
        return self._tables[MAP].most_allowed

    def work(self, box: Box) -> int:
        """About how many numbers it takes to compare H with its interpolant on a box."""
        return sum(x.group.work_on(box, self._grid) for x in self._coefficients)

    def on(self, box: Box) -> dict[str, Estimate]:
        """Each array at all points of a box within the patch, in row-major order."""
        xp = self._backend.xp
        rules = self._nodes.rules(box, xp)
        deviation, found = self._deviation(box, rules), {}
        for name, table in self._tables.items():
            rows = xp.ascontiguousarray(evaluated(table.rows, rules))
            values = rows.view(table.dtype).reshape(-1, *table.shape)
            found[name] = Estimate(values, table.error + table.sensitivity * deviation)
        return found

    def _coefficient_tables(
        self, groups: list[CoefficientGroup], tolerance: float
    ) -> list[_CoefficientTable]:
        nodes, tables = self._nodes, []
        for group in groups:
            if any(self._grid.axes[k] in group.axes for k in nodes.counts):
                shape = list(map(len, group.part_of(tuple(map(range, nodes.shape)), self._grid)))
                rows = group.values(nodes.points(shape, self._backend)).reshape(*shape, -1)
                _require_within(nodes.truncation_errors(rows, self._backend), tolerance)
                size = float(row_norms(rows, self._backend.xp).max())
                tables.append(_CoefficientTable(group, rows, _ROUNDING * size))
        return tables

    def _deviation(self, box: Box, rules: list[Rule]) -> Array:
        """A bound (volume,) on ∫‖H - H̃‖dt. Each factor is compared only along its own axes."""
        xp, whole = self._backend.xp, self._nodes.box
        total = xp.zeros(tuple(map(len, box)))
        for number, table in enumerate(self._coefficients):
            if table.group.work_on(whole, self._grid) > _COMPARED_AT_ONCE:
                total += self._compared(table, box, rules)
                continue
            if number not in self._deviations:
                self._deviations[number] = self._compared(
                    table, whole, self._nodes.rules(whole, xp)
                )
            within = list(map(boxes.slice_within, box, whole))
            total += evaluated(self._deviations[number], within)
        return total.ravel()

    def _compared(self, table: _CoefficientTable, box: Box, rules: list[Rule]) -> Array:
        group = table.group
        numbers = boxes.numbers_in(self._grid, group.part_of(box, self._grid), self._backend.xp)
        interpolant = evaluated(table.rows, rules)
        exact = group.values(Points(self._grid, numbers, self._backend))
        distance = row_norms(exact.reshape(interpolant.shape) - interpolant, self._backend.xp)
        return self._backend.xp.maximum(distance - table.rounding, 0.0)

    def _table(self, name: str, stepped: NodeValues) -> _NodeTable:
        nodes, values = self._nodes, stepped.values
        count = math.prod(nodes.shape)
        allowed = _SHARE * typical_allowance(stepped.allowed, name != MAP)
        if not np.isfinite(stepped.error[:count]).all():
            raise UnfitError([])
        of_nodes = stepped._replace(error=stepped.error[:count])
        error = of_nodes.interpolation_error(nodes.lebesgue_constant)
        if not error < allowed:
            raise UnfitError([], is_local=False)
        rows = as_rows(values[:count], self._backend.xp).reshape(*nodes.shape, -1)
        # Where the nodes' own errors take most of the room, the last coefficients are their noise.
        truncation = nodes.truncation_errors(rows, self._backend)
        error += _require_within(truncation, allowed - error, is_local=error < allowed / 2)
        sensitivity, most_allowed = stepped.sensitivity[:count].max(), np.nanmax(stepped.allowed)
        return _NodeTable(
            rows, values.shape[1:], values.dtype, error, sensitivity, 2 * most_allowed
        )

    def _compare_with_stepping(self, checked: Box, stepped: dict[str, NodeValues]) -> None:
        """A few grid points were stepped too. None may be further off than the errors admit."""
        rows = slice(-boxes.volume(checked), None)
        for name, (values, error) in self.on(checked).items():
            distance = abs(values - stepped[name].values[rows]).reshape(len(values), -1).max(axis=1)
            own_error = stepped[name].error[rows] + stepped[name].rounding
            if (self._backend.to_host(distance - error) > own_error).any():
                raise UnfitError(list(self._nodes.counts))


def _require_within(errors: dict[int, float], allowed: float, is_local: bool = True) -> float:
    """The sum of the axes' truncation errors."""
    if not (total := sum(errors.values())) <= allowed:
        axes = [axis for axis, x in errors.items() if x > allowed / len(errors)]
        raise UnfitError(axes, is_local)
    return total
