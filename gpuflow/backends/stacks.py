"""Small operations on stacks of matrices, (..., n, n), for NumPy and CuPy alike."""

import math
import operator
from functools import reduce

import numpy as np

from gpuflow.backends.base import Array, ArrayModule

NEARLY_LARGEST = 0.999  # of the largest squared entry, so that rounding does not choose a phase
_TINY_SIZE = 4  # up to here, outer products beat cuBLAS, whose tiles would be nearly empty


def dagger(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def squared_modulus(a: Array) -> Array:
    return a.real * a.real + a.imag * a.imag if a.dtype.kind == "c" else a * a


def frobenius(a: Array, xp: ArrayModule) -> Array:
    return xp.sqrt(squared_modulus(a).sum(axis=(-2, -1)))


def matmul(a: Array, b: Array, xp: ArrayModule) -> Array:
    """a @ b, as one wide product if only `a` is a stack, and without making a real `a` complex."""
    if xp is not np and a.ndim + b.ndim > 4 and max(a.shape[-2:] + b.shape[-1:]) <= _TINY_SIZE:
        return reduce(
            operator.add, (a[..., k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
        )
    if a.ndim == 3 and b.ndim == 2:
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
    if a.dtype.kind == "f" and b.dtype.kind == "c":
        return xp.ascontiguousarray(a @ xp.ascontiguousarray(b).view(float)).view(complex)
    return a @ b


def solved_or_nan(a: Array, b: Array, xp: ArrayModule) -> Array:
    """a⁻¹ b for two stacks. It is not finite where `a` is singular."""
    try:
        return xp.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        # NumPy fails the whole stack for one matrix: bisect to find it.
        if len(a) == 1:
            return b * math.nan
        halves = slice(len(a) // 2), slice(len(a) // 2, None)
        return xp.concatenate([solved_or_nan(a[half], b[half], xp) for half in halves])


def reorthogonalised(q: Array, xp: ArrayModule) -> Array:
    """One Newton step towards the nearest unitary matrix: it squares the departure."""
    return q + q @ (xp.eye(q.shape[-1]) - dagger(q) @ q) / 2


def with_fixed_phases(vectors: Array, xp: ArrayModule) -> Array:
    """Make each column's largest entry real and positive; of nearly equal ones, the first."""
    weights = squared_modulus(vectors)
    largest = (weights >= NEARLY_LARGEST * weights.max(axis=1, keepdims=True)).argmax(axis=1)
    pivots = xp.take_along_axis(vectors, largest[:, None, :], axis=1)
    return vectors * (pivots.conj() / abs(pivots))
