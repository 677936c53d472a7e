"""Array operations that NumPy and CuPy must each do in their own way."""

from typing import Any

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, MaybeArray

_LONG = 1024
_MOST_SINGLE_PRECISION_TERMS = 64


def accurate_product(
    a: Array, b: Array, dtype: np.dtype, xp: ArrayModule, out: MaybeArray = None
) -> Array:
    # Some BLAS kernels add a whole row into one number, so the error would grow with its length.
    is_long = xp is np and a.shape[2] > _MOST_SINGLE_PRECISION_TERMS
    summed_in = np.result_type(dtype, float) if is_long else dtype
    found = xp.matmul(a.astype(summed_in, copy=False), b.astype(summed_in, copy=False), out=out)
    return found.astype(dtype, copy=False)


def largest_entries(stack: Array, xp: ArrayModule) -> Array:
    """max(|Re a|, |Im a|) (batch,) over the entries a of (batch, ...); NaN if there is one."""
    parts = xp.ascontiguousarray(stack).reshape(len(stack), -1).view(stack.real.dtype)
    if xp is np and parts.shape[1] >= _LONG and parts.itemsize > 2:
        return np.maximum(parts.max(axis=1), -parts.min(axis=1)) + 0  # with no copy, and no -0
    return unsigned_bits(parts).max(axis=1).view(parts.dtype)


def unsigned_bits(parts: Array) -> Array:
    """These integers are in the order of the moduli, with NaN after Inf."""
    integer = np.dtype(f"i{parts.dtype.itemsize}")
    return parts.view(integer) & np.iinfo(integer).max


def aligned(stack: Array, xp: ArrayModule) -> Array:
    """Contiguous, and placed so that a kernel can load 16 bytes at a time."""
    stack = xp.ascontiguousarray(stack)
    return stack.copy() if xp is not np and stack.data.ptr % 16 else stack


def put_rows(target: Array, index: tuple[Any, ...], rows: Array, xp: ArrayModule) -> None:
    """target[index] = rows, where the index leaves the last dimension whole."""
    if xp is np:  # it copies short rows faster if each is one item
        row = np.dtype((np.void, target.shape[-1] * target.itemsize))
        target, rows = target.view(row), rows.astype(target.dtype, copy=False).view(row)
    target[index] = rows
