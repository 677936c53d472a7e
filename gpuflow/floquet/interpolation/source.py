"""What interpolation needs from a solver: smooth arrays at any points, and what they cost."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.coefficients import Watched

MAP = "<map>"  # the name of the one-period map; no result can have it
_LEAST_SHARE = 0.05


class Stepped(NamedTuple):
    """One array that is analytic in H's coefficients. Errors are absolute, and on the host."""

    values: Array  # (points, ...)
    error: np.ndarray  # (points,): not finite where stepping failed
    allowed: np.ndarray  # (points,): the error at which the results would just meet the tolerance
    sensitivity: np.ndarray  # (points,): how far ∫‖δH‖dt = 1 can move it
    is_symmetric: np.ndarray  # (points,): it equals its transpose


class Estimate(NamedTuple):
    """An interpolated array."""

    values: Array  # (points, ...)
    error: Array  # (points,): absolute


class Source(Protocol):
    watched: Watched
    tolerance: float  # of the results
    entries: int  # real numbers in all the arrays of one point
    step_seconds: float  # to step one point, on one core
    node_cost: float  # in points: a node has a tighter tolerance, and whole operators
    least_batch: int  # the points that it takes to keep a GPU busy

    def tolerance_for(self, typical: Points) -> float:
        """The tolerance of `step` at which errors are just allowed, around these points."""

    def step(self, points: Points, tolerance: float) -> dict[str, Stepped]: ...


class Costs(NamedTuple):
    """In seconds on one core, or in what a GPU does meanwhile. They depend on no single machine."""

    launches: float  # of stepping a batch, however small
    entry: float  # of one array operation on one number
    product: float  # of a multiplication and addition in a matrix product
    table_bytes: int  # the most for the patches that one row of the grid crosses
    is_gpu: bool

    @classmethod
    def on(cls, backend: Backend) -> "Costs":
        if backend.memory_bytes is None:
            return cls(0.015, 2e-9, 2e-10, 128 * 2**20, is_gpu=False)
        return cls(20.0, 1e-8, 3e-10, 2**30, is_gpu=True)


def typical_allowance(allowed: np.ndarray, may_vanish: bool = False) -> float:
    """Nearly the least of these errors. The points that allow less are stepped.

    An operator `may_vanish`, and then allows no error at all.
    """
    finite = allowed[np.isfinite(allowed)]
    if not len(finite):
        return math.nan
    least = _LEAST_SHARE * finite.max() if may_vanish else 0
    return float(max(np.quantile(finite, 0.05, method="lower"), least, 1e-300))
