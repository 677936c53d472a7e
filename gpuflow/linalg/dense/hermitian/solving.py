"""A v = w M v for Hermitian A and positive definite M, checked, on any back end."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.backends.cuda import eigh_kernels
from gpuflow.backends.operations import largest_entries
from gpuflow.backends.stacks import (
    dagger,
    hermitian_part,
    in_double,
    replace_rows,
    with_fixed_phases,
)
from gpuflow.linalg.dense.hermitian import levels
from gpuflow.linalg.dense.hermitian.levels import Wanted
from gpuflow.linalg.dense.structure import DEPARTURES, departure
from gpuflow.linalg.scaling import Rescaled, rescaled

# Errors grow with the metric's condition number, so here half of the digits are left.
WORST_CONDITION = 1e8
NOT_FINITE, NOT_HERMITIAN = "holds NaN or Inf", "is not Hermitian"
TOO_LARGE = "has eigenvalues beyond its type's range"
NOT_CONVERGED = "did not converge"
BAD_METRIC = "has a metric that is not finite, Hermitian and positive definite"
ILL_CONDITIONED = f"has a metric whose condition number is over {WORST_CONDITION:.0e}"
INVALID = (NOT_FINITE, NOT_HERMITIAN, BAD_METRIC, TOO_LARGE)  # then the results are NaN
_LARGEST_IN_ONE_KERNEL = 64


class HermitianEigenpairs(NamedTuple):
    values: Array  # (batch, k), rising
    vectors: Array  # (batch, n, k) with v† M v = 1, or None
    faults: dict[str, np.ndarray]  # on the host, a mask (batch,) for each that occurs
    orthonormal: MaybeArray = None  # with a metric, √M v; they can be compared from point to point
    condition: Array | float = 1.0  # (batch or 1,): the metric's, which multiplies the rounding


def _wanted(dtype: np.dtype, count: int, vectors: bool) -> Wanted:
    return Wanted(range(count), vectors, np.finfo(dtype).dtype == np.float32)


def method(
    batch: int, size: int, dtype: np.dtype, count: int, vectors: bool, backend: Backend
) -> str:
    """How `solve` treats such a batch, for the store's attributes."""
    solver = levels.method(batch, size, dtype, _wanted(dtype, count, vectors), backend)
    if _takes_one_kernel(size, dtype, count, vectors, backend):
        solver = backend.eigensolver(size)
    return f"Hermitian eigenproblems by {solver}"


def _takes_one_kernel(
    size: int, dtype: np.dtype, count: int, vectors: bool, backend: Backend
) -> bool:
    launcher, entry_bytes = backend.dense_launcher, 16 if dtype.kind == "c" else 8
    is_small = launcher is not None and eigh_kernels.can_take(size, entry_bytes, launcher)
    return is_small and vectors and count == size <= _LARGEST_IN_ONE_KERNEL


def solve(
    matrices: Array, metrics: Array | None, count: int, vectors: bool, backend: Backend
) -> HermitianEigenpairs:
    """The lowest so many levels of A (batch, n, n), of any of the four types, which they keep.

    The metrics are (batch, n, n) or (1, n, n), of the same type; or None.
    """
    size, dtype = matrices.shape[1], matrices.dtype
    if metrics is not None or not _takes_one_kernel(size, dtype, count, vectors, backend):
        return _in_steps(matrices, metrics, count, vectors, backend)
    assert backend.dense_launcher is not None
    allowed = DEPARTURES[matrices.real.dtype.name]
    *found, is_odd = eigh_kernels.checked_eigh(
        matrices, allowed, backend.dense_launcher, backend.xp
    )
    faults = {}
    if is_odd.any():
        again = _in_steps(matrices[odd := np.flatnonzero(is_odd)], None, count, vectors, backend)
        replace_rows(found, odd, again[:2])
        for fault, mask in again.faults.items():
            faults[fault] = np.isin(np.arange(len(is_odd)), odd[mask])
    return HermitianEigenpairs(found[0], found[1], faults)


def _made_hermitian(stack: Rescaled, backend: Backend) -> tuple[Array, Array]:
    """In double precision, and where the matrix is too far from it. There it is the identity."""
    xp = backend.xp
    distance, allowed = departure(stack.matrices, "hermitian", xp)
    is_far, doubles = ~stack.invalid & ~(distance <= allowed), in_double(stack.matrices)
    is_bad = (stack.invalid | is_far)[:, None, None]
    return xp.where(is_bad, xp.eye(doubles.shape[1]), hermitian_part(doubles)), is_far


def _inverse_roots(metrics: Array, backend: Backend) -> tuple[Array, Array, Array, Array]:
    """X and p with M^(-1/2) = X / √2^p, where M is no metric, and its condition number.

    A Cholesky factor would not show that number.
    """
    xp, stack = backend.xp, rescaled(metrics, backend.xp)
    doubles, is_far = _made_hermitian(stack, backend)
    weights, axes = backend.eigh(doubles)
    is_bad = stack.invalid | is_far | ~(weights[:, 0] > 0)
    weights = xp.where(is_bad[:, None], 1, weights)
    power = xp.frexp(weights[:, -1])[1]
    roots = axes / xp.sqrt(xp.ldexp(weights, -power[:, None]))[:, None, :] @ dagger(axes)
    power = power + (0 if stack.power is None else stack.power)
    return roots, power, is_bad, weights[:, -1] / weights[:, 0]


def _in_steps(
    matrices: Array, metrics: Array | None, count: int, vectors: bool, backend: Backend
) -> HermitianEigenpairs:
    xp, dtype, stack = backend.xp, matrices.dtype, rescaled(matrices, backend.xp)
    doubles, is_far = _made_hermitian(stack, backend)
    faults, orthonormal = {NOT_FINITE: stack.invalid, NOT_HERMITIAN: is_far}, None
    condition: Array | float = 1.0
    if metrics is not None:
        roots, power, is_bad, condition = _inverse_roots(metrics, backend)
        of_metric = {BAD_METRIC: is_bad, ILL_CONDITIONED: condition > WORST_CONDITION}
        faults |= {fault: xp.broadcast_to(x, is_far.shape) for fault, x in of_metric.items()}
        doubles = roots @ doubles @ roots
        doubles = hermitian_part(doubles)
        stack = stack._replace(power=(0 if stack.power is None else stack.power) - power)
    values, found = levels.solve(doubles, _wanted(dtype, count, vectors), backend)
    faults[NOT_CONVERGED] = xp.isnan(values[:, 0])
    values = stack.restored(values, np.finfo(dtype).dtype, xp)
    faults[TOO_LARGE] = ~xp.isfinite(largest_entries(values, xp)) & ~faults[NOT_CONVERGED]
    if vectors and metrics is not None:
        orthonormal, found = found, with_fixed_phases(roots @ found, xp)
        found = (found * xp.exp2(-power / 2)[:, None, None]).astype(dtype, copy=False)
    elif vectors:
        found = with_fixed_phases(found, xp).astype(dtype, copy=False)
    masks = backend.to_host(xp.stack(list(faults.values())))
    occurring = {fault: mask for fault, mask in zip(faults, masks, strict=True) if mask.any()}
    for fault in occurring.keys() & INVALID:
        replace_rows((values, found), np.flatnonzero(occurring[fault]), (math.nan,) * 2)
    return HermitianEigenpairs(values, found, occurring, orthonormal, condition)
