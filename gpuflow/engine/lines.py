"""Computing chunks in order along an axis that a task owns whole, however long it is."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuflow.engine.batches import Arrays, Batcher, even_parts, joined
from gpuflow.engine.plan import Layout

Follow = Callable[[np.ndarray, Any], tuple[Arrays, Any]]


def along_lines(
    rows: list[list[int]], layout: Layout, batcher: Batcher, follow: Follow
) -> Iterator[dict[int, Arrays]]:
    """Each row is the chunks that span the axis. Yields a few chunks of every row at a time."""
    assert layout.whole_axis is not None
    axis = layout.names.index(layout.whole_axis)

    def as_lines(number: int) -> np.ndarray:
        points = np.moveaxis(layout.points(number), axis, -1)
        return points.reshape(-1, points.shape[-1])

    lines = sum(len(as_lines(row[0])) for row in rows)
    bands = even_parts(lines, batcher.size)
    trails: list[Any] = [None] * len(bands)
    for columns in even_parts(len(rows[0]), max(1, batcher.size // (lines * layout.chunk[axis]))):
        points = np.block([[as_lines(number) for number in row[columns]] for row in rows])
        parts = []
        for k, band in enumerate(bands):
            part, trails[k] = _follow_band(points[band], trails[k], batcher, follow)
            parts.append(part)
        arrays = joined(parts, axis=0)
        chunks, top = {}, 0
        for row in rows:
            left = 0
            for number in row[columns]:
                *across, length = np.moveaxis(layout.points(number), axis, -1).shape
                height = int(np.prod(across))
                box = slice(top, top + height), slice(left, left := left + length)
                chunks[number] = {
                    name: np.moveaxis(x[box].reshape(*across, *x[box].shape[1:]), len(across), axis)
                    for name, x in arrays.items()
                }
            top += height
        yield chunks


def _follow_band(
    points: np.ndarray, trail: Any, batcher: Batcher, follow: Follow
) -> tuple[Arrays, Any]:
    def stretch(columns: slice) -> Arrays:
        nonlocal trail
        arrays, trail = follow(points[:, columns], trail)
        return {name: x.reshape(len(points), -1, *x.shape[1:]) for name, x in arrays.items()}

    return joined(batcher.run(stretch, points.shape[1], points_each=len(points)), axis=1), trail
