"""Choosing the times at which to sample P(t), from bounds on H alone."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import frobenius
from gpuflow.dynamics.means import drive_peaks
from gpuflow.dynamics.slices import Slices, between_cuts, cut, ranks
from gpuflow.dynamics.survey import Surveyor
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.drives import Drives
from gpuflow.expr.grid import Grid
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE
from gpuflow.floquet.sidebands.even import Even, Mirrored
from gpuflow.floquet.sidebands.panels import RADIANS, Panels
from gpuflow.floquet.sidebands.sampling import Sampling

MOST_TIMES = 2**20
_FEW_NODES, _MANY_NODES = RADIANS
_SAME_EDGE = 1e-9  # of the period
_MOST_INTERPOLATED_TIMES = 1024
_SAMPLED_POINTS, _SAMPLE_ENTRIES = 32, 2**20


class SharedTimes(NamedTuple):
    """Times that serve all points of a grid, so that the samples can be interpolated."""

    times: int
    edge: int  # for evenly spaced times; else 0
    panels: tuple[int, ...] = ()  # in each segment
    is_mirrored: bool = False  # half of the evenly spaced times are enough

    @property
    def samples(self) -> int:
        return self.times // 2 + 1 if self.is_mirrored else self.times


class SamplePlanner:
    def __init__(
        self, system: System, operators: Collection[Observable], most: int | None, tolerance: float
    ) -> None:
        """`most` is the last harmonic that must be accurate by itself; None for rates."""
        self._system, self._most = system, most
        self._segments = [x for x in system.segments if not x.is_kick]
        own = [f for operator in operators for f in operator.drives.functions]
        self._may_mirror = most is None and all(x.is_symmetric for x in operators)
        self._drives = [
            Drives([*dict.fromkeys([*x.drives.functions, *own])]) for x in self._segments
        ]
        (first, *_), self._surveyor = system.segments, None
        if first.is_periodic and first.drives.bandwidth is not None and not own:
            self._surveyor = Surveyor(first, tolerance)

    def groups(
        self, points: Points, rows: Array, refinement: int
    ) -> Iterator[tuple[Array, "SampleGroup"]]:
        """Those rows in groups of equally many times. Any that need too many are left out."""
        xp, some = points.backend.xp, points.take(rows)
        times, edge = self._even_times(some)
        times = times * refinement
        for count, width, members in _alike(times, edge, times <= MOST_TIMES, xp):
            yield rows[members], SampleGroup(count, width, None)
        if len(rest := xp.flatnonzero(xp.isnan(times))):
            rows, some = rows[rest], some.take(rest)
            for members, group in self._panel_groups(some, refinement):
                yield rows[members], group

    def shared(self, grid: Grid) -> SharedTimes | None:
        """What a sample of the grid needs; None if that is too much, or if a drive has knots."""
        if any(x.waveforms for x in self._drives):
            return None
        count = int(np.clip(_SAMPLE_ENTRIES // self._system.entries_per_point, 2, _SAMPLED_POINTS))
        points = Points(grid, grid.sample(count), CPU)
        with np.errstate(all="ignore"):
            needs = (
                np.stack(self._even_times(points), 1)
                if self._surveyor
                else self._even_panels(points)
            )
            is_mirrored = self._may_mirror and bool(self._is_mirrored(points).all())
        most = np.fmax.reduce(needs)
        times = most[0] if self._surveyor else _MANY_NODES * most.sum()
        if not times <= _MOST_INTERPOLATED_TIMES:
            return None
        if self._surveyor:
            return SharedTimes(int(times), int(most[1]), (), is_mirrored)
        return SharedTimes(int(times), 0, tuple(map(int, most)))

    def is_served_by(self, shared: SharedTimes, points: Points) -> Array:
        """Where no feature can hide between the shared times. The samples then judge themselves."""
        if not shared.panels:
            is_fine = self._even_times(points)[0] <= 1.5 * shared.times
            return is_fine & self._is_mirrored(points) if shared.is_mirrored else is_fine
        excess = self._even_panels(points) - 2 * points.backend.xp.asarray(shared.panels)
        return excess.max(axis=1) <= 0

    def sampling(self, shared: SharedTimes, points: Points) -> Sampling:
        backend, xp, period = points.backend, points.backend.xp, points.value(self._system.period)
        if not shared.panels:
            return (Mirrored if shared.is_mirrored else Even)(shared.times, shared.edge, backend)
        starts, widths = [], []
        for segment, count in zip(self._segments, shared.panels, strict=True):
            start, duration = (
                points.value(x)[:, None] / period[:, None]
                for x in (segment.start, segment.duration)
            )
            starts.append(start + duration * (xp.arange(count) / count))
            widths.append(duration * xp.full(count, 1 / count))
        return Panels(xp.hstack(starts), xp.hstack(widths), _MANY_NODES, backend)

    def _is_mirrored(self, points: Points) -> Array:
        if self._surveyor is None:
            return points.backend.xp.zeros(len(points), bool)
        return self._surveyor.survey(points).mirrored

    def _even_times(self, points: Points) -> tuple[Array, Array]:
        """How many evenly spaced times (points,), or NaN if those will not do; and their edge."""
        xp = points.backend.xp
        if self._surveyor is None:
            return xp.full(len(points), math.nan), xp.zeros(len(points))
        (segment,), period = self._segments, points.value(self._system.period)
        whole = Slices(xp.arange(len(points)), 0 * period, period)
        bandwidth = segment.drives.bandwidth
        assert bandwidth is not None
        # A symmetry can empty every other line, and lines lie as far apart as the drive's tones.
        edge = 2 * xp.maximum(xp.ceil(points.value(bandwidth) * period / math.tau - 1e-9), 1)
        half = _spread(segment, whole, points) * period / math.tau + 2 * edge + 1
        if self._most is not None:
            half = xp.maximum(half + 2 * edge, self._most + edge)
        return _rounded_up(2 * xp.maximum(half, 8), xp), edge

    def _slices(self, points: Points) -> Iterator[tuple[Slices, Array]]:
        """For each segment its slices, and the radians of the fastest beat in each."""
        xp, period = points.backend.xp, points.value(self._system.period)
        for segment, drives in zip(self._segments, self._drives, strict=True):
            start, duration = points.value(segment.start), points.value(segment.duration)
            slices, unresolved = cut(drives, drives.inputs(points), start, duration, points.backend)
            rate = _spread(segment, slices, points) + math.tau / period[slices.point]
            if drives.bandwidth is not None:
                rate += 2 * points.value(drives.bandwidth)[slices.point]
            radians = rate * slices.width
            if len(lost := xp.flatnonzero(unresolved)):
                whole = lost, start[lost], duration[lost]
                slices = Slices(*map(xp.concatenate, zip(slices, whole, strict=True)))
                radians = xp.concatenate([radians, xp.full(len(lost), math.inf)])
            yield slices, radians

    def _even_panels(self, points: Points) -> Array:
        """(points, segments): how many equal panels are nowhere wider than is needed."""
        xp = points.backend.xp
        needs = xp.ones((len(self._segments), len(points)))
        for own, segment, (slices, radians) in zip(
            needs, self._segments, self._slices(points), strict=True
        ):
            pieces = xp.maximum(radians / RADIANS[_MANY_NODES], 1.0)
            share = slices.width / points.value(segment.duration)[slices.point]
            xp.maximum.at(
                own, slices.point, xp.fmin(xp.where(share > 0, pieces / share, 1.0), 1e18)
            )
        return xp.ceil(needs.T - 1e-9)

    def _panel_groups(
        self, points: Points, refinement: int
    ) -> Iterator[tuple[Array, "SampleGroup"]]:
        xp, count, period = points.backend.xp, len(points), points.value(self._system.period)
        found = list(self._slices(points))
        cuts = [(x.point, x.start / period[x.point]) for x, _ in found]
        edges = between_cuts(cuts, _SAME_EDGE, xp)
        radians = xp.zeros(len(edges.point))
        for (point, start), (_, own) in zip(cuts, found, strict=True):
            owner = (
                xp.searchsorted(edges.point + edges.start / 2, point + start / 2, side="right") - 1
            )
            xp.add.at(radians, owner, own)
        is_gentle = edges.total(radians, count, xp) <= RADIANS[_FEW_NODES] * edges.counts(count, xp)
        order = xp.where(is_gentle, float(_FEW_NODES), float(_MANY_NODES))
        each = xp.where(is_gentle, RADIANS[_FEW_NODES], RADIANS[_MANY_NODES])[edges.point]
        pieces = refinement * xp.maximum(xp.ceil(radians / each), 1)
        totals = edges.total(pieces, count, xp)
        panels = _rounded_up(totals, xp)
        # A point's spare panels are dealt out to its slices, so that its group is rectangular.
        spare, siblings = (panels - totals)[edges.point], edges.counts(count, xp)[edges.point]
        pieces += xp.floor((spare + ranks(edges.point, xp)) / siblings)
        for number, nodes, members in _alike(panels, order, panels * order <= MOST_TIMES, xp):
            own = xp.flatnonzero((panels == number)[edges.point] & (order == nodes)[edges.point])
            yield (
                members,
                SampleGroup(number * nodes, nodes, (edges.take(own), pieces[own].astype(np.int64))),
            )


class SampleGroup(NamedTuple):
    times: int
    detail: int  # the harmonics at the edge of evenly spaced times, or the nodes of a panel
    pieces: tuple[Slices, Array] | None  # for panels: slices of the period, and each one's count

    def sampling(self, members: slice, points: Points) -> Sampling:
        """For some of the group's points."""
        xp = points.backend.xp
        if self.pieces is None:
            return Even(self.times, self.detail, points.backend)
        slices, counts = self.pieces
        member = xp.cumsum(ranks(slices.point, xp) == 0) - 1
        own = xp.flatnonzero((member >= members.start) & (member < members.stop))
        _, start, width = slices.take(own).subdivided(counts[own], points.backend)[0]
        shape = -1, self.times // self.detail
        return Panels(start.reshape(shape), width.reshape(shape), self.detail, points.backend)


