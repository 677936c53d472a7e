"""The kinds of value that an expression can have, and conversions that refuse the wrong kind."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import AxisDependenceError, WorkflowError, listed
from gpuflow.expr import real
from gpuflow.expr.free import free_names
from gpuflow.expr.grid import FREE, Grid
from gpuflow.expr.operators import Operator, check_size
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Node, Real
from gpuflow.expr.scalar import Scalar

# An array is a table of constants; a tuple is a list of anything. A square one is an operator too.
Value: TypeAlias = Scalar | Operator | np.ndarray | tuple["Value", ...] | str

LARGEST_EXACT_WHOLE = 2**53 - 1
_SAMPLE_ENTRIES = 2**16
_IS_NEEDED: ContextVar[Real] = ContextVar("is_needed", default=ONE)


@contextmanager
def needed_only_where(condition: Real) -> Iterator[None]:
    """In this block, a number that is wrong only where the condition is 0 is not refused."""
    outer = _IS_NEEDED.get()
    token = _IS_NEEDED.set(condition if outer == ONE else real.multiply(outer, condition))
    try:
        yield
    finally:
        _IS_NEEDED.reset(token)


def grid_of(*nodes: Node) -> Grid:
    """The grid of the axes on which these depend."""
    axes = frozenset().union(*(node.axes for node in nodes))
    return Grid(tuple(sorted(axes, key=lambda axis: axis.name)))


def kind(value: Value) -> str:
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return "an array of shape " + " x ".join(map(str, value.shape))
    if isinstance(value, tuple | np.ndarray):
        return f"a list of {len(value)}"
    return {Scalar: "a number", Operator: "an operator", str: "text"}[type(value)]


def is_list(value: Value) -> bool:
    """Whether it is a list with no lists inside, on which arithmetic acts entry by entry."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, tuple) and not any(isinstance(x, tuple | np.ndarray) for x in value)


def lists_operators(value: Value) -> bool:
    """Whether it is a list of operators, rather than a vector or the rows of one matrix."""
    if isinstance(value, np.ndarray):
        return value.ndim == 3
    return isinstance(value, tuple) and not (
        value and all(isinstance(x, Scalar) or _is_vector(x) for x in value)
    )


def _is_vector(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(x, Scalar) for x in value)
    return is_list(value)


def from_array(array: np.ndarray) -> Value:
    return Scalar.of(complex(array)) if array.ndim == 0 else array


def as_list(value: Value, what: str) -> tuple[Value, ...]:
    if not isinstance(value, tuple | np.ndarray):
        raise WorkflowError(f"{what} must be a list, but is {kind(value)}")
    if len(value) > limits.LIST_LENGTH:
        raise WorkflowError(f"{what} is longer than the limit of {limits.LIST_LENGTH:,}")
    return value if isinstance(value, tuple) else tuple(map(from_array, value))


def as_scalar(value: Value, what: str) -> Scalar:
    if not isinstance(value, Scalar):
        raise WorkflowError(f"{what} must be a number, but is {kind(value)}")
    return value


def as_real(value: Value, what: str) -> Real:
    """A real number that may depend on the point but not on the time."""
    number = as_scalar(value, what).as_real(what)
    if number.timed:
        raise WorkflowError(f"{what} cannot depend on the time t")
    return number


def not_constant(what: str, *nodes: Node) -> WorkflowError:
    if FREE in (grid := grid_of(*nodes)).axes:
        return WorkflowError(
            f"{what} cannot depend on {listed(sorted(free_names(nodes)))}, which is varied"
        )
    error = AxisDependenceError(
        f"{what} cannot depend on an axis, but depends on {', '.join(grid.names)}"
        + "; only an axis of whole numbers can set a size" * any(not x.whole for x in grid.axes)
    )
    error.axes = grid.axes
    return error


def as_constant(value: Value, what: str) -> float:
    number = as_real(value, what)
    if number.constant is None:
        raise not_constant(what, number)
    return number.constant


