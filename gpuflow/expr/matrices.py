"""Matrices without t: fixed ones, and recipes for those that vary by point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.expr.real import ONE, Node, Real, digest, lineage
from gpuflow.operators.matrix import FixedMatrix, WrittenOut
from gpuflow.operators.symmetries import LatticeMap, Monomial


@dataclass(frozen=True, eq=False, repr=False)
class Varying(Node):
    """An array for each point: `function(backend, *args)`, with nodes replaced by their values.

    Points run along the first dimension of those values and of the result.
    """

    function: Callable[..., Array]
    args: tuple[Any, ...]
    shape: tuple[int, ...]


Matrix: TypeAlias = FixedMatrix | Varying


def _label(arg: Any) -> bytes:
    arg = arg.entries if isinstance(arg, FixedMatrix) else arg
    if sparse.issparse(arg):
        return digest(repr(arg.shape).encode(), arg.data, arg.indices, arg.indptr)
    if isinstance(arg, np.ndarray):
        return digest(repr((arg.shape, arg.dtype)).encode(), arg)
    return b"node" if isinstance(arg, Node) else repr(arg).encode()


def recipe(
    function: Callable[..., Array], shape: tuple[int, ...], *args: Any, peak_entries: int = 1
) -> Varying:
    what = f"this needs a dense matrix of size {max(shape):,} at each point, which is"
    limits.require_within(max(shape) if len(shape) > 1 else 0, limits.MATRIX_SIZE, what)
    label = b",".join([function.__qualname__.encode(), *map(_label, args)])
    sources = [arg for arg in args if isinstance(arg, Node)]
    fields = lineage(label, sources, max(peak_entries, math.prod(shape)))
    return Varying(function=function, args=args, shape=shape, **fields)


def on_device(matrix: FixedMatrix | Array, backend: Backend) -> Array:
    return backend.xp.asarray(matrix.dense() if isinstance(matrix, FixedMatrix) else matrix)


def scaled(matrix: Matrix, factor: complex) -> Matrix:
    factor = factor if factor.imag else factor.real
    if factor == 1:
        return matrix
    if isinstance(matrix, FixedMatrix):
        return matrix * factor
    return recipe(_scaled, matrix.shape, matrix, factor)


def _scaled(backend: Backend, stack: Array, factor: complex) -> Array:
    return stack * factor


def combination(terms: Sequence[tuple[Real, Matrix]]) -> Matrix:
    """The sum of coefficient times matrix."""
    if len(terms) == 1 and terms[0][0] == ONE:
        return terms[0][1]
    fixed = [x for coefficient, x in terms if coefficient == ONE and isinstance(x, FixedMatrix)]
    if len(fixed) == len(terms):
        return sum(fixed[1:], start=fixed[0])
    return recipe(_combination, terms[0][1].shape, *(part for term in terms for part in term))


def _combination(backend: Backend, *parts: Array) -> Array:
    xp, matrices = backend.xp, parts[1::2]
    dtypes = {(x.entries if isinstance(x, FixedMatrix) else x).dtype for x in matrices}
    total = xp.zeros((len(parts[0]), *matrices[0].shape[-2:]), np.result_type(*dtypes))
    for coefficient, matrix in zip(parts[::2], matrices, strict=True):
        if isinstance(matrix, FixedMatrix) and matrix.is_sparse:
            entries = sparse.coo_array(matrix.entries)
            rows, columns, values = map(xp.asarray, (entries.row, entries.col, entries.data))
            total[:, rows, columns] += coefficient[:, None] * values
        else:
            total += coefficient[:, None, None] * on_device(matrix, backend)
    return total


def product(a: Matrix, b: Matrix) -> Matrix:
    if isinstance(a, FixedMatrix) and isinstance(b, FixedMatrix):
        if isinstance(b, LatticeMap) and (found := Monomial.of(a)) is not None:
            a = LatticeMap(*found)
        return a @ b
    return recipe(_product, (a.shape[0], b.shape[1]), a, b)


def _product(backend: Backend, a: Array, b: Array) -> Array:
    return on_device(a, backend) @ on_device(b, backend)


def kron(a: Matrix, b: Matrix) -> Matrix:
    if isinstance(a, FixedMatrix) and isinstance(b, FixedMatrix):
        return WrittenOut(sparse.kron(sparse.csr_array(a.entries), b.entries, format="csr"))
    return recipe(_kron, (a.shape[0] * b.shape[0],) * 2, a, b)


def _kron(backend: Backend, a: Array, b: Array) -> Array:
    size = a.shape[-1] * b.shape[-1]
    a, b = on_device(a, backend), on_device(b, backend)
    return (a[..., :, None, :, None] * b[..., None, :, None, :]).reshape(-1, size, size)


def rearranged(matrix: Matrix, how: str) -> Matrix:
    """The "dag", "conj", "real" or "imag" of a matrix."""
    if isinstance(matrix, Varying):
        return recipe(_rearranged, matrix.shape, matrix, how)
    return matrix.adjoint() if how == "dag" else WrittenOut(_rearranged(None, matrix.entries, how))


def _rearranged(backend: Backend | None, matrix: Array, how: str) -> Array:
    if how == "dag":
        return matrix.swapaxes(1, 2).conj()
    return matrix.conj() if how == "conj" else getattr(matrix, how)


def taken(stack: np.ndarray, index: Real) -> Varying:
    """One matrix of a fixed stack at each point. The index is valid or NaN."""
    return recipe(_taken, stack.shape[1:], index, stack)


def _taken(backend: Backend, index: Array, stack: np.ndarray) -> Array:
    host_index = backend.to_host(index)
    rows = backend.xp.asarray(stack[np.nan_to_num(host_index).astype(int)])
    return rows + 0 * index[:, None, None]
