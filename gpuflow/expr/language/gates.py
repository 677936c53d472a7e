"""Values that exist at only some points: a pass of a loop, or one option of a choice.

Multiplying by 0 is not enough to remove one, because where it is absent it may be infinite or NaN.
"""

import math

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.expr import matrices, real
from gpuflow.expr.language.values import Value, as_list, as_operator, grid_of, is_list
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.operators import split_time
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar

_MAY_GIVE_NAN = {"whole_within", "if_real", "remainder", "arcsin", "arccos", "besselj", "ohmic"}
_MAY_HAVE_POLES = {"divide", "log", "power", "tan"}
_SAMPLE_ENTRIES = 2**14


def gated(present: Real, value: Value) -> Value:
    """The value at the points where `present` is 1, and 0 where it is 0."""
    if present == ONE:
        return value
    if is_list(value):
        return tuple(gated(present, entry) for entry in as_list(value, "the list"))
    if isinstance(value, Scalar):
        return Scalar(gated_real(present, value.re), gated_real(present, value.im))
    operator = as_operator(value, "a factor")
    terms = (
        (gated_real(present, coefficient), _gated_matrix(present, matrix))
        for coefficient, matrix in operator.terms.items()
    )
    return operator.with_terms(terms)


def gated_real(present: Real, x: Real) -> Real:
    if present == ONE:
        return x
    if present == ZERO or is_surely_finite(x):
        return real.multiply(present, x)
    drive, amplitude = split_time(x)
    if not is_surely_finite(drive):
        drive = _with_harmless_inputs(drive, present)
    if is_surely_finite(amplitude):
        return real.multiply(present, amplitude, drive)
    return real.multiply(real.apply("where", present, amplitude, ZERO), drive)


def is_surely_finite(x: Real) -> bool:
    def is_suspect(node: Real) -> bool:
        # The time has no upper bound, so only a pole counts against a function of it.
        needs_bounds = not node.timed or node.op in _MAY_HAVE_POLES
        is_bounded = math.isfinite(node.low) and math.isfinite(node.high)
        return node.op in _MAY_GIVE_NAN or (needs_bounds and not is_bounded)

    return not any(map(is_suspect, real.walk([x])))


def _with_harmless_inputs(drive: Real, present: Real) -> Real:
    """Where it is absent, the drive takes the form that it has at a point where it is present."""
    timed = [node for node in real.walk([drive]) if node.timed]
    inputs = {arg for node in timed for arg in node.args if arg.axes and not arg.timed}
    grid = grid_of(drive, present)
    count = max(1, _SAMPLE_ENTRIES // max(drive.peak_entries, present.peak_entries))
    points = Points(grid, grid.sample(count), CPU)
    is_usable = points.value(present) == 1
    for node in inputs:
        is_usable &= np.isfinite(points.value(node))
    if not is_usable.any():
        return drive
    stand_ins = {node: real.constant(points.value(node)[is_usable.argmax()]) for node in inputs}
    harmless = {node: real.apply("where", present, node, x) for node, x in stand_ins.items()}
    return real.substituted(drive, harmless)


def _gated_matrix(present: Real, matrix: Matrix) -> Matrix:
    if not isinstance(matrix, Varying):
        return matrix
    return matrices.recipe(_zero_where_absent, matrix.shape, present, matrix)


def _zero_where_absent(backend: Backend, present: Array, stack: Array) -> Array:
    return backend.xp.where(present[:, None, None] == 0, 0.0, stack)
