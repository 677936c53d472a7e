"""Telling close levels apart well enough for what is measured in their modes."""

import math

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import squared_modulus
from gpuflow.expr.points import Points
from gpuflow.floquet.degeneracy import mode_angles
from gpuflow.floquet.interpolation.source import Estimate
from gpuflow.floquet.results.base import Needs
from gpuflow.floquet.spectrum import EIGENSOLVER_ROUNDING, FloquetSolver, Spectrum, zone_gaps
from gpuflow.floquet.survey import Fault
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.mixing import UNRESOLVED, faithful_angle, harmless_angle
from gpuflow.workloads.floquet.sweep import Estimates, Sweep


class Resolver:
    """A mode is off by `error` over its gap. Where that could matter, U(T) is stepped again."""

    def __init__(self, sweep: Sweep, solver: FloquetSolver, backend: Backend) -> None:
        self._backend = backend
        self._sweep, self._solver, self._system = sweep, solver, sweep.problem.system
        self._tolerance = tolerance = sweep.problem.tolerance
        # Tracking alone needs no more than to recognise each mode.
        is_measured = bool(sweep.labels) or sweep.needs(Needs.MODES | Needs.GAPS)
        self._angle = (harmless_angle if is_measured else faithful_angle)(tolerance)
        self._has_steps = any(len(segment.drives) for segment in self._system.segments)

    def resolved(
        self, spectrum: Spectrum, points: Points, interpolated: Estimates
    ) -> tuple[Spectrum, dict[str, Array], int]:
        """Also the levels that stay in doubt, by their cause, and how many points were stepped."""
        xp, error = points.backend.xp, spectrum.error
        if spectrum.modes is None and not self._sweep.needs(Needs.GAPS):
            return spectrum, {}, 0
        is_good = (error <= self._tolerance) & (spectrum.fault == Fault.NONE.value)
        gaps = self._gaps(spectrum, points)
        rows = xp.flatnonzero(is_good & (error > self._angle * gaps.min(axis=1)))
        if not len(rows):
            return spectrum, {}, 0
        kept = self._kept(spectrum, rows)
        gap = xp.where(kept, gaps[rows], math.inf).min(axis=1)
        is_wanted = error[rows] > self._angle * gap
        if interpolated and not self._sweep.needs(Needs.GAPS):
            # Measuring is far cheaper here than stepping, and most near crossings are harmless.
            is_unsteady = self._unsteady(spectrum, points, rows, interpolated, False) & kept
            is_wanted &= (error[rows] > faithful_angle(self._tolerance) * gap) | (
                (1.0 * is_unsteady).max(axis=1) > 0
            )
        some = xp.flatnonzero(is_wanted)
        rows, gap = rows[some], gap[some]
        if not (self._has_steps or interpolated):
            some = xp.flatnonzero(error[rows] > 2 * EIGENSOLVER_ROUNDING * self._system.size)
        else:
            some = xp.arange(len(rows))
        if len(some):
            enough = (gap - 2 * error[rows]) * self._angle / 2
            spectrum = self._solver.sharpened(spectrum, points, rows[some], enough[some])
        return spectrum, self._doubts(spectrum, points, rows, interpolated), len(some)

    def _gaps(self, spectrum: Spectrum, points: Points) -> Array:
        """For each level (points, n), the angle with which its error is to be compared."""
        xp, period = points.backend.xp, points.value(self._system.period)
        after = zone_gaps(
            spectrum.quasienergy * period[:, None], xp.full(len(points), math.tau), xp
        )
        before = xp.roll(after, 1, axis=1)
        if spectrum.modes is not None:
            return xp.minimum(after, before)
        # A mean of n ratios is in doubt only where both gaps of one are small.
        return xp.maximum(after, before) * (self._system.size / 4)

    def _kept(self, spectrum: Spectrum, rows: Array) -> Array:
        """The levels (rows, n) that the results depend on, as far as that is known yet."""
        sweep, backend = self._sweep, self._backend
        kept = backend.xp.zeros((len(rows), self._system.size), bool)
        is_by_level = all(x.level_dims for x in sweep.outputs if x.name != "error")
        if not sweep.labels or sweep.terrain.line_axis or not is_by_level:
            return ~kept
        matches = best_matches(squared_modulus(spectrum.modes[rows]), backend)
        kept[
            backend.xp.arange(len(rows))[:, None], matches[:, backend.xp.asarray(sweep.labels)]
        ] = True
        return kept

    def _doubts(
        self, spectrum: Spectrum, points: Points, rows: Array, interpolated: Estimates
    ) -> dict[str, Array]:
        """Of these rows, which are now as sharp as they need to be or can be."""
        xp = points.backend.xp
        if not len(rows) or not (self._sweep.labels or self._sweep.needs(Needs.MODES)):
            return {}
        angles = self._angles(spectrum, points, rows, True).max(axis=2) * self._kept(spectrum, rows)
        if not len(rows := rows[xp.flatnonzero(angles.max(axis=1) > self._angle)]):
            return {}
        doubts = xp.zeros(spectrum.quasienergy.shape, bool)
        doubts[rows] = self._unsteady(spectrum, points, rows, interpolated, True)
        return {UNRESOLVED: doubts}

    def _angles(self, spectrum: Spectrum, points: Points, rows: Array, is_final: bool) -> Array:
        phases = spectrum.quasienergy[rows] * points.value(self._system.period)[rows, None]
        return mode_angles(phases, spectrum.error[rows], points.backend.xp, is_final)

    def _unsteady(
        self,
        spectrum: Spectrum,
        points: Points,
        rows: Array,
        interpolated: Estimates,
        is_final: bool,
    ) -> Array:
        sweep, own = self._sweep, spectrum.take(rows)
        some = Points(points.grid, points.numbers[rows], points.backend)
        if sweep.needs(Needs.PATHS) and not interpolated:
            own = own._replace(paths=self._solver.paths(some))
        arrays = {k: Estimate(x.values[rows], x.error[rows]) for k, x in interpolated.items()}
        return sweep.unsteady_levels(
            lambda modes: sweep.solution(own._replace(modes=modes), some, arrays),
            own.modes,
            self._angles(spectrum, points, rows, is_final),
            own.is_real,
            some,
        )
