"""Syntax tree to value."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr import real
from gpuflow.expr.language import algebra, library
from gpuflow.expr.language.gates import gated
from gpuflow.expr.language.loops import (
    Passes,
    Scope,
    counted_passes,
    is_range,
    range_passes,
    refuse_too_many_terms,
)
from gpuflow.expr.language.syntax import Syntax
from gpuflow.expr.language.values import Value, as_list, from_array, kind
from gpuflow.expr.matrix_functions import HALF_THE_DIGITS
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, TIME, Real
from gpuflow.expr.scalar import Scalar

_JUMPS = {"sign", "sgn", "heaviside", "step", "square", "sawtooth", "floor", "ceil", "round", "mod"}
_PRODUCT = {"*": algebra.multiply, "/": algebra.divide, "%": algebra.remainder}


def interpret(
    tree: Syntax, names: Scope, load: Callable[..., Any], accuracy: float = HALF_THE_DIGITS
) -> Value:
    """The value of an expression.

    `load(path, key)` returns a dense or sparse array. An inverse may be off by `accuracy`.
    """
    interpreter = _Interpreter(load, accuracy)
    with np.errstate(all="ignore"):
        counted_passes(tree, names, interpreter)
        return interpreter.value(tree, names)


def _from_data(array: Any) -> Value:
    return Operator.of(array) if sparse.issparse(array) else from_array(array)


class _Interpreter:
    def __init__(self, load: Callable[..., Any], accuracy: float) -> None:
        self._functions: dict[str, Callable[..., Value]] = library.FUNCTIONS | {
            "inv": self._inverse,
            "load": self._load,
            "range": self._range_as_list,
        }
        self._read, self._accuracy = load, accuracy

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
        return _combine(tree, parts, self._accuracy)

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
        if name == "sum":
            refuse_too_many_terms(loop, scope, self)
        parts = []
        for present, part in self._loop(loop, scope, ONE):
            part = gated(present, part)
            if name == "prod" and present != ONE:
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
        passes, inner = self.passes(source, scope), dict(scope)
        for k in range(passes.length):
            present, inner[loop.value] = passes.at(k)
            present = present if outer == ONE else real.multiply(outer, present)
            if body.kind == "loop":
                yield from self._loop(body, inner, present)
            else:
                yield present, self.value(body, inner)

    def passes(self, source: Syntax, scope: Scope) -> Passes:
        if is_range(source, scope):
            return range_passes([self.value(child, scope) for child in source.children])
        return Passes.over(as_list(self.value(source, scope), "what a loop runs over"))

    def _range_as_list(self, *ends: Value) -> Value:
        passes = range_passes(ends)
        items = [passes.at(k) for k in range(passes.length)]
        if any(present != ONE for present, _ in items):
            raise WorkflowError("a list's length cannot depend on an axis")
        return tuple(item for _, item in items)

    def _inverse(self, operator: Value) -> Value:
        return algebra.power(operator, Scalar.of(-1), self._accuracy)

    def _load(self, path: Value, key: Value = "") -> Value:
        if not isinstance(path, str) or not isinstance(key, str):
            raise WorkflowError("load needs text in quotes, as in load('h.npy')")
        return _from_data(self._read(path, key))


def _combine(tree: Syntax, parts: list[Value], accuracy: float) -> Value:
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
            return algebra.power(parts[0], parts[1], accuracy)
        case "index":
            return algebra.index(parts[0], parts[1:])
    return tuple(parts)


def _describe(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return "..."
    is_required = parameter.default is parameter.empty
    return parameter.name if is_required else f"optionally {parameter.name}"
