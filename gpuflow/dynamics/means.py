"""Integrals over time of operators themselves, which need no states."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import hermitian_part
from gpuflow.dynamics.slices import Slices, cut, sample_fractions
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.drives import Drives
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE

_GAUSS_RULE = np.polynomial.legendre.leggauss(32)
_RADIANS_PER_PIECE = 16


def mean_hamiltonian(system: System, points: Points) -> Array:
    """∫ H(t) dt over the period, (points, n, n). A kick K adds K."""
    xp = points.backend.xp
    total = xp.zeros((len(points), system.size, system.size), complex)
    for segment in system.segments:
        of_drives = drive_integrals(segment, points)
        integrals = dict(zip(segment.drives.functions, of_drives, strict=True))
        integrals[ONE] = points.value(segment.duration)
        for drive, matrix in segment.matrices.items():
            total += integrals[drive][:, None, None] * points.matrix(matrix)
    return hermitian_part(total)


def drive_integrals(segment: Segment, points: Points) -> list[Array]:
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


def drive_peaks(drives: Drives, inputs: Array, slices: Slices, xp: ArrayModule) -> list[Array]:
    """About max |f(t)| over each slice, (slices,) for each drive f."""
    times = slices.start + xp.asarray(sample_fractions(drives))[:, None] * slices.width
    return [abs(f).max(axis=0) for f in drives.values(inputs[:, slices.point], times, xp)]


def mean_peaks(drives: Drives, start: Array, duration: Array, points: Points) -> list[Array]:
    """About the mean of |f(t)| over that time, (points,) for each drive f. It errs upwards."""
    if not len(drives):
        return []
    xp, inputs = points.backend.xp, drives.inputs(points)
    slices, _ = cut(drives, inputs, start, duration, points.backend)
    shares = slices.width / xp.where(duration > 0, duration, 1.0)[slices.point]
    peaks = drive_peaks(drives, inputs, slices, xp)
    return [slices.total(peak * shares, len(points), xp) for peak in peaks]


def mean_size(observable: Observable, start: Array, duration: Array, points: Points) -> Array:
    """About the mean of ‖O(t)‖_F / √n over that time, (points,)."""
    return observable.size(mean_peaks(observable.drives, start, duration, points), points)


def operator_sizes(
    system: System, operators: Sequence[Mapping[str, Observable]], points: Points
) -> dict[str, Array]:
    """The mean of ‖O(t)‖_F / √n over the period (points,), from each segment's named operators."""
    sizes: dict[str, Array] = {}
    for segment, named in zip(system.segments, operators, strict=True):
        start, duration = points.value(segment.start), points.value(segment.duration)
        for name, observable in named.items():
            size = mean_size(observable, start, duration, points) * duration
            sizes[name] = sizes.get(name, 0) + size / points.value(system.period)
    return sizes
