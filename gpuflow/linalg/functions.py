"""The functions of `gpuflow.linalg`: checking arguments, and naming results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gpuflow.backends.base import Array, Backend, any_of
from gpuflow.linalg import eigen
from gpuflow.linalg.dispatch import Result, Routine, apply, as_stack
from gpuflow.linalg.scaling import largest_entries

_NOT_CONVERGED = "did not converge"


def eig(a: Any, *, left: bool = False, right: bool = True) -> Any:
    """Solve A v = w v for each matrix of a stack.

    Args:
        a: A NumPy, CuPy or Dask array of shape (..., n, n). A Dask array stays lazy.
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
    found = _eigensystem(as_stack(a, "a"), "a", "general", bool(left), bool(right))
    return tuple(found) if left or right else found[0]


def eig_unitary(u: Any) -> tuple[Any, Any]:
    """Solve U v = w v for each unitary matrix of a stack, with orthonormal vectors.

    Args:
        u: A NumPy, CuPy or Dask array of shape (..., n, n). A Dask array stays lazy.

    Returns:
        The values (..., n) and the vectors (..., n, n), as from `eig`. The vectors are
        orthonormal at degeneracies too.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, is not
            unitary, or does not converge.
    """
    values, vectors = _eigensystem(as_stack(u, "u"), "u", "unitary", left=False, right=True)
    return values, vectors


def _eigensystem(
    a: Any, name: str, structure: eigen.Structure, left: bool, right: bool
) -> list[Any]:
    size = a.shape[-1]
    if a.shape[-2] != size:
        raise ValueError(f"{name} must hold square matrices, but has shape {a.shape}")
    value_type, vector_type = eigen.result_types(a.dtype, structure)
    results = [Result((size,), value_type), *[Result((size, size), vector_type)] * (left + right)]
    solve = partial(_solve_eigensystem, structure, left, right)
    return apply(Routine(solve, results, eigen.working_bytes(size, structure, left + right)), a)


def _solve_eigensystem(
    structure: eigen.Structure, left: bool, right: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], dict[str, Array]]:
    *found, invalid, failed = eigen.solve(stack, backend, structure, left, right)
    cause = (
        "is not unitary" if structure == "unitary" else "has eigenvalues beyond its type's range"
    )
    faults = _invalid(stack, invalid, cause, backend) | {_NOT_CONVERGED: failed}
    return [x for x in found if x is not None], faults


def _invalid(stack: Array, invalid: Array, otherwise: str, backend: Backend) -> dict[str, Array]:
    if not any_of(invalid):
        return {}
    is_finite = backend.xp.isfinite(largest_entries(stack, backend.xp))
    return {"holds NaN or Inf": ~is_finite, otherwise: invalid}
