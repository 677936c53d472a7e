"""Averages over a period of quantities measured on the moving modes.

Each slice of time is integrated with a rule that holds a coarser one. Where the two disagree by
more than the tolerance, the slice is done again with twice the nodes.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.points import Points
from gpuflow.floquet.paths import Path
from gpuflow.floquet.quantities import Quantity
from gpuflow.floquet.slices import Slices, cut, ranks

_PANEL = 32  # the most intervals of one Clenshaw-Curtis rule
_NODES_PER_STEP = 2
_FEWEST_NODES = 8
_MOST_NODES = 2**17  # in one slice
_MOST_DOUBLINGS = 7


class Rule(NamedTuple):
    nodes: np.ndarray  # from 0 to 1
    weights: np.ndarray
    excess: np.ndarray  # over the weights of the rule that uses every other node


@cache
def _rule(intervals: int, periodic: bool) -> Rule:
    """On a smooth periodic integrand the trapezoid rule converges fastest; else Clenshaw-Curtis."""
    panel = 2 if periodic else min(intervals, _PANEL)
    nodes = (1 - np.cos(np.linspace(0, np.pi, panel + 1))) / 2
    fine, coarse = np.array([0.25, 0.5, 0.25]), np.array([0.5, 0, 0.5])
    if not periodic:
        fine, coarse = _clenshaw_curtis(panel), np.zeros(panel + 1)
        coarse[::2] = _clenshaw_curtis(panel // 2)
    panels = intervals // panel
    table = np.zeros((3, intervals + 1))
    for k in range(panels):
        span = slice(k * panel, (k + 1) * panel + 1)
        table[0, span] = k + nodes
        table[1:, span] += fine, fine - coarse
    return Rule(*table / panels)


def _clenshaw_curtis(intervals: int) -> Array:
    degrees = np.arange(intervals + 1)
    integrals = np.zeros(intervals + 1)
    integrals[::2] = 1 / (1 - degrees[::2] ** 2)
    return np.linalg.solve(np.cos(np.outer(degrees, degrees) * np.pi / intervals), integrals)


class PeriodAverage:
    """Sums over the segments, for one batch of points."""

    def __init__(self, modes: Array, period: Array, tolerance: float, points: Points) -> None:
        self._states, self._period, self._points = modes, period, points
        self._tolerance, self._xp = tolerance, points.backend.xp
        self._sums: dict[str, Array] = {}
        self._errors: dict[str, Array] = {}

    def results(self) -> tuple[dict[str, Array], Array]:
        """The averages, and where all have converged, relative to their size if that is over 1."""
        converged = self._xp.ones(len(self._points), bool)
        for name, error in self._errors.items():
            converged &= error <= self._tolerance * self._xp.maximum(_largest(self._sums[name]), 1)
        # A point that was given up has no slices, and so sums of zero.
        nan_if_lost = 0 * self._states[:, 0, 0].real
        return {name: x + _spread(nan_if_lost, x) for name, x in self._sums.items()}, converged

    def add(self, path: Path, quantities: dict[str, Quantity], segments: int) -> None:
        """Go through one more segment. For a kick, `quantities` count as delta functions."""
        xp, points = self._xp, self._points
        everyone, start = xp.arange(len(points)), points.value(path.segment.start)
        for name, quantity in quantities.items():
            if name not in self._sums or path.segment.is_kick:
                values = quantity(self._states, start, everyone)
                self._errors.setdefault(name, xp.zeros(len(points)))
                total = self._sums.setdefault(name, xp.zeros_like(values))
                if path.segment.is_kick:
                    total += values / _spread(self._period, values)
        if path.segment.is_kick:
            quantities = {}
        # With real modes, the second half of a mirrored period holds the conjugates of the first.
        even = segments == 1 and all(quantity.even for quantity in quantities.values())
        path = self._resolving(path.joined(path.mirrored & (not even), xp), quantities)
        periodic = path.segment.must_be_periodic and path.segment.drives.bandwidth is not None
        periodic = periodic and all(not len(q.drives) for q in quantities.values())
        weight = (1 + path.mirrored) / self._period
        siblings = path.slices.counts(len(points), xp) * segments

        def visit(rows: Array, states: Array) -> Array:
            slices, steps = path.slices.take(rows), path.steps[rows]
            if not quantities:
                return path.advance(slices, steps, states)
            share = self._tolerance / (2 * siblings[slices.point])
            return self._settle(path, quantities, periodic, slices, steps, states, weight, share)

        self._states = path.follow(self._states, points, visit)

    def _resolving(self, path: Path, quantities: dict[str, Quantity]) -> Path:
        """With slices and steps that follow the quantities' own drives as well."""
        xp, points = self._xp, self._points
        start, duration = points.value(path.segment.start), points.value(path.segment.duration)
        for name, quantity in quantities.items():
            drives = quantity.drives
            if drives.bandwidth is None:
                own, unresolved = cut(
                    drives, drives.inputs(points), start, duration, points.backend
                )
                self._errors[name][unresolved] = np.inf
                later = own.take(ranks(own.point, xp) > 0)
                path, _ = path.cut_at(later.point, later.start, xp)
            elif len(drives):
                radians = points.value(drives.bandwidth)[path.slices.point] * path.slices.width
                too_fast = ~(radians <= _MOST_NODES / _NODES_PER_STEP)
                self._errors[name][path.slices.point[too_fast]] = np.inf
                least = xp.ceil(xp.where(too_fast, 0.0, radians)).astype(np.int64)
                path = path._replace(steps=xp.maximum(path.steps, least))
        return path

    def _settle(
        self,
        path: Path,
        quantities: dict[str, Quantity],
        periodic: bool,
        slices: Slices,
        steps: Array,
        states: Array,
        weight: Array,
        share: Array,
    ) -> Array:
        xp = self._xp
        first = 2 ** xp.ceil(xp.log2(xp.clip(_NODES_PER_STEP * steps, _FEWEST_NODES, _MOST_NODES)))
        wanted, ends = first.copy(), xp.empty_like(states)
        while (intervals := float(wanted.min())) < np.inf:
            rows = xp.flatnonzero(wanted == intervals)
            some, rule = slices.take(rows), _rule(int(intervals), periodic)
            ends[rows], sums = _integrate(
                path, quantities, rule, some, steps[rows], states[rows], xp
            )
            scale = some.width * weight[some.point]
            errors = {name: _largest(excess) * scale for name, (_, excess) in sums.items()}
            again = xp.zeros(len(rows), bool)
            for name, (mean, _) in sums.items():
                missed = errors[name] > share[rows] * xp.maximum(_largest(mean) * scale, 1)
                again |= missed & xp.isfinite(self._errors[name][some.point])
            again &= intervals < xp.minimum(first[rows] * 2**_MOST_DOUBLINGS, _MOST_NODES)
            wanted[rows] = xp.where(again, 2 * intervals, np.inf)
            done = xp.flatnonzero(~again)
            for name, (mean, _) in sums.items():
                self._sums[name][some.point[done]] += (mean * _spread(scale, mean))[done]
                self._errors[name][some.point[done]] += errors[name][done]
        return ends


