"""Finding how many nodes each axis of a box needs, from lines along its edges and its middle."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.dynamics.interpolation import boxes, chebyshev
from gpuflow.dynamics.interpolation.boxes import Box
from gpuflow.dynamics.interpolation.chebyshev import Span
from gpuflow.dynamics.interpolation.tables import coefficient_sizes
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

# Real rows (points, entries), each array with the size below which a coefficient is negligible.
Function = Callable[[Points], Iterable[tuple[Array, float]]]


def line_starts(box: Box, axis: int) -> np.ndarray:
    """Indices (axes, lines) of the corners and the centre of the face where the axis starts."""
    face = (*box[:axis], box[axis][:1], *box[axis + 1 :])
    centre = [[part[len(part) // 2]] for part in face]
    return np.unique(np.hstack([boxes.corners(face), centre]), axis=1)


def nodes_needed(
    function: Function,
    grid: Grid,
    box: Box,
    first: Mapping[int, int],
    most: Mapping[int, int],
    backend: Backend,
    is_worthwhile: Callable[[dict[int, int]], bool] = lambda least: True,
) -> dict[int, int]:
    """For those of the axes in `first` along which `most` nodes resolve the function.

    The nodes of all lines are one batch. Their number starts at `first` and is doubled, while
    `is_worthwhile` says so of the fewest that could still be enough.
    """
    found, trying = {}, dict(first)
    while trying:
        lines = {axis: _lines(grid, box, axis, count) for axis, count in trying.items()}
        values = np.concatenate([x.reshape(len(box), -1) for x in lines.values()], axis=1)
        arrays, end = list(function(Points.listed(grid, list(values), backend))), 0
        for axis, own in lines.items():
            count, rows = trying.pop(axis), slice(end, end := end + own[0].size)
            sizes = np.zeros(count)
            for array, negligible in arrays:
                table = array[rows].reshape(*own.shape[1:], -1)
                sizes = np.maximum(sizes, coefficient_sizes(table, 1, count, backend) / negligible)
            if (needed := chebyshev.nodes_needed(sizes)) is not None:
                found[axis] = needed
            elif np.isfinite(sizes).all() and _fewest_possible(sizes) <= most[axis]:
                trying[axis] = _fewest_possible(sizes)
        if trying and not is_worthwhile(found | trying):
            break
        for axis, fewest in trying.items():
            trying[axis] = min(most[axis], max(2 * lines[axis].shape[2], fewest))
    return found


def _fewest_possible(sizes: np.ndarray) -> int:
    """The coefficients will hardly fall by more than 5 times for each further degree."""
    tail = max(1.0, sizes[-chebyshev.TAIL :].max())
    return len(sizes) + 1 + math.floor(math.log(tail, 5))


def _lines(grid: Grid, box: Box, axis: int, count: int) -> np.ndarray:
    """The axes' values (axes, lines, count)."""
    starts = np.array(boxes.values_at(grid, line_starts(box, axis)))
    values = np.repeat(starts[:, :, None], count, axis=2)
    values[axis] = Span.of(grid.axes[axis], box[axis]).nodes(count)
    return values
