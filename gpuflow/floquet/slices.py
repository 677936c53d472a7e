"""Cutting a segment into slices of time in which no feature of a drive can hide between steps.

Sampling cannot rule out a narrow pulse, but interval arithmetic can. A slice is halved while the
argument of some function in the drive changes so much across it that the function could do
something on a far shorter scale. Kinks are located the same way and become ends of slices.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.expr.drives import Drives
from gpuflow.expr.intervals import Interval, crosses_branch_cut, magnitude
from gpuflow.expr.real import Real

_HALVINGS = 42  # leaves about 2000 representable times in a slice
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
    """For sorted points, how many equal ones come before each."""
    return xp.arange(len(point)) - xp.searchsorted(point, point)


def time_ordered_products(point: Array, matrices: Array, xp: ArrayModule) -> tuple[Array, Array]:
    """Multiply each point's run of matrices, later ones on the left, pair by pair."""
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
    """Slices for every point, and a mask of the points whose drive could not be resolved."""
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
        rough, kinked = _inspect(drives, inputs[:, point], time, xp)
        crowded = (_totals(point, 1.0, count, xp) > _MOST_OPEN_SLICES)[point]
        suspect, last = rough | kinked, crowded | (depth == _HALVINGS)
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


def _inspect(drives: Drives, inputs: Array, time: Interval, xp: ArrayModule) -> tuple[Array, Array]:
    """Which intervals may hold a feature much narrower than themselves, and which a kink."""
    bounds = drives.bounds(inputs, time, xp)
    rough, kinked = xp.zeros(len(time[0]), bool), xp.zeros(len(time[0]), bool)
    for node in drives.steps:
        args = [bounds[arg] for arg in node.args]
        rough |= _is_rough(node, args, bounds[node], xp)
        kinked |= _is_kinked(node, args)
    return rough, kinked


def _is_rough(node: Real, args: list[Interval], value: Interval, xp: ArrayModule) -> Array:
    x = args[0]
    match node.op:
        case "sin" | "cos":
            return x[1] - x[0] > 16
        case "tan":
            return (x[1] - x[0] > 1) | (value[1] - value[0] > 8 + magnitude(value, xp)[0])
        case "tanh":
            return _outruns(x, change=4, saturates_at=40, xp=xp)
        case "exp" | "sinh" | "cosh":
            return _outruns(x, change=8, saturates_at=745, xp=xp)
        case "divide":
            return _nears_zero(magnitude(args[1], xp), xp)
        case "sqrt" | "log":
            return _nears_zero(magnitude(x, xp), xp)
        case "angle":
            radius = _both(xp.hypot, magnitude(x, xp), magnitude(args[1], xp))
            return _nears_zero(radius, xp)
        case "raise" if node.data > 16:
            return _is_steep_power(x, node.data, xp)
        case "power":
            return _nears_zero(magnitude(x, xp), xp) | _is_steep_power(x, args[1][0], xp)
    return False


def _both(function: Callable[..., Array], *args: Interval) -> Interval:
    return function(*(arg[0] for arg in args)), function(*(arg[1] for arg in args))


def _outruns(x: Interval, change: float, saturates_at: float, xp: ArrayModule) -> Array:
    """For a function that is featureless far from 0, where its argument may change more."""
    x = _both(lambda end: xp.clip(end, -saturates_at, saturates_at), x)
    return x[1] - x[0] > change + magnitude(x, xp)[0] / 2


def _nears_zero(size: Interval, xp: ArrayModule) -> Array:
    """Whether it changes by a large factor; a larger one is allowed on the way to overflow."""
    low, high = _both(lambda end: xp.log(xp.clip(end, 1e-300, 1e300)), size)
    return high - low > math.log(8) + xp.maximum(low - 10, 0.0) / 2


def _is_steep_power(base: Interval, exponent: Array, xp: ArrayModule) -> Array:
    logarithm = _both(lambda end: abs(exponent) * xp.log(end), magnitude(base, xp))
    return _outruns(logarithm, change=8, saturates_at=745, xp=xp)


def _is_kinked(node: Real, args: list[Interval]) -> Array:
    match node.op:
        case "abs":
            low, high = args[0]
        case "minimum" | "maximum":
            low, high = args[0][0] - args[1][1], args[0][1] - args[1][0]
        case "angle":
            return crosses_branch_cut(args[0], args[1])
        case _:
            return False
    return (low <= 0) & (high >= 0) & (low < high)
