"""Syntax tree to value."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr import algebra, library, real
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, TIME, ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.syntax import Syntax
from gpuflow.expr.values import Value, as_count, as_list, as_whole, from_array, kind

Scope = Mapping[str, Value]

_JUMPS = {"sign", "sgn", "heaviside", "step", "square", "sawtooth", "floor", "ceil", "round", "mod"}
_PRODUCT = {"*": algebra.multiply, "/": algebra.divide, "%": algebra.remainder}


def interpret(tree: Syntax, names: Scope, load: Callable[..., Any]) -> Value:
    """The value of an expression. `load(path, key)` returns a dense or sparse array."""
    with np.errstate(all="ignore"):
        return _Interpreter(load).value(tree, names)


def _from_data(array: Any) -> Value:
    return Operator.of(array) if sparse.issparse(array) else from_array(array)


class _Interpreter:
    def __init__(self, load: Callable[..., Any]) -> None:
        self._functions: dict[str, Callable[..., Value]] = library.FUNCTIONS | {
            "load": self._load,
            "range": self._range_as_list,
        }
        self._read = load
        self._passes = 0

    def value(self, tree: Syntax, scope: Scope) -> Value:
        match tree.kind:
            case "number":
                return Scalar.of(tree.value)
            case "text":
                return str(tree.value)
            case "given":
                return _from_data(tree.value)
            case "name":
                return self._name(tree.value, scope)
            case "call":
                return self._call(tree, scope)
            case "loop":
                return self._fixed_loop(tree, scope)
        parts: list[Value] = []
        for child in tree.children:
            if tree.kind == "list" and child.kind == "loop":
                parts += self._fixed_loop(child, scope)
            else:
                parts.append(self.value(child, scope))
        return _combine(tree, parts)

    def _name(self, name: str, scope: Scope) -> Value:
        if name == "t":
            return Scalar(TIME)
        if name in scope:
            return scope[name]
        if name in library.CONSTANTS:
            return library.CONSTANTS[name]
        if name in self._functions:
            raise WorkflowError(f"'{name}' is a function and needs arguments")
        known = [*scope, *library.CONSTANTS]
        hint = "; the imaginary unit is 1j" if name in ("i", "j") else suggestion(name, known)
        raise WorkflowError(f"unknown name '{name}'{hint}")

    def _call(self, tree: Syntax, scope: Scope) -> Value:
        name = tree.value
        if name in scope or name in library.CONSTANTS or name == "t":
            raise WorkflowError(f"'{name}' is {kind(self._name(name, scope))}, not a function")
        if name not in self._functions:
            hint = suggestion(name, self._functions)
            if name.lower() in _JUMPS:
                hint = "; write a square wave, or any drive with jumps, as steps"
            raise WorkflowError(f"unknown function '{name}'{hint}")
        if name in ("sum", "prod") and [child.kind for child in tree.children] == ["loop"]:
            return self._reduction(name, tree.children[0], scope)
        function = self._functions[name]
        signature = inspect.signature(function)
        try:
            signature.bind(*tree.children)
        except TypeError:
            wanted = ", ".join(map(_describe, signature.parameters.values()))
            raise WorkflowError(
                f"{name} takes ({wanted}), but was given {len(tree.children)} arguments"
            ) from None
        return function(*[self.value(child, scope) for child in tree.children])

    def _reduction(self, name: str, loop: Syntax, scope: Scope) -> Value:
        parts = []
        for present, part in self._loop(loop, scope, ONE):
            if present != ONE:
                part = algebra.multiply(Scalar(present), part)
                if name == "prod":
                    part = algebra.add(part, Scalar(real.subtract(ONE, present)))
            parts.append(part)
        return algebra.add(*parts) if name == "sum" else algebra.product(parts)

    def _fixed_loop(self, loop: Syntax, scope: Scope) -> tuple[Value, ...]:
        passes = list(self._loop(loop, scope, ONE))
        if any(present != ONE for present, _ in passes):
            raise WorkflowError("a list's length cannot depend on an axis")
        return tuple(value for _, value in passes)

    def _loop(self, loop: Syntax, scope: Scope, outer: Real) -> Iterator[tuple[Real, Value]]:
        """Each pass's value, with a factor that is 0 at the points whose range ends before it."""
        source, body = loop.children
        if loop.value == "t":
            raise WorkflowError("t is the time and cannot be a loop's variable")
        if source.kind == "call" and source.value == "range" and "range" not in scope:
            items = self._range([self.value(child, scope) for child in source.children])
        else:
            items = [(ONE, x) for x in as_list(self.value(source, scope), "what a loop runs over")]
            self._count(len(items))
        inner = dict(scope)
        for present, item in items:
            inner[loop.value] = item
            if body.kind == "loop":
                yield from self._loop(body, inner, real.multiply(outer, present))
            else:
                yield real.multiply(outer, present), self.value(body, inner)

    def _range(self, args: list[Value]) -> list[tuple[Real, Value]]:
        if not 1 <= len(args) <= 3:
            raise WorkflowError("range takes (stop), (start, stop) or (start, stop, step)")
        most = limits.LIST_LENGTH
        ends = [as_whole(arg, "an end of a range", -most, most) for arg in args[:2]]
        start, stop = ends if len(ends) == 2 else (ZERO, ends[0])
        step = as_count(args[2], "a range's step", -most, most) if len(args) == 3 else 1
        if step == 0:
            raise WorkflowError("a range's step cannot be 0")
        span = real.multiply(real.constant(math.copysign(1, step)), real.subtract(stop, start))
        offsets = range(0, math.ceil(span.high), abs(step))
        self._count(len(offsets))
        return [
            (
                real.exceeds(span, real.constant(offset)),
                Scalar(real.add(start, real.constant(math.copysign(offset, step)))),
            )
            for offset in offsets
        ]

    def _range_as_list(self, *ends: Value) -> Value:
        items = self._range(list(ends))
        if any(present != ONE for present, _ in items):
            raise WorkflowError("a list's length cannot depend on an axis")
        return tuple(item for _, item in items)

    def _count(self, passes: int) -> None:
        self._passes += passes
        if self._passes > limits.LIST_LENGTH:
            raise WorkflowError(
                f"the loops run more often than the limit of {limits.LIST_LENGTH:,}"
            )

    def _load(self, path: Value, key: Value = "") -> Value:
        if not isinstance(path, str) or not isinstance(key, str):
            raise WorkflowError("load needs text in quotes, as in load('h.npy')")
        return _from_data(self._read(path, key))


def _combine(tree: Syntax, parts: list[Value]) -> Value:
    match tree.kind:
        case "sum":
            signed = zip(tree.value, parts, strict=True)
            return algebra.add(*(x if sign == "+" else algebra.negate(x) for sign, x in signed))
        case "product":
            result = parts[0]
            for symbol, factor in zip(tree.value[1:], parts[1:], strict=True):
                result = _PRODUCT[symbol](result, factor)
            return result
        case "power":
            return algebra.power(*parts)
        case "index":
            return algebra.index(parts[0], parts[1:])
    return tuple(parts)


def _describe(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return "..."
    return (
        parameter.name if parameter.default is parameter.empty else f"optionally {parameter.name}"
    )