def _spread(segment: Segment, slices: Slices, points: Points) -> Array:
    """For each slice, a bound on the distance between the lowest and the highest level of H(t)."""
    xp, drives = points.backend.xp, segment.drives
    peaks = dict(
        zip(drives.functions, drive_peaks(drives, drives.inputs(points), slices, xp), strict=True)
    )
    total = xp.zeros(len(slices.point))
    for drive, matrix in segment.matrices.items():
        distinct, spread = points.distinct(getattr(matrix, "axes", ()))
        stack = distinct.matrix(matrix).reshape(-1, *matrix.shape)
        centres = stack.diagonal(0, 1, 2).real
        radii = abs(stack).sum(axis=2) - abs(centres)
        by_discs = (centres + radii).max(axis=1) - (centres - radii).min(axis=1)
        traceless = stack - centres.mean(axis=1)[:, None, None] * xp.eye(matrix.shape[0])
        bound = xp.minimum(by_discs, math.sqrt(2) * frobenius(traceless, xp))[spread]
        total += xp.broadcast_to(bound, len(points))[slices.point] * (
            1.0 if drive == ONE else peaks[drive]
        )
    return total


def _rounded_up(counts: Array, xp: ArrayModule) -> Array:
    """To a whole number of the form 2^j or 3 x 2^j, so that few groups are needed."""
    power = 2 ** xp.ceil(xp.log2(counts) - 1e-9)
    return xp.where((counts <= 0.75 * power) & (power >= 4), 0.75 * power, power)


def _alike(
    first: Array, second: Array, is_kept: Array, xp: ArrayModule
) -> Iterator[tuple[int, int, Array]]:
    """Each pair of whole numbers that occurs, with the positions at which it does."""
    keys = xp.where(is_kept, first * MOST_TIMES + second, -1.0)
    for key in xp.unique(keys).tolist():
        if key >= 0:
            yield *divmod(int(key), MOST_TIMES), xp.flatnonzero(keys == key)
