"""Real functions of the time and the point, as graphs in a normal form.

Sums and products are flat and sorted, constants are folded and signs are pulled outwards. So
cos(-x*y) and cos(y*x) are one node, and the terms of an operator that share it can merge.
"""

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.backends import special
from gpuflow.backends.base import Array, ArrayModule
from gpuflow.errors import WorkflowError
from gpuflow.expr.grid import Axis
from gpuflow.expr.intervals import COMPARISONS, enclose
from gpuflow.expr.waveforms import Waveforms

WHOLE_WITHIN = 1e-9
REAL_WITHIN = 1e-12  # an imaginary part below this share of the real one is rounding
_EVEN = {"cos", "cosh", "abs"}
_ODD = {"sin", "tan", "sinh", "tanh", "arcsin", "arctan", "erf"}
_KEEP_WHOLE = {"add", "multiply", "raise", "abs", "minimum", "maximum", "remainder", "where"}
_ALWAYS_WHOLE = {"floor", "whole_within", *COMPARISONS}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Something that may depend on the point. Equal keys mean equal values."""

    key: bytes
    axes: frozenset[Axis]
    depth: int
    peak_entries: int  # entries of the largest array that one point's value passes through

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.key == other.key


def lineage(label: bytes, sources: Sequence[Node], peak_entries: int = 1) -> dict[str, Any]:
    """The fields of a `Node` that is computed from these."""
    depth = 1 + max((source.depth for source in sources), default=0)
    if depth > limits.EXPANDED_NESTING:
        raise WorkflowError(
            "with its names written out, the expression is nested deeper than the limit of "
            f"{limits.EXPANDED_NESTING}"
        )
    return {
        "key": digest(label, *(source.key for source in sources)),
        "axes": frozenset().union(*(source.axes for source in sources)),
        "depth": depth,
        "peak_entries": max([peak_entries, *(source.peak_entries for source in sources)]),
    }


def digest(*parts: Any) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else part)
    return hasher.digest()[:16]


@dataclass(frozen=True, eq=False, repr=False)
class Real(Node):
    op: str
    args: tuple["Real", ...]
    data: Any
    timed: bool
    whole: bool
    low: float
    high: float

    @property
    def constant(self) -> float | None:
        return self.data if self.op == "constant" else None


def _leaf(op: str, data: Any, low: float, high: float, whole: bool, **fields: Any) -> Real:
    is_time = op == "time"
    return Real(op=op, args=(), data=data, timed=is_time, whole=whole, low=low, high=high, **fields)


def constant(value: float) -> Real:
    return _constant(float(value) + 0.0)  # no negative zero


@lru_cache(maxsize=256)
def _constant(value: float) -> Real:
    if not math.isfinite(value):
        raise WorkflowError(f"a constant part of the expression is {value}, not a finite number")
    fields = lineage(value.hex().encode(), ())
    return _leaf("constant", value, value, value, value.is_integer(), **fields)


def along(axis: Axis) -> Real:
    fields = lineage(b"axis " + axis.name.encode(), ())
    fields["axes"], (low, high) = frozenset([axis]), axis.bounds
    return _leaf("axis", axis, low, high, axis.whole, **fields)


def entry(array: Node, index: tuple[int, ...], part: str) -> Real:
    """The "real" or "imag" part of one entry of an array that depends on the point."""
    fields = lineage(repr((index, part)).encode(), [array])
    return _leaf("entry", (array, index, part), -math.inf, math.inf, False, **fields)


def column(array: Node, length: int) -> Real:
    """All the entries of a flat array, as (length, points). Only a waveform can take it."""
    return _leaf(
        "column", (array, length), -math.inf, math.inf, False, **lineage(b"column", [array])
    )


ZERO, ONE, MINUS_ONE = constant(0), constant(1), constant(-1)
TIME = _leaf("time", None, 0, math.inf, False, **lineage(b"time", ()))


def compute(op: str, data: Any, args: Sequence[Array], xp: ArrayModule) -> Array:
    """One operation on arrays of its arguments' values."""
    x = args[0]
    match op:
        case "add":
            return reduce(operator.add, args)
        case "multiply":
            return reduce(operator.mul, args)
        case "raise":
            return x * x if data == 2 else x ** float(data)
        case "angle":
            return xp.arctan2(x + 0.0, args[1])
        case "if_real":
            return xp.where(abs(args[1]) <= REAL_WITHIN * abs(x), x, math.nan)
        case "where":
            return xp.where(x == 0, args[2], x * args[1])
        case "whole_within":
            nearest = xp.rint(x)
            good = (abs(x - nearest) <= WHOLE_WITHIN) & (nearest >= data[0]) & (nearest <= data[1])
            return xp.where(good, nearest, math.nan)
        case "lookup":
            bad = xp.isnan(x)
            return xp.where(bad, math.nan, xp.asarray(data)[xp.where(bad, 0.0, x).astype(int)])
        case "less" | "less_equal" | "equal":
            return xp.where(xp.isnan(x) | xp.isnan(args[1]), math.nan, getattr(xp, op)(*args))
        case "erf" | "besselj" | "ohmic":
            return getattr(special, op)(*args, xp=xp)
        case "waveform":
            return data.at(*args, xp=xp)
    return getattr(xp, op)(*args)


