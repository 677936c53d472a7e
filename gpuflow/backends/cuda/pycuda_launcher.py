"""Compiling and launching the package's kernels through PyCUDA, in the context that CuPy uses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cupy
from pycuda import driver
from pycuda.compiler import SourceModule

from gpuflow.backends.base import BLOCK_THREADS, Launch
from gpuflow.backends.cuda.sources import cuda_source


class PycudaLauncher:
    def __init__(self) -> None:
        driver.init()
        device = driver.Device(cupy.cuda.Device().id)
        major, minor = device.compute_capability()
        self.capability: int = 10 * major + minor
        self.shared_limit: int = device.get_attribute(
            driver.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        )
        self._context = device.retain_primary_context()
        self._functions: dict[tuple[Any, ...], Any] = {}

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

    def kernel(
        self,
        file: str,
        name: str,
        definitions: Mapping[str, str],
        block: int = BLOCK_THREADS,
        shared_bytes: int = 0,
    ) -> Launch:
        key = (file, name, shared_bytes, *definitions.items())

        def prepared(arguments: tuple[Any, ...]) -> Any:
            if key not in self._functions:
                source = cuda_source(file, definitions)
                module = SourceModule(source, no_extern_c=True, options=["--std=c++17"])
                function = module.get_function(name)
                limit = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(limit, shared_bytes)
                types = ["P" if isinstance(x, cupy.ndarray) else x.dtype.char for x in arguments]
                self._functions[key] = function.prepare("".join(types))
            return self._functions[key]

        def launch(threads: int, *arguments: Any) -> None:
            values = [x.data.ptr if isinstance(x, cupy.ndarray) else x.item() for x in arguments]
            grid, stream = (-(-threads // block), 1), cupy.cuda.get_current_stream()
            if stream.ptr:  # PyCUDA launches on the default stream, which another may not wait for
                stream.synchronize()
            with self.in_context():
                function = prepared(arguments)
                function.prepared_call(grid, (block, 1, 1), *values, shared_size=shared_bytes)
                if stream.ptr:
                    self._context.synchronize()

        return launch
