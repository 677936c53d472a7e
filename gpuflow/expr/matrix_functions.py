"""exp, sin, cos and the inverse of a matrix."""

import math

import numpy as np
import scipy.linalg
from scipy import sparse

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend
from gpuflow.backends.exponential import exponential
from gpuflow.backends.stacks import solved_or_nan
from gpuflow.errors import WorkflowError
from gpuflow.expr.matrices import Matrix, Varying, recipe
from gpuflow.expr.real import Real
from gpuflow.operators.matrix import WrittenOut

HALF_THE_DIGITS = math.sqrt(EPSILON)
_ON_FIXED = {"exp": scipy.linalg.expm, "sin": scipy.linalg.sinm, "cos": scipy.linalg.cosm}


def function_of(name: str, matrix: Matrix) -> Matrix:
    """exp(A), sin(A) or cos(A) of a square matrix."""
    if isinstance(matrix, Varying):
        return recipe(_on_stack, matrix.shape, name, matrix)
    with np.errstate(all="ignore"):
        if matrix.is_diagonal:
            return WrittenOut(sparse.diags_array(getattr(np, name)(matrix.diagonal())))
        return WrittenOut(_ON_FIXED[name](matrix.dense()))


def inverse(matrix: Matrix, accuracy: float) -> Matrix:
    """A⁻¹, or NaN where its relative error may be above `accuracy`. A fixed A is refused then."""
    if isinstance(matrix, Varying):
        return recipe(_inverse_of_stack, matrix.shape, matrix, accuracy)
    with np.errstate(all="ignore"):
        inverted, error = _inverse_with_error(matrix.dense()[None], np)
    if not error[0] <= accuracy:
        cause = "is singular"
        if error[0] < 1:
            cause = f"is so nearly singular that its inverse may be off by {error[0]:.0e}"
        raise WorkflowError(f"a negative power needs an invertible operator, but this one {cause}")
    return WrittenOut(inverted[0])


def holds_inverse(matrix: Matrix) -> bool:
    """Whether a matrix that varies from point to point is inverted on the way to this one."""
    seen, pending = set(), [matrix]
    while pending:
        node = pending.pop()
        if isinstance(node, Varying | Real) and node not in seen:
            if isinstance(node, Varying) and node.function is _inverse_of_stack:
                return True
            seen.add(node)
            pending += node.data[:1] if isinstance(node, Real) and node.op == "entry" else node.args
    return False


def _inverse_of_stack(backend: Backend, stack: Array, accuracy: float) -> Array:
    inverted, error = _inverse_with_error(stack, backend.xp)
    return backend.xp.where((error <= accuracy)[:, None, None], inverted, math.nan)


def _inverse_with_error(stack: Array, xp: ArrayModule) -> tuple[Array, Array]:
    """X = A⁻¹, and its relative error from the residual and from rounding each entry of A.

    The bound ‖|X| (|1 - AX| + ε |A| |X|)‖ / ‖X‖ goes entry by entry, so unlike the condition
    number it does not count against a matrix whose rows or columns merely differ in scale.
    """
    one = xp.eye(stack.shape[-1])
    inverted = solved_or_nan(stack, xp.zeros_like(stack) + one, xp)
    sizes = abs(inverted)
    row_sums = sizes.sum(axis=2, keepdims=True)
    residual = abs(one - stack @ inverted).sum(axis=2, keepdims=True)
    bound = sizes @ (residual + EPSILON * (abs(stack) @ row_sums))
    return inverted, bound.max(axis=(1, 2)) / row_sums.max(axis=(1, 2))


def _on_stack(backend: Backend, name: str, stack: Array) -> Array:
    def exp(a: Array) -> Array:
        return exponential(a, backend.xp).unscaled(backend.xp)

    if name == "exp":
        return exp(stack)
    forward = exp(1j * stack)
    if stack.dtype.kind == "f":
        return forward.real if name == "cos" else forward.imag
    backward = exp(-1j * stack)
    return (forward + backward) / 2 if name == "cos" else (forward - backward) / 2j
