"""Cutting work into batches that fit a worker's memory."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.outputs import Arrays

_Found = TypeVar("_Found")


def even_parts(count: int, most: int) -> list[slice]:
    if not count:
        return []
    length = math.ceil(count / math.ceil(count / most))
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]


def joined(parts: list[Arrays], axis: int) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA's libraries say so in errors of their own."""
    signs = (
        "ALLOC_FAILED",
        "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "out of memory",
    )
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


class Batcher:
    """Runs batches of up to `size` points, and halves that for good when memory runs out."""

    def __init__(self, size: int, backend: Backend) -> None:
        self.size, self._backend = size, backend

    def run(
        self, compute: Callable[[slice], _Found], count: int, points_each: int = 1
    ) -> list[_Found]:
        """Calls `compute` on consecutive ranges of `count` items."""
        results, done = [], 0
        while done < count:
            length = even_parts(count - done, max(1, self.size // points_each))[0].stop
            try:
                results.append(compute(slice(done, done + length)))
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
