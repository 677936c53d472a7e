"""A masked product on any back end, by the fastest way to run its work list."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.operations import aligned
from gpuflow.linalg.masked import panels, patches
from gpuflow.linalg.masked.operands import Operands, accumulated_in
from gpuflow.linalg.masked.storage import Blocked
from gpuflow.linalg.masked.work import Work

KERNEL, PANELS, DENSE = "tiles on the tensor cores", "products of gathered tiles", "a dense product"
_PANELS_UP_TO = 0.7  # of the dense product's work
# On an H200: the kernel's time for a tile, as a multiple of cuBLAS's; and the inner size at which
# cuBLAS takes as long as masking and checking its result.
_KERNEL_SLOWNESS = {"e": 0.5, "f": 1.0, "d": 1.5}
_FINISHING_AS_INNER = 128


class Product(NamedTuple):
    result: Array  # (count, ...), held as `work.result`; rubbish where invalid
    invalid: np.ndarray  # (count,), on the host: a kept entry is NaN or Inf


@cache
def result_type(a: np.dtype, b: np.dtype) -> np.dtype:
    """The product's type, as NumPy promotes them, but with integers as float64."""
    return np.result_type(*(float if x.kind in "biu" else x.newbyteorder("=") for x in (a, b)))


def working_bytes(work: Work, dtype: np.dtype) -> int:
    """The memory that one product takes in a batch."""
    held = (work.given, work.a, work.b, work.out, work.result)
    entries = sum(math.prod(x.array_shape) for x in held)
    return entries * accumulated_in(dtype).itemsize


def method(work: Work, dtype: np.dtype, backend: Backend) -> str:
    launcher = backend.launcher
    if launcher and launcher.capability >= patches.LEAST_CAPABILITY and dtype.char in patches.TYPES:
        dense = 1 + _FINISHING_AS_INNER / work.sizes[1]
        return KERNEL if work.kept_share * _KERNEL_SLOWNESS[dtype.char] <= dense else DENSE
    return PANELS if work.kept_share <= _PANELS_UP_TO else DENSE


def multiply(
    work: Work,
    a: Array,
    b: Array,
    picks: np.ndarray,
    backend: Backend,
    *,
    scale: float,
    softmax: bool,
    check_finite: bool = True,
) -> Product:
    """scale * (a @ b) where the mask is set, for stacks (count of a, ...) and (count of b, ...).

    They have one type, and are held as the work list says. `picks` is as in `Operands`.
    """
    xp, count = backend.xp, len(picks)
    if work.a is not work.given:
        assert isinstance(work.given, Blocked)
        a = work.given.expanded(a, xp)
    out = xp.empty((count, *work.out.array_shape), a.dtype)
    a, b = aligned(a, backend.xp), aligned(b, backend.xp)
    operands, invalid = (
        Operands(work, a, b, picks, scale, softmax, out, check_finite),
        np.zeros(0, bool),
    )
    if out.size:
        invalid = run(operands, method(work, a.dtype, backend), backend)
    elif check_finite:
        invalid = np.zeros(count, bool)
    if work.hides_inputs and invalid.any():
        # The fast ways multiply a hidden entry as 0, which makes NaN of a NaN that it meets.
        rows = np.flatnonzero(invalid)
        again = operands._replace(picks=picks[rows], out=out[rows])
        invalid[rows] = panels.multiply(again, "careful", backend)
        out[rows] = again.out
    if work.out is not work.result:
        assert isinstance(work.result, Blocked)
        out = work.result.compressed(out, xp)
    return Product(out, invalid)


def run(operands: Operands, way: str, backend: Backend) -> np.ndarray:
    if way == KERNEL:
        assert backend.launcher is not None
        return patches.multiply(operands, backend.launcher, backend.xp)
    is_dense = way == DENSE and operands.a.size
    return panels.multiply(operands, "whole" if is_dense else "sparse", backend)
