"""Computing chunks in order along an axis that a task owns whole, however long it is."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.batches import Batcher, even_parts
from gpuflow.engine.plan import Layout
from gpuflow.engine.workload import Batch, LineSolver
from gpuflow.outputs import Arrays
from gpuflow.solution import Solution


class Lines:
    """The lines through some rows of chunks along the axis, and how far they have got."""

    def __init__(self, rows: list[list[int]], layout: Layout, batcher: Batcher) -> None:
        assert layout.line_axis is not None
        self._rows, self._layout, self._batcher = rows, layout, batcher
        self._axis = layout.names.index(layout.line_axis)
        self._count = sum(len(self._points(row[0])) for row in rows)
        self._bands = even_parts(self._count, batcher.size)
        self._states: list[Any] = [None] * len(self._bands)

    def _as_lines(self, array: np.ndarray) -> np.ndarray:
        """A chunk's array as (lines, length, ...)."""
        last = len(self._layout.names) - 1
        moved = np.moveaxis(array, self._axis, last)
        return moved.reshape(-1, *moved.shape[last:])

    def _points(self, number: int) -> np.ndarray:
        return self._as_lines(self._layout.points(number))

    def pick_up(self, number: int, stored: Arrays, solver: LineSolver) -> bool:
        """For a single row, try to go on from the stored chunk that comes just before it."""
        points = self._points(number)
        lines = {name: self._as_lines(x) for name, x in stored.items()}
        self._states = [
            solver.state_after(points[band], {name: x[band] for name, x in lines.items()})
            for band in self._bands
        ]
        return all(state is not None for state in self._states)

    def compute(self, solver: LineSolver) -> Iterator[dict[int, Solution]]:
        """Yields a few chunks of every row at a time."""
        at_once = max(1, self._batcher.size // (self._count * self._layout.chunk[self._axis]))
        for columns in even_parts(len(self._rows[0]), at_once):
            rows = [row[columns] for row in self._rows]
            points = np.block([[self._points(number) for number in row] for row in rows])
            bands = [
                self._follow_band(k, points[band], solver) for k, band in enumerate(self._bands)
            ]
            yield self._as_chunks(rows, Solution.joined(bands))

    def _follow_band(self, band: int, points: np.ndarray, solver: LineSolver) -> Solution:
        def stretch(some: np.ndarray) -> Solution:
            found, self._states[band] = solver.follow(Batch(some, {}), self._states[band])
            return found.reshaped(some.shape)

        parts = self._batcher.run(stretch, lambda x: points[:, x], points.shape[1], len(points))
        return Solution.joined(parts, axis=1)

    def _as_chunks(self, rows: list[list[int]], solution: Solution) -> dict[int, Solution]:
        def in_shape(box: tuple[slice, slice], across: list[int], x: np.ndarray) -> np.ndarray:
            return np.moveaxis(x[box].reshape(*across, *x[box].shape[1:]), len(across), self._axis)

        chunks, top = {}, 0
        for row in rows:
            left, height = 0, len(self._points(row[0]))
            for number in row:
                across = [part.stop - part.start for part in self._layout.region(number)]
                box = slice(top, top + height), slice(left, left := left + across.pop(self._axis))
                chunks[number] = solution.map(partial(in_shape, box, across))
            top += height
        return chunks
