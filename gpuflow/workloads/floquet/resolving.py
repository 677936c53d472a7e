"""Telling close levels apart well enough for what is measured in their modes.

A mode is off by at most `error` over its gap. Where that could matter, a rough second U(T) shows
whether the error couples those levels at all, and only if it does is the point stepped again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.expr.points import Points
from gpuflow.floquet.degeneracy import angles_against, distinct_gaps
from gpuflow.floquet.interpolation.source import Estimate
from gpuflow.floquet.results.base import Needs, Solution
from gpuflow.floquet.spectrum import FloquetSolver, Spectrum, zone_gaps
from gpuflow.floquet.survey import Fault
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.mixing import UNRESOLVED, faithful_angle, harmless_angle, mixing_angles
from gpuflow.workloads.floquet.sweep import Estimates, Sweep


class _Close(NamedTuple):
    """The points of a batch that have close levels."""

    rows: Array
    kept: Array  # (rows, n): the levels that the results depend on, as far as that is known yet
    gaps: Array  # (rows, n, n): infinite between degenerate levels
    angles: Array  # (rows, n, n): by how much each pair of modes can be mixed

    @property
    def widest(self) -> Array:
        return (self.angles.max(axis=2) * self.kept).max(axis=1)

    def take(self, some: Array) -> "_Close":
        return _Close(*(x[some] for x in self))


class Resolver:
    def __init__(self, sweep: Sweep, solver: FloquetSolver) -> None:
        self._sweep, self._solver, self._system = sweep, solver, sweep.problem.system
        self._tolerance = tolerance = sweep.problem.tolerance
        # Tracking alone needs no more than to recognise each mode.
        self._is_measured = bool(sweep.labels) or sweep.needs(Needs.MODES)
        self._angle = (harmless_angle if self._is_measured else faithful_angle)(tolerance)

    def resolved(
        self, spectrum: Spectrum, points: Points, interpolated: Estimates
    ) -> tuple[Spectrum, dict[str, Array], int]:
        """Also the levels that stay in doubt, by their cause, and how many points were stepped."""
        xp, error, needs_gaps = points.backend.xp, spectrum.error, self._sweep.needs(Needs.GAPS)
        if spectrum.modes is None and not needs_gaps:
            return spectrum, {}, 0
        is_good = (error <= self._tolerance) & (spectrum.fault == Fault.NONE.value)
        gaps = zone_gaps(self._phases(spectrum, points), xp.full(len(points), math.tau), xp)
        enough = self._enough_for_ratios(gaps, spectrum, points) if needs_gaps else error.copy()
        if spectrum.modes is not None:
            least = xp.where(gaps <= 2 * spectrum.resolution[:, None], math.inf, gaps).min(axis=1)
            if len(rows := xp.flatnonzero(is_good & (error > self._angle * least))):
                close = self._at_risk(spectrum, points, rows, interpolated)
                gap = xp.where(close.kept, close.gaps.min(axis=2), math.inf).min(axis=1)
                needed = (gap - 2 * error[close.rows]) * self._angle / 2
                enough[close.rows] = xp.minimum(enough[close.rows], needed)
        if not len(rows := xp.flatnonzero(is_good & (enough < error))):
            return spectrum, {}, 0
        spectrum = self._solver.sharpened(spectrum, points, rows, enough[rows])
        if not self._is_measured:
            return spectrum, {}, len(rows)
        close, doubts = self._close(spectrum, points, rows), xp.zeros(gaps.shape, bool)
        if len(close.rows):
            doubts[close.rows] = self._unsteady(close, spectrum, points, interpolated)
        return spectrum, {UNRESOLVED: doubts}, len(rows)

    def _phases(self, spectrum: Spectrum, points: Points) -> Array:
        return spectrum.quasienergy * points.value(self._system.period)[:, None]

    def _enough_for_ratios(self, gaps: Array, spectrum: Spectrum, points: Points) -> Array:
        """The error (points,) that a mean of ratios allows. Each is in doubt by its wider gap."""
        xp = points.backend.xp
        wider = xp.maximum(gaps, xp.roll(gaps, 1, axis=1))
        weights = xp.where(wider <= 2 * spectrum.resolution[:, None], 0.0, 1 / wider)
        return harmless_angle(self._tolerance) / (2 * weights.mean(axis=1))

    def _close(self, spectrum: Spectrum, points: Points, rows: Array) -> _Close:
        """Those of these rows at which `error` alone does not clear the modes."""
        sweep, backend, xp = self._sweep, points.backend, points.backend.xp
        kept = xp.ones((len(rows), self._system.size), bool)
        is_by_level = all(x.level_dims for x in sweep.outputs if x.name != "error")
        if sweep.labels and is_by_level and not sweep.terrain.line_axis:
            matches, kept = best_matches(squared_modulus(spectrum.modes[rows]), backend), ~kept
            kept[xp.arange(len(rows))[:, None], matches[:, xp.asarray(sweep.labels)]] = True
        gaps = distinct_gaps(self._phases(spectrum, points)[rows], spectrum.resolution[rows], xp)
        angles = mixing_angles(gaps, spectrum.error[rows, None, None], xp)
        close = _Close(rows, kept, gaps, angles)
        return close.take(xp.flatnonzero(close.widest > self._angle))

    def _at_risk(
        self, spectrum: Spectrum, points: Points, rows: Array, interpolated: Estimates
    ) -> _Close:
        """Those of these rows that nothing cheaper than stepping can clear."""
        xp, close = points.backend.xp, self._close(spectrum, points, rows)
        # Following modes through the period costs more than the rough steps, so it comes last.
        if interpolated or not self._sweep.needs(Needs.PATHS):
            close = self._that_matter(close, spectrum, points, interpolated)
        if not len(close.rows) or not (interpolated or self._solver.has_steps):
            return close
        own, some = spectrum.take(close.rows), points.take(close.rows)
        phases, rough = self._phases(own, some), self._solver.rough(some)
        angles = angles_against(rough, own.modes, phases, close.gaps, own.error, xp)
        close = close._replace(angles=angles)
        close = close.take(xp.flatnonzero(close.widest > self._angle))
        return self._that_matter(close, spectrum, points, interpolated)

    def _that_matter(
        self, close: _Close, spectrum: Spectrum, points: Points, interpolated: Estimates
    ) -> _Close:
        """Most near crossings are harmless, as measuring shows if the modes are nearly right."""
        xp, matters = points.backend.xp, close.widest > faithful_angle(self._tolerance)
        if len(some := xp.flatnonzero(~matters)):
            unsteady = self._unsteady(close.take(some), spectrum, points, interpolated)
            matters[some] = (1.0 * (unsteady & close.kept[some])).max(axis=1) > 0
        return close.take(xp.flatnonzero(matters))

    def _unsteady(
        self, close: _Close, spectrum: Spectrum, points: Points, interpolated: Estimates
    ) -> Array:
        sweep, xp, own = self._sweep, points.backend.xp, spectrum.take(close.rows)

        def solutions(versions: list[Array]) -> Iterator[Solution]:
            # A few points take no longer to follow through the period in several versions at once.
            length = max(1, len(points) // len(close.rows))
            for first in range(0, len(versions), length):
                modes = xp.concatenate(versions[first : first + length])
                rows = xp.tile(close.rows, len(modes) // len(close.rows))
                copies, some = spectrum.take(rows)._replace(modes=modes), points.take(rows)
                if sweep.needs(Needs.PATHS) and not interpolated:
                    copies = copies._replace(paths=self._solver.paths(some))
                arrays = {
                    k: Estimate(x.values[rows], x.error[rows]) for k, x in interpolated.items()
                }
                yield sweep.solution(copies, some, arrays)

        some = points.take(close.rows)
        return sweep.unsteady_levels(solutions, own.modes, close.angles, own.is_real, some)
