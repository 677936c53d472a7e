"""The functions of `gpuflow.linalg`: checking arguments, and naming results."""

import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.operations import largest_entries
from gpuflow.linalg.containers import COLUMNS, ROWS, is_data_array, is_from, like, needs_an_operator
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.hermitian import solving as hermitian
from gpuflow.linalg.dense.structure import Structure
from gpuflow.linalg.dense.svd import singular, streaming
from gpuflow.linalg.dispatch import Errors, ResultType, Routine, apply, as_stack, checked_errors
from gpuflow.linalg.masked.labelling import require_aligned

_Faults = dict[str, np.ndarray]
_FACTORS: dict[str, list[str | int]] = {
    "singular_value": ["component"],
    "u": [ROWS, "component"],
    "vh": ["component", COLUMNS],
}


def eig(a: Any, *, left: bool = False, right: bool = True, errors: Errors = "raise") -> Any:
    """Solve A v = w v for each matrix of a stack.

    Args:
        a: An array, DataArray or tensor of shape (..., n, n). A Dask array stays lazy.
        left: Also return the vectors with u† A = w u†.
        right: Return the vectors v.
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        As `scipy.linalg.eig`: the values (..., n), then the left and the right vectors
        (..., n, n) that were asked for, in columns of unit length. They are complex, of the
        input's kind and precision, and sorted by real part and then by imaginary part.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, or that does
            not converge.

    Example:
        >>> w, v = gpuflow.linalg.eig(numpy.array([[[1.0, 2], [0, 3]]]))
        >>> w.real, v.shape
        (array([[1., 3.]]), (1, 2, 2))
    """
    found = _eigensystem(a, "a", "general", bool(left), bool(right), errors)
    return tuple(found) if left or right else found[0]


def eigvals(a: Any, *, errors: Errors = "raise") -> Any:
    """The w (..., n) with det(A - w) = 0 for a stack (..., n, n): `eig` without any vectors.

    Example:
        >>> gpuflow.linalg.eigvals(numpy.array([[0.0, 1], [-1, 0]])).imag
        array([-1.,  1.])
    """
    return eig(a, right=False, errors=errors)


def eigh(
    a: Any, b: Any = None, lowest: int | None = None, *, errors: Errors = "raise"
) -> tuple[Any, Any]:
    """Solve A v = w v, or A v = w B v, for each Hermitian matrix of a stack.

    Args:
        a: An array, DataArray or tensor of shape (..., n, n). A Dask array stays lazy. Both
            triangles are read, and must agree.
        b: Positive definite matrices (..., n, n). The leading dimensions broadcast.
        lowest: How many of the lowest levels to compute. Default: all.
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        The rising real values (..., lowest), and the vectors (..., n, lowest) with V†BV = 1, at
        degeneracies too. They are of the input's kind and precision.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, is not
            Hermitian or does not converge, or whose B is not positive definite or has a
            condition number over 1e8.

    Example:
        >>> w, v = gpuflow.linalg.eigh(numpy.array([[2.0, 1], [1, 2]]), b=2 * numpy.eye(2))
        >>> w, abs(v[0])
        (array([0.5, 1.5]), array([0.5, 0.5]))
    """
    values, vectors = _hermitian(a, b, lowest, True, errors)
    return values, vectors


def eigvalsh(a: Any, b: Any = None, lowest: int | None = None, *, errors: Errors = "raise") -> Any:
    """The w (..., lowest) with det(A - w B) = 0 for stacks (..., n, n): `eigh` without vectors.

    It is differentiable in a tensor.

    Example:
        >>> gpuflow.linalg.eigvalsh(numpy.diag([3.0, 1, 2]), lowest=2)
        array([1., 2.])
    """
    if needs_an_operator(a, b):
        from gpuflow.linalg.training import spectra

        return spectra.eigvalsh(a, b, lowest, errors)
    return _hermitian(a, b, lowest, False, errors)[0]


