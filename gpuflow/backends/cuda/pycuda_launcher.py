"""Compiling and launching the package's kernels through PyCUDA, in the context that CuPy uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from pycuda import driver
from pycuda.compiler import SourceModule

from gpuflow.backends.cuda.gpu_launcher import GpuLauncher
from gpuflow.backends.kernels import MEMORY_NEEDS, Compiled


class PycudaLauncher(GpuLauncher):
    def __init__(self) -> None:
        driver.init()
        device = driver.Device(cupy.cuda.Device().id)
        major, minor = device.compute_capability()
        limit = device.get_attribute(driver.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        super().__init__(10 * major + minor, limit)
        self._context = device.retain_primary_context()

    @contextmanager
    def in_context(self) -> Iterator[None]:
        """PyCUDA keeps its own stack of contexts for each thread."""
        self._context.push()
        try:
            yield
        except driver.MemoryError as error:
            raise MemoryError(str(error)) from None
        finally:
            self._context.pop()

    def _compile(self, source: str, entry_point: str, block: int) -> Compiled:
        with self.in_context():
            module = SourceModule(source, no_extern_c=True, options=["--std=c++17"])
            function, needs = module.get_function(entry_point), np.zeros(2, np.int64)
            if MEMORY_NEEDS in source:
                driver.memcpy_dtoh(needs, module.get_global(MEMORY_NEEDS)[0])
            shared, workspace = needs.tolist()
            function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)

        def start(blocks: int, arguments: Sequence[Any]) -> None:
            values = [np.uintp(x.data.ptr) if isinstance(x, cupy.ndarray) else x for x in arguments]
            stream = cupy.cuda.get_current_stream()
            if stream.ptr:  # PyCUDA launches on the default stream, which another may not wait for
                stream.synchronize()
            with self.in_context():
                function(*values, grid=(blocks, 1), block=(block, 1, 1), shared=shared)
                if stream.ptr:
                    self._context.synchronize()

        return Compiled(start, workspace)