def as_whole(value: Value, what: str, low: int, high: int) -> Real:
    """A whole number in [low, high], checked on a sample of the grid. A later offender is NaN."""
    number = as_real(value, what)
    if number.constant is not None and number.whole and low <= number.constant <= high:
        return number
    grid = grid_of(number, is_needed := _IS_NEEDED.get())
    numbers = grid.sample(
        max(1, _SAMPLE_ENTRIES // max(number.peak_entries, is_needed.peak_entries))
    )
    with np.errstate(all="ignore"):
        found, needed = map(Points(grid, numbers, CPU).value, (number, is_needed))
        is_wrong = np.isnan(real.compute("whole_within", (low, high), [found], np))
    bad = np.flatnonzero(is_wrong & (needed == 1))
    if len(bad):
        where = f" at {grid.describe(numbers[bad[0]])}" if grid.axes else ""
        raise WorkflowError(
            f"{what} must be a whole number from {low:,} to {high:,}, "
            f"but is {found[bad[0]]:.15g}{where}"
        )
    is_loose = number.low < low or number.high > high
    if (
        is_loose
        and FREE not in grid.axes
        and len(numbers) == grid.size
        and len(seen := np.rint(found[needed == 1]))
    ):
        # Bounds on a quotient can be infinite, and each possible value may cost a term or a pass.
        low, high = int(seen.min()), int(seen.max())
    return real.whole_within(number, low, high)


def as_count(value: Value, what: str, low: int, high: int) -> int:
    """A whole number that is the same at every point."""
    as_constant(value, what)
    return int(as_whole(value, what, low, high).low)


def as_size(value: Value, what: str = "a matrix's size") -> int:
    return as_count(value, what, 1, limits.MATRIX_SIZE)


def as_position(value: Value, what: str, length: int) -> Real:
    """An index; as in Python, -1 is the last."""
    index = as_whole(value, what, -length, length - 1)
    if index.low < 0:
        wrapped = real.apply("remainder", index, real.constant(length))
        return real.whole_within(wrapped, 0, length - 1)
    return index


def possible_values(whole: Real) -> list[tuple[int, Real]]:
    """Each value that a whole number may take, with a factor: 1 where it does, 0 elsewhere."""
    if whole.constant is not None:
        return [(int(whole.constant), ONE)]
    values = range(math.ceil(whole.low), math.floor(whole.high) + 1)
    return [(value, real.equals(whole, value)) for value in values]


def as_operator(value: Value, what: str) -> Operator:
    if isinstance(value, Operator):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 2 and len(value) == value.shape[1] > 0:
        return Operator.of(value)
    if isinstance(value, tuple) and not is_list(value):
        size = check_size(len(value))
        rows = [as_list(row, "each row of a matrix") for row in value]
        if lengths := [len(row) for row in rows if len(row) != size]:
            raise WorkflowError(
                f"{what} must be square, but has {size} rows and a row of {lengths[0]} entries"
            )
        entries = {(i, j): x for i, row in enumerate(rows) for j, x in enumerate(row)}
        return from_entries(size, entries)
    raise WorkflowError(f"{what} must be an operator or a square matrix, but is {kind(value)}")


def from_entries(size: int, entries: dict[tuple[int, int], Value]) -> Operator:
    by_coefficient: dict[Real, list[tuple[complex, int, int]]] = {}
    for (row, column), value in entries.items():
        number = as_scalar(value, "an entry of a matrix")
        for part, unit in ((number.re, 1), (number.im, 1j)):
            factor, coefficient = real.split_constant(part)
            if factor:
                by_coefficient.setdefault(coefficient, []).append((factor * unit, row, column))
    terms = []
    for coefficient, found in by_coefficient.items():
        factors, rows, columns = zip(*found, strict=True)
        matrix = sparse.coo_array((factors, (rows, columns)), shape=(size, size))
        terms += [(coefficient, fixed) for fixed in Operator.of(matrix).terms.values()]
    return Operator.collect(size, terms)
