"""Where tracked Floquet levels start from: the averaged H, or an earlier run."""

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.expr.points import Points
from gpuflow.floquet.means import mean_hamiltonian
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.floquet.system import System
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import Trail


def mean_eigenstates(system: System, points: Points, rows: Array) -> Array:
    """Of the period-averaged H at some of the points, lowest first."""
    starts = Points(points.grid, points.numbers[rows], points.backend)
    return points.backend.eigh(mean_hamiltonian(system, starts))[1]


def recovered_trail(
    system: System, spectrum: Spectrum, tracked: np.ndarray, tolerance: float, points: Points
) -> Trail | None:
    """From tracked quasienergies at good points; None if they do not identify the modes."""
    to_host, xp = points.backend.to_host, points.backend.xp
    period = to_host(points.value(system.period))[:, None]
    phases, ranks = to_host(spectrum.quasienergy) * period, tracked.argsort(axis=1).argsort(axis=1)
    is_same = abs(np.take_along_axis(phases, ranks, axis=1) - tracked * period) <= 2 * tolerance
    if not (is_same.all() and (np.diff(phases, axis=1) > 4 * tolerance).all()):
        return None
    modes = reordered(spectrum.modes, xp.asarray(ranks), xp)
    return Trail(modes, np.ones(len(modes), bool))
