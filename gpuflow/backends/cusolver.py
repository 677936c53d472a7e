"""cuSOLVER's batched Hermitian eigensolver, which CuPy does not bind."""

import math

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

from gpuflow.backends.base import Array, any_of, without_bad_matrices

# The solver fails near 32,000 matrices or 2³¹ entries in one call.
_MOST_MATRICES = 16_384
_MOST_ENTRIES = 2**26
_NEGLIGIBLE = 1e-22
_WITH_VECTORS, _LOWER = 1, 0
_FLOAT64, _COMPLEX128 = 1, 5  # cudaDataType


def batched_eigh(matrices: Array) -> tuple[Array, Array]:
    matrices, bad = without_bad_matrices(matrices, cupy)
    count, size, _ = matrices.shape
    sizes = abs(matrices)
    # Entries whose squares underflow make the solver return NaN. These are far below rounding.
    kept = sizes > _NEGLIGIBLE * sizes.max(axis=(1, 2), keepdims=True)
    columns = cupy.empty(matrices.shape, matrices.dtype)  # cuSOLVER is column-major
    cupy.multiply(matrices, kept, out=columns.swapaxes(1, 2))
    del sizes, kept
    values = cupy.empty((count, size))
    info = cupy.zeros(count, np.int32)
    length = max(1, min(_MOST_MATRICES, _MOST_ENTRIES // size**2))
    parameters = cusolverDn.create_params()
    try:
        for first in range(0, count, length):
            part = slice(first, first + length)
            _solve_in_place(parameters, columns[part], values[part], info[part])
        failed = info != 0 if bad is None else (info != 0) | bad
        if any_of(failed):
            values[failed] = columns[failed] = math.nan
    finally:
        cusolverDn.destroy_params(parameters)
    return values, columns.swapaxes(1, 2)


def _solve_in_place(parameters: int, columns: Array, values: Array, info: Array) -> None:
    count, size, _ = columns.shape
    kind = _COMPLEX128 if columns.dtype.kind == "c" else _FLOAT64
    handle = cupy.cuda.device.get_cusolver_handle()
    cusolverDn.set_stream(handle, cupy.cuda.get_current_stream().ptr)
    problem = (handle, parameters, _WITH_VECTORS, _LOWER, size, kind, columns.data.ptr, size)
    results = (_FLOAT64, values.data.ptr, kind)
    device_bytes, host_bytes = cusolverDn.xsyev_batched_buffer_size(*problem, *results, count)
    on_device = cupy.zeros(device_bytes, np.uint8)  # version 11.7.1 reads it before writing it
    on_host = np.zeros(host_bytes, np.uint8)
    workspace = (on_device.data.ptr, device_bytes, on_host.ctypes.data, host_bytes)
    cusolverDn.xsyev_batched(*problem, *results, *workspace, info.data.ptr, count)