def eig_unitary(u: Any, *, errors: Errors = "raise") -> tuple[Any, Any]:
    """Solve U v = w v for each unitary matrix of a stack, with orthonormal vectors.

    Args:
        u: An array, DataArray or tensor of shape (..., n, n). A Dask array stays lazy.
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        The values (..., n) and the vectors (..., n, n), as from `eig`. The vectors are
        orthonormal at degeneracies too.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, is not
            unitary, or does not converge.

    Example:
        >>> w, v = gpuflow.linalg.eig_unitary(numpy.array([[0.0, 1], [1, 0]]))
        >>> w.real, abs(v[0]) ** 2
        (array([-1.,  1.]), array([0.5, 0.5]))
    """
    values, vectors = _eigensystem(u, "u", "unitary", left=False, right=True, errors=errors)
    return values, vectors


def svdvals(a: Any, *, rank: int | None = None, errors: Errors = "raise") -> Any:
    """The singular values s of each matrix of a stack, with A = U diag(s) Vh.

    It is differentiable in a tensor.

    Args:
        a: An array, DataArray or tensor of shape (..., m, n). A Dask array stays lazy, and a
            tall one that is chunked along its rows is never held whole.
        rank: How many of the largest to keep. Default: all min(m, n).
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        The values (..., rank), falling, of the input's kind and precision. Each is right to a few
        roundings of the largest.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix that holds NaN or Inf, or that does
            not converge.

    Example:
        >>> gpuflow.linalg.svdvals(numpy.array([[3.0, 0], [4, 0], [0, 2]]))
        array([5., 2.])
    """
    if needs_an_operator(a):
        from gpuflow.linalg.training import spectra

        return spectra.svdvals(a, rank, errors)
    return _factors(a, rank, vectors=False, errors=errors)[0]


def svd(a: Any, *, rank: int | None = None, errors: Errors = "raise") -> tuple[Any, Any, Any]:
    """Factor each matrix of a stack as A = U diag(s) Vh.

    Args:
        a: An array, DataArray or tensor of shape (..., m, n). A Dask array stays lazy, and a
            tall one that is chunked along its rows is never held whole.
        rank: How many of the largest components to keep. Default: all min(m, n).
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        As `numpy.linalg.svd` with `full_matrices=False`: U (..., m, rank) with orthonormal
        columns, s (..., rank) as from `svdvals`, and Vh (..., rank, n) with orthonormal rows.

    Raises:
        numpy.linalg.LinAlgError: As `svdvals`.

    Example:
        >>> u, s, vh = gpuflow.linalg.svd(numpy.ones((10, 5, 4)), rank=1)
        >>> u.shape, s.shape, vh.shape
        ((10, 5, 1), (10, 1), (10, 1, 4))
    """
    values, u, vh = _factors(a, rank, vectors=True, errors=errors)
    return u, values, vh


def _count(name: str, given: int | None, most: int, shape: tuple[int, ...]) -> int:
    if given is not None and not 1 <= operator.index(given) <= most:
        raise ValueError(f"{name} must be from 1 to {most} for shape {shape}, but is {given}")
    return most if given is None else int(given)


def _factors(given: Any, rank: int | None, vectors: bool, errors: Errors) -> list[Any]:
    a = as_stack(given, "a")
    rank = _count("rank", rank, min(a.shape[-2:]), a.shape)
    whole = partial(_whole_factors, rank, vectors, checked_errors(errors))
    found = streaming.lazily(a, whole) if is_from("dask", a) and streaming.streams(a) else whole(a)
    return [like(given, x, *layout) for x, layout in zip(found, _FACTORS.items(), strict=False)]


def _whole_factors(rank: int, vectors: bool, errors: Errors, a: Any) -> list[Any]:
    shape = rows, columns = a.shape[-2:]
    results = [ResultType((rank,), np.finfo(a.dtype).dtype)]
    if vectors:
        results += [ResultType((rows, rank), a.dtype), ResultType((rank, columns), a.dtype)]
    solve, working_bytes = (
        partial(_solve_factors, rank, vectors),
        singular.working_bytes(shape, a.dtype, vectors),
    )
    return apply(Routine(solve, results, working_bytes, errors), a)


def _solve_factors(
    rank: int, vectors: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], _Faults]:
    *found, invalid, failed = singular.solve(stack, backend, rank, vectors)
    faults = _invalid(stack, invalid, "has singular values beyond its type's range", backend)
    return [x for x in found if x is not None], faults | {hermitian.NOT_CONVERGED: failed}


