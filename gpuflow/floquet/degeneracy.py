"""Levels whose eigenphases cannot be told apart, and the choice of modes among them."""

import math
from typing import NamedTuple

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, frobenius, squared_modulus
from gpuflow.dynamics.propagation import Propagation
from gpuflow.linalg.mixing import mixing_angles
from gpuflow.linalg.ordering import order_with_ties, reordered

# Where the averaged H is degenerate too, this keeps the modes as they were found.
_TIE_BREAK = 1e-12
_EQUAL_WITHIN = 0.05  # of the width of a class
_MARGIN = 4  # for two errors that happen to be alike


class Degeneracies(NamedTuple):
    """Classes of neighbouring levels, round the zone. No class is wider than twice the error."""

    classes: Array  # (points, n): the number of each level's class
    position: Array  # (points, n): where the level lies within that width, from 0 to 1
    is_present: Array  # (points,): some class has several levels

    @classmethod
    def among(cls, phases: Array, error: Array, xp: ArrayModule) -> "Degeneracies":
        """Group ascending phases (points, n) within 2 `error` (points,), unless that is over 2."""
        width = xp.where(error < 1, 2 * error, math.nan)[:, None]
        starts_chain = ~(xp.diff(phases, axis=1, prepend=phases[:, -1:] - math.tau) <= width)
        chains = _numbered(starts_chain, xp)
        first_phases = xp.zeros(phases.shape)
        point, level = xp.nonzero(starts_chain)
        first_phases[point, chains[point, level]] = phases[point, level]
        # Neighbours that are each close can form a chain whose ends are well apart.
        widths = (phases - xp.take_along_axis(first_phases, chains, axis=1)) % math.tau / width
        pieces = xp.floor(widths)
        starts_class = starts_chain | (pieces != xp.roll(pieces, 1, axis=1))
        is_present = starts_class.sum(axis=1) < phases.shape[1]
        return cls(_numbered(starts_class, xp), widths - pieces, is_present)


def distinct_gaps(phases: Array, resolution: Array, xp: ArrayModule) -> Array:
    """The distances (points, n, n) between eigenphases. They are infinite within a class."""
    classes = Degeneracies.among(phases, resolution, xp).classes
    gaps = abs((phases[:, :, None] - phases[:, None] + math.pi) % math.tau - math.pi)
    return xp.where(classes[:, :, None] == classes[:, None], math.inf, gaps)


def angles_against(
    rough: Propagation, modes: Array, phases: Array, gaps: Array, error: Array, xp: ArrayModule
) -> Array:
    """By how much (points, n, n) each pair of modes can be mixed, going by a coarser U(T).

    Only the entry of the error between two modes mixes them, and only the difference of its
    diagonal moves their gap. A symmetry, or a wide distance in energy, keeps both far below its
    norm. The rough U has the larger error, so its entries in these modes bound them.
    """
    entries = dagger(modes) @ rough.matrix @ modes * xp.exp(1j * phases)[:, None]
    # What the two have in common is rounding, which is spread over all the entries.
    shifts, shared = entries.diagonal(0, 1, 2), rough.error[:, None, None] / modes.shape[1] ** 0.5
    error, entries = error[:, None, None], abs(entries)
    coupling = _MARGIN * xp.maximum(entries, entries.swapaxes(1, 2)) + shared
    moved = _MARGIN * abs(shifts[:, :, None] - shifts[:, None]) + shared
    least_gaps = xp.maximum(gaps - xp.fmin(moved, 2 * error), 0.0)
    return mixing_angles(least_gaps, xp.fmin(coupling, error), xp)


def _numbered(starts: Array, xp: ArrayModule) -> Array:
    """A number for each run of levels, where the last run may go on at the first level."""
    return xp.cumsum(starts, axis=1) % xp.maximum(starts.sum(axis=1, keepdims=True), 1)


def aligned_modes(
    modes: Array, degeneracies: Degeneracies, hamiltonian: Array, is_real: Array, backend: Backend
) -> Array:
    """The modes (points, n, n), turned within each class so that they diagonalise `hamiltonian`.

    Modes with equal eigenphases go by rising energy. Where `is_real`, real modes stay real.
    """
    xp, (classes, position, _) = backend.xp, degeneracies
    size = modes.shape[-1]
    one = xp.eye(size)
    hamiltonian = hamiltonian - hamiltonian.trace(0, 1, 2)[:, None, None] * (one / size)
    hamiltonian /= frobenius(hamiltonian, xp)[:, None, None] + 1e-300
    blocks = (dagger(modes) @ hamiltonian @ modes) * (classes[:, :, None] == classes[:, None, :])
    blocks = xp.where(is_real[:, None, None], blocks.real, blocks)
    # The energies lie in [-1, 1], so these offsets let one eigenproblem serve all the classes.
    offsets = 3.0 * classes + _TIE_BREAK * xp.arange(size)
    energies, turn = backend.eigh(blocks + offsets[:, :, None] * one)
    sorted_classes = xp.sort(classes, axis=1)
    turn *= classes[:, :, None] == sorted_classes[:, None, :]
    new_position = (position[:, None, :] @ squared_modulus(turn))[:, 0]
    columns = order_with_ties(2 * sorted_classes + new_position, energies, _EQUAL_WITHIN, xp)
    levels = xp.argsort(2 * classes + position, axis=1, kind="stable")
    return reordered(modes @ turn, reordered(columns, xp.argsort(levels, axis=1), xp), xp)
