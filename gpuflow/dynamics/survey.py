"""What must be known about H(t) at each point before it is integrated.

Is it finite and Hermitian, and is the second half of a segment the mirror image of the
first? Each is a question about the norm of a linear combination of the terms, so sketches of the
terms answer it.
"""

import math
import operator
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.dynamics.slices import Slices, cut, sample_fractions
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr import real
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points, few_points
from gpuflow.expr.real import ONE
from gpuflow.expr.sketches import HERMITIAN_WITHIN, Sketches
from gpuflow.expr.tones import Tones, parities

_ROUNDING, _MIRROR_ROUNDING = 1e-14, 2e-15
_USUAL_STEPS = 15  # in a slice
_STEPS_PER_BEAT = 2  # for each radian of a typical level


class Fault(IntEnum):
    NONE = 0
    UNRESOLVED = 1  # H is valid, but needs more work than a point is allowed
    NOT_FINITE = 2
    NOT_PERIODIC = 3
    NOT_HERMITIAN = 4
    NEGATIVE_DURATION = 5
    PERIODS_DISAGREE = 6
    PERIOD_NOT_POSITIVE = 7


class Survey(NamedTuple):
    fault: Array  # (points,)
    neglected: Array  # (points,): ∫‖δH‖dt of what is dropped as not Hermitian or not mirrored
    mirrored: Array  # (points,): H(end - t) = H(start + t)ᵀ, so the first half is enough
    inputs: Array  # of the drives
    slices: Slices  # of the points without a fault; of a mirrored point, only the first half
    peaks: Array  # (drives, slices): about the largest |f| in each slice


def period_faults(system: System, points: Points) -> Array:
    """The `Fault` (points,) of a period that is not positive, not agreed, or not the drives'."""
    xp, period = points.backend.xp, points.value(system.period)
    fault = xp.zeros(len(points), int)
    for check in system.periodicity:
        fault = xp.where(check.departures(points) > 0, Fault.NOT_PERIODIC.value, fault)
    for other in system.also_the_period:
        agree = abs(points.value(other) - period) <= 1e-9 * period
        fault = xp.where(agree, fault, Fault.PERIODS_DISAGREE.value)
    return xp.where((period > 0) & (period < math.inf), fault, Fault.PERIOD_NOT_POSITIVE.value)


class Surveyor:
    def __init__(self, segment: Segment, tolerance: float, noise: float = _ROUNDING) -> None:
        """H may be non-Hermitian by a tenth of the tolerance, and by `noise` times its size."""
        self._segment, self._noise = segment, noise
        self._tolerance = tolerance
        self._sketches = Sketches(segment.hamiltonian)
        # Samples speak for a whole segment only if its drives are band-limited. Any others must
        # be even or odd by their form, and repeat after twice the time of the segment's middle.
        self._parities = parities(segment.drives) if segment.drives.bandwidth is None else None
        if self._parities:
            twice_the_middle = real.add(segment.start, segment.start, segment.duration)
            self._tones = Tones(segment.drives, twice_the_middle)

    def survey(self, points: Points, tightening: Array | float = 1.0) -> Survey:
        """Test ∫‖H - H†‖dt and ∫‖H(end - t) - H(start + t)ᵀ‖dt.

        A factor `tightening` (points,) on the tolerance makes a mirror image harder to pass for.
        """
        segment, xp, count = self._segment, points.backend.xp, len(points)
        start, duration = points.value(segment.start), points.value(segment.duration)
        inputs = segment.drives.inputs(points)
        slices, unresolved = cut(segment.drives, inputs, start, duration, points.backend)
        hermitian, skew = self._sketches.at(points)
        if not segment.is_hermitian:
            hermitian += skew  # the whole operator, for the checks that apply to any
        sampled = _Sampled(segment, inputs, slices, points)
        f = sampled.drives(sampled.times)
        size = sampled.integral(hermitian, f, static=True)

        fault = xp.where(unresolved, Fault.UNRESOLVED.value, Fault.NONE.value)
        fault = xp.where(xp.isfinite(size), fault, Fault.NOT_FINITE.value)
        neglected = xp.zeros(count)
        if segment.is_hermitian and not self._sketches.is_surely_hermitian:
            neglected = sampled.integral(skew, f, static=True)
            broken = neglected > 0.1 * self._tolerance + self._noise * size
            fault = xp.where(broken, Fault.NOT_HERMITIAN.value, fault)
        fault = xp.where(duration < 0, Fault.NEGATIVE_DURATION.value, fault)

        mirrored = xp.zeros(count, bool)
        if f and segment.is_hermitian and (self._parities or segment.drives.bandwidth is not None):
            asymmetry = sampled.asymmetry(hermitian, f, self._parities)
            allowed = 1e-3 * self._tolerance
            mirrored = asymmetry <= xp.minimum(
                allowed * tightening + _MIRROR_ROUNDING * size, allowed
            )
            if self._parities:
                mirrored &= self._tones.repeat(points) & (duration > 0)
            neglected += xp.where(mirrored, asymmetry, 0.0)
            room = xp.where(mirrored, duration / 2, math.inf)[slices.point]
            room -= slices.start - start[slices.point]
            slices = slices._replace(width=xp.minimum(slices.width, room))
        peaks = xp.empty((len(f), len(slices.point)))
        for j, values in enumerate(f):
            peaks[j] = abs(values).max(axis=0)
        if fault.max() or self._parities:
            is_second_half = mirrored[slices.point] & (slices.width <= 0) & bool(self._parities)
            kept = xp.flatnonzero((fault[slices.point] == Fault.NONE.value) & ~is_second_half)
            slices, peaks = slices.take(kept), peaks[:, kept]
        return Survey(fault, neglected, mirrored, inputs, slices, peaks)

    def rough_steps(self, points: Points, survey: Survey) -> Array:
        """A guess at each point's step count, good enough for planning."""
        xp, drives, slices = points.backend.xp, self._segment.drives, survey.slices
        if not len(drives):
            return xp.zeros(len(points))
        sketches = self._sketches.at(points)[0]
        sketches[STATIC] = self._sketches.without_identity(sketches[STATIC], xp)
        sizes = squared_modulus(sketches).sum(axis=1)[:, slices.point]
        typical_levels = xp.sqrt(sizes / self._segment.hamiltonian.size)
        rate = (survey.peaks * typical_levels[:STATIC]).sum(axis=0)
        if drives.bandwidth is not None:
            rate += points.value(drives.bandwidth)[slices.point]
        # Splitting steps follow the static levels' beats too. Other steps may be implicit.
        beats = _STEPS_PER_BEAT * self._segment.is_hermitian * typical_levels[STATIC] * slices.width
        steps = xp.maximum(_USUAL_STEPS, beats) + rate * slices.width
        return slices.total(xp.minimum(steps, 1e6), len(points), xp)


