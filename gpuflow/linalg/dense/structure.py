"""How far matrices are from being Hermitian or unitary."""

import math
from typing import Literal

from gpuflow.backends.base import EPSILON, Array, ArrayModule
from gpuflow.backends.stacks import dagger, frobenius, in_double

Structure = Literal["general", "hermitian", "unitary"]
# By the real type's name: how far a matrix may be from its structure, relative to its norm.
DEPARTURES = {"float32": 2e-5, "float64": 1e-10}


def departure(matrices: Array, structure: Structure, xp: ArrayModule) -> tuple[Array, float]:
    """‖A - A†‖ / ‖A‖ or ‖A†A - 1‖ / √n (batch,), for A (batch, n, n); and how large it may be."""
    allowed, size = DEPARTURES[matrices.real.dtype.name], matrices.shape[1]
    matrices = in_double(matrices)
    if structure == "hermitian":
        norm = xp.maximum(frobenius(matrices, xp), 1e-300)
        return frobenius(matrices - dagger(matrices), xp) / norm, allowed
    return frobenius(dagger(matrices) @ matrices - xp.eye(size), xp) / math.sqrt(size), allowed


def rounding_of(size: int) -> float:
    """How far the solvers' rounding moves a Hermitian or unitary matrix, relative to its norm."""
    return 4 * math.sqrt(size + 4) * EPSILON