def _operation(op: str, args: Sequence[Real], data: Any = None) -> Real:
    with np.errstate(all="ignore"):
        if all(arg.op == "constant" for arg in args):
            values: Any = [np.float64(arg.data) for arg in args]  # they act as arrays
            return constant(float(compute(op, data, values, np)))
        whole = op in _ALWAYS_WHOLE or (op in _KEEP_WHOLE and all(arg.whole for arg in args))
        label = digest(data) if op == "lookup" else repr(data).encode()
        if op == "lookup":
            whole = bool(np.all(data == np.rint(data)))
        bounds: Any = [(np.float64(arg.low), np.float64(arg.high)) for arg in args]
        low, high = enclose(op, data, bounds, np)
    fields: Any = lineage(op.encode() + label, args) | {"low": float(low), "high": float(high)}
    timed = any(arg.timed for arg in args)
    return Real(op=op, args=tuple(args), data=data, timed=timed, whole=whole, **fields)


def factors(x: Real) -> tuple[Real, ...]:
    return x.args if x.op == "multiply" else (x,)


def split_constant(x: Real) -> tuple[float, Real]:
    """x as a number times a node with no constant factor."""
    first, *rest = factors(x)
    if first.constant is None:
        return 1.0, x
    if len(rest) > 1:
        return first.constant, _operation("multiply", rest)
    return first.constant, rest[0] if rest else ONE


def _split_sign(x: Real) -> tuple[Real, Real]:
    return (MINUS_ONE, negate(x)) if split_constant(x)[0] < 0 else (ONE, x)


def multiply(*args: Real) -> Real:
    scale, powers = 1.0, Counter[Real]()
    for factor in (factor for arg in args for factor in factors(arg)):
        if factor.constant is not None:
            scale *= factor.constant
        elif factor.op == "raise":
            powers[factor.args[0]] += factor.data
        else:
            powers[factor] += 1
    if scale == 0 or not powers:
        return constant(scale)
    raised = (base if n == 1 else _operation("raise", [base], n) for base, n in powers.items())
    parts = ([] if scale == 1 else [constant(scale)]) + sorted(raised, key=lambda node: node.key)
    return parts[0] if len(parts) == 1 else _operation("multiply", parts)


def negate(x: Real) -> Real:
    return multiply(MINUS_ONE, x)


def add(*args: Real) -> Real:
    weights: dict[Real, float] = {}
    pending = [(1.0, arg) for arg in reversed(args)]
    while pending:
        sign, term = pending.pop()
        weight, rest = split_constant(term)
        if rest.op == "add" and abs(weight) == 1:
            pending += [(sign * weight, arg) for arg in rest.args]
        else:
            weights[rest] = weights.get(rest, 0.0) + sign * weight
    kept = sorted((rest for rest in weights if weights[rest]), key=lambda node: node.key)
    if not kept:
        return ZERO
    sign = math.copysign(1, weights[kept[0]])
    terms = [multiply(constant(sign * weights[rest]), rest) for rest in kept]
    return multiply(constant(sign), terms[0] if len(terms) == 1 else _operation("add", terms))


def subtract(a: Real, b: Real) -> Real:
    return add(a, negate(b))


