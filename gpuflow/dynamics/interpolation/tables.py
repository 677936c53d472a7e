"""Arrays at a tensor grid of nodes, and the polynomial through them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Rows
from gpuflow.dynamics.interpolation import chebyshev
from gpuflow.dynamics.interpolation.boxes import Box, slice_within
from gpuflow.dynamics.interpolation.chebyshev import Span
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

# For each axis: the weights (length, nodes) that interpolate, or else the entries to take.
Rule = Rows


def as_rows(values: Array, xp: ArrayModule) -> Array:
    """Real or complex values (count, ...) as real rows (count, entries)."""
    return xp.ascontiguousarray(values).reshape(len(values), -1).view(float)


def row_norms(rows: Array, xp: ArrayModule) -> Array:
    """The Euclidean norm of real rows (..., entries). A product beats a sum over few entries."""
    flat = rows.reshape(-1, rows.shape[-1])
    return xp.sqrt((flat * flat) @ xp.ones((flat.shape[1], 1))).reshape(rows.shape[:-1])


def along(matrix: Array, table: Array, axis: int) -> Array:
    """Multiply a table (..., entries) by a matrix along one of its axes."""
    before, length, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    stack = table.reshape(math.prod(before), length, -1)
    product = matrix @ (stack[0] if len(stack) == 1 else stack)
    return product.reshape(*before, len(matrix), *after)


def evaluated(table: Array, rules: Sequence[Rule]) -> Array:
    """The table's interpolant (lengths..., entries) on a box. An axis of length 1 stays so."""
    varying = [k for k in range(len(rules)) if table.shape[k] > 1]
    taken = (
        x if k in varying and isinstance(x, slice) else slice(None) for k, x in enumerate(rules)
    )
    table = table[*taken]
    weights = {k: rule for k in varying if not isinstance(rule := rules[k], slice)}
    # The axis that grows most comes last, so that the others work on a small table.
    for axis in sorted(weights, key=lambda k: len(weights[k]) / table.shape[k]):
        table = along(weights[axis], table, axis)
    return table


def coefficient_sizes(table: Array, axis: int, last: int, backend: Backend) -> np.ndarray:
    """The norms (last,) of the last Chebyshev coefficients along an axis, at their largest."""
    xp = backend.xp
    coefficients = along(xp.asarray(chebyshev.transform(table.shape[axis])[-last:]), table, axis)
    sizes = np.moveaxis(backend.to_host(row_norms(coefficients, xp)), axis, 0)
    return np.asarray(sizes.reshape(last, -1).max(axis=1))


class Nodes(NamedTuple):
    """Chebyshev nodes along some axes of a box, and the box's own values along the others."""

    grid: Grid
    box: Box
    counts: Mapping[int, int]  # by the number of each interpolated axis
    frequencies: Collection[int] = ()  # the axes to which the period is inversely proportional

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.counts.get(k, len(part)) for k, part in enumerate(self.box))

    @property
    def lebesgue_constant(self) -> float:
        return math.prod(map(chebyshev.lebesgue_constant, self.counts.values()))

    def span(self, axis: int) -> Span:
        return Span.of(self.grid.axes[axis], self.box[axis], axis in self.frequencies)

    def values(self, axis: int) -> np.ndarray:
        own, part = self.grid.axes[axis], self.box[axis]
        if axis in self.counts:
            return self.span(axis).nodes(self.counts[axis])
        return np.asarray(own.at(np.arange(part.start, part.stop)))

    def points(self, shape: Sequence[int], backend: Backend) -> Points:
        """The first so many nodes along each axis, in row-major order."""
        values = {axis: self.values(k)[: shape[k]] for k, axis in enumerate(self.grid.axes)}
        return Points(Grid(self.grid.axes, values), np.arange(math.prod(shape)), backend)

    def rules(self, box: Box, xp: ArrayModule) -> list[Rule]:
        """How to get from the nodes to a box within theirs."""
        rules: list[Rule] = []
        for k, (axis, whole, part) in enumerate(zip(self.grid.axes, self.box, box, strict=True)):
            if k in self.counts:
                values = axis.at(xp.arange(part.start, part.stop, part.step), xp)
                rules.append(self.span(k).weights(self.counts[k], values, xp))
            else:
                rules.append(slice_within(part, whole))
        return rules

    def truncation_errors(self, table: Array, backend: Backend) -> dict[int, float]:
        """For each interpolated axis, about the most that higher degrees along it would change.

        That is twice the sum of the coefficients left out, for which the last ones stand, times
        the Lebesgue constants of the axes before it.
        """
        errors, magnified = {}, 2.0
        for axis, count in self.counts.items():
            if table.shape[axis] > 1:
                tail = coefficient_sizes(table, axis, chebyshev.TAIL, backend)
                errors[axis] = magnified * float(tail.sum())
                magnified *= chebyshev.lebesgue_constant(count)
        return errors
