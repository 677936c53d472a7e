"""Following states through a period, with the step counts that error control has settled."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.points import Points
from gpuflow.floquet.slices import Slices, ranks
from gpuflow.floquet.splitting import Split
from gpuflow.floquet.step_control import StepControl, Stepper
from gpuflow.floquet.survey import Survey
from gpuflow.floquet.system import Segment
from gpuflow.linalg.stacks import dagger, matmul


class Path(NamedTuple):
    """How a batch of points gets through one segment."""

    segment: Segment
    split: Split
    survey: Survey
    stepper: Stepper
    control: StepControl
    slices: Slices
    steps: Array  # without a drive any count is exact, and this one follows the fastest phase
    mirrored: Array  # (points,): the slices cover only the first half

    @property
    def basis(self) -> Array | None:
        """The basis that the stepper works in."""
        return self.split.basis

    @property
    def offset(self) -> Array:
        """(points,): the energy that the stepper leaves out."""
        return self.split.offset

    def advance(self, slices: Slices, steps: Array, states: Array) -> Array:
        exact = not len(self.segment.drives)
        return self.stepper.advance(slices, steps * 0 + 1 if exact else steps, states)

    def in_users_basis(self, states: Array, point: Array, xp: ArrayModule) -> Array:
        if self.basis is None:
            return states
        return matmul(self.basis if self.basis.ndim == 2 else self.basis[point], states, xp)

    def joined(self, unfold: Array, xp: ArrayModule) -> "Path":
        """Even slices as one for each point, and where `unfold` is set, with their mirror image."""
        if self.segment.drives.bandwidth is None:
            return self
        count, slices = len(self.offset), self.slices
        first = xp.flatnonzero(ranks(slices.point, xp) == 0)
        point = slices.point[first]
        most = xp.zeros(count)
        xp.maximum.at(most, slices.point, self.steps.astype(float))
        pieces = (slices.counts(count, xp) * (1 + unfold))[point]
        whole = Slices(point, slices.start[first], slices.width[first] * pieces)
        steps = (most[point] * pieces).astype(np.int64)
        return self._replace(slices=whole, steps=steps, mirrored=self.mirrored & ~unfold)

    def cut_at(self, point: Array, time: Array, xp: ArrayModule) -> tuple["Path", Array]:
        """With more slices, which start at these times. Also each one's index in them, or -1."""
        old, count = self.slices, len(self.steps)
        if not count:
            return self, old.point
        point, start = xp.concatenate([old.point, point]), xp.concatenate([old.start, time])
        is_new = xp.arange(len(point)) >= count
        order = xp.lexsort(xp.stack([is_new.astype(float), start, point.astype(float)]))
        parent = xp.maximum(xp.cumsum(~is_new[order]) - 1, 0)
        valid = old.point[parent] == point[order]  # a point that was given up has no slices
        order, parent = order[valid], parent[valid]
        start, end = start[order], (old.start + old.width)[parent]
        end[:-1] = xp.where(parent[1:] == parent[:-1], start[1:], end[:-1])
        width = xp.maximum(end - start, 0.0)
        share = width / xp.maximum(old.width[parent], 1e-300)
        steps = xp.maximum(xp.ceil(self.steps[parent] * xp.minimum(share, 1.0)), 1)
        path = self._replace(
            slices=Slices(point[order], start, width), steps=steps.astype(np.int64)
        )
        return path, xp.maximum(order - count, -1)

    def rounds(self, xp: ArrayModule) -> Iterator[Array]:
        """Every point's first slice, then every second slice, and so on."""
        earlier = ranks(self.slices.point, xp)
        for rank in range(int(earlier.max()) + 1 if len(earlier) else 0):
            yield xp.flatnonzero(earlier == rank)

    def follow(
        self, states: Array, points: Points, visit: Callable[[Array, Array], Array]
    ) -> Array:
        """`visit(rows, states)` takes states from the starts of those slices to their ends."""
        xp = points.backend.xp
        states = states.copy() if self.basis is None else matmul(dagger(self.basis), states, xp)
        for rows in self.rounds(xp):
            point = self.slices.point[rows]
            states[point] = visit(rows, states[point])
        phase = xp.exp(-1j * self.offset * points.value(self.segment.duration))
        return self.in_users_basis(states, slice(None), xp) * phase[:, None, None]


def states_at(paths: Sequence[Path], states: Array, times: Array, points: Points) -> Array:
    """(points, times, n, k): U(t) states, for times (points, times). At a kick, just before it."""
    xp = points.backend.xp
    found = xp.empty((*times.shape, *states.shape[1:]), complex)
    found[:] = states[:, None]
    slack = 1e-12 * times.max(axis=1, keepdims=True)
    for path in paths:
        start = points.value(path.segment.start)[:, None]
        end = start + points.value(path.segment.duration)[:, None]
        inside = (times > start + slack) & (times <= end + slack) & (not path.segment.is_kick)
        point, column = xp.nonzero(inside)
        states = _record(
            path.joined(path.mirrored, xp), states, points, found, point, column, times
        )
    return found


def _record(
    path: Path,
    states: Array,
    points: Points,
    found: Array,
    point: Array,
    column: Array,
    times: Array,
) -> Array:
    xp = points.backend.xp
    path, wanted = path.cut_at(point, times[point, column], xp)
    start = points.value(path.segment.start)

    def visit(rows: Array, before: Array) -> Array:
        slices, kept = path.slices.take(rows), xp.flatnonzero(wanted[rows] >= 0)
        if len(kept):
            owner = slices.point[kept]
            phase = xp.exp(-1j * path.offset[owner] * (slices.start[kept] - start[owner]))
            seen = path.in_users_basis(before[kept], owner, xp) * phase[:, None, None]
            found[owner, column[wanted[rows[kept]]]] = seen
        return path.advance(slices, path.steps[rows], before)

    return path.follow(states, points, visit)
