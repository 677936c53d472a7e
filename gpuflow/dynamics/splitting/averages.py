"""Averages over a period of quantities measured on the moving modes.

Each slice of time is integrated with a rule that holds a coarser one. Where the two disagree by
more than the tolerance, the slice is done again with twice the nodes. Two rules can agree by
chance, so the nodes must follow the fastest beat from the start, and a second measure of what
they leave unresolved must be small too.
"""

from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.batches import even_parts
from gpuflow.backends.stacks import dagger, matmul
from gpuflow.backends.tuning import tuning_of
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.slices import Slices, cut, ranks
from gpuflow.dynamics.splitting.paths import Path
from gpuflow.expr.drives import Drives
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE

_PANEL = 32  # the most intervals of one Clenshaw-Curtis rule
_NODES_PER_STEP = 2
_NODES_PER_RADIAN = 0.5
_FEWEST_NODES = 8
_MOST_NODES = 2**17  # in one slice
_MOST_DOUBLINGS = 7


class Quantity(Protocol):
    """A function of the moving modes, at a batch of points."""

    drives: Drives  # how it depends on the time, other than through the states
    even: bool  # it has no drives, and is the same for the states' complex conjugates
    is_periodic: bool  # in time, if H is
    mixes_modes: Array | bool  # for each point: it holds products of different modes

    def mean_size(self, start: Array, duration: Array) -> Array:
        """For each point, the scale of its values over that time. Tolerances are relative to it."""

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        """Its values (count, ...) for states (count, n, levels), each with a time and a point."""


class MovingExpectation(Expectation):
    """An expectation value, as a quantity to average."""

    mixes_modes: Array | bool = False

    def __init__(self, observable: Observable, points: Points) -> None:
        super().__init__(observable, points)
        self.even, self.is_periodic = observable.is_symmetric, not len(self.drives)

    def mean_size(self, start: Array, duration: Array) -> Array:
        return mean_size(self.observable, start, duration, self.points)


class MovingOperator:
    """U(t)† O(t) U(t), from states that started as the identity. In a mode it is ⟨O⟩."""

    is_periodic = False
    mixes_modes: Array | bool = True

    def __init__(self, observable: Observable, points: Points) -> None:
        self._observable, self._points, self.drives = observable, points, observable.drives
        self._inputs, self.even = self.drives.inputs(points), observable.is_symmetric
        terms = observable.operator.by_drive().terms
        self._matrices = {drive: points.matrix(matrix) for drive, matrix in terms.items()}

    def mean_size(self, start: Array, duration: Array) -> Array:
        return mean_size(self._observable, start, duration, self._points)

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        xp = self._points.backend.xp
        values = self.drives.values(self._inputs[:, point], time, xp)
        f, images = dict(zip(self.drives.functions, values, strict=True)), []
        for drive, matrix in self._matrices.items():
            image = matmul(matrix if matrix.ndim == 2 else matrix[point], states, xp)
            images.append(image if drive == ONE else image * f[drive][:, None, None])
        return matmul(dagger(states), sum(images[1:], images[0]) if images else 0 * states, xp)


class Rule(NamedTuple):
    nodes: np.ndarray  # from 0 to 1
    weights: np.ndarray
    excess: np.ndarray  # over the weights of the rule that uses every other node
    null: np.ndarray  # picks out the harmonic just below the one that `excess` sees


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
        columns = slice(k * panel, (k + 1) * panel + 1)
        table[0, columns] = k + nodes
        table[1:, columns] += fine, fine - coarse
    span = intervals if periodic else panel
    null = np.cos(np.pi * (span - 2) / span * np.arange(intervals + 1)) / intervals
    null[[0, -1]] /= 2
    nodes, weights, excess = table / panels
    return Rule(nodes, weights, excess, null)


def _clenshaw_curtis(intervals: int) -> Array:
    degrees = np.arange(intervals + 1)
    integrals = np.zeros(intervals + 1)
    integrals[::2] = 1 / (1 - degrees[::2] ** 2)
    return np.linalg.solve(np.cos(np.outer(degrees, degrees) * np.pi / intervals), integrals)


class _PreparedSegment(NamedTuple):
    """One segment, ready to be integrated."""

    path: Path
    quantities: dict[str, Quantity]
    periodic: bool
    first_nodes: Array  # (slices,)
    weight: Array  # (points,): what a unit of time counts in the average
    share: Array  # (points,): of the tolerance, for each slice


