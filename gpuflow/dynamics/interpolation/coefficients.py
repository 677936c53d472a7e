"""What H is made of, as arrays that are cheap to compare with their interpolant at every point.

Let H̃ be H with each duration, amplitude, drive and matrix replaced by its interpolant. H̃ equals H
at the nodes, and has no feature between them. The two propagators differ by at most ∫‖H - H̃‖dt.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.dynamics.interpolation.boxes import Box, volume
from gpuflow.dynamics.interpolation.tables import as_rows, row_norms
from gpuflow.dynamics.period_map import Dependencies
from gpuflow.dynamics.slices import Slices, cut, sample_fractions
from gpuflow.dynamics.system import Segment
from gpuflow.expr.drives import Drives
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points
from gpuflow.expr.real import Node, Real, constant, multiply

_SAMPLES_PER_SLICE, _FEWEST_IN_A_SLICE = 6, 2
_MOST_SAMPLES = 4096
_AROUND_A_KINK = 2.0**-40  # of the segment. Rounding decides on which side such a slice lies
# Sizes are known only at a sample of the points, and drives only at a sample of the times.
_SAFETY = 2.0
# No factor counts for less than this many radians, so two that are nearly 0 cannot hide each other.
_LEAST_ACTION = 1e-2
_SMALLEST = 1e-100


class Coefficient(NamedTuple):
    axes: frozenset[Axis]
    values: Callable[[Points], Array]  # (points, entries), real
    work: int  # about how many numbers that takes for one point


class CoefficientGroup(NamedTuple):
    """The factors that depend on the same axes, each weighted by what a change in it does."""

    axes: frozenset[Axis]
    factors: list[tuple[float, Coefficient]]

    @property
    def work(self) -> int:
        return sum(factor.work for _, factor in self.factors)

    def work_on(self, box: Box, grid: Grid) -> int:
        """About how many numbers it takes to compare it with its interpolant on a box."""
        return self.work * volume(self.part_of(box, grid))

    def part_of(self, box: Box, grid: Grid) -> Box:
        """The box with only its first point along the axes that these factors do not depend on."""
        pairs = zip(grid.axes, box, strict=True)
        return tuple(part if axis in self.axes else part[:1] for axis, part in pairs)

    def values(self, points: Points) -> Array:
        """(points, entries). The norm of a change in a row bounds this group's ∫‖δH‖dt."""
        # A sum of k norms is at most √k times the norm of them all.
        scale = _SAFETY * math.sqrt(len(self.factors))
        columns = [(scale * weight) * factor.values(points) for weight, factor in self.factors]
        return columns[0] if len(columns) == 1 else points.backend.xp.concatenate(columns, axis=1)


def coefficient_groups(
    dependencies: Dependencies, sample: Points, typical: Points
) -> list[CoefficientGroup]:
    """The factors' sizes are taken at `sample`, and the times to look at from `typical`."""
    weights: dict[object, float] = defaultdict(float)
    factors: dict[object, Coefficient] = {}
    for segments in (dependencies.segments, *dependencies.observables):
        is_observable = segments is not dependencies.segments
        units = None if is_observable else dependencies.entry_weights
        sizes = [_Sizes(segment, units, sample, typical) for segment in segments]
        total = sum(x.total_action for x in sizes) + _SMALLEST if is_observable else 1.0
        for own in sizes:
            for key, (factor, weight) in own.weighted(total).items():
                factors[key] = factor
                weights[key] += weight
    groups = defaultdict(list)
    for key, factor in factors.items():
        groups[factor.axes].append((weights[key], factor))
    return [CoefficientGroup(axes, members) for axes, members in groups.items() if axes]


class _TimeFunctions(NamedTuple):
    """The functions of time that are compared over a segment."""

    drives: Drives
    start: Real
    duration: Real


