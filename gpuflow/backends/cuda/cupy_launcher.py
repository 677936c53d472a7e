"""Compiling and launching the package's kernels through CuPy, which uses NVRTC."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from gpuflow.backends.kernels import MEMORY_NEEDS, Compiled, Launcher


class CupyLauncher(Launcher):
    def __init__(self) -> None:
        device = cupy.cuda.Device()
        limit = device.attributes["MaxSharedMemoryPerBlockOptin"]
        super().__init__(int(device.compute_capability), limit)

    def _compile(self, source: str, entry_point: str, block: int) -> Compiled:
        module = cupy.RawModule(code=source, options=("--std=c++17",))
        function, shared, workspace = module.get_function(entry_point), 0, 0
        if MEMORY_NEEDS in source:
            shared, workspace = cupy.ndarray(2, np.int64, module.get_global(MEMORY_NEEDS)).tolist()
            function.max_dynamic_shared_size_bytes = shared

        def start(blocks: int, arguments: Sequence[Any]) -> None:
            function((blocks,), (block,), arguments, shared_mem=shared)

        return Compiled(start, workspace)