class PeriodAverage:
    """(1/T) ∫ q(U(t) x, t) dt for quantities q and modes x (points, n, levels).

    The segments are added one after another.
    """

    def __init__(
        self, modes: Array, period: Array, tolerance: float, points: Points, is_strict: bool = False
    ) -> None:
        """`is_strict` says that the steps were chosen for a far tighter tolerance than usual."""
        self._is_strict = is_strict
        self._states, self._period, self._points = modes, period, points
        self._tolerance, self._xp = tolerance, points.backend.xp
        self._sums: dict[str, Array] = {}
        self._errors: dict[str, Array] = {}
        self._sizes: dict[str, Array] = {}
        self._is_halved = self._xp.zeros(len(points), bool)  # the first half stood for both

    def results(self) -> tuple[dict[str, Array], Array]:
        """The averages, and where all have converged, relative to their size or the operator's."""
        converged = self._xp.ones(len(self._points), bool)
        for name, error in self._errors.items():
            size = self._xp.maximum(_largest(self._sums[name]), self._sizes[name])
            converged &= error <= self._tolerance * size
        # A point that was given up has no slices, and so sums of zero.
        nan_if_lost = 0 * self._states[:, 0, 0].real
        return {name: x + _spread(nan_if_lost, x) for name, x in self._sums.items()}, converged

    def operators(self, propagator: Array) -> tuple[dict[str, Array], Array, dict[str, Array]]:
        """The results if x = 1 and they are operators (points, ..., n, n), with their sizes.

        The second half of a mirrored period gives U† Aᵀ U, where the first gave A.
        """
        xp, (means, converged) = self._xp, self.results()
        rows = xp.flatnonzero(self._is_halved)
        for mean in means.values() if len(rows) else ():
            u = propagator[rows].reshape(len(rows), *[1] * (mean.ndim - 3), *mean.shape[-2:])
            second = matmul(dagger(u), matmul(mean[rows].swapaxes(-1, -2), u, xp), xp)
            mean[rows] = (mean[rows] + second) / 2
        return means, converged, self._sizes

    def add(self, path: Path, quantities: dict[str, Quantity], segments: int) -> None:
        """Go through one more segment. For a kick, `quantities` count as delta functions."""
        xp, points = self._xp, self._points
        everyone, start = xp.arange(len(points)), points.value(path.segment.start)
        duration = points.value(path.segment.duration)
        for name, quantity in quantities.items():
            size = quantity.mean_size(start, duration) * duration / self._period
            self._sizes[name] = self._sizes.get(name, 1e-300) + size
            if name not in self._sums or path.segment.is_kick:
                values = quantity(self._states, start, everyone)
                self._errors.setdefault(name, xp.zeros(len(points)))
                total = self._sums.setdefault(name, xp.zeros_like(values))
                if path.segment.is_kick:
                    total += values / _spread(self._period, values)
        if path.segment.is_kick or not quantities:
            path = path.joined(path.mirrored, xp)
            stepped = path.with_steps(path.steps, self._tolerance, xp)
            self._states = stepped.follow(self._states, points)
        else:
            stretch = self._prepared(path, quantities, segments)
            self._states = stretch.path.follow(self._states, points, partial(self._settle, stretch))

    def _prepared(
        self, path: Path, quantities: dict[str, Quantity], segments: int
    ) -> _PreparedSegment:
        xp, count = self._xp, len(self._points)
        # With real modes, the second half of a mirrored period holds the conjugates of the first.
        even = segments == 1 and all(quantity.even for quantity in quantities.values())
        path = self._resolving(path.joined(path.mirrored & (not even), xp), quantities)
        self._is_halved = path.mirrored
        periodic = path.segment.is_periodic and path.segment.drives.bandwidth is not None
        periodic = periodic and all(q.is_periodic for q in quantities.values())
        share = self._tolerance / (2 * segments * xp.maximum(path.slices.counts(count, xp), 1))

        # Another segment, or interference, can mix levels that this segment does not couple.
        all_gaps = xp.full(count, segments > 1)
        for quantity in quantities.values():
            all_gaps |= quantity.mixes_modes
        for_beats = _NODES_PER_RADIAN * path.beat_radians(all_gaps, xp)
        if periodic:
            # Even nodes take a harmonic that is in step with them for a constant.
            for name in quantities:
                self._errors[name][path.slices.point[for_beats > _MOST_NODES]] = np.inf
            for_beats = xp.where(for_beats > _MOST_NODES, 0.0, for_beats)
        wanted = xp.fmax(_NODES_PER_STEP * path.steps, for_beats)
        if self._is_strict and path.segment.drives.bandwidth is not None:
            # Fewer nodes follow those steps, but less than a whole panel would seldom do.
            wanted = xp.fmax(xp.maximum(1.0 * path.steps, _PANEL), for_beats)
        nodes = xp.clip(wanted, _FEWEST_NODES, _MOST_NODES)
        nodes = 2 ** xp.ceil(xp.log2(nodes))

        steps = path.steps
        if len(path.segment.drives) and len(steps):
            tolerance = share[path.slices.point]
            steps = path.control.steps_for_inner_times(path.stepper, path.slices, steps, tolerance)
        path = path.with_steps(xp.maximum(steps, nodes.astype(np.int64)), self._tolerance, xp)
        weight = (1 + path.mirrored) / self._period
        return _PreparedSegment(
            path._replace(steps=steps), quantities, periodic, nodes, weight, share
        )

    def _resolving(self, path: Path, quantities: dict[str, Quantity]) -> Path:
        """With slices and steps that follow the quantities' own drives as well."""
        xp, points = self._xp, self._points
        start, duration = points.value(path.segment.start), points.value(path.segment.duration)
        for name, quantity in quantities.items():
            drives = quantity.drives
            if drives.bandwidth is None:
                inputs = drives.inputs(points)
                own, unresolved = cut(drives, inputs, start, duration, points.backend)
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

    def _settle(self, stretch: _PreparedSegment, slices: Array, states: Array) -> Array:
        """Add the integrals over these slices to the sums, and return the states at their ends."""
        xp, first = self._xp, stretch.first_nodes[slices]
        wanted, ends = first.copy(), xp.empty_like(states)
        while (intervals := float(wanted.min())) < np.inf:
            rows = xp.flatnonzero(wanted == intervals)
            point, _, width = stretch.path.slices.take(slices[rows])
            rule = _rule(int(intervals), stretch.periodic)
            ends[rows], sums = _integrate(stretch, rule, slices[rows], states[rows], xp)
            scale, errors, again = width * stretch.weight[point], {}, xp.zeros(len(rows), bool)
            for name, (mean, excess, null) in sums.items():
                size = xp.maximum(_largest(mean) * scale, self._sizes[name][point])
                # Harmonics fall off geometrically, and the rule fails at twice the null rule's.
                unresolved = _largest(null) * scale
                unresolved *= xp.minimum(unresolved / size, 1.0)
                errors[name] = xp.maximum(_largest(excess) * scale, unresolved)
                missed = errors[name] > stretch.share[point] * size
                again |= missed & xp.isfinite(self._errors[name][point])
            again &= intervals < xp.minimum(first[rows] * 2**_MOST_DOUBLINGS, _MOST_NODES)
            wanted[rows] = xp.where(again, 2 * intervals, np.inf)
            done = xp.flatnonzero(~again)
            for name, (mean, _, _) in sums.items():
                self._sums[name][point[done]] += (mean * _spread(scale, mean))[done]
                self._errors[name][point[done]] += errors[name][done]
        return ends


