"""Following levels along an axis, by the overlaps of their modes."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE
from gpuflow.floquet.slices import cut
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.floquet.system import Segment, System
from gpuflow.linalg.stacks import dagger, squared_modulus

_GAUSS_RULE = np.polynomial.legendre.leggauss(32)
_RADIANS_PER_PIECE = 16


class Trail(NamedTuple):
    """Where some lines have got to."""

    modes: Array  # (lines, n, n): at each one's last good point, in tracked order
    started: np.ndarray  # (lines,): whether there has been a good point


def track(
    system: System, modes: Array, good: np.ndarray, trail: Trail | None, points: Points
) -> tuple[Array, Array, Trail]:
    """Track the next stretch of some lines. The points are those of `good`, (lines, length).

    Returns for each point the column of `modes` that holds each level, and the squared overlaps.
    """
    backend, xp = points.backend, points.backend.xp
    (lines, length), size = good.shape, modes.shape[1]
    trail = trail or Trail(xp.zeros((lines, size, size), complex), np.zeros(lines, bool))
    numbers = np.arange(good.size).reshape(good.shape)
    latest = np.maximum.accumulate(np.where(good, numbers, -1), axis=1)
    previous = np.concatenate([np.full((lines, 1), -1), latest[:, :-1]], axis=1).ravel()

    references = modes[xp.asarray(np.maximum(previous, 0))]
    first = np.flatnonzero(previous < 0)
    references[xp.asarray(first)] = trail.modes[xp.asarray(first // length)]
    if len(fresh := xp.asarray(first[~trail.started[first // length]])):
        starts = Points(points.grid, points.numbers[fresh], backend)
        references[fresh] = backend.eigh(_mean_hamiltonian(system, starts))[1]
    overlaps = squared_modulus(dagger(references) @ modes)
    del references
    matches = _best_matches(overlaps, backend)

    # A point that is not good is matched like any other, but the chain passes it by.
    links = xp.where(xp.asarray(good.ravel())[:, None], matches, xp.arange(size))
    chain = _running_compositions(links.reshape(lines, length, size), xp)
    before = xp.concatenate(
        [xp.broadcast_to(xp.arange(size), (lines, 1, size)), chain[:, :-1]], axis=1
    )
    before = before.reshape(-1, size)
    order = xp.take_along_axis(matches, before, axis=1)
    overlap = overlaps[xp.arange(good.size)[:, None], before, order]

    moved, ahead = latest[:, -1] >= 0, trail.modes.copy()
    last = xp.asarray(latest[moved, -1])
    ahead[xp.asarray(np.flatnonzero(moved))] = xp.take_along_axis(
        modes[last], order[last][:, None], axis=2
    )
    return order, overlap, Trail(ahead, trail.started | moved)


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
    modes = xp.take_along_axis(spectrum.modes, xp.asarray(ranks)[:, None], axis=2)
    return Trail(modes, np.ones(len(modes), bool))


def _best_matches(overlaps: Array, backend: Backend) -> Array:
    """For each row, its column in the one-to-one match with the largest total."""
    xp, (count, size, _) = backend.xp, overlaps.shape
    matches = overlaps.argmax(axis=2)
    taken = xp.zeros((count, size))
    taken[xp.arange(count)[:, None], matches] = 1
    # Where every row's favourite is a different column, nothing can do better.
    contested = xp.flatnonzero(taken.min(axis=1) == 0)
    if len(contested):
        from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

        weights = np.nan_to_num(backend.to_host(overlaps[contested]))
        solved = [linear_sum_assignment(matrix, maximize=True)[1] for matrix in weights]
        matches[contested] = xp.asarray(np.array(solved))
    return matches


def _running_compositions(permutations: Array, xp: ArrayModule) -> Array:
    """Along the middle dimension, in a logarithmic number of passes."""
    span = 1
    while span < permutations.shape[1]:
        permutations[:, span:] = xp.take_along_axis(
            permutations[:, span:], permutations[:, :-span], axis=2
        )
        span *= 2
    return permutations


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
