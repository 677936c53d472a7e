"""Compiling and launching the package's kernels through CuPy, which uses NVRTC."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda.gpu_launcher import GpuLauncher
from gpuflow.backends.kernels import MEMORY_NEEDS, Compiled, Kernel

_COMPILERS = 8


class CupyLauncher(GpuLauncher):
    def __init__(self) -> None:
        device = cupy.cuda.Device()
        limit = device.attributes["MaxSharedMemoryPerBlockOptin"]
        super().__init__(int(device.compute_capability), limit)
        self._compilers = ThreadPoolExecutor(_COMPILERS, initializer=device.use)
        self._ahead: dict[tuple[Any, ...], Future[Compiled]] = {}

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            is_new = kernel.key not in self._compiled and kernel.key not in self._ahead
            if is_new and cpu_cores() > 2:  # some will not be needed, and must not delay the rest
                self._ahead[kernel.key] = self._compilers.submit(super()._build, kernel)

    def _build(self, kernel: Kernel) -> Compiled:
        ahead = self._ahead.get(kernel.key)
        return super()._build(kernel) if ahead is None else ahead.result()

    def _compile(self, source: str, entry_point: str, block: int) -> Compiled:
        module = cupy.RawModule(code=source, options=("--std=c++17",))
        function, shared, workspace = module.get_function(entry_point), 0, 0
        if MEMORY_NEEDS in source:
            shared, workspace = cupy.ndarray(2, np.int64, module.get_global(MEMORY_NEEDS)).tolist()
            function.max_dynamic_shared_size_bytes = shared

        def start(blocks: int, arguments: Sequence[Any]) -> None:
            function((blocks,), (block,), arguments, shared_mem=shared)

        return Compiled(start, workspace)
