"""Dormand and Prince's Runge-Kutta steps of order 8, for any batch of complex arrays."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule

ORDER, STAGES = 8, 12


class Tableau(NamedTuple):
    nodes: np.ndarray  # (stages,): fractions of a step
    # (stages, stages): row s has the weights of the slopes up to s in the next argument. After the
    # last stage, that is the step's result.
    weights: np.ndarray


@cache
def tableau() -> Tableau:
    from scipy.integrate import DOP853  # slow to import, and only open systems need it

    return Tableau(DOP853.C, np.vstack([DOP853.A[1:], DOP853.B]))


def runge_kutta(
    slope: Callable[[Array], Array], start: Array, steps: Iterable[int], xp: ArrayModule
) -> Array:
    """x (points, ...) after a step of length 1 for each of `steps`. `slope` is called in turn."""
    shape, weights = start.shape, np.insert(tableau().weights, 0, 1.0, axis=1)
    # A step's start is added last, to be rounded only once: near a steady state all round alike.
    weights[-1, 0] = 0
    # The state and the slopes are the rows of one real matrix, so an argument is a single product.
    held, weights = xp.empty((len(start), 1 + STAGES, *shape[1:]), complex), xp.asarray(weights)
    rows = held.reshape(len(start), 1 + STAGES, -1).view(float)
    stages = [(held[:, s + 1], weights[None, s, : s + 2], rows[:, : s + 2]) for s in range(STAGES)]
    state = start
    for _ in steps:
        held[:, 0] = state
        for own, combination, known in stages:
            own[...] = slope(state)
            state = (combination @ known).view(complex).reshape(shape)
        state += held[:, 0]
    return state
