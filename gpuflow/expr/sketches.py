"""Norms of linear combinations of an operator's terms, without forming the combinations.

Each matrix M is replaced by a sketch, a few random projections uᵀMv. That is linear in M, and
keeps norms roughly. For a large sum of local terms, u and v are products over the sites.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points, few_points
from gpuflow.expr.real import Node
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix, length, require_writable
from gpuflow.operators.sector_basis import Restricted

_PROJECTIONS = 4
_ROUNDING = 1e-15
# What is left of the rounding in an operator's definition, relative to the operator.
HERMITIAN_WITHIN = 1e-12


class Sketches:
    def __init__(self, operator: Operator) -> None:
        self._operator, matrices = operator, [term.matrix for term in operator.driven_terms]
        wholes = [x.whole if isinstance(x, Restricted) else x for x in matrices]
        local = [x for x in wholes if isinstance(x, LocalSum) and x.is_large]
        if len(local) == len(matrices):
            self._fixed = {k: _local_sketch(x)[:, :, None] for k, x in enumerate(local)}
            self._of_identity = np.ones(_PROJECTIONS)
        else:
            require_writable(operator.size)
            fixed = ((k, x) for k, x in enumerate(matrices) if isinstance(x, FixedMatrix))
            self._fixed = {k: _sketch(x.apply, self._vectors, np)[:, :, None] for k, x in fixed}
            self._of_identity = self._vectors.prod(axis=0).sum(axis=0)
        self.is_surely_hermitian = len(self._fixed) == len(operator.terms) and all(
            abs(skew).max() <= _ROUNDING * abs(hermitian).max()
            for hermitian, skew in self._fixed.values()
        )

    @cached_property
    def _vectors(self) -> np.ndarray:
        shape = 2, self._operator.size, _PROJECTIONS
        return np.random.default_rng(0).standard_normal(shape) / float(_PROJECTIONS**0.25)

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

    def without_identity(self, sketches: Array, xp: ArrayModule) -> Array:
        """Of sketches (..., projections, points), what no multiple of 1 accounts for."""
        unit = xp.asarray(self._of_identity / length(self._of_identity))[:, None]
        return sketches - unit * (unit * sketches).sum(axis=-2, keepdims=True)


def is_hermitian(operator: Operator, grid: Grid, within: float = HERMITIAN_WITHIN) -> bool:
    """Whether O = O† at a sample of the grid, for an operator without t."""
    nodes = [part for term in operator.driven_terms for part in term if isinstance(part, Node)]
    sketches, entries = Sketches(operator), max((node.peak_entries for node in nodes), default=1)
    with np.errstate(all="ignore"):
        parts = (sketches.at(point).reshape(2, -1) for point in few_points(grid, entries))
        return not any(length(skew) > within * length(even) for even, skew in parts)


def _sketch(apply: Callable[[Array], Array], vectors: Array, xp: ArrayModule) -> Array:
    u, v = vectors
    direct, adjoint = (u * apply(v)).sum(axis=-2), (v * apply(u)).sum(axis=-2).conj()
    return xp.stack([direct + adjoint, direct - adjoint]) / 2


def _local_sketch(matrix: LocalSum) -> Array:
    """Each site's u and v lie at a moderate angle, so that no long product is far too small."""
    shape = 2, matrix.sites, matrix.levels if any(matrix.terms) else 1, _PROJECTIONS
    u, across = np.random.default_rng(0).standard_normal(shape)
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    v = u + across - u * (u * across).sum(axis=1, keepdims=True)
    direct, adjoint = matrix.between_products(u, v), matrix.between_products(v, u).conj()
    return np.array([direct + adjoint, direct - adjoint]) * (0.5 / math.sqrt(_PROJECTIONS))
