"""Interval arithmetic: bounds on an operation's value from bounds on its arguments.

The bounds are not rounded outwards. They decide only whether a root is real and where a drive
needs a closer look, and neither turns on the last bit.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from gpuflow.backends import special
from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import sum_of

Interval = tuple[Array, Array]
COMPARISONS = ("less", "less_equal", "equal")


def enclose(op: str, data: Any, args: Sequence[Interval], xp: ArrayModule) -> Interval:
    """Bounds (low, high) on op(x, ...) for all x within its bounds, entry by entry."""
    low, high = _enclose(op, data, args, xp)
    return xp.where(xp.isnan(low), -math.inf, low), xp.where(xp.isnan(high), math.inf, high)


def magnitude(x: Interval, xp: ArrayModule) -> Interval:
    """Bounds on |x|."""
    return xp.maximum(xp.maximum(x[0], -x[1]), 0.0), xp.maximum(-x[0], x[1])


def _enclose(op: str, data: Any, args: Sequence[Interval], xp: ArrayModule) -> Interval:
    x = args[0]
    match op:
        case "add":
            return sum_of(low for low, _ in args), sum_of(high for _, high in args)
        case "multiply":
            return reduce(lambda a, b: _multiply(a, b, xp), args)
        case "divide":
            return _multiply(x, _reciprocal(args[1], xp), xp)
        case "raise":
            low, high = x if data % 2 else magnitude(x, xp)
            return low ** float(data), high ** float(data)
        case "power":
            low, high = _corners(lambda a, b: a**b, magnitude(x, xp), args[1], xp)
            return xp.where(x[0] < 0, -high, low), high
        case "exp" | "sinh" | "tanh" | "arctan" | "floor":
            return getattr(xp, op)(x[0]), getattr(xp, op)(x[1])
        case "erf":
            return special.erf(x[0], xp), special.erf(x[1], xp)
        case "arcsin" | "arccos":
            low, high = (getattr(xp, op)(xp.clip(end, -1.0, 1.0)) for end in x)
            return (low, high) if op == "arcsin" else (high, low)
        case "besselj":
            return xp.where(x[0] >= 0, -1.0, -math.inf), xp.where(x[0] >= 0, 1.0, math.inf)
        case "ohmic":
            low, high = (special.ohmic(x[k], xp.maximum(args[1][k], 0.0), xp) for k in (0, 1))
            return xp.fmax(low, 0.0), high
        case "less" | "less_equal":
            return 1.0 * getattr(xp, op)(x[1], args[1][0]), 1.0 * getattr(xp, op)(x[0], args[1][1])
        case "equal":
            return xp.zeros_like(x[0]), 1.0 * ((x[0] <= args[1][1]) & (args[1][0] <= x[1]))
        case "lookup":
            return xp.full_like(x[0], data.min()), xp.full_like(x[0], data.max())
        case "whole_within":
            return xp.maximum(xp.floor(x[0]), data[0]), xp.minimum(xp.ceil(x[1]), data[1])
        case "waveform":
            low, high = data.enclose(*x, args[1], xp)
            return low, high
        case "sqrt" | "log":
            return getattr(xp, op)(xp.maximum(x[0], 0.0)), getattr(xp, op)(x[1])
        case "abs":
            return magnitude(x, xp)
        case "cosh":
            low, high = magnitude(x, xp)
            return xp.cosh(low), xp.cosh(high)
        case "cos":
            return _cosine(x[0], x[1], xp)
        case "sin":
            return _cosine(x[0] - math.pi / 2, x[1] - math.pi / 2, xp)
        case "tan":
            pole = _reaches(x[0], x[1], math.pi / 2, math.pi, xp)
            return xp.where(pole, -math.inf, xp.tan(x[0])), xp.where(pole, math.inf, xp.tan(x[1]))
        case "minimum" | "maximum":
            return getattr(xp, op)(x[0], args[1][0]), getattr(xp, op)(x[1], args[1][1])
        case "angle":
            low, high = _corners(xp.arctan2, x, args[1], xp)
            cut = crosses_branch_cut(x, args[1])
            return xp.where(cut, -math.pi, low), xp.where(cut, math.pi, high)
        case "remainder":
            return xp.minimum(args[1][0], 0.0), xp.maximum(args[1][1], 0.0)
        case "where":
            first = [xp.where(x[1] == 0, b, a) for a, b in zip(args[1], args[2], strict=True)]
            second = [xp.where(x[0] == 1, a, b) for a, b in zip(args[1], args[2], strict=True)]
            return xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])
        case "if_real":
            return x
    raise NotImplementedError(op)


def crosses_branch_cut(y: Interval, x: Interval) -> Array:
    return (x[0] <= 0) & (y[0] <= 0) & (y[1] >= 0) & ((y[0] < y[1]) | (x[1] >= 0))


def _corners(function: Any, a: Interval, b: Interval, xp: ArrayModule) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return reduce(xp.minimum, values), reduce(xp.maximum, values)


def _multiply(a: Interval, b: Interval, xp: ArrayModule) -> Interval:
    # An infinite end is never reached, so zero times it is zero.
    return _corners(lambda x, y: xp.where(xp.isnan(x * y), 0.0, x * y), a, b, xp)


def _reciprocal(x: Interval, xp: ArrayModule) -> Interval:
    low, high = x
    straddles = (low < 0) & (high > 0)
    return (
        xp.where(straddles | (high == 0), -math.inf, 1 / high),
        xp.where(straddles | (low == 0), math.inf, 1 / low),
    )


def _reaches(low: Array, high: Array, point: float, period: float, xp: ArrayModule) -> Array:
    return xp.floor((high - point) / period) >= xp.ceil((low - point) / period)


def _cosine(low: Array, high: Array, xp: ArrayModule) -> Interval:
    ends = xp.cos(low), xp.cos(high)
    return (
        xp.where(_reaches(low, high, math.pi, math.tau, xp), -1.0, xp.minimum(*ends)),
        xp.where(_reaches(low, high, 0.0, math.tau, xp), 1.0, xp.maximum(*ends)),
    )
