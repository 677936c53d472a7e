"""exp, sin, cos and the inverse of a matrix."""

import math

import numpy as np
import scipy.linalg
from scipy import sparse

from gpuflow.backends.base import Array, Backend
from gpuflow.errors import WorkflowError
from gpuflow.expr.matrices import Matrix, dense, is_diagonal, is_fixed, recipe, tidy

_TAYLOR_ORDER = 18  # the remainder is below 1e-17 at a norm of 1
_ON_FIXED = {"exp": scipy.linalg.expm, "sin": scipy.linalg.sinm, "cos": scipy.linalg.cosm}


def function_of(name: str, matrix: Matrix) -> Matrix:
    if not is_fixed(matrix):
        return recipe(_on_stack, matrix.shape, name, matrix)
    with np.errstate(all="ignore"):
        if is_diagonal(matrix):
            return tidy(sparse.diags_array(getattr(np, name)(matrix.diagonal())))
        return tidy(_ON_FIXED[name](dense(matrix)))


def inverse(matrix: Matrix) -> Matrix:
    if not is_fixed(matrix):
        return recipe(_inverse_of_stack, matrix.shape, matrix)
    try:
        return tidy(np.linalg.inv(dense(matrix)))
    except np.linalg.LinAlgError:
        raise WorkflowError("a negative power needs an invertible operator") from None


def _inverse_of_stack(backend: Backend, stack: Array) -> Array:
    xp = backend.xp
    singular = ~xp.isfinite(xp.linalg.slogdet(stack)[1])[:, None, None]
    inverted = xp.linalg.inv(xp.where(singular, xp.eye(stack.shape[-1]), stack))
    return xp.where(singular, math.nan, inverted)


def _on_stack(backend: Backend, name: str, stack: Array) -> Array:
    if name == "exp":
        return _exponential(backend, stack)
    forward = _exponential(backend, 1j * stack)
    if stack.dtype.kind == "f":
        return forward.real if name == "cos" else forward.imag
    backward = _exponential(backend, -1j * stack)
    return (forward + backward) / 2 if name == "cos" else (forward - backward) / 2j


def _exponential(backend: Backend, stack: Array) -> Array:
    """Scaling and squaring. SciPy's and CuPy's `expm` both take one matrix at a time."""
    xp = backend.xp
    norm = abs(stack).sum(axis=2).max(axis=1)
    squarings = xp.ceil(xp.log2(xp.where(xp.isfinite(norm), xp.maximum(norm, 1.0), 1.0)))
    small = stack * (0.5**squarings)[:, None, None]
    result = identity = xp.eye(stack.shape[-1])
    for order in range(_TAYLOR_ORDER, 0, -1):
        result = identity + small @ result / order
    for done in range(int(squarings.max())):
        result = xp.where((squarings > done)[:, None, None], result @ result, result)
    return result
