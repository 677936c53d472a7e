"""Telling close levels apart well enough for what is measured in their modes.

A mode is off by at most `error` over its gap. Where that could matter, a rough second U(T) shows
whether the error couples those levels at all, and only if it does is the point stepped again.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.states import Kets
from gpuflow.dynamics.survey import Fault
from gpuflow.floquet.degeneracy import angles_against, distinct_gaps
from gpuflow.floquet.spectrum import Spectrum, sharpened, zone_gaps
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.mixing import (
    UNRESOLVED,
    WIDEST_ANGLE,
    faithful_angle,
    harmless_angle,
    mixing_angles,
)
from gpuflow.measure.measurement import Needs
from gpuflow.measure.measurements import Measurements

_CUT = "lowest cuts through a degenerate level, and a measured value depends on the choice"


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


class CloseLevels:
    def __init__(self, measurements: Measurements, period_map: PeriodMap, is_tracked: bool) -> None:
        self._measurements, self._map, self._xp = measurements, period_map, period_map.backend.xp
        self._tolerance = tolerance = measurements.problem.tolerance
        # Tracking alone needs no more than to recognise each mode.
        self._is_measured = measurements.needs(Needs.MODES)
        self._angle = (harmless_angle if self._is_measured else faithful_angle)(tolerance)
        is_by_level = all(x.level_dims for x in measurements.outputs)
        self._kept_labels = list(measurements.labels) if is_by_level and not is_tracked else []

    def resolved(self, spectrum: Spectrum) -> tuple[Spectrum, dict[str, Array], int]:
        """Also the levels that stay in doubt, by their cause, and how many points were stepped."""
        xp, error, needs_gaps = self._xp, spectrum.error, self._measurements.needs(Needs.GAPS)
        if spectrum.columns is None and not needs_gaps:
            return spectrum, {}, 0
        is_good = (error <= self._tolerance) & (spectrum.fault == Fault.NONE.value)
        gaps = zone_gaps(spectrum.phases, xp.full(len(error), math.tau), xp)
        enough = self._enough_for_ratios(gaps, spectrum) if needs_gaps else error.copy()
        if spectrum.columns is not None:
            least = xp.where(gaps <= 2 * spectrum.resolution[:, None], math.inf, gaps).min(axis=1)
            if len(rows := xp.flatnonzero(is_good & (error > self._angle * least))):
                close = self._at_risk(spectrum, rows)
                gap = xp.where(close.kept, close.gaps.min(axis=2), math.inf).min(axis=1)
                needed = (gap - 2 * error[close.rows]) * self._angle / 2
                enough[close.rows] = xp.minimum(enough[close.rows], needed)
        if not len(rows := xp.flatnonzero(is_good & (enough < error))):
            return spectrum, {}, 0
        spectrum = sharpened(spectrum, self._map, rows, enough[rows])
        if not self._is_measured:
            return spectrum, {}, len(rows)
        close, doubts = self._close(spectrum, rows), xp.zeros(gaps.shape, bool)
        if len(close.rows):
            doubts[close.rows] = self._unsteady(close, spectrum)
        return spectrum, {UNRESOLVED: doubts}, len(rows)

    def _enough_for_ratios(self, gaps: Array, spectrum: Spectrum) -> Array:
        """The error (points,) that a mean of ratios allows. Each is in doubt by its wider gap."""
        wider = self._xp.maximum(gaps, self._xp.roll(gaps, 1, axis=1))
        weights = self._xp.where(wider <= 2 * spectrum.resolution[:, None], 0.0, 1 / wider)
        return harmless_angle(self._tolerance) / (2 * weights.mean(axis=1))

    def _close(self, spectrum: Spectrum, rows: Array) -> _Close:
        """Those of these rows at which `error` alone does not clear the modes."""
        xp, labels = self._xp, self._kept_labels
        kept = xp.full((len(rows), spectrum.system.size), not labels)
        if labels:
            matches = best_matches(squared_modulus(spectrum.columns[rows]), self._map.backend)
            kept[xp.arange(len(rows))[:, None], matches[:, xp.asarray(labels)]] = True
        gaps = distinct_gaps(spectrum.phases[rows], spectrum.resolution[rows], xp)
        close = _Close(rows, kept, gaps, mixing_angles(gaps, spectrum.error[rows, None, None], xp))
        return close.take(xp.flatnonzero(close.widest > self._angle))

    def _at_risk(self, spectrum: Spectrum, rows: Array) -> _Close:
        """Those of these rows that nothing cheaper than stepping can clear."""
        close, is_interpolated = self._close(spectrum, rows), spectrum.propagation.interpolated
        # Following modes through the period costs more than the rough steps, so it comes last.
        if is_interpolated or not self._map.readouts:
            close = self._that_matter(close, spectrum)
        if not len(close.rows) or not (is_interpolated or self._map.has_steps):
            return close
        own = spectrum.take(close.rows)
        if (rough := self._map.rough(own.points)) is None:
            return close
        angles = angles_against(rough, own.columns, own.phases, close.gaps, own.error, self._xp)
        close = close._replace(angles=angles)
        return self._that_matter(
            close.take(self._xp.flatnonzero(close.widest > self._angle)), spectrum
        )

    def _that_matter(self, close: _Close, spectrum: Spectrum) -> _Close:
        """Most near crossings are harmless, as measuring shows if the modes are nearly right."""
        matters = close.widest > faithful_angle(self._tolerance)
        if len(some := self._xp.flatnonzero(~matters)):
            unsteady = self._unsteady(close.take(some), spectrum)
            matters[some] = (1.0 * (unsteady & close.kept[some])).max(axis=1) > 0
        return close.take(self._xp.flatnonzero(matters))

    def _unsteady(self, close: _Close, spectrum: Spectrum) -> Array:
        xp, own = self._xp, spectrum.take(close.rows)

        def with_modes(versions: list[Array]) -> Iterator[Spectrum]:
            # A few points take no longer to follow through the period in several versions at once.
            length = max(1, len(spectrum.points) // len(close.rows))
            for first in range(0, len(versions), length):
                modes = xp.concatenate(versions[first : first + length])
                copies = spectrum.take(xp.tile(close.rows, len(modes) // len(close.rows)))
                copies.columns = modes
                if self._map.readouts and not copies.propagation.interpolated:
                    copies.propagation = self._map.at(copies.points, self._tolerance).unmirrored()
                yield copies

        mixed = own.columns, close.angles, own.is_real, own.points
        return self._measurements.unsteady_levels(with_modes, *mixed)


def doubts_in_window(
    measurements: Measurements, spectrum: Spectrum, kept: Array
) -> dict[str, Array]:
    """At one point whose modes came from a filter, so that more steps would not help."""
    xp, mixing = spectrum.points.backend.xp, spectrum.resolution
    angles = mixing_angles(distinct_gaps(spectrum.phases, mixing, xp), mixing, xp)
    if spectrum.columns is None or angles[:, kept].max() <= harmless_angle(
        measurements.problem.tolerance
    ):
        return {}
    unsteady = measurements.unsteady_levels(
        lambda versions: (replace(spectrum, columns=x) for x in versions),
        spectrum.columns,
        angles,
        spectrum.is_real,
        spectrum.points,
    )
    return {UNRESOLVED: unsteady[:, kept]}


def doubts_in_eigenvectors(
    measurements: Measurements, states: Kets, values: Array, rounding: Array, kept: int
) -> dict[str, Array]:
    """Masks (points, 1) of where rounding, or keeping only the lowest levels, decides a result.

    `rounding` (points,) is the absolute error of the matrix, whose eigenvalues are `values`.
    """
    xp, rounding = states.points.backend.xp, rounding[:, None, None]
    gaps, is_kept = abs(values[:, :, None] - values[:, None]), xp.arange(values.shape[1]) < kept
    angles = mixing_angles(xp.where(gaps <= 2 * rounding, math.inf, gaps), rounding, xp)
    is_cut = (gaps <= 2 * rounding) & (is_kept[:, None] != is_kept)
    angles = xp.where(is_cut, WIDEST_ANGLE, angles)
    is_mixed = angles[:, :kept].max(axis=(1, 2)) > harmless_angle(measurements.problem.tolerance)
    if not len(rows := xp.flatnonzero(is_mixed)):
        return {}
    some, vectors, unsteady = (
        states.points.take(rows),
        states.columns[rows],
        xp.zeros((len(values), 1), bool),
    )
    by_level = measurements.unsteady_levels(
        lambda versions: (Kets(states.system, some, x) for x in versions),
        vectors,
        angles[rows],
        xp.full(len(rows), vectors.dtype.kind == "f"),
        some,
    )
    unsteady[rows, 0] = (1.0 * by_level[:, :kept]).max(axis=1) > 0
    return {_CUT: unsteady & ((1.0 * is_cut).max(axis=(1, 2)) > 0)[:, None], UNRESOLVED: unsteady}
