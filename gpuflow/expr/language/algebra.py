"""Arithmetic and indexing on every kind of value."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import matrices, operators, real, scalar
from gpuflow.expr.language import vectors
from gpuflow.expr.language.gates import gated
from gpuflow.expr.language.values import (
    Value,
    as_list,
    as_operator,
    as_position,
    as_real,
    as_scalar,
    as_whole,
    from_array,
    is_list,
    kind,
    possible_values,
)
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import MINUS_ONE, ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar

_LONG_LIST = 4096


def entry_by_entry(function: Callable[..., Value], *args: Value) -> Value:
    lists = {i: as_list(arg, "the list") for i, arg in enumerate(args) if is_list(arg)}
    for arg in args:
        if not is_list(arg) and not isinstance(arg, Scalar):
            raise WorkflowError(f"a list cannot be combined with {kind(arg)}; did you mean diag?")
    length, *others = dict.fromkeys(map(len, lists.values()))
    if others:
        raise WorkflowError(
            f"lists must be equally long, but have {length} and {others[0]} entries"
        )
    return tuple(
        function(*(lists[i][k] if i in lists else arg for i, arg in enumerate(args)))
        for k in range(length)
    )


def _long_constants(*values: Value) -> list[np.ndarray] | None:
    """Constant numbers and equally long lists as arrays, if the lists are too long for a loop."""
    lengths = {x.shape for x in values if isinstance(x, np.ndarray)}
    arrays = [x if isinstance(x, np.ndarray) else getattr(x, "constant", None) for x in values]
    if (
        len(lengths) != 1
        or len(shape := lengths.pop()) != 1
        or shape[0] < _LONG_LIST
        or any(x is None for x in arrays)
    ):
        return None
    return [np.asarray(x if np.imag(x).any() else np.real(x)) for x in map(np.asarray, arrays)]


def add(*terms: Value) -> Value:
    if arrays := _long_constants(*terms):
        return np.asarray(reduce(np.add, arrays))
    if any(map(is_list, terms)):
        return entry_by_entry(add, *terms)
    number = scalar.total([term for term in terms if isinstance(term, Scalar)])
    rest = [as_operator(term, "a term") for term in terms if not isinstance(term, Scalar)]
    if not rest:
        return number
    if number != Scalar(ZERO):
        rest.append(Operator.identity(rest[0].size).scaled(number))
    return operators.add(rest)


def multiply(a: Value, b: Value) -> Value:
    if arrays := _long_constants(a, b):
        return np.asarray(np.multiply(*arrays))
    if is_list(b) and not is_list(a) and not isinstance(a, Scalar):
        return vectors.applied(as_operator(a, "a factor"), b)
    if is_list(a) or is_list(b):
        return entry_by_entry(multiply, a, b)
    if isinstance(a, Scalar):
        return a * b if isinstance(b, Scalar) else as_operator(b, "a factor").scaled(a)
    if isinstance(b, Scalar):
        return multiply(b, a)
    return as_operator(a, "a factor") @ as_operator(b, "a factor")


def negate(value: Value) -> Value:
    return multiply(Scalar(MINUS_ONE), value)


def divide(a: Value, b: Value) -> Value:
    if isinstance(b, Scalar) and _long_constants(a, b):
        return multiply(a, Scalar(ONE) / b)
    if is_list(a) or is_list(b):
        return entry_by_entry(divide, a, b)
    divisor = as_scalar(b, "a divisor")
    return a / divisor if isinstance(a, Scalar) else multiply(Scalar(ONE) / divisor, a)


def remainder(a: Value, b: Value) -> Value:
    if is_list(a) or is_list(b):
        return entry_by_entry(remainder, a, b)
    return as_scalar(a, "a side of %") % as_scalar(b, "a side of %")


def floor_divide(a: Value, b: Value) -> Value:
    if is_list(a) or is_list(b):
        return entry_by_entry(floor_divide, a, b)
    return as_scalar(a, "a side of //") // as_scalar(b, "a side of //")


def power(base: Value, exponent: Value, accuracy: float) -> Value:
    """`accuracy` is the relative error that an inverse may have."""
    if is_list(base) or is_list(exponent):
        return entry_by_entry(partial(power, accuracy=accuracy), base, exponent)
    if isinstance(base, Scalar):
        return base ** as_scalar(exponent, "an exponent")
    operator = as_operator(base, "the base of a power")
    most = limits.OPERATOR_POWER

    def raised(k: int) -> Operator:
        return operator**k if k >= 0 else operator.inverse(accuracy / -k) ** -k

    return choose(as_whole(exponent, "an operator's power", -most, most), raised)


def function(name: str, value: Value) -> Value:
    if is_list(value):
        return entry_by_entry(lambda entry: function(name, entry), value)
    if isinstance(value, Scalar):
        return scalar.FUNCTIONS[name](value)
    if name in ("exp", "sin", "cos"):
        return _matrix_function(name, as_operator(value, f"the argument of {name}"))
    if name in ("dag", "conj", "real", "imag"):
        return as_operator(value, f"the argument of {name}").rearranged(name)
    raise WorkflowError(f"{name} needs a number, but was given {kind(value)}")


def _matrix_function(name: str, operator: Operator) -> Value:
    """A number f(t) commutes with the rest, so the addition theorems take it out."""
    if not operator.timed:
        return operator.function(name)
    number, rest = operator.split_number()
    if rest.timed:
        raise WorkflowError(
            f"the matrix function {name} takes t only in a number that is added to the operator"
        )
    if name == "exp":
        return rest.function("exp").scaled(scalar.exp(number))
    cosine, sine = rest.function("cos"), rest.function("sin")
    if name == "cos":
        return add(cosine.scaled(scalar.cos(number)), sine.scaled(-scalar.sin(number)))
    return add(sine.scaled(scalar.cos(number)), cosine.scaled(scalar.sin(number)))


def of_reals(name: str, timed: bool, **args: Value) -> Value:
    """A function of several real numbers, which may depend on t only if it is `timed`."""
    if any(map(is_list, args.values())):
        return entry_by_entry(
            lambda *entries: of_reals(name, timed, **dict(zip(args, entries, strict=True))),
            *args.values(),
        )
    named = ((f"the argument {k}", x) for k, x in args.items())
    numbers = (as_scalar(x, k).as_real(k) if timed else as_real(x, k) for k, x in named)
    return Scalar(real.apply(name, *numbers))


def extreme(name: str, *args: Value) -> Value:
    """The "minimum" or "maximum" of several numbers, or of one list."""
    what = f"each argument of {name[:3]}"
    if len(args) == 1:
        args = as_list(args[0], f"a single argument of {name[:3]}")
    if not args:
        raise WorkflowError(f"{name[:3]} needs at least one number")
    numbers = [as_scalar(arg, what).as_real(what) for arg in args]
    return Scalar(real.extreme(name, numbers))


def product(factors: Sequence[Value]) -> Value:
    return reduce(multiply, factors) if factors else Scalar(ONE)


def choose(whole: Real, option: Callable[[int], Value]) -> Value:
    """`option(k)` at the points where the whole number is k."""
    if whole.constant is not None:
        return option(int(whole.constant))
    return add(*(gated(present, option(k)) for k, present in possible_values(whole)))


def index(table: Value, indices: Sequence[Value]) -> Value:
    if not indices:
        return table
    if isinstance(table, np.ndarray):
        return _index_array(table, indices)
    if isinstance(table, tuple):
        position = as_position(indices[0], "an index", len(table))
        return choose(position, lambda k: index(table[k], indices[1:]))
    if isinstance(table, Operator) and len(indices) == 2:
        row, column = (as_position(i, "an index", table.size) for i in indices)
        return choose(row, lambda i: choose(column, lambda j: table.entry(i, j)))
    if isinstance(table, Operator):
        raise WorkflowError("an operator takes two indices: [row, column]")
    raise WorkflowError(f"{kind(table)} cannot be indexed")


def _index_array(table: np.ndarray, indices: Sequence[Value]) -> Value:
    if len(indices) > table.ndim:
        raise WorkflowError(f"{kind(table)} cannot take {len(indices)} indices")
    first = as_position(indices[0], "an index", len(table))
    if first.constant is not None:
        return index(from_array(table[int(first.constant)]), indices[1:])
    flat = first
    for value, length in zip(indices[1:], table.shape[1:], strict=False):
        position = as_position(value, "an index", length)
        flat = real.add(real.multiply(flat, real.constant(length)), position)
    return _rows_at(table.reshape(-1, *table.shape[len(indices) :]), flat)


def _rows_at(table: np.ndarray, row: Real) -> Value:
    if table.ndim == 1:
        imaginary = real.lookup(table.imag, row) if np.iscomplexobj(table) else ZERO
        return Scalar(real.lookup(table.real, row), imaginary)
    if table.ndim == 3 and table.shape[1] == table.shape[2]:
        return Operator.of(matrices.taken(table, row))
    if table[0].size > limits.LIST_LENGTH:
        raise WorkflowError(f"a row has more entries than the limit of {limits.LIST_LENGTH:,}")
    return tuple(_rows_at(table[:, k], row) for k in range(table.shape[1]))
