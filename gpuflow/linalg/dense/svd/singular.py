"""Singular values and vectors of a stack, on any back end, by a method that suits its precision.

A Gram matrix A†A loses half of the digits that it is computed with. In double precision that leaves
all of single precision, so it serves single-precision input. For any other it is only a start.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend, Factors
from gpuflow.backends.cpu.backend import lapack_svd
from gpuflow.backends.operations import largest_entries
from gpuflow.backends.stacks import (
    any_of,
    dagger,
    frobenius,
    in_double,
    on_device,
    reorthogonalised,
    replace_rows,
)
from gpuflow.linalg.dense.hermitian import levels, tridiagonal
from gpuflow.linalg.dense.svd import gram_kernels, svd_kernel
from gpuflow.linalg.scaling import rescaled

# A single-precision matrix whose norm is outside these is solved again, scaled.
_LEAST_NORM, _LARGEST_NORM = 2.0**-80, float(np.finfo(np.float32).max)
# The columns of A V / s overlap by about 1e-16 times the square of the condition number.
_ORTHONORMAL, _MENDABLE = 1e4, 1e6
_LEAST_TO_PROJECT, _PROJECTED_SHARE = (
    32,
    4,
)  # for a smaller matrix or a larger share, it saves little
_RESIDUAL = 32 * EPSILON
_LEAST_PROJECTED = 1e-3  # of the largest value; below it the Gram matrix may keep the wrong ones
_SMALL_ROWS = 16  # up to here, the SVD kernel is faster than `eigh` of a Gram matrix


class SingularTriplets(NamedTuple):
    values: Array  # (batch, rank), falling
    u: Array  # (batch, rows, rank); None unless asked for
    vh: Array  # (batch, rank, columns)
    invalid: np.ndarray  # (batch,), on the host: it or its values are not finite; results are NaN
    failed: np.ndarray  # likewise: not converged

    def transposed(self) -> "SingularTriplets":
        """The factors of the transposed matrices."""
        u, vh = (x if x is None else x.swapaxes(1, 2) for x in (self.vh, self.u))
        return self._replace(u=u, vh=vh)


def working_bytes(shape: tuple[int, int], dtype: np.dtype, vectors: bool) -> int:
    """The memory that one matrix takes in a batch."""
    entries = (max(shape) + 8) * min(shape)
    return entries * (16 if dtype.kind == "c" else 8) * (10 if vectors else 4)


def method(
    count: int, shape: tuple[int, int], dtype: np.dtype, rank: int, vectors: bool, backend: Backend
) -> str:
    """How `solve` treats such a batch, for the store's attributes."""
    rows, size = max(shape), min(shape)
    launcher, solver = backend.dense_launcher, backend.library
    if not _goes_by_gram(rows, dtype, vectors, backend):
        if _is_worth_projecting(size, rank, vectors):
            return "SVD in the Gram matrix's leading subspace, or whole where that is not exact"
        is_own = launcher and svd_kernel.is_fastest(count, rows, size, vectors)
        return f"SVD by {'bidiagonal QR in a CUDA kernel' if is_own else solver}"
    if vectors:
        solver = levels.method(count, size, dtype, _largest(size, rank, is_single=True), backend)
    elif launcher and tridiagonal.is_fastest(count, size, 2 * dtype.itemsize, launcher):
        solver = "bisection in a CUDA kernel"
    return f"SVD from a double-precision Gram matrix by {solver}"


def _goes_by_gram(rows: int, dtype: np.dtype, vectors: bool, backend: Backend) -> bool:
    is_small = backend.dense_launcher is not None and rows <= _SMALL_ROWS
    return np.finfo(dtype).dtype == np.float32 and not (vectors and is_small)


def _is_worth_projecting(size: int, rank: int, vectors: bool) -> bool:
    return vectors and size >= _LEAST_TO_PROJECT and rank <= size // _PROJECTED_SHARE


def _largest(size: int, rank: int, is_single: bool) -> levels.Wanted:
    return levels.Wanted(range(size - rank, size), vectors=True, is_single=is_single)


def solve(matrices: Array, backend: Backend, rank: int, vectors: bool) -> SingularTriplets:
    """Factor each A of (batch, rows, columns) as U diag(s) Vh, and keep `rank` components.

    A may have any of the four types, and the results keep it.
    """
    count, rows, columns = matrices.shape
    if rows < columns:
        return solve(matrices.swapaxes(1, 2), backend, rank, vectors).transposed()
    if not _goes_by_gram(rows, matrices.dtype, vectors, backend):
        return _scaled(matrices, backend, rank, vectors, by_gram=False)
    # Looking for bad matrices beforehand would take as long as solving small ones.
    found = _by_gram(matrices, backend, rank, vectors)
    solved = SingularTriplets(*found, np.zeros(count, bool), np.zeros(count, bool))
    norms = backend.to_host(found.values[:, 0])
    if not _LEAST_NORM <= norms.min() <= norms.max() <= _LARGEST_NORM:
        odd = np.flatnonzero(~((norms >= _LEAST_NORM) & (norms <= _LARGEST_NORM)))
        replace_rows(solved, odd, _scaled(matrices[odd], backend, rank, vectors, by_gram=True))
    return solved


