"""The `numpy` back end."""

import platform
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gpuflow.backends import geev
from gpuflow.backends.base import (
    Array,
    ArrayModule,
    Eigensystem,
    Launcher,
    in_double,
    without_bad_matrices,
)
from gpuflow.backends.cores import blas_threads


class NumpyBackend:
    name = "numpy"
    device = f"CPU ({platform.machine()})"
    xp: ArrayModule = np
    launcher: Launcher | None = None
    block_bytes = 2**18  # two such buffers stay in a core's L2 cache

    def batch_bytes(self) -> int:
        return 24 * 2**20

    def exclusive(self) -> AbstractContextManager[object]:
        return nullcontext()

    def release_memory(self) -> None:
        """NumPy keeps no pool."""

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def eigensolver(self, size: int) -> str:
        return "LAPACK"

    def general_eigensolver(self, count: int, size: int, left: bool) -> str:
        return "LAPACK"

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        return geev.eig(geev.LAPACK, in_double(matrices), left, right, blas_threads())

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        matrices, bad = without_bad_matrices(matrices, np)
        values, vectors = _eigh_or_nan(matrices)
        if bad is not None:
            values[bad] = vectors[bad] = np.nan
        return values, vectors


def _eigh_or_nan(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.linalg.eigh(matrices)
    except np.linalg.LinAlgError:
        # NumPy fails the whole stack for one matrix: bisect to find it.
        if len(matrices) == 1:
            return np.full(matrices.shape[:2], np.nan), np.full_like(matrices, np.nan)
        values, vectors = zip(*map(_eigh_or_nan, np.array_split(matrices, 2)), strict=True)
        return np.concatenate(values), np.concatenate(vectors)


CPU = NumpyBackend()
