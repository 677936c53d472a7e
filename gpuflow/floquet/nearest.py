"""The window of levels that are nearest to a quasienergy, round the zone."""

from typing import NamedTuple

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.floquet.system import System

NO_TARGET = "nearest.to is NaN or Inf"


class Nearest(NamedTuple):
    levels: int
    to: Real

    def offsets(self, quasienergy: Array, system: System, points: Points) -> Array:
        """ε - to (points, levels), in [-ω/2, ω/2)."""
        omega = points.value(system.omega)[:, None]
        return (quasienergy - points.value(self.to)[:, None] + omega / 2) % omega - omega / 2

    def among(self, offsets: Array, xp: ArrayModule) -> Array:
        """The rising numbers (points, count) of the window's levels."""
        return xp.sort(xp.argsort(abs(offsets), axis=1, kind="stable")[:, : self.levels], axis=1)
