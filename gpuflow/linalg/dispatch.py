"""Running a batched routine on NumPy, CuPy or Dask arrays, and returning the same kind."""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.cpu.cores import blas_threads
from gpuflow.backends.stacks import any_of
from gpuflow.linalg.containers import is_from, plain_array, type_with_nan, unwrapped


class Result(NamedTuple):
    shape: tuple[int, ...]  # for one matrix
    dtype: np.dtype


class Routine(NamedTuple):
    # From a stack (batch, rows, columns): the results, and a mask for each fault.
    solve: Callable[[Array, Backend], tuple[Sequence[Array], dict[str, Array]]]
    results: Sequence[Result]
    working_bytes: int  # for one matrix


@cache
def working_type(dtype: np.dtype) -> np.dtype | None:
    """Integers count as float64, and float16 as float32. None for any other than the four types."""
    if dtype.kind in "biu":
        return np.dtype(float)
    return np.result_type(dtype.newbyteorder("="), np.float32) if dtype.char in "efdFD" else None


def numeric_stack(a: Any, name: str) -> Any:
    """The argument as an array of matrices."""
    a = unwrapped(a)
    if is_from("dask", a):
        if np.ma.isMaskedArray(a._meta):
            dtype = type_with_nan(a.dtype)
            a = a.astype(dtype).map_blocks(np.ma.filled, math.nan, meta=np.empty(0, dtype))
    elif not is_from("cupy", a):
        a = plain_array(a)
    if a.ndim < 2:
        raise ValueError(f"{name} must have at least two dimensions, but has shape {a.shape}")
    if working_type(a.dtype) is None:
        raise TypeError(f"{name} must hold numbers of at most double precision, not {a.dtype}")
    if any(map(math.isnan, a.shape)):
        raise ValueError(f"{name} has unknown chunk sizes; call its compute_chunk_sizes() first")
    return a


def as_stack(a: Any, name: str) -> Any:
    """The argument as an array of matrices, of one of the four types."""
    a = numeric_stack(a, name)
    return a if a.dtype == (dtype := working_type(a.dtype)) else a.astype(dtype)


@cache
def _gpu_backend(device: int) -> Backend:
    """The back end of the current device. Its number keeps the devices' kernels apart."""
    from gpuflow.backends.cuda.backend import CupyBackend

    return CupyBackend()


@contextmanager
def backend_for(a: Array) -> Iterator[Backend]:
    if is_from("cupy", a):
        with a.device:
            yield _gpu_backend(a.device.id)
    else:
        with np.errstate(all="ignore"):
            yield CPU


def apply(routine: Routine, a: Any) -> list[Any]:
    return _lazily(routine, a) if is_from("dask", a) else _now(routine, a)


def _now(routine: Routine, a: Array, origin: Sequence[int] | None = None) -> list[Array]:
    """`origin` is the index of the first matrix, if `a` is a block of a larger array."""
    leading, count = a.shape[:-2], math.prod(a.shape[:-2])
    with backend_for(a) as backend:
        stack = a.reshape(count, *a.shape[-2:])
        length = max(1, backend.batch_bytes() // max(1, routine.working_bytes))
        length *= blas_threads() if backend is CPU else 1
        results: Sequence[Array] = [
            backend.xp.empty((count, *shape), dtype) for shape, dtype in routine.results
        ]
        for first in range(0, count if a.size else 0, length):
            found, faults = routine.solve(stack[first : first + length], backend)
            for fault, mask in faults.items():
                if any_of(mask):
                    place = np.unravel_index(first + int(mask.argmax()), leading or (1,))
                    raise np.linalg.LinAlgError(
                        f"{matrix_name(place[: len(leading)], origin)} {fault}"
                    )
            if length >= count:
                results = found
                break
            for whole, part in zip(results, found, strict=True):
                whole[first : first + length] = part
        return [x.reshape(leading + x.shape[1:]) for x in results]


def matrix_name(place: Sequence[Any], origin: Sequence[int] | None = None) -> str:
    index = [int(i) + (origin[k] if origin else 0) for k, i in enumerate(place)]
    return f"the matrix at index {index}" if index else "the matrix"


def _solve_block(routine: Routine, block: Array, block_info: Any) -> list[Array]:
    return _now(routine, block, [first for first, _ in block_info[0]["array-location"]])


def _lazily(routine: Routine, a: Any) -> list[Any]:
    dask_array, leading = sys.modules["dask.array"], tuple(range(a.ndim - 2))
    if a.numblocks[-2:] != (1, 1):
        a = a.rechunk((*["auto"] * len(leading), -1, -1))
    # Each of its blocks is the list of that block's results.
    solved = a.map_blocks(
        partial(_solve_block, routine),
        drop_axis=(a.ndim - 2, a.ndim - 1),
        meta=np.empty((0,) * len(leading), object),
        token="gpuflow",
    )
    results = []
    for number, (shape, dtype) in enumerate(routine.results):
        new_axes = dict(enumerate(shape, a.ndim))
        index = (*leading, *new_axes)
        meta = np.empty_like(a._meta, dtype, shape=(0,) * len(index))
        arguments = (operator.getitem, index, solved, leading, number, None)
        results.append(dask_array.blockwise(*arguments, new_axes=new_axes, meta=meta))
    return results
