"""The values of nodes at a batch of grid points."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from gpuflow.backends.base import Array, Backend, Rows
from gpuflow.backends.cpu.backend import CPU
from gpuflow.expr.free import Free
from gpuflow.expr.grid import FREE, Axis, Grid
from gpuflow.expr.matrices import Matrix, Varying, on_device
from gpuflow.expr.real import Node, Real, compute, walk

_LEAST_FEW, _MOST_FEW, _SAMPLE_ENTRIES = 8, 64, 2**24


class Points:
    """Some points of a grid, on a back end. Each node is evaluated once."""

    def __init__(self, grid: Grid, numbers: Array, backend: Backend) -> None:
        self.grid = grid
        self.backend = backend
        self.numbers = backend.xp.asarray(numbers)
        self._values: dict[Node, Array] = {}

    @classmethod
    def listed(cls, grid: Grid, values: Sequence[np.ndarray], backend: Backend) -> "Points":
        """Points with these values (count,) of each axis, which need not be on the grid."""
        distinct, indices = zip(*(np.unique(x, return_inverse=True) for x in values), strict=True)
        moved = Grid(grid.axes, dict(zip(grid.axes, distinct, strict=True)))
        return cls(moved, np.asarray(np.ravel_multi_index(indices, moved.shape)), backend)

    @classmethod
    def freed(
        cls,
        grid: Grid,
        numbers: np.ndarray,
        free: Mapping[str, np.ndarray] | None,
        backend: Backend,
    ) -> "Points":
        """Points at which the free names have these values (count, entries)."""
        if free is None:
            return cls(grid, numbers, backend)
        rows = np.arange(len(numbers))
        return cls(
            Grid((*grid.axes, FREE), {FREE: rows}, free), numbers * len(rows) + rows, backend
        )

    def to(self, backend: Backend) -> "Points":
        """The same points on another back end."""
        if backend is self.backend:
            return self
        return Points(self.grid, self.backend.to_host(self.numbers), backend)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Rows) -> "Points":
        return Points(self.grid, self.numbers[rows], self.backend)

    def distinct(self, axes: Iterable[Axis]) -> tuple["Points", Rows]:
        """The points that differ along these axes, and the index that spreads their values back."""
        xp, grid = self.backend.xp, self.grid.along(axes)
        if grid.size == self.grid.size:
            return self, slice(None)
        numbers = xp.zeros_like(self.numbers)
        for axis in grid.axes:
            numbers += self.index(axis) * grid.stride(axis)
        numbers, spread = xp.unique(numbers, return_inverse=True)
        return Points(grid, numbers, self.backend), spread

    def value(self, node: Node) -> Array:
        """An array with one entry, or for a `Varying` one array, for each point."""
        if node not in self._values:
            if isinstance(node, Varying):
                self._values[node] = self._array(node)
            elif isinstance(node, Free):
                self._values[node] = self._free(node)
            elif isinstance(node, Real):
                for step in walk([node], self._values):
                    if step.constant is None or step is node:
                        self._values[step] = self._real(step)
        return self._values[node]

    def matrix(self, matrix: Matrix) -> Array:
        """(points, n, n) for a matrix that varies, and (n, n) for a fixed one."""
        return (
            self.value(matrix) if isinstance(matrix, Varying) else on_device(matrix, self.backend)
        )

    def index(self, axis: Axis) -> Array:
        """Each point's place along the axis."""
        return self.numbers // self.grid.stride(axis) % self.grid.length(axis)

    def _real(self, node: Real) -> Array:
        xp = self.backend.xp
        if node.op == "constant":
            return xp.full(len(self), node.data)
        if node.op == "axis":
            return self.grid.at(node.data, self.index(node.data), xp)
        if node.op == "entry":
            array, index, part = node.data
            return getattr(self.value(array)[:, *index], part)
        if node.op == "column":
            return self.value(node.data[0]).T
        args = [arg.data if arg.op == "constant" else self._values[arg] for arg in node.args]
        return compute(node.op, node.data, args, xp)

    def _free(self, node: Free) -> Array:
        xp = self.backend.xp
        if node.name in self.grid.free:
            return xp.asarray(self.grid.free[node.name])[self.index(FREE)]
        return xp.stack([self.value(x) for x in node.defaults], axis=1)

    def _array(self, node: Varying) -> Array:
        points, spread = self.distinct(node.axes)
        args = [points.value(arg) if isinstance(arg, Node) else arg for arg in node.args]
        return node.function(self.backend, *args)[spread]


def few_points(grid: Grid, entries: int) -> Iterator[Points]:
    """A sample of the grid, one point at a time on the CPU. Each takes so many entries to build."""
    count = min(_MOST_FEW, max(_LEAST_FEW, _SAMPLE_ENTRIES // entries))
    return (Points(grid, number[None], CPU) for number in grid.sample(count))
