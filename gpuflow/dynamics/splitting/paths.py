"""Following states through a period, with the step counts that error control has settled."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import any_of, dagger, reorthogonalised
from gpuflow.dynamics.means import drive_peaks
from gpuflow.dynamics.slices import Slices, ranks
from gpuflow.dynamics.splitting.parts import changed_basis
from gpuflow.dynamics.splitting.splitter import Split
from gpuflow.dynamics.splitting.step_control import StepControl, Stepper
from gpuflow.dynamics.system import Segment
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points


class Path(NamedTuple):
    """How a batch of points gets through one segment."""

    segment: Segment
    split: Split
    inputs: Array  # of the drives
    stepper: Stepper
    control: StepControl
    slices: Slices
    steps: Array  # without a drive any count is exact, and this one follows the fastest phase
    mirrored: Array  # (points,): the slices cover only the first half
    is_drifting: Array | None = None  # (points,): rounding would cost the states their norm

    @property
    def offset(self) -> Array:
        """(points,): the energy that the stepper leaves out."""
        return self.split.offset

    def advance(self, slices: Slices, steps: Array, states: Array, xp: ArrayModule) -> Array:
        """Orthonormal states (slices, n, k), from the starts of some slices to their ends."""
        exact = not len(self.segment.drives)
        states = self.stepper.advance(slices, steps * 0 + 1 if exact else steps, states)
        if self.is_drifting is None:
            return states
        is_drifting = self.is_drifting[slices.point, None, None]
        return xp.where(is_drifting, reorthogonalised(states, xp), states)

    def with_steps(self, steps: Array, tolerance: float, xp: ArrayModule) -> "Path":
        """With other step counts, which may be so many that the states must be kept orthonormal."""
        totals = self.slices.total(steps.astype(float), len(self.offset), xp)
        is_drifting = self.control.is_drifting(totals, tolerance)
        return self._replace(steps=steps, is_drifting=is_drifting if any_of(is_drifting) else None)

    def only(self, is_kept: Array, xp: ArrayModule) -> "Path":
        """Without the slices of the other points."""
        rows = xp.flatnonzero(is_kept[self.slices.point])
        return self._replace(slices=self.slices.take(rows), steps=self.steps[rows])

    def beat_radians(self, all_gaps: Array, xp: ArrayModule) -> Array:
        """For each slice, about the most that the phase between two levels can turn in it.

        A static gap counts only as far as couplings span it, except at the points in `all_gaps`.
        """
        point, rate = self.slices.point, xp.zeros(len(self.steps))
        peaks = drive_peaks(self.segment.drives, self.inputs, self.slices, xp)
        for row in self.split.rows:
            spread = xp.ptp(row.levels, axis=1)
            if row.drive == STATIC:
                spanned = xp.minimum(spread, (self.split.size - 1) * row.reach)
                rate += xp.where(all_gaps, spread, spanned)[point]
            else:
                rate += spread[point] * peaks[row.drive]
        return rate * self.slices.width

    def in_users_basis(self, states: Array, point: Array, xp: ArrayModule) -> Array:
        """States (count, n, k) at these points, from the basis that the stepper works in."""
        basis: Any = self.split.basis
        return changed_basis(basis[point] if getattr(basis, "ndim", 0) == 3 else basis, states, xp)

    def evolved(self, columns: Array | None, time: Array, xp: ArrayModule) -> Array:
        """exp(-iHt) x for a segment without a drive; x is (points, n, k), or None for 1."""
        (row,), basis = self.split.rows, self.split.basis
        common_phase = xp.exp(-1j * self.offset * time)[:, None]
        phases = xp.exp(-1j * row.levels * time[:, None]) * common_phase
        if columns is None and isinstance(basis, xp.ndarray):
            columns = dagger(basis)
        else:
            columns = xp.eye(self.split.size) if columns is None else columns
            columns = changed_basis(basis, columns, xp, inverse=True)
        return changed_basis(basis, phases[:, :, None] * columns, xp)

    def joined(self, unfold: Array, xp: ArrayModule) -> "Path":
        """Even slices as one for each point, and where `unfold` is set, with their mirror image."""
        if self.segment.drives.bandwidth is None:
            return self._with_mirror_images(unfold, xp) if any_of(unfold) else self
        count, slices = len(self.offset), self.slices
        first = xp.flatnonzero(ranks(slices.point, xp) == 0)
        point = slices.point[first]
        most = xp.zeros(count)
        xp.maximum.at(most, slices.point, self.steps.astype(float))
        pieces = (slices.counts(count, xp) * (1 + unfold))[point]
        whole = Slices(point, slices.start[first], slices.width[first] * pieces)
        steps = (most[point] * pieces).astype(np.int64)
        return self._replace(slices=whole, steps=steps, mirrored=self.mirrored & ~unfold)

    def _with_mirror_images(self, unfold: Array, xp: ArrayModule) -> "Path":
        """Of uneven slices. Each image takes the steps of its original."""
        own, count = self.slices, len(self.offset)
        halves = xp.zeros(count)
        xp.maximum.at(halves, own.point, own.start + own.width)
        rows = xp.flatnonzero(unfold[own.point])[::-1]
        point, start, width = own.take(rows)
        images = Slices(point, 2 * halves[point] - start - width, width)
        both = Slices(*map(xp.concatenate, zip(own, images, strict=True)))
        order = xp.argsort(both.point, kind="stable")
        steps = xp.concatenate([self.steps, self.steps[rows]])[order]
        return self._replace(slices=both.take(order), steps=steps, mirrored=self.mirrored & ~unfold)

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
        slices = Slices(point[order], start, width)
        path = self._replace(slices=slices, steps=steps.astype(np.int64))
        return path, xp.maximum(order - count, -1)

    def rounds(self, xp: ArrayModule) -> Iterator[Array]:
        """Every point's first slice, then every second slice, and so on."""
        if len(earlier := ranks(self.slices.point, xp)):
            order = xp.argsort(earlier, kind="stable")
            firsts = xp.searchsorted(earlier[order], xp.arange(int(earlier.max()) + 2))
            yield from (order[first:end] for first, end in pairwise(firsts.tolist()))

    def follow(
        self, states: Array, points: Points, visit: Callable[[Array, Array], Array] | None = None
    ) -> Array:
        """U x for orthonormal states x (points, n, k), slice after slice.

        A `visit(rows, states)` takes the place of `advance` from the starts of those slices.
        """
        xp = points.backend.xp
        states = changed_basis(self.split.basis, states.astype(complex), xp, inverse=True)
        for rows in self.rounds(xp):
            some = self.slices.take(rows)
            if visit is None:
                states[some.point] = self.advance(some, self.steps[rows], states[some.point], xp)
            else:
                states[some.point] = visit(rows, states[some.point])
        phase = xp.exp(-1j * self.offset * points.value(self.segment.duration))
        return changed_basis(self.split.basis, states, xp) * phase[:, None, None]
