"""Whether an operator that is read on [0, T) and repeated is the one that the user wrote.

Most drives are made of harmonics of ω, and their form proves it. Any other is compared with its
first period: in later periods that are spread over the whole horizon, which shows a drift, and in
every slice of time that `cut` finds up to there, which shows a late pulse.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import any_of, squared_modulus
from gpuflow.dynamics.slices import Slices, cut, sample_fractions
from gpuflow.errors import WorkflowError
from gpuflow.expr.drives import Drives
from gpuflow.expr.grid import FREE, Grid
from gpuflow.expr.operators import STATIC, Operator, split_time
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.expr.sketches import Sketches
from gpuflow.expr.tones import ROUNDING, Tones

_LAGS = 16  # later periods that are compared with the first
_LONGEST_CYCLE = 12  # periods; a symmetry can make cos(t/3) part of a function of period 2π
_NEARLY_WHOLE = 1e-9  # such turns drift so slowly that a later cycle hides nothing new
_MOST_ENTRIES = 2**20  # for the form of a drive to be checked on the whole grid at once
_SAMPLED_POINTS, _SEARCHED_POINTS = 4096, 16  # before a run
_NOISE = 1e-14  # of a drive's own value


class Horizon(NamedTuple):
    """In period k, ∫‖H(t) - H(t - kT)‖dt may be `departure` + k `drift`."""

    periods: int
    departure: float
    drift: float

    @classmethod
    def of_spectrum(cls, tolerance: float) -> "Horizon":
        """It stands for all time, and a period that is slightly off moves it only slightly."""
        return cls(limits.PERIODS, 0.0, tolerance)

    @classmethod
    def of_evolution(cls, periods: int, tolerance: float) -> "Horizon":
        """What is left out of each period adds up."""
        return cls(periods, 0.1 * tolerance / max(periods, 1), 0.0)


class Periodicity:
    def __init__(self, operator: Operator, period: Real, horizon: Horizon, grid: Grid) -> None:
        drives = operator.drives.functions
        unproven = [f for f in drives if not is_surely_periodic(f, period, grid)]
        terms = {c: m for c, m in operator.terms.items() if split_time(c)[0] in unproven}
        self._operator = Operator(operator.size, terms if horizon.periods > 1 else {})
        self._period, self._horizon = period, horizon
        self._drives = self._operator.drives
        self._tones = Tones(self._drives, period)

    @property
    def is_proven(self) -> bool:
        """Whether it holds on the whole grid, so that no point needs a test."""
        return not len(self._drives)

    @cached_property
    def _sketches(self) -> Sketches:
        return Sketches(self._operator)

    def departures(self, points: Points) -> Array:
        """A time (points,) near which it differs from its first period, or else 0.

        That is infinite where the drives have too many features to be searched.
        """
        xp, found = points.backend.xp, points.backend.xp.zeros(len(points))
        if self.is_proven:
            return found
        # The drives alone are cheap to test, since they seldom depend on all the axes.
        axes = self._period.axes.union(*(f.axes for f in self._drives.functions))
        distinct, spread = points.distinct(axes)
        apart = xp.eye(len(self._drives))[:, :, None] + xp.zeros(len(distinct))
        to_rounding = self._horizon._replace(departure=1e-300, drift=0.0)
        if len(rows := xp.flatnonzero(self._search(distinct, apart, to_rounding)[spread])):
            some = points.take(rows)
            sketches = self._sketches.at(some).sum(axis=0)[:STATIC]
            found[rows] = self._search(some, sketches, self._horizon)
        return found

    def require(self, grid: Grid) -> None:
        """Refuse an operator that fails at a sample of the grid."""
        entries = max((f.peak_entries for f in self._drives.functions), default=1)
        sample = grid.sample(min(_SAMPLED_POINTS, max(_SEARCHED_POINTS, _MOST_ENTRIES // entries)))
        with np.errstate(all="ignore"):
            unproven = sample[~self._tones.repeat(Points(grid, sample, CPU))]
        for number in unproven[:: max(1, len(unproven) // _SEARCHED_POINTS)]:
            with np.errstate(all="ignore"):
                (time,) = self.departures(Points(grid, number[None], CPU))
            if time:
                where = f" at {grid.describe(number)}" if grid.axes else ""
                cause = f"does not repeat with the period T{where}: near t = {time:.3g} it differs"
                cause += " from the first period"
                if time == math.inf:
                    cause = f"cannot be shown to repeat with the period T{where}"
                raise WorkflowError(
                    f"it {cause}. Check omega or T, say repeat: true to have [0, T) repeated, "
                    "or use workflow: evolve with a duration"
                )

    def _search(self, points: Points, sketches: Array, horizon: Horizon) -> Array:
        """`sketches` (drives, projections, points) stand for the drives' matrices."""
        backend, xp, drives = points.backend, points.backend.xp, self._drives
        period, inputs = points.value(self._period), drives.inputs(points)
        compare = _ShiftedDrives(drives, inputs, sketches, period, horizon, points)
        found, is_exact = xp.zeros(len(points)), self._cycle(points, ROUNDING) < math.inf
        first, _ = cut(drives, inputs, 0 * period, period, backend)
        for lag in np.unique(np.geomspace(1, horizon.periods - 1, _LAGS).round()).tolist():
            later = first._replace(start=first.start + lag * period[first.point])
            found = xp.where(found > 0, found, compare.departure(later))
            if not any_of(~is_exact & (found == 0)):
                break
        if drives.bandwidth is None:
            periods = xp.minimum(self._cycle(points, _NEARLY_WHOLE), horizon.periods)
            is_open = (found == 0) & (squared_modulus(sketches).sum(axis=(0, 1)) > 0)
            later, unresolved = cut(
                drives, inputs, period, is_open * (periods - 1) * period, backend
            )
            found += xp.where(unresolved, math.inf, compare.departure(later))
        return found

    def _cycle(self, points: Points, within: float) -> Array:
        """The fewest periods (points,) in which all the tones make whole turns, or infinity."""
        cycle = points.backend.xp.full(len(points), math.inf)
        for periods in range(_LONGEST_CYCLE, 0, -1):
            cycle[self._tones.repeat(points, periods, within)] = periods
        return cycle


