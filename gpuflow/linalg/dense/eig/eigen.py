"""Eigenproblems of general or unitary matrices, in order and checked, on any back end."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Eigensystem, MaybeArray
from gpuflow.backends.operations import largest_entries
from gpuflow.backends.stacks import (
    any_of,
    dagger,
    in_double,
    reorthogonalised,
    replace_rows,
    with_fixed_phases,
)
from gpuflow.linalg.dense.eig import eig_kernel, routes
from gpuflow.linalg.dense.eig.eig_kernel import EigRequest
from gpuflow.linalg.dense.eig.perturbation import Accuracy, eigenvalue_errors
from gpuflow.linalg.dense.eig.unitary import eig_unitary
from gpuflow.linalg.dense.structure import Structure, departure, rounding_of
from gpuflow.linalg.ordering import order_with_ties, reordered
from gpuflow.linalg.scaling import Rescaled, rescaled

# By the real type's name: real parts this close, relative to the largest eigenvalue, are equal.
_TIES = {"float32": 1e-6, "float64": 1e-13}
# Residuals, in roundings of the largest entry for each row of the matrix.
_SUSPECT, _WRONG = 8, 64


class Eigenpairs(NamedTuple):
    values: Array  # (batch, n), by real part and then by imaginary part
    left: MaybeArray  # None unless asked for
    right: MaybeArray
    invalid: Array  # (batch,): not finite, or without the structure; the results are NaN
    failed: Array  # (batch,): not converged
    errors: MaybeArray  # (batch, n): of the values, relative to the matrix's norm


def result_types(dtype: np.dtype, structure: Structure) -> tuple[np.dtype, np.dtype]:
    """The types of the values and of the vectors."""
    if structure == "hermitian":
        return np.finfo(dtype).dtype, dtype
    return (np.result_type(dtype, np.complex64),) * 2


def working_bytes(size: int, structure: Structure, sides: int) -> int:
    """The memory that one matrix takes in a batch, with vectors on so many sides."""
    return 16 * size * (size + 4) * (4 + 3 * sides if structure == "general" else 12)


def method(count: int, size: int, structure: Structure, left: bool, backend: Backend) -> str:
    """How `solve` treats such a batch, for the store's attributes."""
    if structure == "general":
        return f"general eigenproblems by {routes.solver_for(count, size, left, backend)}"
    return f"Hermitian eigenproblems by {backend.eigensolver(size)}"


def compile_ahead(size: int, vectors: bool, backend: Backend) -> None:
    """The kernels for real matrices with an uncertainty, and for the coarser ones beside them."""
    if (launcher := backend.dense_launcher) is not None and size <= eig_kernel.LARGEST:
        jobs = EigRequest(False, vectors, conditions=True, balances=False), EigRequest(False, False)
        launcher.compile_ahead(eig_kernel.kernel_for(size, False, job) for job in jobs)


