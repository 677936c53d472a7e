"""The matrices that an evolution needs: that of a period, and those between its stored times."""

import math
from dataclasses import replace

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.dynamics.methods import matrix_map
from gpuflow.dynamics.period_map import MAP, NodeValues, PeriodMap
from gpuflow.dynamics.pieces import Pieces
from gpuflow.dynamics.propagation import Estimate, Propagation, error_growth
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.survey import Fault
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points

_PIECES = "<pieces>"
_OF_PERIODS, _OF_PIECES = 0.7, 0.2  # their shares of the tolerance
_LEAST_TOLERANCE = 1e-14  # of a map; rounding allows no less
_WATCHING_TOLERANCE = 1e-3  # of pieces that lead to no stored time


class EvolutionMap(PeriodMap):
    """Any matrix map, made so accurate that a state meets the tolerance all through a schedule."""

    def __init__(
        self, system: System, tolerance: float, backend: Backend, schedule: Schedule
    ) -> None:
        growth, periods = error_growth(system), max(int(schedule.periods[-1]), 1)
        per_period = max(_OF_PERIODS * tolerance / growth / periods, _LEAST_TOLERANCE)
        super().__init__(system, per_period, backend)
        self._times, self._whole = schedule.times, matrix_map(system, per_period, backend)
        of_pieces = _OF_PIECES * tolerance if schedule.stores_inside else _WATCHING_TOLERANCE
        self._of_pieces = of_pieces / growth
        if self._times > 1:
            self._pieces = Pieces(system, schedule.fractions)
            self._inner = matrix_map(self._pieces.system, self._piece_tolerance(1.0), backend)
        self.methods.add("powers of the one-period map")

    def _piece_tolerance(self, share: Array | float) -> float:
        return max(float(share) * self._of_pieces / (self._times - 1), _LEAST_TOLERANCE)

    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        found = _given_up(self._whole.at(points, tolerance))
        self.methods |= self._whole.methods
        if self._times > 1:
            share = 1.0 if tolerance is None else tolerance / self.tolerance
            inner = _given_up(self._inner.at(self._pieces.of(points), self._piece_tolerance(share)))
            matrices = inner.matrix.reshape(len(points), -1, *inner.matrix.shape[1:])
            found.pieces = Estimate(matrices, inner.error.reshape(len(points), -1).sum(axis=1))
            self.methods |= self._inner.methods
        return found

    @property
    def entries(self) -> int:
        return super().entries * self._times

    def node_values(self, propagation: Propagation, tolerance: float) -> dict[str, NodeValues]:
        found = super().node_values(propagation, tolerance)
        if (pieces := propagation.pieces) is not None:
            allowed = np.full(len(pieces.error), self._of_pieces / (self._times - 1) ** 0.5)
            error = self.backend.to_host(pieces.error)
            found[_PIECES] = NodeValues(pieces.values, error, allowed, found[MAP].sensitivity)
        return found

    def interpolated(
        self, points: Points, arrays: dict[str, Estimate], is_symmetric: Array
    ) -> Propagation:
        found = super().interpolated(points, arrays, is_symmetric)
        if _PIECES in arrays:
            # The error is that of all the pieces as one vector, and here their sum counts.
            matrices, error = arrays[_PIECES]
            found.pieces = Estimate(matrices, error * (self._times - 1) ** 0.5)
        return found


def _given_up(found: Propagation) -> Propagation:
    """With its plain matrix, no paths, and an infinite error at each fault."""
    error = found.points.backend.xp.where(found.fault == Fault.NONE.value, found.error, math.inf)
    return replace(found.unframed(), error=error, paths=())