def is_surely_periodic(drive: Real, period: Real, grid: Grid) -> bool:
    """Whether its form proves that, on the whole grid."""
    tones = Tones(Drives([drive]), period)
    nodes = [*tones.turns, *tones.trends]
    axes = frozenset().union(*(node.axes for node in nodes))
    grid = grid.along(axes)
    if (
        FREE in axes
        or grid.size * max((node.peak_entries for node in nodes), default=1) > _MOST_ENTRIES
    ):
        return False
    with np.errstate(all="ignore"):
        return bool(tones.repeat(Points(grid, np.arange(grid.size), CPU)).all())


class _ShiftedDrives(NamedTuple):
    drives: Drives
    inputs: Array
    sketches: Array
    period: Array
    horizon: Horizon
    points: Points

    def departure(self, slices: Slices) -> Array:
        """The mean time (points,) of the differences in these slices, or 0 if they are allowed."""
        xp, count, period = self.points.backend.xp, len(self.points), self.period[slices.point]
        times = slices.start + xp.asarray(sample_fractions(self.drives))[:, None] * slices.width
        # A late time is only known to a rounding of its own size.
        within, blur = times % period, 2 * ROUNDING * times
        late, early, *blurred = (
            xp.stack(self.drives.values(self.inputs[:, slices.point], x, xp))
            for x in (times, within, within - blur, within + blur)
        )
        sketches = self.sketches[..., slices.point]
        noise = _NOISE * abs(early) + sum(abs(x - early) for x in blurred)
        noise = (noise * xp.sqrt(squared_modulus(sketches).sum(axis=1))[:, None]).sum(axis=0)
        change = ((late - early)[:, :, None] * sketches[:, None]).sum(axis=0)
        excess = xp.sqrt(squared_modulus(change).sum(axis=1)).mean(axis=0) - noise.mean(axis=0)
        excess = xp.where(xp.isnan(excess), math.inf, xp.maximum(excess, 0.0))
        allowed = self.horizon.departure + self.horizon.drift * slices.start / period
        shares = xp.minimum(excess * xp.minimum(slices.width, period) / allowed, 1e100)
        # What is not finite in the first period is the survey's to report.
        shares = xp.where(xp.isfinite(noise.sum(axis=0) + period) & (slices.width > 0), shares, 0.0)
        total = slices.total(shares, count, xp)
        return xp.where(total > 1, slices.total(shares * times.mean(axis=0), count, xp) / total, 0)
