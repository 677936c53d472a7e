"""The cuSOLVER routines that CuPy does not bind, or whose `info` it ignores."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cusolver, cusolverDn

from gpuflow.backends.base import EPSILON, Array, Eigensystem, Factors
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.cpu.geev import unpacked
from gpuflow.backends.cuda.cublas import gram
from gpuflow.backends.stacks import any_of

_OLDEST = (11, 7, 1)
# The solver fails near 32,000 matrices or 2³¹ entries in one call.
_MOST_MATRICES = 16_384
_MOST_ENTRIES = 2**26
_NO_VECTORS, _WITH_VECTORS, _LOWER = 0, 1, 0
_TYPES = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}  # cudaDataType
_THIN = 1
_BY_INDEX = 1002  # cusolverEigRange_t
_POLAR_ERROR = 50 * EPSILON

# cuSOLVER is column-major, and a Hermitian matrix's transpose is its conjugate. Entries whose
# squares underflow make it return NaN, so those far below rounding go, as does a matrix with NaN.
_prepared = cupy.ElementwiseKernel(
    "T entry, float64 largest",
    "T kept",
    "kept = isfinite(largest) && abs(entry) > 1e-22 * largest ? mirrored(entry) : T(0)",
    "gpuflow_prepared_for_eigh",
    preamble="__device__ double mirrored(double x) { return x; }"
    "template <class Z> __device__ Z mirrored(Z z) { return Z(z.real(), -z.imag()); }",
)


def require_batched_solvers() -> None:
    """`XsyevBatched` and `Xgeev` came with this version."""
    version = tuple(map(cusolver.get_property, range(3)))  # major, minor and patch
    if version < _OLDEST:
        found, needed = (".".join(map(str, x)) for x in (version, _OLDEST))
        raise RuntimeError(f"cuSOLVER is {found}, but must be {needed} or later")


def batched_eigh(matrices: Array, vectors: bool = True) -> tuple[Array, Array]:
    """Solve A v = w v for Hermitian A (batch, n, n), as `Backend.eigh` does, by XsyevBatched.

    A matrix that it fails on goes to LAPACK.
    """
    count, size, _ = matrices.shape
    matrices = cupy.ascontiguousarray(matrices)
    largest = abs(matrices.view(float).reshape(count, -1)).view(np.int64).max(axis=1).view(float)
    columns = _prepared(matrices, largest[:, None, None])
    values, info = eigh_in_place(columns, vectors)
    failed = (info != 0) | ~cupy.isfinite(largest)
    if vectors:
        # What is left of a low-rank matrix can underflow, and spoil the vectors with no warning.
        lengths = cupy.square(columns.view(float)).sum(axis=2)
        failed |= ~(abs(lengths - 1).max(axis=1) <= 4 * (size + 16) * EPSILON)
    if any_of(failed):
        again = CPU.eigh(matrices[failed].get())
        values[failed], columns[failed] = map(cupy.asarray, (again[0], again[1].swapaxes(1, 2)))
    return values, columns.swapaxes(1, 2)


def eigh_in_place(columns: Array, vectors: bool) -> tuple[Array, Array]:
    """XsyevBatched alone, for column-major matrices. Returns the values, and 0 for each success."""
    (count, size, _), job = columns.shape, _WITH_VECTORS if vectors else _NO_VECTORS
    values, info = cupy.empty((count, size), columns.real.dtype), cupy.zeros(count, np.int32)
    length = max(1, min(_MOST_MATRICES, _MOST_ENTRIES // size**2))
    with _solver() as solver:
        for first in range(0, count, length):
            part = columns[first : first + length]
            problem = (
                *solver,
                job,
                _LOWER,
                size,
                *_typed(part),
                size,
                *_typed(values[first:]),
                _type(part),
            )
            workspace = _Workspace(*cusolverDn.xsyev_batched_buffer_size(*problem, len(part)))
            cusolverDn.xsyev_batched(
                *problem, *workspace.arguments, info[first:].data.ptr, len(part)
            )
    return values, info


def eigh_range(matrices: Array, levels: range) -> tuple[Array, Array]:
    """Only some neighbouring levels of each, by Xsyevdx. One that it fails on is solved whole."""
    (count, size, _), kept = matrices.shape, slice(levels.start, levels.stop)
    values, info = cupy.empty((count, size)), cupy.zeros(count, np.int32)
    vectors, unused = cupy.empty((count, len(levels), size), matrices.dtype), np.zeros(2)
    found = np.zeros(1, np.int64)
    chosen = (unused.ctypes.data, unused[1:].ctypes.data, levels.start + 1, levels.stop)
    with _solver() as solver:
        for index, matrix in enumerate(matrices):
            columns = _prepared(cupy.ascontiguousarray(matrix), largest := abs(matrix).max())
            problem = (
                *solver,
                _WITH_VECTORS,
                _BY_INDEX,
                _LOWER,
                size,
                *_typed(columns),
                size,
                *chosen,
            )
            results = (found.ctypes.data, *_typed(values[index]), _type(columns))
            workspace = _Workspace(*cusolverDn.xsyevdx_buffer_size(*problem, *results))
            cusolverDn.xsyevdx(*problem, *results[1:], *workspace.arguments, info[index:].data.ptr)
            vectors[index] = columns[: len(levels)]
            info[index] |= ~cupy.isfinite(largest)
    values, vectors = values[:, : len(levels)], vectors.swapaxes(1, 2)
    residuals = abs(matrices @ vectors - vectors * values[:, None]).max(axis=(1, 2))
    allowed = 8 * size * EPSILON * abs(matrices).max(axis=(1, 2))
    if any_of(failed := (info != 0) | ~(residuals <= allowed)):
        values[failed], vectors[failed] = (x[..., kept] for x in batched_eigh(matrices[failed]))
    return values, vectors


def eig(matrices: Array, right: bool) -> Eigensystem:
    """Solve A v = w v for A (batch, n, n) by Xgeev, one at a time. It has no left vectors."""
    count, size, _ = matrices.shape
    columns = matrices.swapaxes(1, 2).copy(order="C")
    values, info = cupy.empty((count, size), complex), cupy.zeros(count, np.int32)
    rows = cupy.empty_like(columns) if right else columns
    with _solver() as solver:

        def problem(index: int) -> tuple[int, ...]:
            matrix, vectors = ((*_typed(array[index]), size) for array in (columns, rows))
            jobs = (_NO_VECTORS, _WITH_VECTORS if right else _NO_VECTORS)
            results = (*_typed(values[index]), *vectors, *vectors, _type(columns))
            return (*solver, *jobs, size, *matrix, *results)

        workspace = _Workspace(*cusolverDn.xgeev_buffer_size(*problem(0)))
        for index in range(count):
            cusolverDn.xgeev(*problem(index), *workspace.arguments, info[index:].data.ptr)
        if right and rows.dtype.kind == "f":
            rows = unpacked(rows, values, cupy)
        values[info != 0] = math.nan
    return Eigensystem(values, None, rows.swapaxes(1, 2) if right else None)


def polar_svd(matrices: Array, vectors: bool) -> Factors:
    """Factor each A of (batch, rows, n) as U diag(s) Vh by Xgesvdp, one at a time.

    It perturbs a singular matrix, so its result is checked, and the values are NaN where that
    fails. Vectors are always computed, which costs little.
    """
    (count, rows, size), dtype = matrices.shape, matrices.dtype
    scale = cupy.exp2(cupy.rint(cupy.log2(abs(matrices).max(axis=(1, 2)) + 1e-300)))
    matrices = matrices / scale[:, None, None]
    columns = matrices.swapaxes(1, 2).copy(order="C")
    values, info = cupy.empty((count, size)), cupy.zeros(count, np.int32)
    u, v = cupy.empty_like(columns), cupy.empty((count, size, size), dtype)
    with _solver() as solver:

        def problem(index: int) -> tuple[int, ...]:
            matrix = (rows, size, *_typed(columns[index]), rows)
            results = (*_typed(values[index]), *_typed(u[index]), rows, *_typed(v[index]), size)
            return (*solver, _WITH_VECTORS, _THIN, *matrix, *results, _type(columns))

        workspace = _Workspace(*cusolverDn.xgesvdp_buffer_size(*problem(0)))
        for index in range(count):
            try:
                cusolverDn.xgesvdp(*problem(index), *workspace.arguments, info[index:].data.ptr)
            except cusolver.cuSOLVERError:  # on a zero matrix, for one
                info[index] = 1
    u, v = u.swapaxes(1, 2), v.swapaxes(1, 2)
    errors = [cupy.linalg.norm(matrices @ v - u * values[:, None], axis=1) / values[:, :1]]
    errors += [abs(gram(side) - cupy.eye(size)).max(axis=1) for side in (u, v)]
    values[(info != 0) | ~(cupy.hstack(errors).max(axis=1) <= _POLAR_ERROR)] = math.nan
    return Factors(values * scale[:, None], *((u, v.swapaxes(1, 2).conj()) if vectors else ()))


@contextmanager
def _solver() -> Iterator[tuple[int, int]]:
    """The handle and the parameters, with which every call begins."""
    handle, stream = cupy.cuda.device.get_cusolver_handle(), cupy.cuda.get_current_stream()
    cusolverDn.set_stream(handle, stream.ptr)
    parameters = cusolverDn.create_params()
    try:
        yield handle, parameters
        stream.synchronize()
    finally:
        cusolverDn.destroy_params(parameters)


class _Workspace:
    def __init__(self, device_bytes: int, host_bytes: int) -> None:
        # Zeroed, since version 11.7.1 reads it before writing it.
        self._on_device = cupy.zeros(device_bytes, np.uint8)
        self._on_host = np.zeros(host_bytes, np.uint8)
        device, host = self._on_device.data.ptr, self._on_host.ctypes.data
        self.arguments = device, device_bytes, host, host_bytes


def _type(array: Array) -> int:
    return _TYPES[array.dtype.name]


def _typed(array: Any) -> tuple[int, int]:
    return _type(array), array.data.ptr
