"""The state that a Lindblad equation's one-period map leaves unchanged, and averages in it.

An average is one more row of the linear system, y' = tr(O(t) ρ)/T, so the same steps integrate it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import solved_or_nan
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.floquet.linear.lindblad import trace_weights
from gpuflow.floquet.linear.steps import Scaled, norms
from gpuflow.floquet.stepping.step_control import EPSILON

_ROUNDINGS = 4  # in the map
_SAFE_MARGIN = 10  # by which the distance of the next multiplier from 1 must exceed the map's error


class Steady(NamedTuple):
    x: Array  # (points, n²), as `lindblad` holds a density matrix
    averages: Array  # (points, 2 averages): real and imaginary parts, in units of `scales`
    amplification: Array  # of the map's error: about 1 over that distance


class SteadyStates:
    """At a batch of points."""

    def __init__(
        self,
        levels: int,
        averaged: Sequence[Operator],
        sizes: Sequence[Array],
        period: Array,
        tolerance: float,
        points: Points,
    ) -> None:
        xp = self._xp = points.backend.xp
        self._size, self._tolerance = levels * levels, tolerance
        self._trace = xp.eye(levels).ravel()
        self._state = self._trace / levels
        self.scales = xp.zeros((len(points), len(averaged)))
        self.rows: dict[Real, Array] = {}  # to go below each drive's matrix
        shape = (len(points), 2 * len(averaged), self._size)
        for k, operator in enumerate(averaged):
            weights = {
                drive: trace_weights(points.matrix(matrix)) + xp.zeros((len(points), 1))
                for drive, matrix in operator.by_drive().terms.items()
            }
            self.scales[:, k] = sizes[k] + 1e-300
            for drive, w in weights.items():
                rows: Array = self.rows.setdefault(drive, xp.zeros(shape))
                w = w / self.scales[:, k, None] / period[:, None]
                rows[:, 2 * k], rows[:, 2 * k + 1] = w.real, w.imag

    def of(self, maps: Scaled) -> Steady:
        xp, size = self._xp, self._size
        whole = maps.unscaled(xp)
        # The map keeps the trace, so 1 - M is singular. This term mends that, and sets tr ρ = 1.
        system = xp.eye(size) + xp.outer(self._state, self._trace) - whole[:, :size, :size]
        inverse = solved_or_nan(system, 0 * system + xp.eye(size), xp)
        x = inverse @ self._state
        return Steady(x, (whole[:, size:, :size] @ x[:, :, None])[:, :, 0], norms(inverse))

    def is_unique(self, steady: Steady) -> Array:
        """Whether rounding alone leaves it within the tolerance."""
        return steady.amplification * (_ROUNDINGS * EPSILON) <= self._tolerance

    def difference(self, coarse: Scaled, fine: Scaled, rows: Array, of_maps: Array) -> Array:
        xp, before, after = self._xp, self.of(coarse), self.of(fine)
        found = norms(after.x - before.x)
        if after.averages.size:
            changes = abs(after.averages - before.averages) / xp.maximum(abs(after.averages), 1.0)
            found = xp.fmax(found, changes.max(axis=1))
        # A step's own error can lift a degeneracy, and pick the same state in both runs.
        doubt = 2 * self._tolerance * _SAFE_MARGIN * after.amplification * of_maps
        return xp.where(self.is_unique(after), xp.maximum(found, doubt), 0.0)
