"""What a loop runs over, and refusing a loop that is too long before it has run."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import real
from gpuflow.expr.language import conditions
from gpuflow.expr.language.syntax import Syntax
from gpuflow.expr.language.values import Value, as_count, as_whole, needed_only_where
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar

Scope = Mapping[str, Value]

_CONDITIONAL = ("choice", "filter", "and", "or")
# A sum within the limit repeats so few terms in the sample with a probability of 1e-11.
_EXPECTED_REPEATS, _FEW_REPEATS = 100, 40


class Passes(NamedTuple):
    """The passes of one loop, each of which is made only when it is needed."""

    length: int
    # The pass's value of the variable, after a factor that is 0 at the points that leave it out.
    at: Callable[[int], tuple[Real, Value]]

    @classmethod
    def over(cls, items: Sequence[Value]) -> "Passes":
        return cls(len(items), lambda k: (ONE, items[k]))


def range_passes(args: Sequence[Value]) -> Passes:
    if not 1 <= len(args) <= 3:
        raise WorkflowError("range takes (stop), (start, stop) or (start, stop, step)")
    most = limits.LIST_LENGTH
    ends = [as_whole(arg, "an end of a range", -most, most) for arg in args[:2]]
    start, stop = ends if len(ends) == 2 else (ZERO, ends[0])
    step = as_count(args[2], "a range's step", -most, most) if len(args) == 3 else 1
    if step == 0:
        raise WorkflowError("a range's step cannot be 0")
    if start.constant is not None and stop.constant is not None:
        numbers = range(int(start.constant), int(stop.constant), step)
        return Passes(len(numbers), lambda k: (ONE, Scalar.of(numbers[k])))

    # Counting downwards is counting upwards between the negated ends.
    sign = real.constant(math.copysign(1, step))
    first, beyond = real.multiply(sign, start), real.multiply(sign, stop)
    span = real.subtract(beyond, first)
    offsets = range(0, math.ceil(span.high), abs(step))
    values = range(math.floor(first.low), math.ceil(beyond.high))

    def by_value(k: int) -> tuple[Real, Value]:
        value = real.constant(values[k])
        has_begun = real.exceeds(real.add(value, ONE), first)
        present = real.multiply(has_begun, real.exceeds(beyond, value))
        return present, Scalar(real.multiply(sign, value))

    def by_offset(k: int) -> tuple[Real, Value]:
        offset = real.constant(offsets[k])
        return real.exceeds(span, offset), Scalar(real.multiply(sign, real.add(first, offset)))

    # By value, the variable stays between the ends at the points that leave a pass out too.
    if abs(step) == 1 and len(values) <= len(offsets):
        return Passes(len(values), by_value)
    return Passes(len(offsets), by_offset)


class Evaluator(Protocol):
    def value(self, tree: Syntax, scope: Scope) -> Value: ...

    def passes(self, source: Syntax, scope: Scope) -> Passes: ...


def is_range(tree: Syntax, scope: Scope) -> bool:
    return tree.kind == "call" and tree.value == "range" and "range" not in scope


def counted_passes(tree: Syntax, scope: Scope, evaluator: Evaluator) -> int:
    """Count the passes of all loops and ranges. Only what they run over is evaluated."""
    if tree.kind in _CONDITIONAL and _has_loops(tree):
        return _counted_if_reached(tree, scope, evaluator)
    if tree.kind != "loop":
        count = _within_limit(sum(counted_passes(x, scope, evaluator) for x in tree.children))
        own = evaluator.passes(tree, scope).length if is_range(tree, scope) else 0
        return _within_limit(count + own)
    source, body = tree.children
    count = counted_passes(source, scope, evaluator)
    passes = evaluator.passes(source, scope)
    count = _within_limit(count + (0 if is_range(source, scope) else passes.length))
    are_alike = tree.value not in _names_in_sources(body)
    for k in range(min(passes.length, 1) if are_alike else passes.length):
        inner = counted_passes(body, {**scope, tree.value: passes.at(k)[1]}, evaluator)
        count = _within_limit(count + inner * (passes.length if are_alike else 1))
    return count


def _counted_if_reached(tree: Syntax, scope: Scope, evaluator: Evaluator) -> int:
    """What a loop runs over may have no meaning in a branch that is not taken."""
    first, *rest = tree.children
    count = counted_passes(first, scope, evaluator)
    holds = conditions.truth(evaluator.value(first, scope))
    fails = conditions.negation(holds)
    branches = list(zip((holds, fails), rest, strict=False))
    if tree.kind in ("and", "or"):
        branches = [(holds if tree.kind == "and" else fails, later_operands(tree))]
    for condition, branch in branches:
        if condition != ZERO:
            with needed_only_where(condition):
                count = _within_limit(count + counted_passes(branch, scope, evaluator))
    return count


def later_operands(tree: Syntax) -> Syntax:
    """An `and` or an `or` without its first operand."""
    _, *rest = tree.children
    return Syntax(tree.kind, None, tuple(rest)) if len(rest) > 1 else rest[0]


def _has_loops(tree: Syntax) -> bool:
    is_loop = tree.kind == "loop" or (tree.kind == "call" and tree.value == "range")
    return is_loop or any(map(_has_loops, tree.children))


def _within_limit(count: int) -> int:
    if count > limits.LIST_LENGTH:
        raise WorkflowError(f"the loops run more often than the limit of {limits.LIST_LENGTH:,}")
    return count


def _names_in_sources(tree: Syntax) -> set[str]:
    """The names on which the number of passes in an expression may depend."""
    if tree.kind == "call" and tree.value == "range":
        return tree.free_names()
    if tree.kind in _CONDITIONAL and _has_loops(tree):
        return tree.free_names()
    own = tree.children[0].free_names() if tree.kind == "loop" else set()
    return own.union(*map(_names_in_sources, tree.children))


def refuse_too_many_terms(loop: Syntax, scope: Scope, evaluator: Evaluator) -> None:
    """Tell from a sample of its passes that a sum will have more terms than the limit.

    If many more passes than that share so few terms, some in a random sample share theirs.
    """
    nested: dict[str, Passes] = {}
    while loop.kind == "loop":
        source, body = loop.children
        if nested.keys() & {loop.value, *source.free_names()}:
            return
        nested[loop.value], loop = evaluator.passes(source, scope), body
    if loop.kind == "filter":
        return
    lengths = [passes.length for passes in nested.values()]
    count, most = math.prod(lengths), limits.OPERATOR_TERMS
    if count <= most:
        return
    size = math.ceil(math.sqrt(2 * _EXPECTED_REPEATS * count * most / (count - most)))
    if size > most:
        return
    seen: set[Real] = set()
    repeats = 0
    for number in random.Random(0).sample(range(count), size):
        index = map(int, np.unravel_index(number, lengths))
        variables = {name: nested[name].at(k)[1] for name, k in zip(nested, index, strict=True)}
        term = evaluator.value(loop, {**scope, **variables})
        if not isinstance(term, Operator):
            return
        if (repeats := repeats + (seen >= term.terms.keys())) > _FEW_REPEATS:
            return
        seen |= term.terms.keys()
    raise WorkflowError(f"the sum has about {count:,} terms or more, over the limit of {most:,}")
