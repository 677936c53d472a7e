"""Matrices without t: fixed ones, dense or sparse, and recipes for those that vary by point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import norm

from gpuflow.backends.base import Array, Backend
from gpuflow.errors import WorkflowError
from gpuflow.expr.real import ONE, Node, Real, digest, lineage

Fixed: TypeAlias = Any  # a NumPy array or a SciPy CSR array, of float64 or complex128


@dataclass(frozen=True, eq=False, repr=False)
class Varying(Node):
    """An array for each point: `function(backend, *args)`, with nodes replaced by their values.

    Points run along the first dimension of those values and of the result.
    """

    function: Callable[..., Array]
    args: tuple[Any, ...]
    shape: tuple[int, ...]


Matrix: TypeAlias = Any  # Fixed or Varying


def is_fixed(value: object) -> bool:
    return isinstance(value, np.ndarray) or sparse.issparse(value)


def _label(arg: Any) -> bytes:
    if sparse.issparse(arg):
        return digest(repr(arg.shape).encode(), arg.data, arg.indices, arg.indptr)
    if isinstance(arg, np.ndarray):
        return digest(repr((arg.shape, arg.dtype)).encode(), arg)
    return b"node" if isinstance(arg, Node) else repr(arg).encode()


def recipe(
    function: Callable[..., Array], shape: tuple[int, ...], *args: Any, bulk: int = 1
) -> Varying:
    label = b",".join([function.__qualname__.encode(), *map(_label, args)])
    sources = [arg for arg in args if isinstance(arg, Node)]
    fields = lineage(label, sources, max(bulk, math.prod(shape)))
    return Varying(function=function, args=args, shape=shape, **fields)


def tidy(matrix: Any) -> Fixed:
    """The smallest of the four forms of a fixed matrix: real or complex, sparse or dense."""
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
        if matrix.nnz > math.prod(matrix.shape) / 4:
            matrix = matrix.toarray()
    entries = matrix.data if sparse.issparse(matrix) else matrix
    if not np.isfinite(entries).all():
        raise WorkflowError("a constant matrix holds NaN or Inf")
    if np.iscomplexobj(entries) and entries.imag.any():
        return matrix.astype(complex, copy=False)
    return matrix.real.astype(float, copy=np.iscomplexobj(entries))


def dense(matrix: Fixed) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def identity(size: int) -> Fixed:
    return tidy(sparse.eye_array(size))


def is_zero(matrix: Matrix) -> bool:
    return is_fixed(matrix) and not (matrix.data if sparse.issparse(matrix) else matrix).any()


def is_diagonal(matrix: Fixed) -> bool:
    entries = matrix.data if sparse.issparse(matrix) else matrix
    return bool(np.count_nonzero(entries) == np.count_nonzero(matrix.diagonal()))


def root_mean_square(matrix: Fixed) -> float:
    """Of the singular values. SciPy's norm does not square the entries, so any units will do."""
    entries = matrix.data if sparse.issparse(matrix) else matrix.ravel()
    return float(norm(entries, check_finite=False)) / math.sqrt(matrix.shape[0])


def on_device(matrix: Array, backend: Backend) -> Array:
    return backend.xp.asarray(dense(matrix))


def scaled(matrix: Matrix, factor: complex) -> Matrix:
    factor = factor if factor.imag else factor.real
    if factor == 1:
        return matrix
    if is_fixed(matrix):
        return tidy(matrix * factor)
    return recipe(_scaled, matrix.shape, matrix, factor)


def _scaled(backend: Backend, stack: Array, factor: complex) -> Array:
    return stack * factor


def combination(terms: Sequence[tuple[Real, Matrix]]) -> Matrix:
    """The sum of coefficient times matrix."""
    if len(terms) == 1 and terms[0][0] == ONE:
        return terms[0][1]
    if all(coefficient == ONE and is_fixed(matrix) for coefficient, matrix in terms):
        return tidy(sum((matrix for _, matrix in terms[1:]), start=terms[0][1]))
    return recipe(_combination, terms[0][1].shape, *(part for term in terms for part in term))


def _combination(backend: Backend, *parts: Array) -> Array:
    xp, matrices = backend.xp, parts[1::2]
    dtype = np.result_type(*{matrix.dtype for matrix in matrices})
    total = xp.zeros((len(parts[0]), *matrices[0].shape[-2:]), dtype)
    for coefficient, matrix in zip(parts[::2], matrices, strict=True):
        if sparse.issparse(matrix):
            entries = matrix.tocoo()
            rows, columns, values = map(xp.asarray, (entries.row, entries.col, entries.data))
            total[:, rows, columns] += coefficient[:, None] * values
        else:
            total += coefficient[:, None, None] * xp.asarray(matrix)
    return total


def product(a: Matrix, b: Matrix) -> Matrix:
    return (
        tidy(a @ b)
        if is_fixed(a) and is_fixed(b)
        else recipe(_product, (a.shape[0], b.shape[1]), a, b)
    )


def _product(backend: Backend, a: Array, b: Array) -> Array:
    return on_device(a, backend) @ on_device(b, backend)


def kron(a: Matrix, b: Matrix) -> Matrix:
    if is_fixed(a) and is_fixed(b):
        return tidy(sparse.kron(sparse.csr_array(a), sparse.csr_array(b), format="csr"))
    return recipe(_kron, (a.shape[0] * b.shape[0],) * 2, a, b)


def _kron(backend: Backend, a: Array, b: Array) -> Array:
    size = a.shape[-1] * b.shape[-1]
    a, b = on_device(a, backend), on_device(b, backend)
    return (a[..., :, None, :, None] * b[..., None, :, None, :]).reshape(-1, size, size)


def rearranged(matrix: Matrix, how: str) -> Matrix:
    """The "dag", "conj", "real" or "imag" of a matrix."""
    if is_fixed(matrix):
        return tidy(_rearranged(None, matrix, how))
    return recipe(_rearranged, matrix.shape, matrix, how)


def _rearranged(backend: Backend | None, matrix: Array, how: str) -> Array:
    if how == "dag":
        return (matrix.T if matrix.ndim == 2 else matrix.swapaxes(1, 2)).conj()
    return matrix.conj() if how == "conj" else getattr(matrix, how)


def taken(stack: np.ndarray, index: Real) -> Varying:
    """One matrix of a fixed stack at each point. The index is valid or NaN."""
    return recipe(_taken, stack.shape[1:], index, stack)


def _taken(backend: Backend, index: Array, stack: np.ndarray) -> Array:
    host_index = backend.to_host(index)
    rows = backend.xp.asarray(stack[np.nan_to_num(host_index).astype(int)])
    return rows + 0 * index[:, None, None]
