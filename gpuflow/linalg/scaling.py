"""Making a stack safe for a solver: no NaN or Inf, and no extreme scale.

CuPy's kernels flush subnormal float32 numbers to zero, so here those are handled by their bits.
"""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.operations import largest_entries, unsigned_bits
from gpuflow.backends.stacks import all_of

# Powers of two. SciPy 1.17's geev returns values at the wrong scale if it has to rescale.
_SAFE_DOUBLE, _SAFE_SINGLE = (-200, 400), (-30, 30)
_SINGLE = np.finfo(np.float32)
_LEAST_NORMAL, _LEAST_SUBNORMAL = float(_SINGLE.tiny), float(_SINGLE.smallest_subnormal)


class Rescaled(NamedTuple):
    matrices: Array  # zero where invalid
    largest: Array  # (batch,): of each one's real and imaginary parts, in modulus
    power: Array | None  # (batch,): of two, by which each was divided; None if none was
    invalid: Array  # (batch,): it held NaN or Inf

    def restored(self, values: Array, dtype: np.dtype, xp: ArrayModule) -> Array:
        """Values (batch, k) that scale with the matrix, at the input's scale."""
        if self.power is None:
            return values.astype(dtype, copy=False)
        return _narrowed(_times_power(values, self.power[:, None], xp), dtype, xp)


def rescaled(matrices: Array, xp: ArrayModule) -> Rescaled:
    """A / 2^p for A (batch, m, n), with the least p that brings A into a safe range."""
    largest = largest_entries(matrices, xp)
    low, high = _SAFE_SINGLE if largest.dtype == np.float32 else _SAFE_DOUBLE
    invalid = ~xp.isfinite(largest)
    if all_of((largest < 2.0**high) & ((largest >= 2.0**low) | (unsigned_bits(largest) == 0))):
        return Rescaled(matrices, largest, None, invalid)
    largest = xp.where(invalid, 0, _widened(largest, xp))
    exponent = xp.frexp(largest)[1]
    power = exponent - xp.clip(exponent, low, high)
    scaled = _times_power(matrices, -power[:, None, None], xp)
    scaled[invalid] = 0
    largest = _times_power(largest, -power, xp)
    return Rescaled(scaled.astype(matrices.dtype), largest, power, invalid)


def _times_power(array: Array, power: Array, xp: ArrayModule) -> Array:
    return _widened(array, xp) * xp.ldexp(xp.ones(1), power)


def _widened(array: Array, xp: ArrayModule) -> Array:
    if array.real.dtype != np.float32:
        return array
    parts = xp.ascontiguousarray(array).view(np.float32)
    exact = unsigned_bits(parts) * xp.where(parts.view(np.int32) < 0, -1, 1) * _LEAST_SUBNORMAL
    wide = xp.where(abs(exact) < _LEAST_NORMAL, exact, parts.astype(float))
    return wide.view(np.result_type(array.dtype, float))


def _narrowed(array: Array, dtype: np.dtype, xp: ArrayModule) -> Array:
    if np.finfo(dtype).dtype != np.float32:
        return array
    parts = xp.ascontiguousarray(array).view(float)
    exact = xp.rint(abs(parts) / _LEAST_SUBNORMAL).astype(np.int64) + (parts < 0) * 2**31
    is_subnormal, rounded = abs(parts) < _LEAST_NORMAL, parts.astype(np.float32)
    return xp.where(is_subnormal, exact.astype(np.uint32), rounded.view(np.uint32)).view(dtype)
