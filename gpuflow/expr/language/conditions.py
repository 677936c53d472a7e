"""Comparisons, and choosing between two values. A condition is 1, 0, or NaN where it is invalid."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from gpuflow.errors import WorkflowError
from gpuflow.expr import real
from gpuflow.expr.language import algebra
from gpuflow.expr.language.gates import gated, is_surely_finite
from gpuflow.expr.language.values import Value, as_scalar, is_list, needed_only_where
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import FOR_JUMPS, Scalar


def negation(condition: Real) -> Real:
    return _compared("equal", condition, ZERO)


def truth(value: Value) -> Real:
    """As in Python, any number but 0 is true."""
    number = _untimed(value, "a condition")
    if number.im == ZERO and number.re.whole and 0 <= number.re.low <= number.re.high <= 1:
        return number.re
    return negation(_equal(number, Scalar(ZERO)))


def comparison(symbols: Sequence[str], sides: Sequence[Value]) -> Value:
    """a < b <= c, where all must hold. On flat lists it acts on each entry."""
    if any(map(is_list, sides)):
        return algebra.entry_by_entry(lambda *entries: comparison(symbols, entries), *sides)
    pairs = zip(
        symbols, pairwise(_untimed(x, "a side of a comparison") for x in sides), strict=True
    )
    return Scalar(real.multiply(*(_holds(symbol, *pair) for symbol, pair in pairs)))


def choice(condition: Real, if_true: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """A branch is evaluated only if some point may take it, and counts only at those that do."""
    if condition.constant is not None:
        return if_true() if condition.constant else otherwise()
    with needed_only_where(condition):
        first = if_true()
    with needed_only_where(negation(condition)):
        return _merged(condition, first, otherwise())


def _merged(condition: Real, a: Value, b: Value) -> Value:
    if is_list(a) or is_list(b):
        return algebra.entry_by_entry(lambda x, y: _merged(condition, x, y), a, b)
    if isinstance(a, Scalar) and isinstance(b, Scalar) and not (a.timed or b.timed):
        parts = ((a.re, b.re), (a.im, b.im))
        return Scalar(
            *(ZERO if x == y == ZERO else real.apply("where", condition, x, y) for x, y in parts)
        )
    return algebra.add(gated(condition, a), gated(negation(condition), b))


def _untimed(value: Value, what: str) -> Scalar:
    number = as_scalar(value, what)
    if number.timed:
        raise WorkflowError(f"{what} cannot depend on the time t; {FOR_JUMPS}")
    return number


def _holds(symbol: str, a: Scalar, b: Scalar) -> Real:
    if symbol in ("==", "!="):
        return _equal(a, b) if symbol == "==" else negation(_equal(a, b))
    x, y = (side.as_real(f"a side of {symbol}") for side in (a, b))
    lower, upper = (x, y) if "<" in symbol else (y, x)
    return _compared("less_equal" if "=" in symbol else "less", lower, upper)


def _equal(a: Scalar, b: Scalar) -> Real:
    return real.multiply(_compared("equal", a.re, b.re), _compared("equal", a.im, b.im))


def _compared(name: str, a: Real, b: Real) -> Real:
    """It is a constant if the axes' ranges decide it, so that the other branch is never built."""
    if is_surely_finite(a) and is_surely_finite(b):
        if a.low > b.high or (name == "less" and a.low >= b.high):
            return ZERO
        if a.high < b.low or (name == "less_equal" and a.high <= b.low):
            return ZERO if name == "equal" else ONE
    return real.apply(name, a, b)
