"""Polynomial interpolation along one axis, through the extrema of a Chebyshev polynomial.

The formulas are those of Trefethen, Approximation Theory and Approximation Practice (2013).
"""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.grid import Axis

TAIL = 2  # the last coefficients, which stand for all beyond. A symmetry can make every other 0
_ON_A_NODE = 1e-150
_STEEP_FALL, _STEEPEST_FALL = 2.0, 5.0  # from one coefficient to the next; more is rare
_FORESIGHT = 1.3  # times the nodes that were tried


class Span(NamedTuple):
    """The interval of an axis that some of its values cover."""

    low: float
    high: float
    variable: Literal["x", "log |x|", "1/x"]  # of the polynomials

    @classmethod
    def of(cls, axis: Axis, indices: range, is_frequency: bool = False) -> "Span":
        """Phases are linear in the period, so a frequency needs fewer nodes in its reciprocal."""
        if axis.listed is None:
            values = axis.at(np.array([indices[0], indices[-1]]))
        else:
            values = axis.listed[indices.start : indices.stop]
        low, high = float(values.min()), float(values.max())
        return cls(low, high, "1/x" if is_frequency else "log |x|" if axis.log else "x")

    def nodes(self, count: int) -> np.ndarray:
        """Values (count,) of the axis, rising from one end to the other."""
        fraction = np.sin(np.linspace(0, math.pi / 2, count)) ** 2
        if self.variable == "log |x|":
            values = self.low * (self.high / self.low) ** fraction
        elif self.variable == "1/x":
            values = self.low / (1 - fraction + self.low / self.high * fraction)
        else:
            values = self.low * (1 - fraction) + self.high * fraction
        return np.asarray(np.clip(values, self.low, self.high))

    def weights(self, count: int, values: Array, xp: ArrayModule) -> Array:
        """The Lagrange polynomials l_j(x) (values, count), by the barycentric formula."""
        signs = (-1.0) ** np.arange(count)
        signs[[0, -1]] /= 2
        nodes = xp.asarray(self._fraction(self.nodes(count), np))
        distances = self._fraction(values, xp)[:, None] - nodes
        terms = xp.asarray(signs) / (distances + _ON_A_NODE)
        return terms / (terms @ xp.ones((count, 1)))

    def _fraction(self, values: Array, xp: ArrayModule) -> Array:
        if self.variable == "log |x|":
            return xp.log(values / self.low) / math.log(self.high / self.low)
        fraction = (values - self.low) / (self.high - self.low)
        return fraction * (self.high / values) if self.variable == "1/x" else fraction


def lebesgue_constant(count: int) -> float:
    """A bound on Σ_j |l_j(x)|, by which interpolation can magnify errors at the nodes."""
    return 1 + 2 / math.pi * math.log(count)


@cache
def transform(count: int) -> np.ndarray:
    """The matrix (count, count) from values at the nodes to Chebyshev coefficients, up to sign."""
    degrees = np.arange(count)
    turns = np.outer(degrees, degrees) % (2 * count - 2)  # reduced exactly, before π rounds them
    matrix = 2 / (count - 1) * np.cos(math.pi / (count - 1) * turns)
    matrix[:, [0, -1]] /= 2
    matrix[[0, -1]] /= 2
    return np.asarray(matrix)


def nodes_needed(sizes: np.ndarray) -> int | None:
    """How many nodes leave a tail below 1, for coefficients of these sizes; None if unknown.

    Once the coefficients of an analytic function fall steeply they go on so, and a few more nodes
    can be foreseen.
    """
    count = int(np.flatnonzero(~(sizes <= 1)).max(initial=0)) + 1 + TAIL
    if count <= len(sizes):
        return count
    if len(sizes) < 6 * TAIL or not np.isfinite(sizes).all():
        return None
    fall = (sizes[-3 * TAIL : -2 * TAIL].max() / sizes[-TAIL:].max()) ** (1 / (2 * TAIL))
    if fall < _STEEP_FALL:
        return None
    count = fewest_nodes(sizes, fall)
    return count if count <= _FORESIGHT * len(sizes) else None


def fewest_nodes(sizes: np.ndarray, fall: float = _STEEPEST_FALL) -> int:
    """That leave a tail below 1, if each further coefficient is smaller by this factor."""
    return len(sizes) + 1 + math.floor(math.log(max(1.0, sizes[-TAIL:].max()), fall))
