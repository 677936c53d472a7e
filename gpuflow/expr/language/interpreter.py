"""Syntax tree to value."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr import real
from gpuflow.expr.language import algebra, conditions, lattices, library
from gpuflow.expr.language.gates import gated, gated_real
from gpuflow.expr.language.loops import (
    Passes,
    Scope,
    counted_passes,
    is_range,
    later_operands,
    range_passes,
    refuse_too_many_terms,
)
from gpuflow.expr.language.syntax import Syntax
from gpuflow.expr.language.values import (
    Value,
    as_constant,
    as_list,
    from_array,
    kind,
    needed_only_where,
    not_constant,
)
from gpuflow.expr.matrix_functions import HALF_THE_DIGITS
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, TIME, ZERO, Real
from gpuflow.expr.scalar import FOR_JUMPS, Scalar
from gpuflow.expr.subsystems import Subsystem

_JUMPS = {"sign", "sgn", "heaviside", "step", "sawtooth", "ceil", "round", "mod"}
_OTHER_SPELLINGS = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2")},
    "ln": "log",
    "expm": "exp",
    "jv": "besselj",
    "tensor": "kron",
    "qeye": "eye",
}
_PRODUCT = {
    "*": algebra.multiply,
    "/": algebra.divide,
    "//": algebra.floor_divide,
    "%": algebra.remainder,
}
Factors = tuple[int, ...]


def interpret(
    tree: Syntax,
    names: Scope,
    load: Callable[..., Any],
    accuracy: float = HALF_THE_DIGITS,
    factorings: set[Factors] | None = None,
    fermions: Collection[Subsystem] = (),
) -> Value:
    """The value of an expression.

    `load(path, key)` returns a dense or sparse array. An inverse may be off by `accuracy`.
    `factorings` gets the sizes of the tensor factors of each lattice and Qobj that is met.
    `fermions` are the system's lattices of fermions.
    """
    interpreter = _Interpreter(
        load, accuracy, set() if factorings is None else factorings, fermions
    )
    with np.errstate(all="ignore"):
        counted_passes(tree, names, interpreter)
        return interpreter.value(tree, names)


def _from_data(array: Any) -> Value:
    return Operator.of(array) if sparse.issparse(array) else from_array(array)


class _Interpreter:
    def __init__(
        self,
        load: Callable[..., Any],
        accuracy: float,
        factorings: set[Factors],
        fermions: Collection[Subsystem],
    ) -> None:
        self._functions: dict[str, Callable[..., Value]] = library.FUNCTIONS | {
            **lattices.maps_of_sites(fermions),
            "inv": self._inverse,
            "load": self._load,
            "range": self._range_as_list,
        }
        self._read, self._accuracy, self._factorings = load, accuracy, factorings

    def value(self, tree: Syntax, scope: Scope) -> Value:
        match tree.kind:
            case "number":
                return Scalar.of(tree.value)
            case "text":
                return str(tree.value)
            case "given":
                self._factorings.add(tree.factors)
                return _from_data(tree.value)
            case "name":
                return self._name(tree.value, scope)
            case "call":
                return self._call(tree, scope)
            case "loop":
                return self._fixed_loop(tree, scope)
            case "choice":
                condition, *branches = (partial(self.value, x, scope) for x in tree.children)
                return conditions.choice(conditions.truth(condition()), *branches)
            case "and" | "or":
                first = self.value(tree.children[0], scope)
                holds, rest = conditions.truth(first), later_operands(tree)
                goes_on = holds if tree.kind == "and" else conditions.negation(holds)
                return conditions.choice(goes_on, partial(self.value, rest, scope), lambda: first)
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
        hint = suggestion(name, known)
        if name in ("i", "j"):
            hint = "; the imaginary unit is 1j"
        elif name == "not":
            hint = "; to negate a condition that starts with a sign, write not (...)"
        raise WorkflowError(f"unknown name '{name}'{hint}")

    def _call(self, tree: Syntax, scope: Scope) -> Value:
        name = tree.value
        if name in scope or name in library.CONSTANTS or name == "t":
            raise WorkflowError(f"'{name}' is {kind(self._name(name, scope))}, not a function")
        if name not in self._functions:
            hint = suggestion(name, self._functions)
            if name.lower() in _JUMPS:
                hint = f"; {FOR_JUMPS}"
            elif name in _OTHER_SPELLINGS:
                hint = f"; did you mean '{_OTHER_SPELLINGS[name]}'?"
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
        args = [self.value(child, scope) for child in tree.children]
        value = function(*args)
        if isinstance(value, Operator) and "L" in (named := signature.bind(*args).arguments):
            sites = round(as_constant(named["L"], "the number of sites"))
            self._factorings.add((round(value.size ** (1 / sites)),) * sites)
        return value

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
            raise not_constant("a list's length", *(present for present, _ in passes))
        return tuple(value for _, value in passes)

    def _loop(self, loop: Syntax, scope: Scope, outer: Real) -> Iterator[tuple[Real, Value]]:
        """Each pass's value, with a factor that is 0 at the points that leave it out."""
        if loop.kind not in ("loop", "filter"):
            with needed_only_where(outer):
                value = self.value(loop, scope)
            yield outer, value
        elif loop.kind == "filter":
            with needed_only_where(outer):
                holds = conditions.truth(self.value(loop.children[0], scope))
            if holds != ZERO:
                yield from self._loop(loop.children[1], scope, gated_real(outer, holds))
        elif loop.value == "t":
            raise WorkflowError("t is the time and cannot be a loop's variable")
        else:
            with needed_only_where(outer):
                passes, inner = self.passes(loop.children[0], scope), dict(scope)
            for k in range(passes.length):
                present, inner[loop.value] = passes.at(k)
                yield from self._loop(loop.children[1], inner, gated_real(outer, present))

    def passes(self, source: Syntax, scope: Scope) -> Passes:
        if is_range(source, scope):
            return range_passes([self.value(child, scope) for child in source.children])
        return Passes.over(as_list(self.value(source, scope), "what a loop runs over"))

    def _range_as_list(self, *ends: Value) -> Value:
        passes = range_passes(ends)
        items = [passes.at(k) for k in range(passes.length)]
        if any(present != ONE for present, _ in items):
            raise not_constant("a list's length", *(present for present, _ in items))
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
        case "comparison":
            return conditions.comparison(tree.value, parts)
        case "not":
            return Scalar(conditions.negation(conditions.truth(parts[0])))
        case "index":
            return algebra.index(parts[0], parts[1:])
    return tuple(parts)


def _describe(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return "..."
    is_required = parameter.default is parameter.empty
    return parameter.name if is_required else f"optionally {parameter.name}"
