"""The window of levels that are nearest to a quasienergy, round the zone."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.dynamics.matrix_free.averages import mean_hamiltonian_in
from gpuflow.dynamics.matrix_free.period_map import MatrixFreePropagation
from gpuflow.dynamics.matrix_free.symmetry import symmetric_after
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.floquet.degeneracy import Degeneracies, aligned_modes
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.floquet.window import WindowSearch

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

    def spectrum(
        self, action: MatrixFreePropagation, tolerance: float, modes: bool
    ) -> tuple[Spectrum, Array] | None:
        """At one point, by a filter; None if the window could not be completed.

        With the modes comes the next level out, the only one that could mix with them unseen. The
        numbers of the window's own levels are returned too.
        """
        hamiltonian, system, backend = action.hamiltonian, action.system, action.points.backend
        assert hamiltonian is not None
        xp, point = backend.xp, hamiltonian.points
        period = point.value(system.period)[0]
        target = point.value(self.to)[0] * period % math.tau
        search = WindowSearch(hamiltonian, target, symmetric_after(system, point, tolerance))
        if (window := search.solve(self.levels + modes, tolerance)) is None:
            return None
        phases = (window.phases + target + math.pi) % math.tau - math.pi
        order = phases.argsort()
        kept = xp.asarray(np.sort(abs(window.phases[order]).argsort()[: self.levels]))
        phases, mixing = xp.asarray(phases[None, order]), xp.full(1, window.mixing_error)
        rows, is_real = window.modes[None, xp.asarray(order)] if modes else None, xp.zeros(1, bool)
        if rows is not None and (classes := Degeneracies.among(phases, mixing, xp)).is_present[0]:
            turn, mean = (
                xp.eye(len(order), dtype=complex)[None],
                mean_hamiltonian_in(hamiltonian, rows),
            )
            rows = aligned_modes(turn, classes, mean, is_real, backend).swapaxes(1, 2) @ rows
        spectrum = Spectrum(
            system,
            action.points,
            None if rows is None else rows.swapaxes(1, 2),
            propagation=action,
            error=xp.full(1, window.error),
            fault=action.fault,
            quasienergy=phases / period,
            is_real=is_real,
            resolution=mixing,
        )
        return spectrum, kept
