"""Ladders of levels that were cut off, and whether a state has climbed to the cut."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator, kron, on_sites
from gpuflow.expr.sectors import restricted
from gpuflow.expr.subsystems import Raising, Subsystem, of_kind
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.symmetries import Charge

_FEWEST_LEVELS = 8  # a shorter ladder is taken for a model with so few levels
MOST_POPULATION = 1e-3
_ROUNDING = 1e-9
AT_THE_CUT = (
    f"the last level of an oscillator or a circuit holds over {MOST_POPULATION:g}; give it more "
    "levels, let converge: {up_to: ...} raise them, or say converge: false if it is finite on "
    "purpose"
)


class LastLevel(NamedTuple):
    projector: Observable
    most_population: float


def last_levels(
    system: System, symmetries: Sequence[tuple[FixedMatrix, complex]], raising: Raising | None
) -> list[LastLevel]:
    """That of each ladder that is long or is being raised, unless the sector ends it anyway.

    A higher level that is in resonance moves a result in proportion to the amplitude that reaches
    it. So while a ladder is raised, the amplitude is held to `within`, and not the population.
    """
    size, ladders = system.users_size, of_kind("ladder", system.subsystems)
    allowed = {x: MOST_POPULATION for x in ladders if x.size >= _FEWEST_LEVELS}
    if raising is not None:
        raised = (x for x in ladders if x.size not in raising.kept_sizes)
        allowed |= dict.fromkeys(raised, min(MOST_POPULATION, raising.within**2))
    watched = list(allowed)
    for matrix, value in symmetries if watched else ():
        ended = _ended_by(matrix, value, ladders)
        watched = [x for x in watched if x not in ended]
    projectors = (Observable(restricted(_projector(x, size), system.embedding)) for x in watched)
    return list(map(LastLevel, projectors, map(allowed.__getitem__, watched)))


def _projector(ladder: Subsystem, size: int) -> Operator:
    last = Operator.of(sparse.diags_array(np.eye(1, ladder.size, ladder.size - 1)[0]))
    site, sites = (round(math.log(x, ladder.size)) for x in (ladder.before, size))
    if (ladder.size**site, ladder.size**sites) == (ladder.before, size):
        return on_sites([last], site, sites)
    after = size // (ladder.before * ladder.size)
    return kron(Operator.identity(ladder.before), last, Operator.identity(after))


def _ended_by(matrix: FixedMatrix, value: complex, ladders: list[Subsystem]) -> list[Subsystem]:
    """Those in which one more level would alone hold more of a conserved number than there is."""
    if (charge := Charge.of(matrix, value)) is not None:
        # Each site is then a term of its own, and the whole diagonal may be too long to write.
        table, levels = charge.table, charge.table.shape[1]
        ends = np.array([table.min(axis=1).sum(), table.max(axis=1).sum()])
        steps = [
            np.diff(table[round(math.log(x.before, levels))]) if x.size == levels else np.zeros(1)
            for x in ladders
        ]
    elif matrix.is_diagonal and not np.iscomplexobj(diagonal := matrix.diagonal()):
        ends = np.array([diagonal.min(), diagonal.max()]) - value.real
        steps = [np.diff(diagonal.reshape(x.before, x.size, -1), axis=1) for x in ladders]
    else:
        return []
    scale = _ROUNDING * abs(ends).max()
    if any(x.size and np.ptp(x) > scale for x in steps):  # such as a parity
        return []
    slopes = np.array([x.mean() if x.size else 0.0 for x in steps])
    for sign, room in ((1, -ends[0]), (-1, ends[1])):
        # A ladder that counts the other way could make up for any level.
        if (sign * slopes >= -scale).all():
            pairs = zip(ladders, sign * slopes, strict=True)
            return [x for x, slope in pairs if slope * x.size > room + scale]
    return []
