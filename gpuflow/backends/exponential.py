"""The exponential of a stack of matrices. SciPy's and CuPy's `expm` take one at a time."""

import math
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Rows

_TAYLOR = [1 / math.factorial(k) for k in range(13)]
_TAYLOR_RADIUS = 0.33  # within it, those terms give the exponential to rounding
_MOST_SQUARINGS = 60


def norms(matrices: Array) -> Array:
    """‖A‖_F (batch,) for A (batch, ...), as products: these beat sums over short dimensions."""
    rows = matrices.reshape(len(matrices), 1, -1)
    return (rows.conj() @ rows.swapaxes(1, 2)).real.ravel() ** 0.5


@dataclass
class Scaled:
    """A stack of matrices times exp(log), which can neither overflow nor underflow."""

    matrix: Array
    log: Array

    def __getitem__(self, rows: Rows) -> "Scaled":
        return Scaled(self.matrix[rows], self.log[rows])

    def __setitem__(self, rows: Rows, other: "Scaled") -> None:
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
