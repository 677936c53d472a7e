"""A back end that runs the linear-algebra kernels on the CPU, so that CI can test their logic."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from gpuflow.backends.base import BLOCK_THREADS
from gpuflow.backends.cpu.backend import NumpyBackend
from gpuflow.backends.cuda import hermitian_kernels
from gpuflow.backends.cuda.sources import cuda_source
from gpuflow.linalg.dense.eig import eig_kernel
from gpuflow.linalg.dense.svd import gram_kernels, svd_kernel

COMPILER = shutil.which("g++")
HEADER = Path(__file__).with_name("cuda.h")


@cache
def compiled(source, name):
    entry = f'extern "C" void launch(int blocks, int block, void** arguments) {{ emulator::launch({name}, blocks, block, arguments); }}'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        options = [
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-fno-strict-aliasing",
            "-include",
            HEADER,
        ]
        command = [COMPILER, *options, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source + entry, text=True, check=True)
        return ctypes.CDLL(library).launch


class EmulatedLauncher:
    capability = 90
    shared_limit = 48 * 1024  # so that small matrices already spill into the workspace

    def kernel(self, file, name, definitions, block=BLOCK_THREADS, shared_bytes=0):
        assert shared_bytes <= self.shared_limit
        run = compiled(cuda_source(file, definitions), name)

        def launch(threads, *arguments):
            assert threads > 0
            assert all(x.flags.c_contiguous for x in arguments)
            cells = [np.array(x.ctypes.data if isinstance(x, np.ndarray) else x) for x in arguments]
            addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            run(-(-threads // block), block, addresses)

        return launch


class EmulatedBackend(NumpyBackend):
    launcher = EmulatedLauncher()
    small_svd_rows = 16

    def eig(self, matrices, left, right):
        return eig_kernel.eig(matrices, left, right, self.launcher, np)

    def eigh(self, matrices):
        size, is_complex = matrices.shape[1], matrices.dtype.kind == "c"
        if size > 4 and hermitian_kernels.can_take(size, is_complex, self.launcher):
            return hermitian_kernels.eigh(matrices, self.launcher, np)
        return super().eigh(matrices)

    def svd(self, matrices, vectors):
        return svd_kernel.svd(matrices, vectors, self.launcher, np)

    def gram_values(self, matrices):
        return gram_kernels.singular_values(matrices, self, self.launcher)
