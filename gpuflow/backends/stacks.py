"""Small operations on stacks of matrices, (..., n, n), for NumPy and CuPy alike."""

import math
import operator
from collections.abc import Iterable
from functools import reduce

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, MaybeArray

NEARLY_LARGEST = 0.999  # of the largest squared entry, so that rounding does not choose a phase
_TINY_SIZE = 4  # up to here, outer products beat cuBLAS, whose tiles would be nearly empty


def dagger(a: Array) -> Array:
    """A† (..., n, m) for A (..., m, n)."""
    return a.swapaxes(-1, -2).conj()


def hermitian_part(a: Array) -> Array:
    return (a + dagger(a)) / 2


def squared_modulus(a: Array) -> Array:
    """|a|², entry by entry, without a square root."""
    return a.real * a.real + a.imag * a.imag if a.dtype.kind == "c" else a * a


def frobenius(a: Array, xp: ArrayModule) -> Array:
    """‖A‖_F (...) for A (..., m, n)."""
    return xp.sqrt(squared_modulus(a).sum(axis=(-2, -1)))


def matmul(a: Array, b: Array, xp: ArrayModule) -> Array:
    """A B (..., m, n) for A (..., m, k) and B (..., k, n).

    It is one wide product if only A is a stack, and a real A is not made complex.
    """
    if xp is not np and a.ndim + b.ndim > 4 and max(a.shape[-2:] + b.shape[-1:]) <= _TINY_SIZE:
        outer_products = (a[..., k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
        return reduce(operator.add, outer_products)
    if a.ndim == 3 and b.ndim == 2:
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
    if a.dtype.kind == "f" and b.dtype.kind == "c":
        return xp.ascontiguousarray(a @ xp.ascontiguousarray(b).view(float)).view(complex)
    return a @ b


def solved_or_nan(a: Array, b: Array, xp: ArrayModule) -> Array:
    """A⁻¹ B (batch, n, k) for A (batch, n, n). It is not finite where A is singular."""
    try:
        return xp.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        # NumPy fails the whole stack for one matrix: bisect to find it.
        if len(a) == 1:
            return b * math.nan
        halves = slice(len(a) // 2), slice(len(a) // 2, None)
        return xp.concatenate([solved_or_nan(a[half], b[half], xp) for half in halves])


def reorthogonalised(q: Array, xp: ArrayModule) -> Array:
    """Q + Q (1 - Q†Q) / 2 for Q (..., n, k). It squares the departure of Q†Q from 1."""
    return q + matmul(q, xp.eye(q.shape[-1]) - matmul(dagger(q), q, xp), xp) / 2


def with_fixed_phases(vectors: Array, xp: ArrayModule) -> Array:
    """Make each column's largest entry real and positive, in a stack (batch, n, k).

    Of nearly equal entries, the first is taken.
    """
    weights = squared_modulus(vectors)
    largest = (weights >= NEARLY_LARGEST * weights.max(axis=1, keepdims=True)).argmax(axis=1)
    pivots = xp.take_along_axis(vectors, largest[:, None, :], axis=1)
    return vectors * (pivots.conj() / abs(pivots))


def sum_of(arrays: Iterable[Array]) -> Array:
    """Of at least one array."""
    return reduce(operator.add, arrays)


def any_of(mask: Array) -> bool:
    """The same as `mask.any()`, for which CuPy would compile kernels for seconds."""
    return bool(mask.view(np.uint8).max())


def all_of(mask: Array) -> bool:
    return not any_of(~mask)


def in_double(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def falling_roots(eigenvalues: Array, xp: ArrayModule) -> Array:
    """Singular values √w (batch, n), from a Gram matrix's ascending eigenvalues w."""
    return xp.sqrt(xp.maximum(eigenvalues[:, ::-1], 0))


def without_bad_matrices(matrices: Array, xp: ArrayModule) -> tuple[Array, Array | None]:
    """Zero the matrices that hold NaN or Inf, which can hang a solver, and say which they were."""
    finite = xp.isfinite(matrices)
    if all_of(finite):
        return matrices, None
    bad = finite.view(np.uint8).min(axis=(1, 2)) == 0
    return xp.where(bad[:, None, None], 0, matrices), bad


def on_device(arrays: Iterable[Array | None], xp: ArrayModule) -> list[MaybeArray]:
    return [None if x is None else xp.asarray(x) for x in arrays]


def replace_rows(arrays: Iterable[Array | None], rows: Array, new: Iterable[Array | float]) -> None:
    """Set `array[rows]` in each array that is not None."""
    for array, part in zip(arrays, new, strict=True):
        if array is not None:
            array[rows] = part
