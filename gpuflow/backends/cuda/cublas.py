"""The cuBLAS product for which CuPy would first copy an operand."""

from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas

from gpuflow.backends.base import Array

_AS_IT_IS, _ADJOINT = 0, 2


def gram(matrices: Any) -> Array:
    """A†A of a stack in double precision. To column-major cuBLAS, that is X X† with X = Aᵀ."""
    matrices = cupy.ascontiguousarray(matrices)
    (count, rows, size), dtype = matrices.shape, matrices.dtype
    found, one, zero = cupy.empty((count, size, size), dtype), np.ones(1, dtype), np.zeros(1, dtype)
    handle, operand = cupy.cuda.device.get_cublas_handle(), (matrices.data.ptr, size, rows * size)
    cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)
    multiply = cublas.zgemm_strided_batched if dtype.kind == "c" else cublas.dgemm_strided_batched
    problem = (_AS_IT_IS, _ADJOINT, size, size, rows, one.ctypes.data, *operand, *operand)
    multiply(handle, *problem, zero.ctypes.data, found.data.ptr, size, size * size, count)
    return found
