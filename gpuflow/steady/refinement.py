"""Repeating a computation with more and more steps, until two in a row agree."""

import math
from collections.abc import Callable

import numpy as np

_MOST_LEVELS = 10


def refined(
    compute: Callable[[int], np.ndarray], allowed: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The values (rows, ...) at each row's first level that agrees with the one before, and where
    (rows,) there is one. `allowed` gives the largest difference (rows,) for such values.
    """
    values = compute(0)
    is_good, is_open = np.zeros(len(values), bool), np.ones(len(values), bool)
    last, before = np.full((2, len(values)), math.inf)
    for level in range(1, _MOST_LEVELS):
        finer = compute(level)
        distance = abs(finer - values).reshape(len(values), -1).max(axis=1, initial=0)
        values[is_open] = finer[is_open]
        is_good |= is_open & (distance <= allowed(values))
        # Two levels that gain nothing have met rounding.
        is_open &= (
            ~is_good
            & np.isfinite(values).reshape(len(values), -1).any(axis=1)
            & ~(distance > before / 4)
        )
        last, before = distance, last
        if not is_open.any():
            break
    return values, is_good
