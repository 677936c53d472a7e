"""The `cupy` back end. Import it only in a process that is to use a GPU."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from gpuflow.backends.base import BLOCK_THREADS, Array, ArrayModule, Launch
from gpuflow.backends.cusolver import batched_eigh
from gpuflow.backends.devices import visible_gpus
from gpuflow.backends.sources import cuda_source

_LARGEST_FOR_A_THREAD = 4
_SMALL_BYTES = 2**20


class CupyLauncher:
    def __init__(self) -> None:
        self.capability = int(cupy.cuda.Device(0).compute_capability)
        self._kernels: dict[tuple[Any, ...], Any] = {}

    def kernel(self, file: str, name: str, definitions: Mapping[str, str]) -> Launch:
        key = (file, name, *definitions.items())
        if key not in self._kernels:
            source = cuda_source(file, definitions)
            self._kernels[key] = cupy.RawKernel(source, name, options=("--std=c++17",))
        kernel = self._kernels[key]

        def launch(threads: int, *arguments: Any) -> None:
            kernel((-(-threads // BLOCK_THREADS),), (BLOCK_THREADS,), arguments)

        return launch


class CupyBackend:
    """Uses the first visible GPU, which is the one that dask-cuda gives to a worker."""

    name = "cupy"
    xp: ArrayModule = cupy
    block_bytes = 2**31

    def __init__(self) -> None:
        self.launcher = CupyLauncher()
        self._gpu = visible_gpus()[0]
        self.device = self._gpu.name
        self._lock = threading.Lock()
        cupy.cuda.device.get_cusolver_handle()  # a broken installation fails here, not in a task

    def batch_bytes(self) -> int:
        return self._gpu.batch_bytes()

    def exclusive(self) -> AbstractContextManager[object]:
        return self._lock

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def to_host(self, array: Array) -> np.ndarray:
        # A copy to pinned memory is several times as fast, and its pool spares page faults.
        pinned = (
            cupyx.empty_pinned(array.shape, array.dtype) if array.nbytes > _SMALL_BYTES else None
        )
        host: np.ndarray = cupy.asnumpy(array, out=pinned)
        return host

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        count, size, _ = matrices.shape
        if size > _LARGEST_FOR_A_THREAD:
            return batched_eigh(matrices)
        matrices = cupy.ascontiguousarray(matrices)
        values, vectors = cupy.empty((count, size)), cupy.empty_like(matrices)
        macros = {"N": str(size), "COMPLEX": str(int(matrices.dtype.kind == "c"))}
        launch = self.launcher.kernel("eigh_thread.cu", "eigh", macros)
        launch(count, np.int64(count), matrices, values, vectors)
        return values, vectors

    def eigensolver(self, size: int) -> str:
        return "cuSOLVER" if size > _LARGEST_FOR_A_THREAD else "Jacobi rotations in a CUDA kernel"
