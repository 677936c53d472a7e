"""Finding how many nodes each axis of a box needs, from lines along its edges and its middle."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.dynamics.interpolation import boxes, chebyshev
from gpuflow.dynamics.interpolation.boxes import Box
from gpuflow.dynamics.interpolation.tables import Nodes, coefficient_sizes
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
    first: Nodes,
    most: Mapping[int, int],
    backend: Backend,
    is_worthwhile: Callable[[dict[int, int]], bool] = lambda least: True,
) -> dict[int, int]:
    """For those of the interpolated axes along which `most` nodes resolve the function.

    The nodes of all lines are one batch. Their number starts at `first`. A new one then goes
    between each two, while `is_worthwhile` says so of the fewest that could still be enough.
    """
    found: dict[int, int] = {}
    tables: dict[tuple[int, int], Array] = {}  # (lines, nodes, entries), by axis and array
    counts, new = dict(first.counts), slice(None)
    while counts:
        wanted = {axis: lines(first, axis, count)[:, :, new] for axis, count in counts.items()}
        values = np.concatenate([x.reshape(len(x), -1) for x in wanted.values()], axis=1)
        arrays, end = list(function(Points.listed(first.grid, list(values), backend))), 0
        fewest = {}
        for axis, own in wanted.items():
            count, rows = counts[axis], slice(end, end := end + own[0].size)
            sizes = np.zeros(count)
            for number, (array, negligible) in enumerate(arrays):
                table = array[rows].reshape(*own.shape[1:], -1)
                if (earlier := tables.pop((axis, number), None)) is not None:
                    table = _interleaved(earlier, table, backend)
                tables[axis, number] = table
                sizes = np.maximum(sizes, coefficient_sizes(table, 1, count, backend) / negligible)
            if (needed := chebyshev.nodes_needed(sizes)) is not None:
                found |= {axis: needed} if needed <= most[axis] else {}
            elif np.isfinite(sizes).all() and chebyshev.fewest_nodes(sizes) <= most[axis]:
                fewest[axis] = chebyshev.fewest_nodes(sizes)
        if fewest and not is_worthwhile(found | fewest):
            break
        counts, new = {axis: 2 * counts[axis] - 1 for axis in fewest}, slice(1, None, 2)
    return found


def _interleaved(old: Array, new: Array, backend: Backend) -> Array:
    both = backend.xp.empty((len(old), old.shape[1] + new.shape[1], old.shape[2]))
    both[:, ::2], both[:, 1::2] = old, new
    return both


def lines(nodes: Nodes, axis: int, count: int) -> np.ndarray:
    """The axes' values (axes, lines, count)."""
    starts = np.array(boxes.values_at(nodes.grid, line_starts(nodes.box, axis)))
    values = np.repeat(starts[:, :, None], count, axis=2)
    values[axis] = nodes.span(axis).nodes(count)
    return values
