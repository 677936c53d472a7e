"""One step of x' = A(t) x as a matrix, for a batch of steps. A may be any square matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import solved_or_nan

# From a fraction of the step to A there, times the step's length.
Samples = Callable[[float], Array]

ORDER = 6
RADAU_STAGES = 4
_GAUSS_OFFSET = math.sqrt(15) / 10
_TAYLOR = [1 / math.factorial(k) for k in range(13)]
_TAYLOR_RADIUS = 0.33  # within it, those terms give the exponential to rounding
_MOST_SQUARINGS = 60


def _radau_tableau() -> tuple[np.ndarray, np.ndarray]:
    """Collocation at the zeros of P_s - P_(s-1), the last of which is the step's end."""
    nodes = (np.polynomial.legendre.legroots([0] * (RADAU_STAGES - 1) + [-1, 1]).real + 1) / 2
    powers = np.arange(RADAU_STAGES)
    integrals = nodes[:, None] ** (powers + 1) / (powers + 1)
    return nodes, integrals @ np.linalg.inv(nodes[:, None] ** powers)


_RADAU_NODES, _RADAU_WEIGHTS = _radau_tableau()


def norms(matrices: Array) -> Array:
    """‖A‖_F (batch,) for A (batch, ...), as products: these beat sums over short dimensions."""
    rows = matrices.reshape(len(matrices), 1, -1)
    return (rows.conj() @ rows.swapaxes(1, 2)).real.ravel() ** 0.5


@dataclass
class Scaled:
    """A stack of matrices times exp(log), which can neither overflow nor underflow."""

    matrix: Array
    log: Array

    def __getitem__(self, rows: Array) -> "Scaled":
        return Scaled(self.matrix[rows], self.log[rows])

    def __setitem__(self, rows: Array, other: "Scaled") -> None:
        self.matrix[rows], self.log[rows] = other.matrix, other.log

    def __matmul__(self, other: "Scaled") -> "Scaled":
        product = self.matrix @ other.matrix
        size = norms(product) + 1e-300
        return Scaled(product / size[:, None, None], self.log + other.log + np.log(size))

    def unscaled(self, xp: ArrayModule) -> Array:
        return self.matrix * xp.exp(self.log)[:, None, None]

    @classmethod
    def identity(cls, count: int, size: int, dtype: np.dtype, xp: ArrayModule) -> "Scaled":
        return cls(xp.zeros((count, 1, 1), dtype) + xp.eye(size), xp.zeros(count))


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


def exponential(a: Array, xp: ArrayModule) -> Scaled:
    """exp(A) for A (batch, n, n), by scaling and squaring."""
    one = xp.eye(a.shape[1])
    mean = a.reshape(len(a), -1) @ (one.ravel() / len(one)).astype(a.dtype)
    a = a - mean[:, None, None] * one
    wanted = xp.ceil(xp.log2(xp.maximum(norms(a) / _TAYLOR_RADIUS, 1.0)))
    squarings = xp.where(wanted <= _MOST_SQUARINGS, wanted, 0)
    a *= xp.where(wanted <= _MOST_SQUARINGS, xp.exp2(-squarings), math.nan)[:, None, None]
    square = a @ a
    cube = square @ a
    total = _TAYLOR[12] * cube
    for k in (9, 6, 3, 0):
        total += _TAYLOR[k] * one + _TAYLOR[k + 1] * a + _TAYLOR[k + 2] * square
        total = total @ cube if k else total
    result, fewest = Scaled(total, xp.zeros(len(a))), int(squarings.min())
    for done in range(int(squarings.max())):
        rows = slice(None) if done < fewest else xp.flatnonzero(squarings > done)
        part = result[rows]
        result[rows] = part @ part
    if a.dtype.kind == "c":
        result.matrix *= xp.exp(1j * mean.imag)[:, None, None]
    return Scaled(result.matrix, result.log + mean.real)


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