def divide(a: Real, b: Real) -> Real:
    if b == ZERO:
        raise WorkflowError("the expression divides by zero")
    if a == ZERO or b == ONE:
        return a
    if a != ONE and (a.timed or b.timed):
        # As a factor, the part without t can be split off as an amplitude.
        return multiply(a, divide(ONE, b))
    (sign_a, a), (sign_b, b) = _split_sign(a), _split_sign(b)
    return multiply(sign_a, sign_b, _operation("divide", [a, b]))


def power(base: Real, exponent: Real) -> Real:
    """base^exponent, for a base that is never negative or an exponent that is whole."""
    n = exponent.constant
    if n == 0:
        return ONE
    if n is not None and base.constant is None and exponent.whole and abs(n) < 2**31:
        if base.op == "raise":  # so that the steepness of a power of a power shows
            return power(base.args[0], constant(n * base.data))
        sign, base = _split_sign(base)
        raised = base if abs(n) == 1 else _operation("raise", [base], int(abs(n)))
        return multiply(sign if n % 2 else ONE, raised if n > 0 else divide(ONE, raised))
    if exponent.timed:
        return apply("exp", multiply(exponent, apply("log", base)))
    return _operation("power", [base, exponent])


def apply(name: str, *args: Real) -> Real:
    """A function that NumPy has under this name, or one of these.

    "angle" takes (y, x), "if_real" takes (re, im), and "where" takes (1 or 0, if 1, if 0).
    Those of `special.py` have its names. A comparison gives 1, 0 or NaN.
    """
    x = args[0]
    if name == "abs" and x.low >= 0:
        return x
    if name in ("minimum", "maximum"):
        lower, upper = sorted(args, key=lambda arg: (arg.low, arg.high))
        if lower.high <= upper.low:
            return lower if name == "minimum" else upper
    if name == "angle" and x == ZERO and args[1].low >= 0:
        return ZERO
    if name in _EVEN | _ODD:
        sign, x = _split_sign(x)
        return multiply(sign if name in _ODD else ONE, _operation(name, [x]))
    return _operation(name, args)


def extreme(name: str, numbers: Sequence[Real]) -> Real:
    """The "minimum" or "maximum", as a tree whose depth is the logarithm of the count."""
    if len(numbers) == 1:
        return numbers[0]
    half = len(numbers) // 2
    return apply(name, extreme(name, numbers[:half]), extreme(name, numbers[half:]))


def whole_within(x: Real, low: float, high: float) -> Real:
    """x where it is a whole number in [low, high], and NaN elsewhere."""
    if x.whole and low <= x.low and x.high <= high and x.op in ("axis", "constant"):
        return x
    return _operation("whole_within", [x], (low, high))


def lookup(table: np.ndarray, index: Real) -> Real:
    """An entry of a flat table. The index is valid or NaN."""
    return _operation("lookup", [index], np.asarray(table, dtype=float))


def waveform(waveforms: Waveforms, x: Real, row: Real) -> Real:
    """One of the waveforms, at x. The row is valid or NaN, or else the `column` of their pieces."""
    return _operation("waveform", [x, row], waveforms)


def equals(whole: Real, value: int) -> Real:
    """1 where a whole number has this value, else 0."""
    return apply("maximum", ZERO, subtract(ONE, apply("abs", subtract(whole, constant(value)))))


def exceeds(a: Real, b: Real) -> Real:
    """1 where the whole number a is larger than b, else 0."""
    return apply("minimum", ONE, apply("maximum", ZERO, subtract(a, b)))


def walk(roots: Iterable[Real], known: Container[Any] = ()) -> list[Real]:
    """The nodes under these, each once and after its arguments, but none under a known one."""
    order: dict[Real, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            order[node] = None
        elif node not in order and node not in known:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def at_time(x: Real, time: Real) -> Real:
    """x with something else in place of t."""
    return substituted(x, {TIME: time})


def substituted(x: Real, replacements: Mapping[Real, Real]) -> Real:
    """x with other nodes in place of some. What the entry of an array depends on stays."""
    rebuild: dict[str, Callable[..., Real]] = {"add": add, "multiply": multiply, "divide": divide}
    new = dict(replacements)
    for node in walk([x], new):
        if any(arg in new for arg in node.args):
            args = [new.get(arg, arg) for arg in node.args]
            builder = rebuild.get(node.op)
            new[node] = builder(*args) if builder else _operation(node.op, args, node.data)
    return new.get(x, x)
