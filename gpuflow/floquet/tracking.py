"""Where tracked Floquet levels start from: the averaged H, or an earlier run."""

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE
from gpuflow.floquet.slices import cut
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.floquet.system import Segment, System
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.stacks import dagger
from gpuflow.linalg.tracking import Trail

_GAUSS_RULE = np.polynomial.legendre.leggauss(32)
_RADIANS_PER_PIECE = 16


def mean_eigenstates(system: System, points: Points, rows: Array) -> Array:
    """Of the period-averaged H at some of the points, lowest first."""
    starts = Points(points.grid, points.numbers[rows], points.backend)
    return points.backend.eigh(_mean_hamiltonian(system, starts))[1]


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


def _mean_hamiltonian(system: System, points: Points) -> Array:
    """T times the period average, in which a kick K counts as K/T."""
    xp = points.backend.xp
    total = xp.zeros((len(points), system.size, system.size), complex)
    for segment in system.segments:
        integrals = dict(
            zip(segment.drives.functions, _drive_integrals(segment, points), strict=True)
        )
        integrals[ONE] = points.value(segment.duration)
        for drive, matrix in segment.matrices.items():
            total += integrals[drive][:, None, None] * points.matrix(matrix)
    return (total + dagger(total)) / 2


def _drive_integrals(segment: Segment, points: Points) -> list[Array]:
    backend, xp, drives = points.backend, points.backend.xp, segment.drives
    start, duration = points.value(segment.start), points.value(segment.duration)
    inputs = drives.inputs(points)
    slices, _ = cut(drives, inputs, start, duration, backend)
    if drives.bandwidth is not None:
        pieces = xp.ceil(points.value(drives.bandwidth) * duration / _RADIANS_PER_PIECE)
        pieces = xp.where(pieces < 2**20, xp.maximum(pieces, 1), 1)
        slices, _ = slices.subdivided(pieces.astype(np.int64), backend)
    nodes, weights = map(xp.asarray, _GAUSS_RULE)
    times = slices.start + (nodes[:, None] + 1) / 2 * slices.width
    values = drives.values(inputs[:, slices.point], times, xp)
    return [slices.total(weights @ f * slices.width / 2, len(points), xp) for f in values]
