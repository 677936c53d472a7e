"""The functions of `gpuflow.linalg`: checking arguments, and naming results."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import any_of
from gpuflow.linalg.containers import COLUMNS, ROWS, like
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.svd import singular
from gpuflow.linalg.dispatch import Result, Routine, apply, as_stack
from gpuflow.linalg.scaling import largest_entries

_NOT_CONVERGED = "did not converge"
_FACTORS: dict[str, list[str | int]] = {
    "singular_value": ["component"],
    "u": [ROWS, "component"],
    "vh": ["component", COLUMNS],
}


def eig(a: Any, *, left: bool = False, right: bool = True) -> Any:
    """Solve A v = w v for each matrix of a stack.

    Args:
        a: An array, DataArray or tensor of shape (..., n, n). A Dask array stays lazy.
        left: Also return the vectors with u† A = w u†.
        right: Return the vectors v.

    Returns:
        As `scipy.linalg.eig`: the values (..., n), then the left and the right vectors
        (..., n, n) that were asked for, in columns of unit length. They are complex, of the
        input's kind and precision, and sorted by real part and then by imaginary part.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, or that does
            not converge.
    """
    found = _eigensystem(a, "a", "general", bool(left), bool(right))
    return tuple(found) if left or right else found[0]


def eig_unitary(u: Any) -> tuple[Any, Any]:
    """Solve U v = w v for each unitary matrix of a stack, with orthonormal vectors.

    Args:
        u: An array, DataArray or tensor of shape (..., n, n). A Dask array stays lazy.

    Returns:
        The values (..., n) and the vectors (..., n, n), as from `eig`. The vectors are
        orthonormal at degeneracies too.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, is not
            unitary, or does not converge.
    """
    values, vectors = _eigensystem(u, "u", "unitary", left=False, right=True)
    return values, vectors


def svdvals(a: Any, *, rank: int | None = None) -> Any:
    """The singular values of each matrix of a stack.

    Args:
        a: An array, DataArray or tensor of shape (..., m, n). A Dask array stays lazy.
        rank: How many of the largest to keep. Default: all min(m, n).

    Returns:
        The values (..., rank), falling, of the input's kind and precision. Each is right to a few
        roundings of the largest.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, or that does
            not converge.
    """
    return _factors(a, rank, vectors=False)[0]


def svd(a: Any, *, rank: int | None = None) -> tuple[Any, Any, Any]:
    """Factor each matrix of a stack as A = U diag(s) Vh.

    Args:
        a: An array, DataArray or tensor of shape (..., m, n). A Dask array stays lazy.
        rank: How many of the largest components to keep. Default: all min(m, n).

    Returns:
        As `numpy.linalg.svd` with `full_matrices=False`: U (..., m, rank) with orthonormal
        columns, s (..., rank) as from `svdvals`, and Vh (..., rank, n) with orthonormal rows.

    Raises:
        numpy.linalg.LinAlgError: As `svdvals`.
    """
    values, u, vh = _factors(a, rank, vectors=True)
    return u, values, vh


def _factors(given: Any, rank: int | None, vectors: bool) -> list[Any]:
    a = as_stack(given, "a")
    shape = rows, columns = a.shape[-2:]
    if rank is not None and not 1 <= operator.index(rank) <= min(shape):
        raise ValueError(f"rank must be from 1 to {min(shape)} for shape {a.shape}, but is {rank}")
    rank = min(shape) if rank is None else int(rank)
    results = [Result((rank,), np.finfo(a.dtype).dtype)]
    if vectors:
        results += [Result((rows, rank), a.dtype), Result((rank, columns), a.dtype)]
    solve = partial(_solve_factors, rank, vectors)
    found = apply(Routine(solve, results, singular.working_bytes(shape, a.dtype, vectors)), a)
    return [like(given, x, *layout) for x, layout in zip(found, _FACTORS.items(), strict=False)]


def _solve_factors(
    rank: int, vectors: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], dict[str, Array]]:
    *found, invalid, failed = singular.solve(stack, backend, rank, vectors)
    faults = _invalid(stack, invalid, "has singular values beyond its type's range", backend)
    return [x for x in found if x is not None], faults | {_NOT_CONVERGED: failed}


def _eigensystem(
    given: Any, name: str, structure: eigen.Structure, left: bool, right: bool
) -> list[Any]:
    a = as_stack(given, name)
    size = a.shape[-1]
    if a.shape[-2] != size:
        raise ValueError(f"{name} must hold square matrices, but has shape {a.shape}")
    value_type, vector_type = eigen.result_types(a.dtype, structure)
    results = [Result((size,), value_type), *[Result((size, size), vector_type)] * (left + right)]
    solve = partial(_solve_eigensystem, structure, left, right)
    routine = Routine(solve, results, eigen.working_bytes(size, structure, left + right))
    values, *vectors = apply(routine, a)
    names = [x for x, wanted in (("left_eigenvector", left), ("eigenvector", right)) if wanted]
    vectors = [like(given, x, n, [ROWS, "level"]) for x, n in zip(vectors, names, strict=True)]
    return [like(given, values, "eigenvalue", ["level"]), *vectors]


def _solve_eigensystem(
    structure: eigen.Structure, left: bool, right: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], dict[str, Array]]:
    *found, invalid, failed = eigen.solve(stack, backend, structure, left, right)
    too_large = "has eigenvalues beyond its type's range"
    cause = "is not unitary" if structure == "unitary" else too_large
    faults = _invalid(stack, invalid, cause, backend) | {_NOT_CONVERGED: failed}
    return [x for x in found if x is not None], faults


def _invalid(stack: Array, invalid: Array, otherwise: str, backend: Backend) -> dict[str, Array]:
    if not any_of(invalid):
        return {}
    is_finite = backend.xp.isfinite(largest_entries(stack, backend.xp))
    return {"holds NaN or Inf": ~is_finite, otherwise: invalid}