class SystemSurveyor:
    """For a solver that does not survey each segment as it goes."""

    def __init__(self, system: System, tolerance: float) -> None:
        closed = system.closed.segments if system.closed else ()
        segments = (*system.segments, *filter(None, system.guards), *closed)
        self._system, self._surveyors = system, [Surveyor(x, tolerance) for x in segments]

    def faults(self, points: Points) -> Array:
        found = (x.survey(points).fault for x in self._surveyors)
        return reduce(points.backend.xp.maximum, found, period_faults(self._system, points))


def is_hermitian(segment: Segment, grid: Grid, tolerance: float) -> bool:
    """Whether H(t) = H(t)† throughout the segment, at a sample of the grid."""
    surveyor = Surveyor(segment, tolerance, HERMITIAN_WITHIN)
    entries = System(segment.hamiltonian.size, (segment,), ONE, ONE).varying_entries
    with np.errstate(all="ignore"):
        faults = (surveyor.survey(point).fault for point in few_points(grid, entries))
        return all(fault[0] != Fault.NOT_HERMITIAN for fault in faults)


def _mean_squares(sketches: Array, weights: list[Array], static: bool) -> Array:
    """‖Σ weight_j V_j‖², averaged over the weights' first dimension."""
    total = sketches[None, STATIC] * float(static)
    for j, weight in enumerate(weights):
        total = total + weight[:, None] * sketches[j]
    return squared_modulus(total).sum(axis=(0, 1)) / len(total)


class _Sampled:
    """Integrals over a segment, from a few times in each slice."""

    def __init__(self, segment: Segment, inputs: Array, slices: Slices, points: Points) -> None:
        self._xp, self._count = points.backend.xp, len(points)
        self._segment, self._inputs, self._slices = segment, inputs, slices
        self._owner = slices.point if segment.drives.bandwidth is None else slice(None)
        self._duration = points.value(segment.duration)
        fractions = self._xp.asarray(sample_fractions(segment.drives))
        self.times = slices.start + fractions[:, None] * slices.width

    def drives(self, times: Array) -> list[Array]:
        return self._segment.drives.values(self._inputs[:, self._owner], times, self._xp)

    def integral(self, sketches: Array, weights: list[Array], static: bool = False) -> Array:
        """∫‖Σ weight_j(t) V_j‖dt, with or without the static terms."""
        return self._root_integral(_mean_squares(sketches[..., self._owner], weights, static))

    def _root_integral(self, squares: Array) -> Array:
        parts = self._xp.sqrt(squares) * abs(self._slices.width)
        if isinstance(self._owner, slice):
            return parts
        return self._slices.total(parts, self._count, self._xp)

    def asymmetry(self, sketches: Array, f: list[Array], parities: list[int] | None) -> Array:
        """Real parts must be even about the middle of the segment, and imaginary parts odd."""
        if parities:
            mirrored, sketches = list(map(operator.mul, f, parities)), sketches[..., self._owner]
        else:
            mirrored = self.drives(2 * self._slices.start + self._duration - self.times)
        pairs = list(zip(f, mirrored, strict=True))
        odd = _mean_squares(sketches.real, [a - b for a, b in pairs], static=False)
        even = _mean_squares(sketches.imag, [a + b for a, b in pairs], static=True)
        return self._root_integral(odd + 4 * even)
