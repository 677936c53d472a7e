"""A range of the levels of Hermitian matrices, by whichever solver is fastest."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import replace_rows
from gpuflow.linalg.dense.hermitian import tridiagonal

_BISECTION = "bisection and inverse iteration in CUDA kernels"
# Vectors of levels that are this far apart, relative to the largest, are orthogonal to a rounding
# over that distance. The first is for results that will be rounded to single precision.
_SINGLE_GAP, _DOUBLE_GAP = 1e-6, 1e-2
_MOST_DOUBLE_VECTORS = 128  # they may all lie in one cluster
_SMALLEST_FOR_ALL_VECTORS = 24  # below it, QR steps are faster


class Wanted(NamedTuple):
    levels: range  # counted from the lowest
    vectors: bool
    is_single: bool


def method(count: int, size: int, dtype: np.dtype, wanted: Wanted, backend: Backend) -> str:
    launcher, many = backend.dense_launcher, len(wanted.levels)
    entry_bytes = 16 if dtype.kind == "c" else 8
    if launcher is None or many > tridiagonal.MOST_LEVELS or size <= 4:
        return backend.eigensolver(size)
    if not wanted.vectors or wanted.is_single:
        suits = not wanted.vectors or many < size or size >= _SMALLEST_FOR_ALL_VECTORS
    else:
        suits = many <= min(size // 2, _MOST_DOUBLE_VECTORS)
    is_own = suits and tridiagonal.is_fastest(count, size, entry_bytes, launcher)
    return _BISECTION if is_own else backend.eigensolver(size)


def solve(matrices: Array, wanted: Wanted, backend: Backend) -> tuple[Array, Array]:
    """Rising values (batch, k), and vectors (batch, n, k) or None, of doubles (batch, n, n).

    They are NaN for a matrix that is not finite or that the solvers gave up on.
    """
    xp, (count, size, _) = backend.xp, matrices.shape
    if method(count, size, matrices.dtype, wanted, backend) != _BISECTION:
        return backend.eigh_range(matrices, wanted.levels, wanted.vectors)
    assert backend.dense_launcher is not None
    gap = (_SINGLE_GAP if wanted.is_single else _DOUBLE_GAP) if wanted.vectors else None
    is_spared = backend.dense_launcher.has_room_for(size, matrices.itemsize)
    given = xp.ascontiguousarray(matrices) if is_spared else matrices.copy(order="C")
    found = tridiagonal.levels(given, wanted.levels, gap, backend.dense_launcher, xp)
    if len(failed := np.flatnonzero(np.isnan(backend.to_host(found[0].sum(axis=1))))):
        replace_rows(
            found, failed, backend.eigh_range(matrices[failed], wanted.levels, wanted.vectors)
        )
    return found
