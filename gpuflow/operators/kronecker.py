"""Kronecker products, which cost the sum of their factors' sizes to apply, and not the product."""

from collections.abc import Sequence

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import matmul
from gpuflow.backends.tuning import tuning_of


def apply_factor(factor: Array, before: int, columns: Array, xp: ArrayModule) -> Array:
    """(1 ⊗ A ⊗ 1) x for columns x (..., n, k), where the first identity has the size `before`."""
    after = columns.shape[-2] // before // len(factor) * columns.shape[-1]
    return matmul(factor, columns.reshape(-1, len(factor), after), xp).reshape(columns.shape)


def apply_product(factors: Sequence[np.ndarray], columns: Array, xp: ArrayModule) -> Array:
    """(A_0 ⊗ A_1 ⊗ ...) x for columns x (..., n, k)."""
    before = 1
    for factor in merged_for(factors, xp):
        columns, before = apply_factor(factor, before, columns, xp), before * len(factor)
    return columns


def merged_for(factors: Sequence[np.ndarray], xp: ArrayModule) -> list[Array]:
    """The same product, on the device, in factors of the size that is fastest there."""
    return [xp.asarray(factor) for factor in merged(factors, tuning_of(xp).largest_factor)]


def merged(factors: Sequence[np.ndarray], largest: int) -> list[np.ndarray]:
    """The same Kronecker product, in fewer factors of up to this size."""
    result = [factors[0]]
    for factor in factors[1:]:
        if len(result[-1]) * len(factor) <= largest:
            result[-1] = np.kron(result[-1], factor)
        else:
            result.append(factor)
    return result