def _integrate(
    path: Path,
    quantities: dict[str, Quantity],
    rule: Rule,
    slices: Slices,
    steps: Array,
    states: Array,
    xp: ArrayModule,
) -> tuple[Array, dict[str, list[Array]]]:
    """The states at the ends, and each quantity's mean and its excess over the coarse one."""
    sums: dict[str, list[Array]] = {name: [0.0, 0.0] for name in quantities}
    # A drive may jump, or be 0/0, exactly at the end of a slice.
    times = np.clip(rule.nodes, 1e-12, 1 - 1e-12).tolist()
    for k, (before, node) in enumerate(pairwise([0.0, *rule.nodes.tolist()])):
        if k:
            part = Slices(
                slices.point, slices.start + before * slices.width, (node - before) * slices.width
            )
            states = path.advance(part, xp.ceil(steps * (node - before)).astype(np.int64), states)
        seen, time = (
            path.in_users_basis(states, slices.point, xp),
            slices.start + times[k] * slices.width,
        )
        for name, quantity in quantities.items():
            values = quantity(seen, time, slices.point)
            sums[name][0] += float(rule.weights[k]) * values
            sums[name][1] += float(rule.excess[k]) * values
    return states, sums


def _largest(values: Array) -> Array:
    return abs(values).reshape(len(values), -1).max(axis=1)


def _spread(per_point: Array, like: Array) -> Array:
    return per_point.reshape(-1, *[1] * (like.ndim - 1))


def period_averages(
    paths: Sequence[Path],
    quantities: Sequence[dict[str, Quantity]],
    modes: Array,
    period: Array,
    tolerance: float,
    points: Points,
) -> tuple[dict[str, Array], Array]:
    """`quantities` has what to measure in each segment."""
    average = PeriodAverage(modes, period, tolerance, points)
    for path, measured in zip(paths, quantities, strict=True):
        average.add(path, measured, len(paths))
    return average.results()
