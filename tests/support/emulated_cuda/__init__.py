"""A back end that runs the CUDA kernels on the CPU, so that CI can test their logic."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from gpuflow.backends.cpu.backend import NumpyBackend
from gpuflow.backends.cuda import eigh_kernels
from gpuflow.backends.kernels import MEMORY_NEEDS, Compiled, Launcher

COMPILER = shutil.which("g++")
HEADER = Path(__file__).with_name("cuda.h")


# A fortified longjmp refuses to move between stacks.
OPTIONS = [
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fno-gnu-unique",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]


@cache
def scratch_folder():
    """It holds the header precompiled, since parsing that takes longer than most kernels do."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(HEADER, folder.name)
    subprocess.run([COMPILER, *OPTIONS, "-x", "c++-header", header], check=True)
    return folder


@cache
def compiled(source, name):
    entry = f'extern "C" void launch(int blocks, int block, void** arguments) {{ emulator::launch({name}, blocks, block, arguments); }}'
    header = Path(scratch_folder().name, HEADER.name)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [
            COMPILER,
            *OPTIONS,
            "-shared",
            "-include",
            header,
            "-x",
            "c++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=source + entry, text=True, check=True)
        return ctypes.CDLL(library)


class EmulatedLauncher(Launcher):
    def _compile(self, source, entry_point, block):
        library, shared, workspace = compiled(source, entry_point), 0, 0
        if MEMORY_NEEDS in source:
            shared, workspace = (ctypes.c_int64 * 2).in_dll(library, MEMORY_NEEDS)
        assert shared <= self.shared_limit

        def start(blocks, arguments):
            assert blocks > 0
            assert all(x.flags.c_contiguous for x in arguments)
            cells = [np.array(x.ctypes.data if isinstance(x, np.ndarray) else x) for x in arguments]
            addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            library.launch(blocks, block, addresses)

        return Compiled(start, workspace)


class EmulatedBackend(NumpyBackend):
    def __init__(self, capability=90, shared_limit=48 * 1024):
        """With that little shared memory, small matrices already spill into the workspace."""
        self.launcher = self.dense_launcher = EmulatedLauncher(capability, shared_limit)

    def eigh(self, matrices):
        if eigh_kernels.can_take(matrices.shape[1], matrices.itemsize, self.launcher):
            return eigh_kernels.eigh(matrices, self.launcher, np)
        return super().eigh(matrices)
