"""Compiling and launching the package's kernels through CuPy, which uses NVRTC."""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvrtc

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda.array_operations import kernel_cache
from gpuflow.backends.cuda.gpu_launcher import GpuLauncher
from gpuflow.backends.cuda.tensor_maps import tensor_maps
from gpuflow.backends.kernels import MEMORY_NEEDS, Compiled, Kernel

_COMPILERS = 8


class CupyLauncher(GpuLauncher):
    def __init__(self) -> None:
        device = cupy.cuda.Device()
        limit = device.attributes["MaxSharedMemoryPerBlockOptin"]
        super().__init__(int(device.compute_capability), limit)
        self.architecture = "90a" if self.capability == 90 else ""
        self._compilers = ThreadPoolExecutor(_COMPILERS, initializer=device.use)
        self._ahead: dict[tuple[Any, ...], Future[Compiled]] = {}

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            is_new = kernel.key not in self._compiled and kernel.key not in self._ahead
            if is_new and cpu_cores() > 2:  # some will not be needed, and must not delay the rest
                self._ahead[kernel.key] = self._compilers.submit(super()._build, kernel)

    def tensor_maps(
        self, addresses: tuple[int, ...], shapes: tuple[tuple[int, int, int], ...], box_rows: int
    ) -> Any:
        return tensor_maps(addresses, shapes, box_rows)

    def _by_value(self, contents: bytearray, dtype: np.dtype) -> Any:
        """CuPy passes an array of one entry as it is, but copies a record field by field."""
        return np.frombuffer(contents, f"V{len(contents)}")

    def _build(self, kernel: Kernel) -> Compiled:
        if kernel.architecture:
            source = kernel.source(self.shared_limit)
            module = cupy.RawModule(path=_cubin(source, kernel.architecture))
            return self._loaded(module, source, kernel.path.stem, kernel.block)
        ahead = self._ahead.get(kernel.key)
        return super()._build(kernel) if ahead is None else ahead.result()

    def _compile(self, source: str, entry_point: str, block: int) -> Compiled:
        module = cupy.RawModule(code=source, options=("--std=c++17",))
        return self._loaded(module, source, entry_point, block)

    def _loaded(self, module: Any, source: str, entry_point: str, block: int) -> Compiled:
        function, shared, workspace = module.get_function(entry_point), 0, 0
        if MEMORY_NEEDS in source:
            shared, workspace = cupy.ndarray(2, np.int64, module.get_global(MEMORY_NEEDS)).tolist()
            function.max_dynamic_shared_size_bytes = shared

        def start(blocks: int, arguments: Sequence[Any]) -> None:
            function((blocks,), (block,), arguments, shared_mem=shared)

        return Compiled(start, workspace)


def _cubin(source: str, architecture: str) -> str:
    """The path of its machine code, in CuPy's cache. CuPy compiles only for a whole family."""
    options = ["--std=c++17", f"--gpu-architecture=sm_{architecture}"]
    folder = kernel_cache()
    key = hashlib.sha256(repr((source, options, nvrtc.getVersion())).encode()).hexdigest()
    if not (path := folder / f"gpuflow-{key}.cubin").exists():
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, options)
            code = nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(nvrtc.getProgramLog(program)) from error
        finally:
            nvrtc.destroyProgram(program)
        folder.mkdir(parents=True, exist_ok=True)
        (written := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(code)
        written.replace(path)
    return str(path)
