"""The descriptions of arrays from which the copy engine of compute capability 9.0 fetches."""

import ctypes
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np

_BYTES, _ALIGNMENT = 128, 64
_BOX_WIDTH, _ENTRY_BYTES = 64, 2
# From the enumerations in cuda.h.
_UINT16, _NOT_INTERLEAVED, _SWIZZLED_BY_128, _PROMOTED_BY_128, _ZEROS_OUTSIDE = 1, 0, 3, 2, 0


@cache
def _encode() -> Any:
    """CuPy does not offer this function of the driver."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


@lru_cache(256)
def tensor_maps(
    addresses: tuple[int, ...], shapes: tuple[tuple[int, int, int], ...], box_rows: int
) -> np.ndarray:
    """One kernel argument with a map for each contiguous stack of 16-bit matrices."""
    cupy.cuda.Device().use()  # the thread of a backward pass may have no context yet
    size = _BYTES * len(addresses)
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    maps = room[-room.ctypes.data % _ALIGNMENT :][:size]
    for k, (address, (count, rows, columns)) in enumerate(zip(addresses, shapes, strict=True)):
        status = _encode()(
            ctypes.c_void_p(maps.ctypes.data + k * _BYTES),
            _UINT16,
            3,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * 3)(columns, rows, count),
            (ctypes.c_uint64 * 2)(_ENTRY_BYTES * columns, _ENTRY_BYTES * columns * rows),
            (ctypes.c_uint32 * 3)(_BOX_WIDTH, box_rows, 1),
            (ctypes.c_uint32 * 3)(1, 1, 1),
            *(_NOT_INTERLEAVED, _SWIZZLED_BY_128, _PROMOTED_BY_128, _ZEROS_OUTSIDE),
        )
        if status:
            raise RuntimeError(f"cuTensorMapEncodeTiled failed with the CUDA error {status}")
    return maps.view(f"V{size}")
