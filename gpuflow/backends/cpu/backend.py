"""The `numpy` back end."""

import platform
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array, ArrayModule, Eigensystem, Factors, MaybeArray
from gpuflow.backends.cpu import geev
from gpuflow.backends.cpu.cores import blas_threads, on_cores
from gpuflow.backends.kernels import Launcher
from gpuflow.backends.stacks import falling_roots, in_double, without_bad_matrices
from gpuflow.backends.tuning import OF_A_CPU

Routine = Callable[[np.ndarray], Sequence[np.ndarray]]
_GIL_FREE_VALUES = 500  # NumPy keeps the GIL for a call that returns no more than these
# For a smaller matrix, or a larger share of its levels, solving for all of them is faster.
_LEAST_FOR_A_RANGE, _RANGE_SHARE = 32, 5


class NumpyBackend:
    name = "numpy"
    device = f"CPU ({platform.machine()})"
    xp: ArrayModule = np
    tuning = OF_A_CPU
    library, cores = "LAPACK", 1
    launcher: Launcher | None = None
    dense_launcher: Launcher | None = None
    block_bytes = 2**18  # two such buffers stay in a core's L2 cache
    memory_bytes: int | None = None

    def warm_up(self) -> None:
        """NumPy's operations come compiled."""

    def batch_bytes(self) -> int:
        return 24 * 2**20

    def exclusive(self) -> AbstractContextManager[object]:
        return nullcontext()

    def release_memory(self) -> None:
        """NumPy keeps no pool."""

    @contextmanager
    def watching_memory(self) -> Iterator[Callable[[], int]]:
        if tracemalloc.is_tracing():  # the program's own measurement is left alone
            yield lambda: 0
            return
        tracemalloc.start()
        try:
            yield lambda: tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def for_foreign_kernels(self) -> AbstractContextManager[object]:
        return nullcontext()

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def sparse_matrix(self, matrix: Any, shape: tuple[int, int] | None = None) -> Any:
        return matrix if shape is None else sparse.csr_array(matrix, shape=shape)

    def eigensolver(self, size: int) -> str:
        return self.library

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        return geev.eig(geev.LAPACK, in_double(matrices), left, right, blas_threads())

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        matrices, bad = without_bad_matrices(matrices, np)
        values, vectors = _on_cores_or_nan(np.linalg.eigh, matrices, blas_threads())
        if bad is not None:
            values[bad] = vectors[bad] = np.nan
        return values, vectors

    def eigh_range(self, matrices: Array, levels: range, vectors: bool) -> tuple[Array, MaybeArray]:
        matrices, bad = without_bad_matrices(matrices, np)
        size, kept = matrices.shape[1], slice(levels.start, levels.stop)
        if not vectors:
            found = _on_cores_or_nan(
                lambda a: [np.linalg.eigvalsh(a)[:, kept]], matrices, blas_threads()
            )
        elif size >= _LEAST_FOR_A_RANGE and len(levels) <= size // _RANGE_SHARE:
            found = _on_cores_or_nan(partial(_some_vectors, levels), matrices, blas_threads())
        else:
            found = [x[..., kept] for x in self.eigh(matrices)]
        for array in found if bad is not None else ():
            array[bad] = np.nan
        return found[0], found[1] if vectors else None

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        return lapack_svd(matrices, vectors, blas_threads())

    def gram(self, matrices: Array) -> Array:
        rows = matrices.swapaxes(1, 2)
        return (rows.conj() if matrices.dtype.kind == "c" else rows) @ matrices

    def gram_values(self, matrices: Array) -> Array:
        return _on_cores_or_nan(_gram_values, matrices, blas_threads())[0]


def lapack_svd(matrices: np.ndarray, vectors: bool, cores: int) -> Factors:
    """Factor each A of (batch, rows, n) as U diag(s) Vh on so many cores; NaN where that fails."""
    if not vectors:
        return Factors(*_on_cores_or_nan(lambda a: [np.linalg.svdvals(a)], matrices, cores))
    u, values, vh = _on_cores_or_nan(partial(np.linalg.svd, full_matrices=False), matrices, cores)
    return Factors(values, u, vh)


def _some_vectors(levels: range, matrices: np.ndarray) -> list[np.ndarray]:
    return [np.array(x) for x in zip(*(_eigenpairs(a, levels) for a in matrices), strict=True)]


def _eigenpairs(matrix: np.ndarray, levels: range) -> tuple[np.ndarray, np.ndarray]:
    """By LAPACK's bisection and inverse iteration, or else from the whole spectrum.

    Where the range ends inside a cluster, bisection can return too few levels without a word, and
    inverse iteration can fail.
    """
    from scipy.linalg import eigh

    with suppress(np.linalg.LinAlgError):
        ends = levels[0], levels[-1]
        values, vectors = eigh(matrix, subset_by_index=ends, check_finite=False, driver="evx")
        if len(values) == len(levels):
            return values, vectors
    values, vectors = np.linalg.eigh(matrix)
    return values[levels], vectors[:, levels]


def _gram_values(matrices: np.ndarray) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        squares, bad = without_bad_matrices(CPU.gram(in_double(matrices)), np)
    values = falling_roots(np.linalg.eigvalsh(squares), np)
    if bad is not None:
        values[bad] = np.nan
    return [values]


def _on_cores_or_nan(routine: Routine, matrices: np.ndarray, cores: int) -> list[np.ndarray]:
    found = {}

    def solve(part: slice) -> None:
        found[part.start] = _or_nan(routine, matrices[part])

    on_cores(solve, matrices.shape, cores, least=_GIL_FREE_VALUES // matrices.shape[2] + 1)
    return _joined([found[first] for first in sorted(found)])


def _or_nan(routine: Routine, matrices: np.ndarray) -> Sequence[np.ndarray]:
    try:
        return routine(matrices)
    except np.linalg.LinAlgError:
        # NumPy fails the whole stack for one matrix: bisect to find it.
        if len(matrices) == 1:
            return [x * np.nan for x in routine(np.zeros_like(matrices))]
        return _joined([_or_nan(routine, half) for half in np.array_split(matrices, 2)])


def _joined(parts: list[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(x) if len(parts) > 1 else x[0] for x in zip(*parts, strict=True)]


CPU = NumpyBackend()