def _scaled(
    matrices: Array, backend: Backend, rank: int, vectors: bool, by_gram: bool
) -> SingularTriplets:
    xp, stack = backend.xp, rescaled(matrices, backend.xp)
    way = _projected if _is_worth_projecting(matrices.shape[2], rank, vectors) else _directly
    values, u, vh = (_by_gram if by_gram else way)(stack.matrices, backend, rank, vectors)
    values = stack.restored(values, values.dtype, xp)
    norms = backend.to_host(values[:, 0])
    invalid, failed = backend.to_host(stack.invalid) | np.isinf(norms), np.isnan(norms)
    if len(spoilt := np.flatnonzero(invalid | failed)):
        replace_rows((values, u, vh), spoilt, (math.nan,) * 3)
    return SingularTriplets(values, u, vh, invalid, failed & ~invalid)


def _directly(matrices: Array, backend: Backend, rank: int, vectors: bool) -> Factors:
    doubles, launcher = in_double(matrices), backend.dense_launcher
    if launcher and svd_kernel.is_fastest(
        len(doubles), doubles.shape[1], doubles.shape[2], vectors
    ):
        values, u, vh = svd_kernel.svd(doubles, vectors, launcher, backend.xp)
    else:
        values, u, vh = backend.svd(doubles, vectors)
    if launcher and any_of(failed := backend.xp.isnan(values[:, 0])):
        again = lapack_svd(backend.to_host(doubles[failed]), vectors, backend.cores)
        replace_rows((values, u, vh), failed, on_device(again, backend.xp))
    kept = Factors(values[:, :rank], *((u[:, :, :rank], vh[:, :rank]) if vectors else ()))
    return rounded(kept, matrices.dtype)


def _projected(matrices: Array, backend: Backend, rank: int, vectors: bool) -> Factors:
    """A few components in double precision: those of Q†A, where Q spans A V.

    V are the Gram matrix's leading vectors. Their error is damped by each product with A, and a
    matrix whose residuals show that this was not enough is solved whole.
    """
    xp, size = backend.xp, matrices.shape[2]
    scales = xp.exp2(xp.rint(xp.log2(largest_entries(matrices, xp) + 1e-300)))
    scaled = matrices / scales[:, None, None]
    _, v = levels.solve(backend.gram(scaled), _largest(size, rank, is_single=False), backend)
    q = _directly(xp.nan_to_num(scaled @ v), backend, rank, vectors).u
    values, v, turn = _directly(dagger(scaled) @ q, backend, rank, vectors)
    u = q @ dagger(turn)
    residuals = frobenius((scaled @ v - u * values[:, None, :]).swapaxes(1, 2)[:, :, None], xp)
    is_exact = (residuals.max(axis=1) <= _RESIDUAL * values[:, 0]) & (
        values[:, -1] > _LEAST_PROJECTED * values[:, 0]
    )
    found = Factors(values * scales[:, None], u, dagger(v))
    if len(rows := np.flatnonzero(~backend.to_host(is_exact))):
        replace_rows(found, rows, _directly(matrices[rows], backend, rank, vectors))
    return found


def rounded(found: Factors, dtype: np.dtype) -> Factors:
    vectors = (x if x is None else x.astype(dtype, copy=False) for x in found[1:])
    return Factors(found.values.astype(np.finfo(dtype).dtype, copy=False), *vectors)


def _by_gram(matrices: Array, backend: Backend, rank: int, vectors: bool) -> Factors:
    """The values are NaN for a matrix that is not finite."""
    if not vectors:
        (count, _, size), launcher = matrices.shape, backend.dense_launcher
        if launcher and tridiagonal.is_fastest(count, size, 2 * matrices.itemsize, launcher):
            values = gram_kernels.singular_values(matrices, backend, launcher)
        else:
            values = backend.gram_values(matrices)
        return rounded(Factors(values[:, :rank]), matrices.dtype)
    xp, doubles = backend.xp, in_double(matrices)
    wanted = _largest(doubles.shape[2], rank, is_single=True)
    squares, v = (x[..., ::-1] for x in levels.solve(backend.gram(doubles), wanted, backend))
    values = xp.sqrt(xp.maximum(squares, 0))
    u = doubles @ (v / values[:, None, :])
    found = rounded(Factors(values, u, dagger(v)), matrices.dtype)
    largest, least = backend.to_host(values[:, :: max(1, rank - 1)])[:, [0, -1]].T
    is_lost = largest >= _MENDABLE * least
    if len(rows := np.flatnonzero((largest >= _ORTHONORMAL * least) & ~is_lost)):
        found.u[rows] = reorthogonalised(u[rows], xp)
    if len(rows := np.flatnonzero(is_lost)):
        replace_rows(found, rows, _directly(matrices[rows], backend, rank, vectors))
    return found
