"""The state that a Lindblad equation's one-period map leaves unchanged, and averages in it.

An average is one more row of the linear system, y' = tr(O(t) ρ)/T, so the same steps integrate it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuflow.backends.base import EPSILON, Array
from gpuflow.backends.exponential import Scaled, norms
from gpuflow.backends.stacks import solved_or_nan
from gpuflow.dynamics.dissipative.lindblad import trace_weights
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.states import DensityMatrices
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Real

SLOW_DECAY = "the decay is so slow that it magnifies rounding beyond the tolerance"
_ROUNDINGS = 4  # in the map
_SAFE_MARGIN = 10  # by which the distance of the next multiplier from 1 must exceed the map's error


class FixedPoint(NamedTuple):
    x: Array  # (points, n²), as `lindblad` holds a density matrix
    averages: Array  # (points, 2 averages): real and imaginary parts, in units of `scales`
    amplification: Array  # of the map's error: about 1 over that distance
    row_norm: Array | float  # of the rows that give the averages


@dataclass(kw_only=True)
class SteadyState(DensityMatrices):
    """One at each point, at t = 0. It is NaN where it is not unique."""

    is_unique: Array  # (points,)


class SteadyStates:
    """At a batch of points."""

    def __init__(
        self, closed: System, averaged: Mapping[str, Observable], tolerance: float, points: Points
    ) -> None:
        self._closed, self._points = closed, points
        levels, period = closed.size, points.value(closed.period)
        xp = self._xp = points.backend.xp
        self._size, self._tolerance, self._names = levels * levels, tolerance, list(averaged)
        self._trace = xp.eye(levels).ravel()
        self._state = self._trace / levels
        self.scales = xp.zeros((len(points), len(averaged)))
        self.rows: dict[Real, Array] = {}  # to go below each drive's matrix
        shape = (len(points), 2 * len(averaged), self._size)
        for k, observable in enumerate(averaged.values()):
            if not observable.terms:  # an operator that is 0 still has its rows
                self.rows.setdefault(ONE, xp.zeros(shape))
            weights = {
                drive: trace_weights(points.matrix(matrix)) + xp.zeros((len(points), 1))
                for drive, matrix in observable.operator.by_drive().terms.items()
            }
            self.scales[:, k] = mean_size(observable, 0 * period, period, points) + 1e-300
            for drive, w in weights.items():
                rows: Array = self.rows.setdefault(drive, xp.zeros(shape))
                w = w / self.scales[:, k, None] / period[:, None]
                rows[:, 2 * k], rows[:, 2 * k + 1] = w.real, w.imag

    def of(self, maps: Scaled) -> FixedPoint:
        """Solve M ρ = ρ with tr ρ = 1, for one-period maps M."""
        xp, size = self._xp, self._size
        whole = maps.unscaled(xp)
        # The map keeps the trace, so 1 - M is singular. This term mends that, and sets tr ρ = 1.
        system = xp.eye(size) + xp.outer(self._state, self._trace) - whole[:, :size, :size]
        inverse = solved_or_nan(system, 0 * system + xp.eye(size), xp)
        x = inverse @ self._state
        rows = whole[:, size:, :size]
        row_norm = norms(rows) if rows.size else 0
        return FixedPoint(x, (rows @ x[:, :, None])[:, :, 0], norms(inverse), row_norm)

    def error(self, steady: FixedPoint, of_map: Array, of_rows: Array | float) -> Array:
        """The most (points,) that absolute errors in the map, and in the rows below, can do."""
        xp, length = self._xp, norms(steady.x)
        of_state = steady.amplification * of_map * length
        of_averages = of_rows * length + of_state * steady.row_norm
        return xp.maximum(xp.maximum(of_state, of_averages), self._doubt(steady, of_map))

    def rounding_error(self, steady: FixedPoint, of_state: Array) -> Array:
        """What is left (points,) of so much rounding in each period, once the state has relaxed.

        Two runs of a system without t round alike, so their difference does not show this.
        """
        error = steady.amplification * of_state * norms(steady.x)
        return self._xp.where(self.is_unique(steady), error, 0.0)

    def _doubt(self, steady: FixedPoint, of_map: Array) -> Array:
        """An error that exceeds the tolerance if the map's own could hide a second steady state."""
        return 2 * self._tolerance * _SAFE_MARGIN * steady.amplification * of_map

    def states(self, steady: FixedPoint) -> SteadyState:
        is_unique = self.is_unique(steady)
        mask = self._xp.where(is_unique, 1.0, math.nan)[:, None]
        averages = (steady.averages[:, ::2] + 1j * steady.averages[:, 1::2]) * self.scales * mask
        named = dict(zip(self._names, averages.T, strict=True))
        columns = (steady.x * mask)[:, :, None]
        return SteadyState(self._closed, self._points, columns, averages=named, is_unique=is_unique)

    def is_unique(self, steady: FixedPoint) -> Array:
        """Whether rounding alone leaves it within the tolerance."""
        return steady.amplification * (_ROUNDINGS * EPSILON) <= self._tolerance

    def difference(self, coarse: Scaled, fine: Scaled, rows: Array, of_maps: Array) -> Array:
        xp, before, after = self._xp, self.of(coarse), self.of(fine)
        found = norms(after.x - before.x)
        if after.averages.size:
            changes = abs(after.averages - before.averages) / xp.maximum(abs(after.averages), 1.0)
            found = xp.fmax(found, changes.max(axis=1))
        # A step's own error can lift a degeneracy, and pick the same state in both runs.
        doubt = self._doubt(after, of_maps)
        return xp.where(self.is_unique(after), xp.maximum(found, doubt), 0.0)