class _Sizes:
    """A segment's factors, and the action duration |amplitude| |f| ‖M‖ of each term at most."""

    def __init__(
        self, segment: Segment, units: np.ndarray | None, sample: Points, typical: Points
    ) -> None:
        self._sample, self._units = sample, units
        self._factors: dict[object, tuple[Coefficient, float]] = {}
        self._actions: dict[object, float] = defaultdict(float)
        self.total_action = 0.0
        drive_sizes = self._add_drives(segment, typical) if len(segment.drives) else []
        for drive, amplitude, matrix in segment.terms:
            keys: list[object] = [segment.duration, amplitude]
            action = self._add(segment.duration) * self._add(amplitude) * self._matrix_size(matrix)
            if isinstance(matrix, Varying):
                keys.append((matrix, units is None))
            if drive != STATIC:
                keys.append(segment)
                action *= drive_sizes[drive]
            self.total_action += action
            for key in keys:
                self._actions[key] += action

    def weighted(self, unit: float) -> dict[object, tuple[Coefficient, float]]:
        """A relative change in a factor changes the action of its terms in proportion."""
        return {
            key: (factor, max(self._actions[key] / unit, _LEAST_ACTION) / size)
            for key, (factor, size) in self._factors.items()
        }

    def _add(self, node: Node) -> float:
        key = (node, self._units is None) if isinstance(node, Varying) else node
        if key not in self._factors:
            units = self._units if isinstance(node, Varying) else None
            factor = Coefficient(node.axes, partial(_node_values, node, units), node.peak_entries)
            self._factors[key] = factor, self._largest(factor.values(self._sample)[:, None])[0]
        return self._factors[key][1]

    def _matrix_size(self, matrix: Matrix) -> float:
        if isinstance(matrix, Varying):
            return self._add(matrix)
        if self._units is None:
            return float(matrix.root_mean_square * math.sqrt(matrix.shape[0]))
        return float(np.linalg.norm(matrix.dense() * self._units))

    def _add_drives(self, segment: Segment, typical: Points) -> list[float]:
        """All of them are one factor, in which each is divided by its own size."""
        drives = segment.drives
        # A waveform's knots can move between the times that are looked at, so its argument is
        # compared. For a fixed waveform that says all, however many knots it has.
        fixed = [f for f in drives.even_waveforms if not f.args[1].axes]
        sizes = {f: max(*map(abs, f.data.bounds), _SMALLEST) for f in drives.waveforms}
        shifts = [multiply(constant(f.data.variation / sizes[f]), f.args[0]) for f in sizes]
        others = [f for f in drives.functions if f not in fixed]
        timed = _TimeFunctions(Drives(others + shifts), segment.start, segment.duration)
        fractions, divisors = _fractions(timed, typical), np.ones(len(timed.drives))
        unscaled = _drive_values(timed, fractions, divisors, False, self._sample)
        largest = self._largest(unscaled.reshape(len(unscaled), len(divisors), -1))
        divisors[: len(others)] = largest[: len(others)]
        sizes |= zip(others, largest, strict=False)
        axes = segment.start.axes.union(segment.duration.axes, *(f.axes for f in drives.functions))
        values = partial(_drive_values, timed, fractions, divisors, True)
        self._factors[segment] = Coefficient(axes, values, len(fractions) * len(drives.steps)), 1.0
        return [sizes[f] for f in drives.functions]

    def _largest(self, rows: Array) -> list[float]:
        """The largest finite norm (k,) of rows (points, k, entries)."""
        backend = self._sample.backend
        norms = backend.to_host(row_norms(rows, backend.xp))
        return list(np.where(np.isfinite(norms), norms, 0).max(axis=0, initial=_SMALLEST))


def _node_values(node: Node, units: np.ndarray | None, points: Points) -> Array:
    xp, values = points.backend.xp, points.value(node)
    return as_rows(values if units is None else values * xp.asarray(units), xp)


def _slices(segment: _TimeFunctions, points: Points) -> tuple[Slices, Array]:
    """As fractions of the segment; and where the drives could not be resolved."""
    start, duration = points.value(segment.start), points.value(segment.duration)
    inputs = segment.drives.inputs(points)
    (point, time, width), unresolved = cut(segment.drives, inputs, start, duration, points.backend)
    slices = Slices(point, (time - start[point]) / duration[point], width / duration[point])
    return slices.take(~(slices.width <= _AROUND_A_KINK)), unresolved


def _fractions(segment: _TimeFunctions, typical: Points) -> np.ndarray:
    """The times, as rising fractions of the segment, at which all points' drives are compared."""
    evenly = np.sort(sample_fractions(segment.drives))
    if segment.drives.bandwidth is not None:
        return evenly
    point, start, width = map(typical.backend.to_host, _slices(segment, typical)[0])
    counts = np.bincount(point, minlength=1)
    finest = point == np.where(counts * _SAMPLES_PER_SLICE <= _MOST_SAMPLES, counts, 0).argmax()
    # The offset is irrational, so that no symmetry of the drive puts the samples on its zeros.
    within = (np.arange(_SAMPLES_PER_SLICE) + evenly[0]) / _SAMPLES_PER_SLICE
    fractions = (start[finest, None] + width[finest, None] * within).ravel()
    is_usable = 0 < len(fractions) <= _MOST_SAMPLES and np.isfinite(fractions).all()
    return fractions if is_usable else evenly


def _drive_values(
    segment: _TimeFunctions,
    fractions: np.ndarray,
    sizes: np.ndarray,
    is_checked: bool,
    points: Points,
) -> Array:
    """(points, drives x times), weighted so that a drive's norm is its root mean square.

    With `is_checked` it is NaN for a point whose drives have a feature between those times.
    """
    xp, drives = points.backend.xp, segment.drives
    start, duration = points.value(segment.start), points.value(segment.duration)
    on_device = xp.asarray(fractions)
    found = drives.values(drives.inputs(points), start + on_device[:, None] * duration, xp)
    shares = np.diff((fractions[1:] + fractions[:-1]) / 2, prepend=0, append=1)
    weights = xp.asarray((np.sqrt(shares) / sizes[:, None]).ravel())
    values = xp.ascontiguousarray(xp.concatenate(found).T) * weights
    if is_checked and drives.bandwidth is None:
        slices, unresolved = _slices(segment, points)
        before = xp.searchsorted(on_device, slices.start)
        is_missed = (
            xp.searchsorted(on_device, slices.start + slices.width) - before < _FEWEST_IN_A_SLICE
        )
        values[unresolved | (slices.total(1.0 * is_missed, len(points), xp) > 0)] = math.nan
    return values
