"""Matching the rows of square matrices one-to-one with their columns."""

from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel

_LARGEST_FOR_A_THREAD = 128
_FEWEST_FOR_THE_KERNEL = 256  # the host solves fewer in the time that one thread takes


def kernel_for(size: int) -> Kernel:
    return Kernel(Path(__file__).with_name("assignment.cu"), {"N": size})


def best_matches(weights: Array, backend: Backend) -> Array:
    """Each row's column (count, n) in the match with the largest total weight (count, n, n)."""
    xp, (count, size, _) = backend.xp, weights.shape
    # Along a long last axis, CuPy would compile a kernel for seconds.
    matches = weights.swapaxes(1, 2).argmax(axis=1)
    taken = xp.zeros((count, size))
    taken[xp.arange(count)[:, None], matches] = 1
    # Where every row's favourite is a different column, nothing can do better.
    contested = xp.flatnonzero(taken.min(axis=1) == 0)
    if len(contested):
        matches[contested] = _solved(weights[contested], backend)
    return matches


def _solved(weights: Array, backend: Backend) -> Array:
    xp, (count, size, _) = backend.xp, weights.shape
    if backend.launcher and size <= _LARGEST_FOR_A_THREAD and count >= _FEWEST_FOR_THE_KERNEL:
        matches = xp.empty((count, size), np.int64)
        backend.launcher.run(kernel_for(size), count, xp.ascontiguousarray(weights, float), matches)
        return matches
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    on_host = np.nan_to_num(backend.to_host(weights))
    return xp.asarray(np.array([linear_sum_assignment(x, maximize=True)[1] for x in on_host]))
