"""Norms of linear combinations of an operator's terms, without forming the combinations.

Each matrix M is replaced by a sketch, a few random projections uᵀMv. That is linear in M, and
keeps norms roughly.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points, few_points
from gpuflow.expr.real import Node
from gpuflow.operators.matrix import FixedMatrix, length

_PROJECTIONS = 4
_ROUNDING = 1e-15
# What is left of the rounding in an operator's definition, relative to the operator.
HERMITIAN_WITHIN = 1e-12


class Sketches:
    def __init__(self, operator: Operator) -> None:
        self._operator, shape = operator, (2, operator.size, _PROJECTIONS)
        self._vectors = np.random.default_rng(0).standard_normal(shape) / _PROJECTIONS**0.25
        self._fixed = {
            k: _sketch(term.matrix.apply, self._vectors, np)[:, :, None]
            for k, term in enumerate(operator.driven_terms)
            if isinstance(term.matrix, FixedMatrix)
        }
        self.is_surely_hermitian = len(self._fixed) == len(operator.terms) and all(
            abs(skew).max() <= _ROUNDING * abs(hermitian).max()
            for hermitian, skew in self._fixed.values()
        )

    def at(self, points: Points) -> Array:
        """(2, drives + 1, projections, points): Hermitian and skew parts; static terms last."""
        xp, operator = points.backend.xp, self._operator
        sketches = xp.zeros((2, len(operator.drives) + 1, _PROJECTIONS, len(points)), complex)
        for k, term in enumerate(operator.driven_terms):
            if k in self._fixed:
                sketch = xp.asarray(self._fixed[k])
            else:
                apply = partial(xp.matmul, points.matrix(term.matrix))
                sketch = _sketch(apply, xp.asarray(self._vectors), xp).swapaxes(1, 2)
            sketches[:, term.drive] += sketch * points.value(term.amplitude)
        return sketches


def is_hermitian(operator: Operator, grid: Grid) -> bool:
    """Whether O = O† at a sample of the grid, for an operator without t."""
    nodes = [part for term in operator.driven_terms for part in term if isinstance(part, Node)]
    sketches, entries = Sketches(operator), max((node.peak_entries for node in nodes), default=1)
    with np.errstate(all="ignore"):
        parts = (sketches.at(point).reshape(2, -1) for point in few_points(grid, entries))
        return not any(length(skew) > HERMITIAN_WITHIN * length(even) for even, skew in parts)


def _sketch(apply: Callable[[Array], Array], vectors: Array, xp: ArrayModule) -> Array:
    u, v = vectors
    direct, adjoint = (u * apply(v)).sum(axis=-2), (v * apply(u)).sum(axis=-2).conj()
    return xp.stack([direct + adjoint, direct - adjoint]) / 2
