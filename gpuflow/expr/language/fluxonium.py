"""The fluxonium, 4 EC n² + EL φ²/2 - EJ cos(φ + 2π flux), diagonalised on an even grid of φ.

The kinetic energy is that of sinc functions (Colbert and Miller, J. Chem. Phys. 96, 1982). The
levels converge faster than exponentially once the grid spans them in both φ and n.
"""

import math

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.transmon import with_rising_signs
from gpuflow.expr.language.values import Value, as_count, as_real, grid_of
from gpuflow.expr.matrices import recipe
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.subsystems import Subsystem

_MOST_LEVELS, _MOST_STATES = 500, 4001
_DECAY = 30  # e-folds of a kept level's amplitude at the edge of the grid
_CHARGES_PAST_TURNING_POINT = 8
_SAMPLED_POINTS = 64


def fluxonium(part: str, EJ: Value, EC: Value, EL: Value, flux: Value, levels: Value) -> Operator:  # noqa: N803
    """The diagonal of "energies", or the "phase" or the "charge" in their basis."""
    count = as_count(levels, "the number of levels", 1, _MOST_LEVELS)
    given = {"EJ": EJ, "EC": EC, "EL": EL, "the flux": flux}
    args = [as_real(value, name) for name, value in given.items()]
    for name, energy in zip(("EC", "EL"), args[1:], strict=False):
        if energy.high <= 0:
            raise WorkflowError(f"{name} must be positive, but is {energy.high:g}")
    grid = grid_of(*args)
    ej, ec, el, _ = sample = [*map(Points(grid, grid.sample(_SAMPLED_POINTS), CPU).value, args)]
    sizes = 2 * _extent(count, ej, ec, el, np)[1] + 1
    fewest = np.fmin.reduce(sizes)
    limits.require_within(fewest, _MOST_STATES, f"this fluxonium needs {fewest:,.0f} basis states,")
    ladder = Subsystem("ladder", count)
    if not grid.axes:
        return Operator.of(_solve(CPU, part, count, *sample)[0]).on([ladder])
    entries = int(sizes.max(where=sizes <= _MOST_STATES, initial=count)) ** 2
    varying, phase = (
        recipe(_solve, (count, count), x, count, *args, peak_entries=entries)
        for x in (part, "phase")
    )
    signs = [] if part == "energies" else [Subsystem("circuit", count, matrix=phase)]
    return Operator.of(varying).on([ladder, *signs])


def _extent(levels: int, ej: Array, ec: Array, el: Array, xp: ArrayModule) -> tuple[Array, Array]:
    """The φ at which every kept level has decayed below rounding, and the steps from 0 to it.

    No level lies more than 2 EJ above its value without the junction, counting from the lowest
    that the potential can be. That bounds the classical turning points in φ and n.
    """
    plasma = xp.sqrt(8 * ec * el)
    energy = plasma * (levels - 0.5) + 2 * abs(ej)
    phase = xp.sqrt(2 * (energy + _DECAY * plasma) / el)
    # In n the levels decay as in the narrowest well, and the junction couples charges 1 apart.
    in_a_well = xp.sqrt(8 * ec * (el + abs(ej)))
    charge = xp.sqrt((energy + _DECAY * in_a_well) / (4 * ec)) + _CHARGES_PAST_TURNING_POINT / 2
    charge = xp.maximum(charge, xp.sqrt(energy / (4 * ec)) + _CHARGES_PAST_TURNING_POINT)
    return phase, xp.ceil(phase * charge / math.pi)


def _solve(
    backend: Backend, part: str, levels: int, ej: Array, ec: Array, el: Array, flux: Array
) -> Array:
    xp = backend.xp
    edge, needed = _extent(levels, ej, ec, el, xp)
    good = (ec > 0) & (el > 0) & (2 * needed < _MOST_STATES)
    steps = max(levels, int(xp.where(good, needed, 0).max()))
    spacing = xp.where(good, edge / steps, math.nan)[:, None]
    phase = spacing * xp.arange(-steps, steps + 1)
    potential = el[:, None] * phase**2 / 2 - ej[:, None] * xp.cos(phase + math.tau * flux[:, None])
    kinetic = (4 * ec[:, None] / spacing**2)[:, :, None] * xp.asarray(
        _charge_squared(2 * steps + 1)
    )
    energies, states = backend.eigh(kinetic + potential[:, :, None] * xp.eye(2 * steps + 1))
    energies, states = energies[:, :levels] - energies[:, :1], states[:, :, :levels]
    if part == "energies":
        return energies[:, :, None] * xp.eye(levels)
    matrix = with_rising_signs(states.swapaxes(1, 2) @ (phase[:, :, None] * states), xp)
    if part == "phase":
        return matrix
    # This is [H, φ] = -8i EC n between two levels.
    return 1j * matrix * (energies[:, :, None] - energies[:, None, :]) / (8 * ec[:, None, None])


def _charge_squared(size: int) -> np.ndarray:
    """-d²/dφ² on a grid of spacing 1."""
    apart = abs(np.arange(size) - np.arange(size)[:, None])
    return np.where(apart == 0, math.pi**2 / 3, 2 * (-1.0) ** apart / np.maximum(apart, 1) ** 2)