def _square_stack(given: Any, name: str) -> Any:
    a = as_stack(given, name)
    if a.shape[-2] != a.shape[-1]:
        raise ValueError(f"{name} must hold square matrices, but has shape {a.shape}")
    return a


def _hermitian(
    given: Any, metric: Any, lowest: int | None, vectors: bool, errors: Errors
) -> list[Any]:
    a = _square_stack(given, "a")
    size, shape = a.shape[-1], a.shape
    count = _count("lowest", lowest, size, shape)
    if metric is not None:
        require_aligned(given, metric, transpose_b=True)
        a = _side_by_side(a, _square_stack(metric, "b"))
    results = [
        ResultType((count,), np.finfo(a.dtype).dtype),
        *[ResultType((size, count), a.dtype)] * vectors,
    ]
    working_bytes = eigen.working_bytes(size, "hermitian", 1) * (1 if metric is None else 2)
    solve = partial(_solve_hermitian, count, vectors)
    found = apply(Routine(solve, results, working_bytes, checked_errors(errors)), a)
    named = given if a.shape[:-2] == shape[:-2] else metric
    if is_data_array(named) and named.shape[:-2] != a.shape[:-2]:
        return found
    layouts: list[Any] = [("eigenvalue", ["level"]), ("eigenvector", [ROWS, "level"])]
    return [like(named, x, *layout) for x, layout in zip(found, layouts, strict=False)]


def _side_by_side(a: Any, b: Any) -> Any:
    """As one stack (..., n, 2 n), so that the pairs stay together in batches and chunks."""
    try:
        shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:]
    except ValueError:
        shape = ()
    if b.shape[-2:] != shape[-2:]:
        raise ValueError(f"a has shape {a.shape} and b has shape {b.shape}, which do not broadcast")
    kinds = (x for x in ("dask.array", "cupy") if any(is_from(x.split(".")[0], y) for y in (a, b)))
    xp = sys.modules[next(kinds, "numpy")]
    return xp.concatenate([xp.broadcast_to(xp.asarray(x), shape) for x in (a, b)], axis=-1)


def _solve_hermitian(
    count: int, vectors: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], _Faults]:
    size = stack.shape[1]
    a, metrics = (stack, None) if stack.shape[2] == size else (stack[..., :size], stack[..., size:])
    solved = hermitian.solve(a, metrics, count, vectors, backend)
    return [solved.values, solved.vectors][: 1 + vectors], solved.faults


def _eigensystem(
    given: Any, name: str, structure: Structure, left: bool, right: bool, errors: Errors
) -> list[Any]:
    size = (a := _square_stack(given, name)).shape[-1]
    value_type, vector_type = eigen.result_types(a.dtype, structure)
    results = [
        ResultType((size,), value_type),
        *[ResultType((size, size), vector_type)] * (left + right),
    ]
    solve = partial(_solve_eigensystem, structure, left, right)
    routine = Routine(
        solve, results, eigen.working_bytes(size, structure, left + right), checked_errors(errors)
    )
    values, *vectors = apply(routine, a)
    names = [x for x, wanted in (("left_eigenvector", left), ("eigenvector", right)) if wanted]
    vectors = [like(given, x, n, [ROWS, "level"]) for x, n in zip(vectors, names, strict=True)]
    return [like(given, values, "eigenvalue", ["level"]), *vectors]


def _solve_eigensystem(
    structure: Structure, left: bool, right: bool, stack: Array, backend: Backend
) -> tuple[Sequence[Array], _Faults]:
    *found, invalid, failed, _ = eigen.solve(stack, backend, structure, left, right)
    cause = "is not unitary" if structure == "unitary" else hermitian.TOO_LARGE
    invalid, failed = backend.to_host(backend.xp.stack([invalid, failed]))
    faults = _invalid(stack, invalid, cause, backend) | {hermitian.NOT_CONVERGED: failed}
    return [x for x in found if x is not None], faults


def _invalid(stack: Array, invalid: np.ndarray, otherwise: str, backend: Backend) -> _Faults:
    if not invalid.any():
        return {}
    is_finite = np.isfinite(backend.to_host(largest_entries(stack, backend.xp)))
    return {hermitian.NOT_FINITE: ~is_finite, otherwise: invalid}
