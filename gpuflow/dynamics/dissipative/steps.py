"""One step of x' = A(t) x as a matrix, for a batch of steps. A may be any square matrix."""

import math
from collections.abc import Callable

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.exponential import Scaled, exponential
from gpuflow.backends.stacks import solved_or_nan

# From a fraction of the step to A there, times the step's length.
Samples = Callable[[float], Array]

ORDER = 6
RADAU_STAGES = 4
_GAUSS_OFFSET = math.sqrt(15) / 10


def _radau_tableau() -> tuple[np.ndarray, np.ndarray]:
    """Collocation at the zeros of P_s - P_(s-1), the last of which is the step's end."""
    nodes = (np.polynomial.legendre.legroots([0] * (RADAU_STAGES - 1) + [-1, 1]).real + 1) / 2
    powers = np.arange(RADAU_STAGES)
    integrals = nodes[:, None] ** (powers + 1) / (powers + 1)
    return nodes, integrals @ np.linalg.inv(nodes[:, None] ** powers)


_RADAU_NODES, _RADAU_WEIGHTS = _radau_tableau()


def magnus(samples: Samples, xp: ArrayModule) -> Scaled:
    """exp(Ω) (steps, n, n), with the sixth-order Ω of Blanes, Casas and Ros, BIT 40, 434 (2000).

    It is exact for a constant A, and keeps whatever A conserves: norm, trace or symplectic form.
    """
    before, middle, after = (samples(0.5 + side * _GAUSS_OFFSET) for side in (-1, 0, 1))
    slope = (after - before) * (math.sqrt(15) / 3)
    bend = (after + before - 2 * middle) * (10 / 3)
    first = _commutator(middle, slope)
    second = _commutator(middle, 2 * bend + first) / -60
    third = _commutator(first - 20 * middle - bend, slope + second) / 240
    return exponential(middle + bend / 12 + third, xp)


def _commutator(a: Array, b: Array) -> Array:
    return a @ b - b @ a


def radau(samples: Samples, shift: Array, xp: ArrayModule) -> Scaled:
    """Solve X_i = 1 + Σ_j a_ij (A_j - shift) X_j, and return exp(shift) X_last (steps, n, n).

    This is the seventh-order Radau IIA method. It is implicit, and needs no steps for modes that
    are damped within one.
    """
    stages = xp.stack([samples(float(node)) for node in _RADAU_NODES], axis=2)
    count, size = stages.shape[:2]
    one, whole = xp.eye(size), RADAU_STAGES * size
    stages -= shift[:, None, None, None] * one[:, None, :]
    coupling = xp.asarray(_RADAU_WEIGHTS)[:, None, :, None] * stages[:, None]
    system = xp.eye(whole) - coupling.reshape(count, whole, whole)
    starts = xp.zeros((count, 1, 1), system.dtype) + xp.tile(one, (RADAU_STAGES, 1))
    return Scaled(solved_or_nan(system, starts, xp)[:, -size:].copy(), shift)
