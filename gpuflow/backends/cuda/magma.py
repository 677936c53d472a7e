"""The `magma` back end: the `cupy` one, with dense problems solved by MAGMA, one at a time."""

import ctypes
import math
from ctypes import byref, c_int64, c_void_p
from typing import Any

import cupy
import numpy as np

from gpuflow.backends.base import Array, Eigensystem, Factors
from gpuflow.backends.cpu import geev
from gpuflow.backends.cpu.geev import address, workspace_length
from gpuflow.backends.cuda import augmented
from gpuflow.backends.cuda.backend import CupyBackend
from gpuflow.backends.cuda.magma_search import find_magma
from gpuflow.backends.stacks import falling_roots, in_double, on_device, without_bad_matrices

_NO_VECTORS, _VECTORS, _LOWER = 301, 302, 122


class MagmaBackend(CupyBackend):
    name = "magma"

    def __init__(self) -> None:
        super().__init__()
        self.dense_launcher = None
        self._path = find_magma()
        self._magma = ctypes.CDLL(self._path)
        if status := self._routine("init")():
            raise RuntimeError(f"magma_init gave {status}")
        version = [c_int64() for _ in range(3)]
        self._routine("version")(*map(byref, version))
        self.library = "MAGMA " + ".".join(str(part.value) for part in version)
        # 64-bit integers serve a library built for either width.
        self._geev = geev.Library(
            self._routine, lambda wanted: _VECTORS if wanted else _NO_VECTORS, c_int64
        )

    def _routine(self, name: str) -> Any:
        try:
            return getattr(self._magma, f"magma_{name}")
        except AttributeError:
            raise RuntimeError(f"{self._path} has no magma_{name}") from None

    def eigensolver(self, size: int) -> str:
        return self.library

    def eig(self, matrices: Array, left: bool, right: bool) -> Eigensystem:
        found = geev.eig(self._geev, self.to_host(matrices), left, right, cores=1)
        return Eigensystem(*on_device(found, cupy))

    def svd(self, matrices: Array, vectors: bool) -> Factors:
        """PyTorch's copy of MAGMA has no SVD routine."""
        return augmented.svd(matrices, vectors, self.eigh, cupy)

    def gram_values(self, matrices: Array) -> Array:
        return falling_roots(self.eigh(self.gram(in_double(matrices)))[0], cupy)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """By the routines for device memory: PyTorch's copy of MAGMA has no others."""
        matrices, bad = without_bad_matrices(matrices, cupy)
        (count, size, _), dtype = matrices.shape, matrices.dtype
        routine = self._routine("zheevd_gpu" if dtype.kind == "c" else "dsyevd_gpu")
        columns = matrices.swapaxes(1, 2).copy(order="C")
        values, scratch = np.zeros((count, size)), np.empty((size, size), dtype)
        cupy.cuda.get_current_stream().synchronize()  # MAGMA has streams of its own

        def solve(index: int, workspaces: list[np.ndarray], is_query: bool = False) -> int:
            n, info, matrix = c_int64(size), c_int64(), c_void_p(columns[index].data.ptr)
            spaces = [(address(w), c_int64(-1 if is_query else len(w))) for w in workspaces]
            problem = (_VECTORS, _LOWER, n, matrix, n, address(values[index]), address(scratch), n)
            routine(*problem, *(part for space in spaces for part in space), byref(info))
            return info.value

        kinds = (complex, float, np.int64) if dtype.kind == "c" else (float, np.int64)
        answers = [np.zeros(1, kind) for kind in kinds]
        solve(0, answers, is_query=True)
        workspaces = [np.empty(workspace_length(answer), answer.dtype) for answer in answers]
        failed = cupy.asarray([solve(index, workspaces) != 0 for index in range(count)])
        cupy.cuda.Device().synchronize()
        found = cupy.asarray(values)
        if bad is not None:
            failed |= bad
        found[failed] = columns[failed] = math.nan
        return found, columns.swapaxes(1, 2)
