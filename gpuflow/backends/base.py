"""What numerical code may ask of a back end."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or CuPy array, whichever the back end uses
ArrayModule: TypeAlias = Any  # numpy or cupy

WARP = 32
BLOCK_THREADS = 128

# Called as launch(threads, *arguments). The threads are rounded up to whole blocks.
Launch: TypeAlias = Callable[..., None]


class Launcher(Hashable, Protocol):
    capability: int  # the GPU's compute capability, times ten

    @property
    def shared_limit(self) -> int:
        """The most shared memory that a block may have, in bytes."""

    def kernel(
        self,
        file: str,
        name: str,
        definitions: Mapping[str, str],
        block: int = BLOCK_THREADS,
        shared_bytes: int = 0,
    ) -> Launch:
        """Compile a file of `kernels/` with these macros, once, and return one entry point."""


class Eigensystem(NamedTuple):
    values: Array  # (batch, n)
    left: Array | None  # (batch, n, n): in columns, of unit length
    right: Array | None


class Factors(NamedTuple):
    values: Array  # (batch, n), falling
    u: Array = None  # (batch, rows, n)
    vh: Array = None  # (batch, n, n)


class Backend(Protocol):
    name: str
    device: str
    xp: ArrayModule
    block_bytes: int  # how much data a loop of array operations should work on at a time
    memory_bytes: int | None  # of the device; None if that is the host
    small_svd_rows: int  # up to so many rows, `svd` is faster than `eigh` of a Gram matrix

    @property
    def launcher(self) -> Launcher | None: ...

    def batch_bytes(self) -> int:
        """The memory that one batch may use."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Held around a batch, so that a worker's threads take turns on its device."""

    def release_memory(self) -> None: ...

    def to_host(self, array: Array) -> np.ndarray: ...

    def eigensolver(self, size: int) -> str:
        """What `eigh` uses at this size."""

    def general_eigensolver(self, count: int, size: int, left: bool) -> str:
        """What `eig` uses for such a batch."""

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        """Of finite, moderately scaled matrices of any of the four types, in no order.

        The results are complex and at least as precise as the input. The values are NaN for a
        matrix that the solver gave up on.
        """

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues (batch, n) and eigenvectors (batch, n, n) of Hermitian matrices.

        Both are NaN for a matrix that is not finite or that the solver gave up on.
        """

    def svd_solver(self, count: int, rows: int, size: int, vectors: bool) -> str:
        """What `svd` uses for such a batch."""

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        """Of finite, moderately scaled double-precision matrices that are not wide.

        The values are NaN for a matrix that the solver gave up on.
        """

    def gram(self, matrices: Array) -> Array:
        """A†A for each matrix of a double-precision stack."""

    def gram_solver(self, count: int, size: int, dtype: np.dtype) -> str:
        """What `gram_values` uses for such a batch."""

    def gram_values(self, matrices: Array) -> Array:
        """Falling singular values of single-precision matrices that are not wide.

        They are NaN for a matrix that is not finite or that the solver gave up on.
        """


def any_of(mask: Array) -> bool:
    """`mask.any()`, for which CuPy compiles kernels for seconds. Its `max` comes compiled."""
    return bool(mask.view(np.uint8).max())


def all_of(mask: Array) -> bool:
    return not any_of(~mask)


def in_double(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def falling_roots(eigenvalues: Array, xp: ArrayModule) -> Array:
    """Singular values from a Gram matrix's ascending eigenvalues."""
    return xp.sqrt(xp.maximum(eigenvalues[:, ::-1], 0))


def without_bad_matrices(matrices: Array, xp: ArrayModule) -> tuple[Array, Array | None]:
    """Zero the matrices that hold NaN or Inf, which can hang a solver, and say which they were."""
    finite = xp.isfinite(matrices)
    if all_of(finite):
        return matrices, None
    bad = finite.view(np.uint8).min(axis=(1, 2)) == 0
    return xp.where(bad[:, None, None], 0, matrices), bad
