"""`geev` on a stack in host memory. LAPACK's and MAGMA's take the same arguments."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Eigensystem
from gpuflow.backends.cpu.cores import on_cores

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


class Library(NamedTuple):
    routine: Callable[[str], Callable[..., Any]]  # by its name, such as zgeev
    job: Callable[[bool], Any]  # the argument that asks for vectors, or for none
    integer: Callable[[int], Any]


@cache
def _lapack_routine(name: str) -> Callable[..., Any]:
    """From SciPy's table of function pointers: called through ctypes, they release the GIL."""
    from scipy.linalg import cython_lapack

    capsule, python = cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", python))
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = signature(("PyCapsule_GetPointer", python))
    return ctypes.CFUNCTYPE(None)(pointer_in(capsule, name_of(capsule)))


# On a little-endian machine a 64-bit integer serves a library built for either width.
LAPACK = Library(
    _lapack_routine,
    lambda wanted: b"V" if wanted else b"N",
    lambda value: ctypes.byref(ctypes.c_int64(value)),
)


def address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def workspace_length(answer: np.ndarray) -> int:
    """From the answer to a query, which single precision may have rounded down."""
    return math.ceil(float(answer[0].real) * (1 + 1e-6))


def eig(library: Library, matrices: np.ndarray, left: bool, right: bool, cores: int) -> Eigensystem:
    """Solve A v = w v and u† A = w u† for A (batch, n, n), as `Backend.eig` does."""
    count, size, _ = matrices.shape
    dtype, is_real = matrices.dtype, matrices.dtype.kind == "f"
    routine = library.routine(f"{PREFIXES[dtype.name]}geev")
    columns = matrices.swapaxes(1, 2).copy()
    values = np.zeros((1 + is_real, count, size), dtype)  # if real: real, then imaginary parts
    vectors = [np.zeros((count, size * wanted, size), dtype) for wanted in (left, right)]
    failed = np.zeros(count, bool)

    def solve(part: slice) -> None:
        arrays = (columns, *values, *vectors)
        pointers = a, *w, vl, vr = [address(array) for array in arrays]
        rows = [(array.ctypes.data, array[0].nbytes) for array in arrays]
        n, info = library.integer(size), ctypes.c_int64()
        problem = (library.job(left), library.job(right), n, a, n, *w, vl, n, vr, n)
        work, real_work = np.zeros(1, dtype), np.empty(2 * size)
        last = [ctypes.byref(info)] if is_real else [address(real_work), ctypes.byref(info)]
        routine(*problem, address(work), library.integer(-1), *last)
        work = np.empty(workspace_length(work), dtype)
        arguments = (*problem, address(work), library.integer(len(work)), *last)
        for index in range(part.start, part.stop):
            for pointer, (first, stride) in zip(pointers, rows, strict=True):
                pointer.value = first + index * stride
            info.value = 0
            routine(*arguments)
            failed[index] = info.value != 0

    on_cores(solve, matrices.shape, cores)
    found = values[0] + 1j * values[1] if is_real else values[0]
    columns_of = [
        (unpacked(rows, found, np) if is_real else rows).swapaxes(1, 2) if rows.size else None
        for rows in vectors
    ]
    found[failed] = math.nan
    return Eigensystem(found, *columns_of)


def unpacked(rows: Array, values: Array, xp: ArrayModule) -> Array:
    """Complex vectors (batch, n, n), in rows, from those of a real matrix's values (batch, n).

    A conjugate pair's vectors come as one's real part and then its imaginary part.
    """
    vectors = rows.astype(values.dtype)
    matrix, first = xp.nonzero(values.imag[:, :-1] > 0)
    vectors[matrix, first] += 1j * rows[matrix, first + 1]
    vectors[matrix, first + 1] = vectors[matrix, first].conj()
    return vectors
