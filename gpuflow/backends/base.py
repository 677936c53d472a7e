"""What numerical code may ask of a back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpuflow.backends.kernels import Launcher
from gpuflow.backends.tuning import Tuning

# On the back end's device. CuPy's arrays have no types of their own, and follow NumPy's.
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# None unless it was asked for. The caller knows which, so it need not check.
MaybeArray: TypeAlias = Array | Any
Rows: TypeAlias = Array | slice  # some of a batch
ArrayModule: TypeAlias = Any  # numpy or cupy

EPSILON = float(np.finfo(float).eps)


class Eigensystem(NamedTuple):
    values: Array  # (batch, n)
    left: MaybeArray  # (batch, n, n): in columns, of unit length
    right: MaybeArray
    conditions: MaybeArray = None  # (batch, n): 1 / |u†v|, by which a value magnifies a change


class Factors(NamedTuple):
    values: Array  # (batch, n), falling
    u: MaybeArray = None  # (batch, rows, n)
    vh: MaybeArray = None  # (batch, n, n)


class Backend(Protocol):
    name: str
    device: str
    xp: ArrayModule
    tuning: Tuning
    block_bytes: int  # how much data a loop of array operations should work on at a time
    memory_bytes: int | None  # of the device; None if that is the host
    library: str  # the one that `eig`, `svd` and `gram_values` call
    cores: int  # that a GPU's worker may use for what is faster on the host
    launcher: Launcher | None  # of the package's kernels
    # The same, unless the user chose this back end to have its library solve the dense problems.
    dense_launcher: Launcher | None

    def warm_up(self) -> None:
        """Begin to get the array operations of a driven system ready, if that takes time."""

    def batch_bytes(self) -> int:
        """The memory that one batch may use."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Held around a batch, so that a worker's threads take turns on its device."""

    def release_memory(self) -> None: ...

    def watching_memory(self) -> AbstractContextManager[Callable[[], int]]:
        """Yields a function that gives the most bytes that have been allocated since."""

    def for_foreign_kernels(self) -> AbstractContextManager[object]:
        """Held around a user's code, which may launch kernels by other means than `xp`."""

    def to_host(self, array: Array) -> np.ndarray: ...

    def sparse_matrix(self, matrix: Any, shape: tuple[int, int] | None = None) -> Any:
        """A CSR matrix that multiplies this back end's arrays.

        It is made from SciPy's, or with a shape from (values, (rows, columns)), which are summed.
        """

    def eigensolver(self, size: int) -> str:
        """What `eigh` uses at this size."""

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        """Solve A v = w v and u† A = w u† for finite, moderately scaled A (batch, n, n).

        The results are complex, in no order, and at least as precise as the input. The values
        are NaN for a matrix that the solver gave up on.
        """

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues (batch, n) and eigenvectors (batch, n, n) of Hermitian matrices.

        Both are NaN for a matrix that is not finite or that the solver gave up on.
        """

    def eigh_range(self, matrices: Array, levels: range, vectors: bool) -> tuple[Array, MaybeArray]:
        """The same for only some neighbouring levels. The vectors are None unless asked for."""

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        """Factor finite, moderately scaled doubles (batch, rows, n) as U diag(s) Vh; rows ≥ n.

        The values are NaN for a matrix that the solver gave up on.
        """

    def gram(self, matrices: Array) -> Array:
        """A†A (batch, n, n) for a double-precision stack A (batch, rows, n)."""

    def gram_values(self, matrices: Array) -> Array:
        """The falling roots (batch, n) of the eigenvalues of A†A, for A (batch, rows, n).

        A is in single precision. They are NaN where it is not finite or the solver gave up.
        """