def solve(
    matrices: Array,
    backend: Backend,
    structure: Structure,
    left: bool,
    right: bool,
    accuracy: Accuracy | None = None,
) -> Eigenpairs:
    """Solve A v = w v and u† A = w u† for A (batch, n, n) of any of the four types.

    The values are (batch, n) and the vectors (batch, n, n), in columns. They keep its precision.
    With an `accuracy`, the values' errors are estimated too.
    """
    xp, stack = backend.xp, rescaled(matrices, backend.xp)
    if structure == "general":
        is_exact = accuracy is None or accuracy.uncertainty is None
        job = EigRequest(left, right, conditions=accuracy is not None, balances=is_exact)
        invalid, (found, failed) = stack.invalid, _general(stack, job, backend)
        errors = accuracy and eigenvalue_errors(stack.matrices, found, accuracy, backend)
    else:
        distance, allowed = departure(stack.matrices, structure, xp)
        invalid = stack.invalid | ~(distance <= allowed)
        found, failed, errors = _unitary(stack.matrices, invalid, backend, left or right)
    within = _TIES[matrices.real.dtype.name] * largest_entries(found.values, xp)[:, None]
    order = order_with_ties(found.values.real, found.values.imag, within, xp)
    sides = (found.left, found.right) if structure == "general" else (found.right,) * 2
    values = reordered(found.values, order, xp)
    vectors = [
        reordered(x, order, xp) if on else None for x, on in zip(sides, (left, right), strict=True)
    ]
    value_type, vector_type = result_types(matrices.dtype, structure)
    values = stack.restored(values, value_type, xp)
    vectors = [None if x is None else x.astype(vector_type, copy=False) for x in vectors]
    invalid |= ~failed & ~xp.isfinite(largest_entries(values, xp))  # too large for the type
    rounding = float(np.finfo(value_type).eps)
    errors = None if accuracy is None or errors is None else reordered(errors, order, xp) + rounding
    if any_of(invalid):
        for array in (x for x in (values, *vectors, errors) if x is not None):
            array[invalid] = math.nan
    return Eigenpairs(values, vectors[0], vectors[1], invalid, failed & ~invalid, errors)


def _unitary(
    matrices: Array, invalid: Array, backend: Backend, vectors: bool
) -> tuple[Eigensystem, Array, Array]:
    """Also where it failed, and the values' errors."""
    xp, size, is_single = backend.xp, matrices.shape[1], matrices.real.dtype == np.float32
    matrices = xp.where(invalid[:, None, None], xp.eye(size), in_double(matrices))
    # The nearest unitary matrix, for any departure would pass for mixing of the vectors.
    for _ in range(1 + is_single):
        matrices = reorthogonalised(matrices, xp)
    accuracy = 1e-14 * (size + 4)
    values, error, found = eig_unitary(matrices, backend, accuracy=accuracy, vectors=vectors)
    values, failed = values.astype(complex, copy=False), ~(error <= 100 * accuracy)
    errors = xp.broadcast_to((error + rounding_of(size))[:, None], values.shape)
    found = with_fixed_phases(found, xp) if vectors else None
    return Eigensystem(values, None, found), failed, errors


def _general(stack: Rescaled, job: EigRequest, backend: Backend) -> tuple[Eigensystem, Array]:
    """Balancing can spoil the vectors of a graded matrix, and any solver can fail on a special one.

    Such a matrix is solved again in a random orthogonal basis, where it is neither.
    """
    xp, matrices = backend.xp, stack.matrices
    found = routes.eig(matrices, job, backend)
    failed = _is_off(matrices, _SUSPECT * stack.largest, found, xp)
    if any_of(failed):
        rows, size = xp.flatnonzero(failed), matrices.shape[1]
        basis = xp.asarray(np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0])
        values, *vectors, conditions = routes.eig(basis.T @ matrices[rows] @ basis, job, backend)
        vectors = [None if x is None else with_fixed_phases(basis @ x, xp) for x in vectors]
        again = Eigensystem(values, vectors[0], vectors[1], conditions)
        failed[rows] = _is_off(matrices[rows], _WRONG * stack.largest[rows], again, xp)
        replace_rows(found, rows, again)
    return found, failed


def _is_off(matrices: Array, scale: Array, found: Eigensystem, xp: ArrayModule) -> Array:
    allowed = scale * ((matrices.shape[1] + 4) * float(np.finfo(matrices.dtype).eps))
    wrong = ~xp.isfinite(largest_entries(found.values, xp))
    if found.right is not None:
        residual = matrices @ found.right
        residual -= found.right * found.values[:, None, :]
        wrong |= ~(largest_entries(residual, xp) <= allowed)
    if found.left is not None:
        rows = dagger(found.left)
        residual = rows @ matrices
        residual -= rows * found.values[:, :, None]
        wrong |= ~(largest_entries(residual, xp) <= allowed)
    return wrong