def _integrate(
    stretch: _PreparedSegment, rule: Rule, rows: Array, states: Array, xp: ArrayModule
) -> tuple[Array, dict[str, Array]]:
    """The states at the ends of some slices, and each quantity's sums with the three weights."""
    path, count = stretch.path, len(rows)
    sums: dict[str, Array] = {}
    slices, steps = path.slices.take(rows), path.steps[rows]
    weights = xp.asarray(np.stack([rule.weights, rule.excess, rule.null], axis=1))
    nodes = xp.asarray(rule.nodes)[:, None]
    times, lengths = slices.inside(nodes, xp), nodes[1:] - nodes[:-1]
    starts, widths = slices.start + nodes * slices.width, lengths * slices.width
    some_steps = xp.ceil(steps * lengths).astype(np.int64)
    # A few states take no longer to measure at many nodes at once.
    for group in even_parts(len(rule.nodes), max(1, tuning_of(xp).stacked_bytes // states.nbytes)):
        passed = []
        for k in range(group.start, group.stop):
            if k:
                part = Slices(slices.point, starts[k - 1], widths[k - 1])
                states = path.advance(part, some_steps[k - 1], states, xp)
            passed.append(states)
        point = xp.tile(slices.point, len(passed))
        seen = path.in_users_basis(xp.concatenate(passed) if passed[1:] else states, point, xp)
        for name, quantity in stretch.quantities.items():
            values = quantity(seen, times[group].ravel(), point)
            values = values.reshape(len(passed), 1, count, *values.shape[1:])
            # The terms are added one by one, so that no grouping changes their rounding.
            for terms in weights[group].reshape(-1, 3, *[1] * (values.ndim - 2)) * values:
                if name in sums:
                    sums[name] += terms
                else:
                    sums[name] = terms
    return states, sums


def _largest(values: Array) -> Array:
    return abs(values).reshape(len(values), -1).max(axis=1)


def _spread(per_point: Array, like: Array) -> Array:
    return per_point.reshape(-1, *[1] * (like.ndim - 1))
