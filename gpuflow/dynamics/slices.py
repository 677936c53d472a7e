"""Cutting a segment into slices of time in which no feature of a drive can hide between steps.

Sampling cannot rule out a narrow pulse, but interval arithmetic can. A slice is halved while the
argument of some function in the drive changes so much across it that the function could do
something on a far shorter scale. Kinks are located the same way and become ends of slices, as do
the knots of a sampled waveform.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Rows
from gpuflow.backends.exponential import Scaled
from gpuflow.dynamics.features import sampled_suspects, suspects
from gpuflow.expr.drives import Drives
from gpuflow.expr.intervals import Interval

_NARROWEST = 2.0**-42  # of the segment; it leaves about 2000 representable times in a slice
_MANY_OPEN_SLICES = 32  # more suggest that intervals overlook a cancellation
_MOST_OPEN_SLICES = 2**16  # for one point, at one depth
_SETTLES_BELOW = 2.0**-24  # a point that gets crowded with wider slices is given up
_MOST_KNOTS = 2**19  # of one waveform in a segment
_SAME_KNOT = 2.0**-49  # of the segment
_BYTES_PER_SLICE = 256
# Fractions of a slice that no harmonic can be in step with.
_SAMPLES = np.sqrt([2, 3, 5, 7, 11, 13]) % 1


Stack = TypeVar("Stack", Array, Scaled)


class Slices(NamedTuple):
    """Sorted by point, then by time."""

    point: Array
    start: Array
    width: Array

    def take(self, rows: Rows) -> "Slices":
        return Slices(self.point[rows], self.start[rows], self.width[rows])

    def inside(self, fraction: Array | float, xp: ArrayModule) -> Array:
        """The times at this fraction. A drive may jump, or be 0/0, exactly at a slice's end."""
        margin = xp.minimum(self.width / 4, 1e-12 * self.width + 2e-15 * abs(self.start))
        return self.start + xp.minimum(
            xp.maximum(fraction * self.width, margin), self.width - margin
        )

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


def sample_fractions(drives: Drives) -> np.ndarray:
    """Where in a slice to look at the drives.

    Many tones can add up to a narrow pulse, but not to one that as many samples all miss.
    """
    more = np.random.default_rng(0).random(max(0, drives.tones - len(_SAMPLES)))
    return np.concatenate([_SAMPLES, more])


def ranks(point: Array, xp: ArrayModule) -> Array:
    """For sorted point numbers (slices,), how many equal ones come before each."""
    return xp.arange(len(point)) - xp.searchsorted(point, point)


def time_ordered_products(point: Array, matrices: Stack, xp: ArrayModule) -> tuple[Array, Stack]:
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


def _totals(point: Array, values: Array | float, points: int, xp: ArrayModule) -> Array:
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
    if drives.bandwidth is not None:
        return Slices(xp.arange(count), start, duration), xp.zeros(count, bool)
    usable = xp.isfinite(abs(inputs).sum(axis=0) + start + duration) & (duration > 0)
    # Times are fractions of the segment from here on, which makes every halving exact.
    pieces, unresolved = _between_knots(drives, inputs, (start, start + duration), usable, backend)
    cuts, knots = [(pieces.point, pieces.start)], pieces.counts(count, xp) - 1
    point, left, width = pieces.take(usable[pieces.point] & ~unresolved[pieces.point])
    while len(point):
        _affordable(len(point) + sum(len(made) for made, _ in cuts), cuts[0][0], backend)
        time = tuple(start[point] + duration[point] * end for end in (left, left + width))
        rough, kinked = suspects(drives, inputs[:, point], time, xp)
        siblings = (_totals(point, 1.0, count, xp) - knots)[point]
        if len(rows := xp.flatnonzero((rough | kinked) & (siblings > _MANY_OPEN_SLICES))):
            some = time[0][rows], time[1][rows]
            rough[rows], kinked[rows] = sampled_suspects(drives, inputs[:, point[rows]], some, xp)
        suspect, last = rough | kinked, (siblings > _MOST_OPEN_SLICES) | (width <= _NARROWEST)
        unresolved[point[suspect & last & (width > _SETTLES_BELOW)]] = True
        settled = xp.flatnonzero(suspect & last)
        cuts += [(point[settled], end[settled]) for end in (left, left + width)]
        # A cut made only to close in on a kink is not kept.
        cuts.append((point[rough & ~last], (left + width / 2)[rough & ~last]))
        point, left, width = Slices(point, left, width / 2).take(suspect & ~last)
        left = xp.concatenate([left, left + width])
        point, width = xp.concatenate([point, point]), xp.concatenate([width, width])
    point, left, width = between_cuts(cuts, 0.0, xp)
    slices = Slices(point, start[point] + duration[point] * left, duration[point] * width)
    return slices.take(~unresolved[point]), unresolved


def _between_knots(
    drives: Drives, inputs: Array, time: Interval, usable: Array, backend: Backend
) -> tuple[Slices, Array]:
    """The fractions of that time between evenly spaced knots; and the points with too many."""
    xp, everyone = backend.xp, backend.xp.arange(len(usable))
    cuts, crowded = [(everyone, xp.zeros(len(usable)))], xp.zeros(len(usable), bool)
    if not drives.even_waveforms:
        return Slices(*cuts[0], xp.ones(len(usable))), crowded
    at_ends = drives.node_values(inputs, xp.stack(time), xp)
    for x, cells in dict.fromkeys((f.args[0], f.data.cells) for f in drives.even_waveforms):
        first, last = at_ends[x] * cells
        lowest = xp.floor(xp.minimum(first, last)) + 1
        counts = xp.maximum(xp.ceil(xp.maximum(first, last)) - lowest, 0)
        crowded |= usable & ~(counts <= _MOST_KNOTS)
        ends = xp.cumsum(xp.where(usable & ~crowded, counts, 0).astype(np.int64))
        numbers = xp.arange(_affordable(int(ends[-1]), everyone, backend))
        point = xp.searchsorted(ends, numbers, side="right")
        knots = lowest[point] + ranks(point, xp)
        cuts.append((point, (knots - first[point]) / (last - first)[point]))
    return between_cuts(cuts, _SAME_KNOT, xp), crowded


def between_cuts(cuts: list[tuple[Array, Array]], same: float, xp: ArrayModule) -> Slices:
    """From each point's cuts to the next, or to 1. Those within `same` of each other are one."""
    point, left = (xp.concatenate(column) for column in zip(*cuts, strict=True))
    order = xp.lexsort(xp.stack([left, point.astype(float)]))
    point, left = point[order], left[order]
    is_kept = left < 1 - same
    is_kept[1:] &= (point[1:] != point[:-1]) | (left[1:] - left[:-1] > same)
    point, left = point[is_kept], left[is_kept]
    right = xp.ones_like(left)
    right[:-1] = xp.where(point[1:] == point[:-1], left[1:], 1.0)
    return Slices(point, left, right - left)
