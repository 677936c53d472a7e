"""Boxes of a grid, which have a range of indices along each axis."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.grid import Grid

Box = tuple[range, ...]


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def halves(box: Box, axis: int) -> tuple[Box, Box]:
    middle = len(box[axis]) // 2
    first, second = box[axis][:middle], box[axis][middle:]
    return (*box[:axis], first, *box[axis + 1 :]), (*box[:axis], second, *box[axis + 1 :])


def scattered(box: Box, count: int) -> np.ndarray:
    """Indices (axes, count) of a fixed random draw from the box."""
    stream = np.random.default_rng(0)
    return np.array([stream.integers(part.start, part.stop, count) for part in box])


def thinned(box: Box, most: int) -> Box:
    """A few of its points, at no simple fractions of the axes, as a box with steps."""
    each, parts = max(2, math.floor(most ** (1 / len(box)))), list(box)
    for axis in sorted(range(len(box)), key=lambda k: -len(box[k])):
        step = math.ceil(len(box[axis]) / min(each, most))
        parts[axis] = box[axis][int(0.37 * step) :: step]
        most //= len(parts[axis])
    return tuple(parts)


def corners(box: Box) -> np.ndarray:
    """Indices (axes, count) of its corners, or of a fixed few if it has many."""
    if len(box) <= 3:
        ends = np.indices((2,) * len(box)).reshape(len(box), -1)
    else:
        ends = np.random.default_rng(0).integers(2, size=(len(box), 8))
        ends[:, :2] = 0, 1
    indices = [part[0] + end * (len(part) - 1) for part, end in zip(box, ends, strict=True)]
    return np.unique(indices, axis=1)


def values_at(grid: Grid, indices: np.ndarray) -> list[np.ndarray]:
    return [axis.at(index) for axis, index in zip(grid.axes, indices, strict=True)]


def numbers_in(grid: Grid, box: Box, xp: ArrayModule) -> Array:
    """The row-major numbers (volume,) of a box's points."""
    numbers = xp.zeros(1, np.int64)
    for part, length in zip(box, grid.shape, strict=True):
        numbers = (numbers[:, None] * length + xp.arange(part.start, part.stop, part.step)).ravel()
    return numbers


class Selection(NamedTuple):
    """Some of a batch's points, and the smallest box that holds them."""

    rows: Array  # (count,): in the batch
    indices: list[Array]  # (count,) for each axis
    box: Box

    @classmethod
    def of(cls, rows: Array, indices: list[Array], xp: ArrayModule) -> "Selection":
        ends = xp.stack([end for x in indices for end in (x.min(), x.max())]).reshape(-1, 2)
        return cls(rows, indices, tuple(range(low, high + 1) for low, high in ends.tolist()))

    def within(self, box: Box, axis: int, xp: ArrayModule) -> "Selection | None":
        """Those inside one half of a larger box, which was cut along this axis."""
        own, allowed = self.box[axis], box[axis]
        if own.start >= allowed.stop or own.stop <= allowed.start:
            return None
        if own.start >= allowed.start and own.stop <= allowed.stop:
            return self
        index = self.indices[axis]
        kept = xp.flatnonzero(
            index >= allowed.start if own.start < allowed.start else index < allowed.stop
        )
        return Selection.of(self.rows[kept], [x[kept] for x in self.indices], xp)

    def places(self) -> Array:
        """Each point's row-major number in the box."""
        places = 0 * self.rows
        for index, part in zip(self.indices, self.box, strict=True):
            places = places * len(part) + (index - part.start)
        return places


def slice_within(part: range, whole: range) -> slice:
    """Where some indices of an axis lie among a run of them."""
    return slice(part.start - whole.start, part[-1] + 1 - whole.start, part.step)
