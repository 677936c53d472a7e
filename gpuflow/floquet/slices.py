"""Cutting a segment into slices of time in which no feature of a drive can hide between steps.

Sampling cannot rule out a narrow pulse, but interval arithmetic can. A slice is halved while the
argument of some function in the drive changes so much across it that the function could do
something on a far shorter scale. Kinks are located the same way and become ends of slices.
"""

from typing import NamedTuple

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.expr.drives import Drives
from gpuflow.floquet.features import sampled_suspects, suspects

_HALVINGS = 42  # leaves about 2000 representable times in a slice
_MANY_OPEN_SLICES = 32  # more suggest that intervals overlook a cancellation
_MOST_OPEN_SLICES = 2**16  # for one point, at one depth
_HALVINGS_BEFORE_SETTLING = 24  # a point that gets crowded earlier is given up
_BYTES_PER_SLICE = 256


class Slices(NamedTuple):
    """Sorted by point, then by time."""

    point: Array
    start: Array
    width: Array

    def take(self, rows: Array | slice) -> "Slices":
        return Slices(self.point[rows], self.start[rows], self.width[rows])

    def counts(self, points: int, xp: ArrayModule) -> Array:
        """How many slices each point has."""
        return _totals(self.point, 1.0, points, xp)

    def total(self, values: Array, points: int, xp: ArrayModule) -> Array:
        """The sum over each point's slices."""
        return _totals(self.point, values, points, xp)

    def subdivided(self, pieces: Array, backend: Backend) -> tuple["Slices", Array]:
        """Each slice cut into so many equal pieces, and the slice that each piece came from."""
        xp = backend.xp
        ends = xp.cumsum(pieces)
        numbers = xp.arange(_affordable(int(ends[-1]), self.point, backend))
        parent = xp.searchsorted(ends, numbers, side="right")
        width = (self.width / pieces)[parent]
        start = self.start[parent] + (numbers - (ends - pieces)[parent]) * width
        return Slices(self.point[parent], start, width), parent


def ranks(point: Array, xp: ArrayModule) -> Array:
    """For sorted point numbers (slices,), how many equal ones come before each."""
    return xp.arange(len(point)) - xp.searchsorted(point, point)


def time_ordered_products(point: Array, matrices: Array, xp: ArrayModule) -> tuple[Array, Array]:
    """M_k ... M_2 M_1 over each point's run of matrices (slices, n, n), pair by pair.

    Returns the distinct points (count,) and their products (count, n, n).
    """
    while True:
        is_second = ranks(point, xp) % 2 == 1
        second = xp.flatnonzero(is_second)
        if not len(second):
            return point, matrices
        matrices[second - 1] = matrices[second] @ matrices[second - 1]
        point, matrices = point[~is_second], matrices[~is_second]


def _totals(point: Array, values: Array, points: int, xp: ArrayModule) -> Array:
    totals = xp.zeros(points)
    xp.add.at(totals, point, values)
    return totals


def _affordable(count: int, point: Array, backend: Backend) -> int:
    if count * _BYTES_PER_SLICE > backend.batch_bytes() and point.min() != point.max():
        raise MemoryError("these points have too many slices of time to share a batch")
    return count


def cut(
    drives: Drives, inputs: Array, start: Array, duration: Array, backend: Backend
) -> tuple[Slices, Array]:
    """Cut [start, start + duration], each (points,), into slices in which the drives are smooth.

    Also returns a mask (points,) of those whose drives could not be resolved.
    """
    xp, count = backend.xp, len(start)
    point = xp.arange(count)
    unresolved = xp.zeros(count, bool)
    if drives.bandwidth is not None:
        return Slices(point, start, duration), unresolved
    left = xp.zeros(count)  # as a fraction of the segment, which makes every cut exact
    cuts = [(point, left)]
    usable = xp.isfinite(abs(inputs).sum(axis=0) + start + duration) & (duration > 0)
    point, left = point[usable], left[usable]
    for depth in range(_HALVINGS + 1):
        if not len(point):
            break
        _affordable(len(point) + sum(len(made) for made, _ in cuts), cuts[0][0], backend)
        width = 0.5**depth
        time = tuple(start[point] + duration[point] * end for end in (left, left + width))
        rough, kinked = suspects(drives, inputs[:, point], time, xp)
        siblings = _totals(point, 1.0, count, xp)[point]
        if len(rows := xp.flatnonzero((rough | kinked) & (siblings > _MANY_OPEN_SLICES))):
            some = time[0][rows], time[1][rows]
            rough[rows], kinked[rows] = sampled_suspects(drives, inputs[:, point[rows]], some, xp)
        suspect, last = rough | kinked, (siblings > _MOST_OPEN_SLICES) | (depth == _HALVINGS)
        if depth < _HALVINGS_BEFORE_SETTLING:
            unresolved[point[suspect & last]] = True
        else:
            settled = suspect & last
            cuts += [(point[settled], left[settled] + end) for end in (0.0, width)]
        # A cut made only to close in on a kink is not kept.
        cuts.append((point[rough & ~last], left[rough & ~last] + width / 2))
        point, left = point[suspect & ~last], left[suspect & ~last]
        point, left = xp.concatenate([point, point]), xp.concatenate([left, left + width / 2])
    point, left = (xp.concatenate(column) for column in zip(*cuts, strict=True))
    order = xp.lexsort(xp.stack([left, point.astype(float)]))
    point, left = point[order], left[order]
    right = xp.ones_like(left)
    right[:-1] = xp.where(point[1:] == point[:-1], left[1:], 1.0)
    slices = Slices(point, start[point] + duration[point] * left, duration[point] * (right - left))
    return slices.take((right > left) & ~unresolved[point]), unresolved
