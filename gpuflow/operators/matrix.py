"""The interface of a fixed matrix, and its form with the entries written out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import norm

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import matmul
from gpuflow.errors import WorkflowError

Action = Callable[[Array], Array]

_ROUNDING = 4e-16
ALWAYS_DENSE = 64**2  # entries: NumPy is through so many before SciPy has checked its indices


class FixedMatrix(ABC):
    """A matrix M that depends on neither the time nor the point. It is never changed.

    A form must give its `entries`. Whatever it can do without them, it overrides.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._actions: dict[Backend, Action] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_actions": {}}

    @property
    @abstractmethod
    def entries(self) -> Any:
        """A NumPy array or a SciPy CSR array, of float64 or else of complex128."""

    def apply(self, columns: Array, backend: Backend = CPU) -> Array:
        """M x for columns x (..., n, k). What the back end needs of M is sent to it once."""
        if backend not in self._actions:
            small = backend.tuning.largest_dense
            action = self._dense_action if max(self.shape) <= small else self._action
            self._actions[backend] = action(backend)
        return self._actions[backend](columns)

    def _dense_action(self, backend: Backend) -> Action:
        return partial(matmul, backend.xp.asarray(self.dense()), xp=backend.xp)

    def _action(self, backend: Backend) -> Action:
        if not sparse.issparse(self.entries):
            return self._dense_action(backend)
        return partial(sparse_product, backend.sparse_matrix(self.entries))

    def diagonal(self) -> np.ndarray:
        """M_ii, as (n,)."""
        return np.asarray(self.entries.diagonal())

    def dense(self) -> np.ndarray:
        """M as a NumPy array (n, n)."""
        what = f"this needs a dense matrix of size {self.shape[0]:,}, which is"
        limits.require_within(math.isqrt(math.prod(self.shape)), limits.MATRIX_SIZE, what)
        return np.asarray(self.entries.toarray() if sparse.issparse(self.entries) else self.entries)

    @property
    def is_zero(self) -> bool:
        return not stored_values(self.entries).any()

    @property
    def is_diagonal(self) -> bool:
        on_diagonal = np.count_nonzero(self.diagonal())
        return bool(np.count_nonzero(stored_values(self.entries)) == on_diagonal)

    @property
    def is_sparse(self) -> bool:
        """Whether it is at most a quarter full, however it is stored."""
        return bool(np.count_nonzero(stored_values(self.entries)) <= math.prod(self.shape) / 4)

    @property
    def largest_entry(self) -> float:
        return float(abs(stored_values(self.entries)).max(initial=0))

    @property
    def root_mean_square(self) -> float:
        """‖M‖_F / √n, the root mean square of the singular values."""
        return length(stored_values(self.entries).ravel()) / math.sqrt(self.shape[0])

    def norm_bound(self, backend: Backend) -> float:
        """At least ‖M‖₂. A form that must be written out for it does so on this back end."""
        sizes = abs(self.entries)
        return math.sqrt(sizes.sum(axis=0).max() * sizes.sum(axis=1).max())

    def __add__(self, other: "FixedMatrix") -> "FixedMatrix":
        return WrittenOut(self.entries + other.entries)

    def __mul__(self, factor: complex) -> "FixedMatrix":
        return WrittenOut(self.entries * factor)

    def __matmul__(self, other: "FixedMatrix") -> "FixedMatrix":
        return WrittenOut(self.entries @ other.entries)

    def adjoint(self) -> "FixedMatrix":
        return WrittenOut(self.entries.T.conj())

    @cached_property
    def _off_diagonal(self) -> Any:
        return sparse.csr_array(self.entries) - sparse.diags_array(self.diagonal())

    def separates_after(self, size: int) -> bool:
        """Whether M, off its diagonal, is A ⊗ 1 + 1 ⊗ B with an A of this size."""
        if not self.is_sparse:
            return False
        whole, rest = self._off_diagonal, self.shape[0] // size
        remainder = sparse.kronsum(whole[:rest, :rest], whole[::rest, ::rest]) - whole
        return bool(abs(remainder).max() <= _ROUNDING * abs(whole).max())

    def summand(self, before: int, after: int) -> "FixedMatrix":
        """If M separates after both these sizes, the B without a diagonal in its 1 ⊗ B ⊗ 1."""
        states = slice(0, self.shape[0] // before, self.shape[0] // after)
        return WrittenOut(self._off_diagonal[states, states])


class WrittenOut(FixedMatrix):
    """A dense or sparse matrix. A sparse one is made dense if small, or over a quarter full."""

    def __init__(self, entries: Any) -> None:
        super().__init__(entries.shape)
        if sparse.issparse(entries):
            entries, count = sparse.csr_array(entries), math.prod(entries.shape)
            if count <= ALWAYS_DENSE or entries.nnz > count / 4:
                entries = entries.toarray()
        require_finite(values := stored_values(entries))
        if np.iscomplexobj(values) and values.imag.any():
            self._entries = entries.astype(complex, copy=False)
        else:
            self._entries = entries.real.astype(float, copy=np.iscomplexobj(values))

    @property
    def entries(self) -> Any:
        return self._entries


def band(values: np.ndarray, offset: int = 0) -> WrittenOut:
    """The square matrix with these values on one diagonal."""
    size = len(values) + abs(offset)
    if size**2 <= ALWAYS_DENSE:
        return WrittenOut(np.diag(values, offset))
    return WrittenOut(sparse.diags_array(values, offsets=offset, shape=(size, size), dtype=None))


def stored_values(entries: Any) -> np.ndarray:
    return np.asarray(entries.data if sparse.issparse(entries) else entries)


def nonzero_entries(matrix: FixedMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their rows, columns and values."""
    if sparse.issparse(entries := matrix.entries):
        rows, columns, values = sparse.find(entries)
        return rows.astype(np.int64), columns.astype(np.int64), values
    rows, columns = np.nonzero(entries)
    return rows, columns, entries[rows, columns]


def require_finite(values: Any) -> None:
    if not np.isfinite(values).all():
        raise WorkflowError("a constant matrix holds NaN or Inf")


def length(vector: np.ndarray) -> float:
    """The 2-norm. SciPy's does not square the entries, so it holds in any units."""
    return float(norm(vector, check_finite=False))


def require_writable(size: int) -> None:
    what = f"this needs an operator written out on {size:,} states, which are"
    limits.require_within(size, limits.VECTOR_SIZE, what)


def sparse_product(matrix: Any, columns: Array) -> Array:
    """The libraries take one wide matrix, so the stack's columns are put side by side."""
    rows_first = columns.swapaxes(0, -2)
    product = matrix @ rows_first.reshape(len(rows_first), -1)
    return product.reshape(-1, *rows_first.shape[1:]).swapaxes(0, -2)
