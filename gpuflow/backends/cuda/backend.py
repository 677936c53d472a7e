"""The `cupy` and `pycuda` back ends. Import it only in a process that is to use a GPU."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Eigensystem, Factors, MaybeArray
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda import array_operations, cublas, cusolver, eigh_kernels
from gpuflow.backends.cuda.cupy_launcher import CupyLauncher
from gpuflow.backends.cuda.devices import OLDEST_FOR_CUDA_13, Gpu, visible_gpus
from gpuflow.backends.cuda.pycuda_context import current_for_pycuda
from gpuflow.backends.kernels import Launcher
from gpuflow.backends.stacks import falling_roots, in_double
from gpuflow.backends.tuning import OF_A_GPU

_SMALL_BYTES = 2**20
_LARGEST_SOLVED_WHOLE = 512  # up to here, cuSOLVER solves a batch at once
_KEPT_PINNED_BYTES = 128 * 2**20  # in one array; those of a usual task are about half as large


def _require_toolkit_for(gpu: Gpu) -> None:
    if gpu.capability < OLDEST_FOR_CUDA_13 and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        raise RuntimeError(f"CUDA 13 cannot compile for the {gpu.name}")


class CupyBackend:
    """Uses the current GPU. That is the first visible one, which dask-cuda gives to a worker."""

    name = "cupy"
    xp: ArrayModule = cupy
    tuning = OF_A_GPU
    block_bytes = 2**31
    library = "cuSOLVER"

    def __init__(self, launcher: Launcher | None = None) -> None:
        self._launcher = launcher or CupyLauncher()
        self.launcher: Launcher | None = self._launcher
        self.dense_launcher: Launcher | None = self._launcher
        self._gpu = visible_gpus()[int(cupy.cuda.Device().id)]
        self.cores = max(1, cpu_cores() // len(visible_gpus()))
        self.device = self._gpu.name
        self.memory_bytes: int | None = self._gpu.memory_bytes
        self._lock = threading.Lock()
        self._largest_pinned, self._is_warm = 0, False
        # A broken installation fails here, not in a task.
        _require_toolkit_for(self._gpu)
        cupy.cuda.device.get_cusolver_handle()
        cusolver.require_batched_solvers()

    def warm_up(self) -> None:
        was_warm, self._is_warm = self._is_warm, True
        if not was_warm and self.cores > 2:  # one more core could not get ahead of the sweep
            array_operations.compile_side_by_side(self.cores - 1)

    def batch_bytes(self) -> int:
        return self._gpu.batch_bytes()

    def exclusive(self) -> AbstractContextManager[object]:
        return self._lock

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        # Pinning takes longer than a small sweep computes, so modest buffers stay for the next.
        if self._largest_pinned > _KEPT_PINNED_BYTES:
            cupy.get_default_pinned_memory_pool().free_all_blocks()
            self._largest_pinned = 0

    def watching_memory(self) -> AbstractContextManager[Callable[[], int]]:
        self.release_memory()
        pool = cupy.get_default_memory_pool()
        before = pool.total_bytes()
        return nullcontext(lambda: int(pool.total_bytes() - before))

    def for_foreign_kernels(self) -> AbstractContextManager[object]:
        return current_for_pycuda()

    def to_host(self, array: Array) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        # A copy to pinned memory is several times as fast, and its pool spares page faults.
        pinned = None
        if array.nbytes > _SMALL_BYTES:
            self._largest_pinned = max(self._largest_pinned, array.nbytes)
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
        host: np.ndarray = cupy.asnumpy(array, out=pinned)
        return host

    def sparse_matrix(self, matrix: Any, shape: tuple[int, int] | None = None) -> Any:
        from cupyx.scipy.sparse import coo_matrix, csr_matrix  # slow to import, and seldom needed

        if shape is not None:
            return coo_matrix(matrix, shape=shape).tocsr()
        arrays = tuple(map(cupy.asarray, (matrix.data, matrix.indices, matrix.indptr)))
        return csr_matrix(arrays, shape=matrix.shape)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        if eigh_kernels.can_take(matrices.shape[1], matrices.itemsize, self._launcher):
            return eigh_kernels.eigh(matrices, self._launcher, cupy)
        return cusolver.batched_eigh(matrices)

    def eigh_range(self, matrices: Array, levels: range, vectors: bool) -> tuple[Array, MaybeArray]:
        size, kept = matrices.shape[1], slice(levels.start, levels.stop)
        is_large = self.dense_launcher is not None and size > _LARGEST_SOLVED_WHOLE
        if is_large and vectors and len(levels) <= size // 2:
            return cusolver.eigh_range(matrices, levels)
        values, found = (
            cusolver.batched_eigh(matrices, vectors) if is_large else self.eigh(matrices)
        )
        return values[:, kept], found[..., kept] if vectors else None

    def eigensolver(self, size: int) -> str:
        takes = [eigh_kernels.can_take(size, itemsize, self._launcher) for itemsize in (8, 16)]
        return ("cuSOLVER", "a CUDA kernel if real, else cuSOLVER", "a CUDA kernel")[sum(takes)]

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        assert not left, "cuSOLVER has no left eigenvectors"
        return cusolver.eig(in_double(matrices), right)

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        return cusolver.polar_svd(matrices, vectors)

    def gram(self, matrices: Array) -> Array:
        return cublas.gram(matrices)

    def gram_values(self, matrices: Array) -> Array:
        squares, _ = cusolver.batched_eigh(self.gram(in_double(matrices)), vectors=False)
        return falling_roots(squares, cupy)


class PycudaBackend(CupyBackend):
    name = "pycuda"

    def __init__(self) -> None:
        from gpuflow.backends.cuda.pycuda_launcher import PycudaLauncher

        super().__init__(PycudaLauncher())
