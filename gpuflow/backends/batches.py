"""Cutting work into batches that fit a worker's memory."""

import math
from collections.abc import Callable
from typing import TypeVar

from gpuflow.backends.base import Backend

_Part = TypeVar("_Part")
_Found = TypeVar("_Found")
# By the names of their classes, so that no library need be imported to ask.
_ALLOCATION_FAILED = {
    "CUDARuntimeError": 2,
    "CUDADriverError": 2,
    "CUBLASError": 3,
    "cuBLASError": 3,
    "CUSOLVERError": 2,
    "cuSOLVERError": 2,
    "CuSparseError": 2,
}


def even_parts(count: int, most: int) -> list[slice]:
    if not count:
        return []
    length = math.ceil(count / math.ceil(count / most))
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch, PyCUDA and CUDA's libraries have errors of their own for it."""
    name = type(error).__name__
    has_code = (
        name in _ALLOCATION_FAILED and getattr(error, "status", 0) == _ALLOCATION_FAILED[name]
    )
    return isinstance(error, MemoryError) or name.endswith("MemoryError") or has_code


class Batcher:
    """Runs batches of up to `size` points, and halves that for good when memory runs out."""

    def __init__(self, size: int, backend: Backend) -> None:
        self.size, self._backend = size, backend

    def run(
        self,
        compute: Callable[[_Part], _Found],
        take: Callable[[slice], _Part],
        count: int,
        points_each: int = 1,
    ) -> list[_Found]:
        """Computes what `take` gives for consecutive ranges of `count` items."""
        results, done = [], 0
        while done < count:
            length = even_parts(count - done, max(1, self.size // points_each))[0].stop
            try:
                results.append(compute(take(slice(done, done + length))))
                done += length
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self.size = max(1, length * points_each // 2)
                if length == 1:
                    raise
            # Outside the handler, since the exception holds the failed batch's arrays.
            self._backend.release_memory()
        return results
