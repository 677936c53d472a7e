"""Making a stack safe for a solver: no NaN or Inf, and no extreme scale."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, all_of

# Powers of two. SciPy 1.17's geev returns values at the wrong scale if it has to rescale.
_SAFE_DOUBLE, _SAFE_SINGLE = (-200, 400), (-30, 30)


class Tamed(NamedTuple):
    matrices: Array  # zero where invalid
    largest: Array  # (batch,): of each one's real and imaginary parts, in modulus
    power: Array | None  # (batch,): of two, by which each was divided; None if none was
    invalid: Array  # (batch,): it held NaN or Inf

    def restored(self, values: Array, xp: ArrayModule) -> Array:
        """Values (batch, k) that scale with the matrix, at the input's scale."""
        return values if self.power is None else _times_power(values, self.power[:, None], xp)


def largest_entries(stack: Array, xp: ArrayModule) -> Array:
    """Of each matrix's real and imaginary parts, in modulus; NaN if there is one."""
    parts = xp.ascontiguousarray(stack).reshape(len(stack), -1).view(stack.real.dtype)
    return abs(parts).max(axis=1)


def tamed(matrices: Array, xp: ArrayModule) -> Tamed:
    largest = largest_entries(matrices, xp)
    low, high = _SAFE_SINGLE if largest.dtype == np.float32 else _SAFE_DOUBLE
    invalid = ~xp.isfinite(largest)
    if all_of((largest < 2.0**high) & ((largest >= 2.0**low) | (largest == 0))):
        return Tamed(matrices, largest, None, invalid)
    largest = xp.where(invalid, 0, largest)
    exponent = xp.frexp(largest)[1]
    power = exponent - xp.clip(exponent, low, high)
    matrices = _times_power(
        xp.where(invalid[:, None, None], 0, matrices), -power[:, None, None], xp
    )
    return Tamed(matrices, _times_power(largest, -power, xp), power, invalid)


def _times_power(array: Array, power: Array, xp: ArrayModule) -> Array:
    return array * xp.ldexp(xp.ones(1, array.real.dtype), power).astype(array.real.dtype)
