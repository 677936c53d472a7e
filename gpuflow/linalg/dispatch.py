"""Running a batched routine on NumPy, CuPy or Dask arrays, and returning the same kind."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.linalg.containers import (
    is_from,
    plain_array,
    refuse_gradients,
    type_with_nan,
    unwrapped,
)

Errors = Literal["raise", "nan"]


class ResultType(NamedTuple):
    shape: tuple[int, ...]  # for one matrix
    dtype: np.dtype


class Routine(NamedTuple):
    # From a stack (batch, rows, columns): the results, and on the host a mask for each fault.
    solve: Callable[[Array, Backend], tuple[Sequence[Array], dict[str, np.ndarray]]]
    results: Sequence[ResultType]
    working_bytes: int  # for one matrix
    errors: Errors = "raise"


def checked_errors(errors: Any) -> Errors:
    if errors not in ("raise", "nan"):
        raise ValueError(f"errors must be 'raise' or 'nan', but is {errors!r}")
    return cast(Errors, errors)


@cache
def working_type(dtype: np.dtype) -> np.dtype | None:
    """Integers count as float64, and float16 as float32. None for any other than the four types."""
    if dtype.kind in "biu":
        return np.dtype(float)
    return np.result_type(dtype.newbyteorder("="), np.float32) if dtype.char in "efdFD" else None


def numeric_stack(a: Any, name: str) -> Any:
    """The argument as an array of matrices."""
    a = a if is_from("cupy", a) else unwrapped(a)
    if is_from("dask", a):
        if any(map(math.isnan, a.shape)):
            raise ValueError(
                f"{name} has unknown chunk sizes; call its compute_chunk_sizes() first"
            )
        if np.ma.isMaskedArray(a._meta):
            dtype = type_with_nan(a.dtype)
            a = a.astype(dtype).map_blocks(np.ma.filled, math.nan, meta=np.empty(0, dtype))
    elif not is_from("cupy", a):
        a = plain_array(a)
    if a.ndim < 2:
        raise ValueError(f"{name} must have at least two dimensions, but has shape {a.shape}")
    if working_type(a.dtype) is None:
        raise TypeError(f"{name} must hold numbers of at most double precision, not {a.dtype}")
    return a


def as_stack(a: Any, name: str) -> Any:
    """The argument as an array of matrices, of one of the four types."""
    refuse_gradients(**{name: a})
    a = numeric_stack(a, name)
    return a if a.dtype == (dtype := working_type(a.dtype)) else a.astype(dtype)


@cache
def gpu_backend(device: int) -> Backend:
    """The back end of the current device. Its number keeps the devices' kernels apart."""
    from gpuflow.backends.cuda.backend import CupyBackend

    return CupyBackend()


class backend_for:  # noqa: N801 (it is used as a function, but a generator would cost more)
    """A context in which to compute with an array, on its own device."""

    def __init__(self, a: Any) -> None:
        self._device = a.device if is_from("cupy", a) else None
        self._context = np.errstate(all="ignore") if self._device is None else self._device

    def __enter__(self) -> Backend:
        self._context.__enter__()
        return CPU if self._device is None else gpu_backend(self._device.id)

    def __exit__(self, *raised: Any) -> None:
        self._context.__exit__(*raised)


def flattened(a: Array, leading: tuple[int, ...], dtype: np.dtype, backend: Backend) -> Array:
    """On the back end's device, with one leading dimension in place of those."""
    a = backend.xp.asarray(a, dtype)
    return a if len(leading) == 1 else a.reshape(math.prod(leading), *a.shape[len(leading) :])


def apply(routine: Routine, a: Any) -> list[Any]:
    return _lazily(routine, a) if is_from("dask", a) else _now(routine, a)


def _now(routine: Routine, a: Array, origin: Sequence[int] | None = None) -> list[Array]:
    """`origin` is the index of the first matrix, if `a` is a block of a larger array."""
    leading, count = a.shape[:-2], math.prod(a.shape[:-2])
    with backend_for(a) as backend:
        stack = a if a.ndim == 3 else a.reshape(count, *a.shape[-2:])
        length = max(1, backend.batch_bytes() // max(1, routine.working_bytes))
        length *= backend.tuning.threads
        results: Sequence[Array] = ()
        if not a.size or length < count:
            results = [backend.xp.empty((count, *shape), dtype) for shape, dtype in routine.results]
        for first in range(0, count if a.size else 0, length):
            part = stack if length >= count else stack[first : first + length]
            found, faults = routine.solve(part, backend)
            for fault, mask in faults.items():
                if not mask.any():
                    continue
                if routine.errors == "raise":
                    place = np.unravel_index(first + int(mask.argmax()), leading or (1,))
                    raise np.linalg.LinAlgError(
                        f"{matrix_name(place[: len(leading)], origin)} {fault}"
                    )
                for x in found:
                    blank(x, mask)
            if length >= count:
                results = found
                break
            for whole, some in zip(results, found, strict=True):
                whole[first : first + length] = some
        return [x if len(leading) == 1 else x.reshape(leading + x.shape[1:]) for x in results]


def blank(stack: Array, which: np.ndarray) -> None:
    stack[np.flatnonzero(which)] = (
        complex(math.nan, math.nan) if stack.dtype.kind == "c" else math.nan
    )


def report_invalid(
    found: Array,
    invalid: np.ndarray,
    errors: Errors,
    leading: tuple[int, ...],
    numbers: np.ndarray | None,
) -> None:
    """`numbers` are the matrices' row-major numbers, if these are a block of a larger stack."""
    if not invalid.any():
        return
    if errors == "nan":
        blank(found, invalid)
        return
    number = invalid.argmax() if numbers is None else numbers.flat[invalid.argmax()]
    name = matrix_name(np.unravel_index(number, leading))
    raise np.linalg.LinAlgError(f"{name} has NaN or Inf in a kept entry")


def matrix_name(place: Sequence[Any], origin: Sequence[int] | None = None) -> str:
    index = [int(i) + (origin[k] if origin else 0) for k, i in enumerate(place)]
    return f"the matrix at index {index}" if index else "the matrix"


def _solve_block(routine: Routine, block: Array, *indices: np.ndarray) -> Any:
    found = _now(routine, block, [int(x.flat[0]) if x.size else 0 for x in indices])
    return tuple(found) if len(found) > 1 else found[0]


def _lazily(routine: Routine, a: Any) -> list[Any]:
    dask_array, leading = sys.modules["dask.array"], a.ndim - 2
    if a.numblocks[-2:] != (1, 1):
        a = a.rechunk((*["auto"] * leading, -1, -1))
    # A block learns from these where it lies, so that an error can name its matrix.
    indices = [
        dask_array.arange(a.shape[k], chunks=(a.chunks[k],))[(..., *[None] * (leading - 1 - k))]
        for k in range(leading)
    ]
    dims = [{f"r{k}d{j}": n for j, n in enumerate(x.shape)} for k, x in enumerate(routine.results)]
    signature = "(m,n)" + ",()" * leading + "->" + ",".join(f"({','.join(x)})" for x in dims)
    metas = tuple(np.empty_like(a._meta, x.dtype, shape=(0,)) for x in routine.results)
    found = dask_array.apply_gufunc(
        partial(_solve_block, routine),
        signature,
        a,
        *indices,
        output_sizes={name: size for x in dims for name, size in x.items()},
        meta=metas if len(metas) > 1 else metas[0],
    )
    return list(found) if len(metas) > 1 else [found]
