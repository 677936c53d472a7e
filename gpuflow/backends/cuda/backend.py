"""The `cupy` and `pycuda` back ends. Import it only in a process that is to use a GPU."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuflow.backends.base import (
    BLOCK_THREADS,
    Array,
    ArrayModule,
    Eigensystem,
    Factors,
    Launch,
    Launcher,
    any_of,
    falling_roots,
    in_double,
)
from gpuflow.backends.cpu import geev
from gpuflow.backends.cpu.backend import lapack_svd
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda import cublas, cusolver, hermitian_kernels
from gpuflow.backends.cuda.devices import OLDEST_FOR_CUDA_13, Gpu, visible_gpus
from gpuflow.backends.cuda.sources import cuda_source
from gpuflow.linalg.dense.eig import eig_kernel, eig_routes
from gpuflow.linalg.dense.svd import gram_kernels, svd_kernel

_SMALL_BYTES = 2**20
_KEPT_PINNED_BYTES = 64 * 2**20  # in one array


class CupyLauncher:
    def __init__(self) -> None:
        self._device = cupy.cuda.Device()
        self.capability = int(self._device.compute_capability)
        self._kernels: dict[tuple[Any, ...], Any] = {}

    @property
    def shared_limit(self) -> int:
        return int(self._device.attributes["MaxSharedMemoryPerBlockOptin"])

    def kernel(
        self,
        file: str,
        name: str,
        definitions: Mapping[str, str],
        block: int = BLOCK_THREADS,
        shared_bytes: int = 0,
    ) -> Launch:
        key = (file, name, shared_bytes, *definitions.items())
        if key not in self._kernels:
            compiled = cupy.RawKernel(cuda_source(file, definitions), name, ("--std=c++17",))
            if shared_bytes:
                compiled.max_dynamic_shared_size_bytes = shared_bytes
            self._kernels[key] = compiled
        kernel = self._kernels[key]

        def launch(threads: int, *arguments: Any) -> None:
            kernel((-(-threads // block),), (block,), arguments, shared_mem=shared_bytes)

        return launch


def _require_toolkit_for(gpu: Gpu) -> None:
    if gpu.capability < OLDEST_FOR_CUDA_13 and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        raise RuntimeError(f"CUDA 13 cannot compile for the {gpu.name}")


class CupyBackend:
    """Uses the current GPU. That is the first visible one, which dask-cuda gives to a worker."""

    name = "cupy"
    xp: ArrayModule = cupy
    block_bytes = 2**31
    small_svd_rows = 16

    def __init__(self, launcher: Launcher | None = None) -> None:
        self.launcher = launcher or CupyLauncher()
        self._gpu = visible_gpus()[int(cupy.cuda.Device().id)]
        self._cores = max(1, cpu_cores() // len(visible_gpus()))
        self.device = self._gpu.name
        self.memory_bytes: int | None = self._gpu.memory_bytes
        self._lock = threading.Lock()
        self._largest_pinned = 0
        # A broken installation fails here, not in a task.
        _require_toolkit_for(self._gpu)
        cupy.cuda.device.get_cusolver_handle()
        cusolver.require_batched_solvers()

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

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        if hermitian_kernels.can_take(matrices.shape[1], matrices.dtype.kind == "c", self.launcher):
            return hermitian_kernels.eigh(matrices, self.launcher, cupy)
        return cusolver.batched_eigh(matrices)

    def eigensolver(self, size: int) -> str:
        takes = [hermitian_kernels.can_take(size, kind, self.launcher) for kind in (False, True)]
        return ("cuSOLVER", "a CUDA kernel if real, else cuSOLVER", "a CUDA kernel")[sum(takes)]

    def general_eigensolver(self, count: int, size: int, left: bool) -> str:
        return eig_routes.fastest(count, size, left, self._cores)

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        solver = self.general_eigensolver(len(matrices), matrices.shape[1], left)
        if solver == eig_routes.KERNEL:
            return eig_kernel.eig(matrices, left, right, self.launcher, cupy)
        if solver == eig_routes.XGEEV:
            return cusolver.eig(in_double(matrices), right)
        on_host = self.to_host(in_double(matrices))
        return self.on_device(geev.eig(geev.LAPACK, on_host, left, right, self._cores))

    def svd_solver(self, count: int, rows: int, size: int, vectors: bool) -> str:
        is_own = svd_kernel.is_fastest(count, rows, size, vectors)
        return "bidiagonal QR in a CUDA kernel" if is_own else "cuSOLVER"

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        count, rows, size = matrices.shape
        if svd_kernel.is_fastest(count, rows, size, vectors):
            found = svd_kernel.svd(matrices, vectors, self.launcher, cupy)
        else:
            found = cusolver.polar_svd(matrices, vectors)
        if any_of(failed := cupy.isnan(found.values[:, 0])):
            again = lapack_svd(self.to_host(matrices[failed]), vectors, self._cores)
            for kept, new in zip(found, again, strict=True):
                if kept is not None:
                    kept[failed] = cupy.asarray(new)
        return found

    def gram(self, matrices: Array) -> Array:
        return cublas.gram(matrices)

    def gram_solver(self, count: int, size: int, dtype: np.dtype) -> str:
        is_own = gram_kernels.is_fastest(count, size, dtype.kind == "c", self.launcher)
        return "bisection in a CUDA kernel" if is_own else "cuSOLVER"

    def gram_values(self, matrices: Array) -> Array:
        count, _, size = matrices.shape
        if gram_kernels.is_fastest(count, size, matrices.dtype.kind == "c", self.launcher):
            return gram_kernels.singular_values(matrices, self, self.launcher)
        squares, _ = cusolver.batched_eigh(self.gram(in_double(matrices)), vectors=False)
        return falling_roots(squares, cupy)

    @staticmethod
    def on_device(found: Eigensystem) -> Eigensystem:
        return Eigensystem(*(None if x is None else cupy.asarray(x) for x in found))


class PycudaBackend(CupyBackend):
    name = "pycuda"

    def __init__(self) -> None:
        from gpuflow.backends.cuda.pycuda_launcher import PycudaLauncher

        super().__init__(PycudaLauncher())
