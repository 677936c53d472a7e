"""How far the eigenvalues of a general matrix can be from those that were computed.

To first order, a change E of the matrix moves an eigenvalue by u†Ev / u†v. Its condition number
1 / |u†v| says enough for most matrices. It says far too much where eigenvalues coincide, or where
only the zero entries of a matrix could move them. Such a matrix is disturbed and solved again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Eigensystem, Rows
from gpuflow.backends.stacks import frobenius, in_double, squared_modulus
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.dense.eig import routes
from gpuflow.linalg.dense.eig.eig_kernel import EigRequest
from gpuflow.linalg.ordering import reordered

# The first order is too small by a factor of 2 where rounding alone has split a double eigenvalue.
_MARGIN = 2


class CoarserMatrices(NamedTuple):
    """The same matrices from a cruder computation."""

    matrices: Array  # (batch, n, n)
    rounding: Array  # (batch,): the error that it may not show, over the Frobenius norm


class Accuracy(NamedTuple):
    """What is asked of eigenvalues. They and their errors count in units of `norm_below`."""

    allowed: Callable[[Array], Array | float]  # errors (batch, n) that need no closer look
    uncertainty: Array | None = None  # (batch,): the matrices' own error, over their Frobenius norm
    coarser: CoarserMatrices | None = None


def norm_below(matrices: Array, values: Array, xp: ArrayModule) -> Array:
    """At most ‖A‖₂ (batch, 1), and at least 1 / √n of it."""
    columns = xp.sqrt(squared_modulus(in_double(matrices)).sum(axis=1))
    return xp.fmax(columns, abs(values)).max(axis=1, keepdims=True) + 1e-300


def eigenvalue_errors(
    matrices: Array, found: Eigensystem, accuracy: Accuracy, backend: Backend
) -> Array:
    """(batch, n), for moderately scaled matrices whose condition numbers have been found."""
    xp, size, conditions = backend.xp, matrices.shape[1], found.conditions
    assert conditions is not None
    norm, length = norm_below(matrices, found.values, xp), frobenius(in_double(matrices), xp)
    own = length * (0.0 if accuracy.uncertainty is None else accuracy.uncertainty)
    rounding = (4 + math.sqrt(size)) * float(np.finfo(found.values.dtype).eps) * length

    def first_order(rows: Rows, own: Array) -> Array:
        errors = conditions[rows] * rounding[rows, None] + _effect(conditions[rows], own[rows], xp)
        return xp.where(xp.isnan(errors), math.inf, _MARGIN * errors)

    errors, allowed = first_order(slice(None), own) / norm, accuracy.allowed(found.values / norm)
    is_solved = xp.isfinite(abs(found.values).sum(axis=1)) & (own < length)

    def suspects() -> Array:
        return xp.flatnonzero(((errors - allowed).max(axis=1) > 0) & is_solved)

    if len(rows := suspects()) and (coarser := accuracy.coarser) is not None:
        # A method's error has structure, and seldom moves an eigenvalue as far as noise would.
        moved = routes.eig(
            coarser.matrices[rows], EigRequest(left=False, right=False), backend
        ).values
        closer = _MARGIN * _distances(found.values[rows], moved, backend)[0]
        closer += first_order(rows, length * coarser.rounding)
        errors[rows] = xp.fmin(errors[rows], closer / norm[rows])
        rows = suspects()
    if len(rows):
        closer = _by_disturbing(matrices[rows], found.values[rows], own[rows], backend)
        errors[rows] = xp.fmin(errors[rows], closer / norm[rows])
    return errors


def _distances(values: Array, moved: Array, backend: Backend) -> tuple[Array, Array]:
    """From each value (batch, n) to its partner among the moved ones, and that partner's place."""
    xp = backend.xp
    match = best_matches(-(xp.nan_to_num(abs(values[:, :, None] - moved[:, None])) ** 2), backend)
    return abs(values - reordered(moved, match, xp)), match


def _effect(conditions: Array, own: Array, xp: ArrayModule) -> Array:
    """What an error of the matrix, with this Frobenius norm (batch,), does to each eigenvalue.

    Only its part along u v† is magnified. That is 1/n of an error that is spread evenly, and 1/√n
    is allowed for.
    """
    return xp.maximum(conditions / math.sqrt(conditions.shape[1]), 1.0) * own[:, None]


def _by_disturbing(matrices: Array, values: Array, own: Array, backend: Backend) -> Array:
    """The distance to the eigenvalues of a matrix that is just as likely, plus their own error.

    The disturbance parts eigenvalues that coincide, so that the first order holds for them. Their
    rounding is bounded entry by entry, which leaves out what zeros and scales make harmless.
    """
    xp, size, step = backend.xp, matrices.shape[1], 2 * float(np.finfo(values.dtype).eps)
    of_entries, of_all = xp.asarray(np.random.default_rng(0).standard_normal((2, size, size)))
    diagonal = step * abs(values).max(axis=1)[:, None, None] * xp.eye(size)
    disturbed = in_double(matrices) * (1 + step * of_entries)
    disturbed += (diagonal + own[:, None, None] / math.sqrt(size)) * of_all
    moved, u, v, _ = routes.eig(disturbed, EigRequest(left=True, right=True), backend)
    assert u is not None
    assert v is not None
    residuals = abs(disturbed @ v - v * moved[:, None]) + step * (abs(disturbed) @ abs(v))
    conditions = 1 / abs((u.conj() * v).sum(axis=1))
    errors = conditions * (abs(u) * residuals).sum(axis=1) + _effect(conditions, own, xp)
    distances, match = _distances(values, moved, backend)
    return distances + _MARGIN * reordered(errors, match, xp)
