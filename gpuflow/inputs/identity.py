"""What a run's results depend on, in a form that does not change with how the file is written.

Stores hold these fingerprints and every later version must compute the same ones. So they are
taken from the syntax, with names written out and constant arithmetic done, and never from the
normal form that the solver happens to use.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError, dotted
from gpuflow.expr import scalar
from gpuflow.expr.grid import Axis
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import Syntax
from gpuflow.expr.language.values import LARGEST_EXACT_WHOLE, as_scalar
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.files import fingerprint, from_python
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.tables import Rows

_LONGEST_SPELLED_OUT = 10_000
# The starts of the keys whose fingerprints follow the axes' values.
GRID_KEYS = _AXIS, _COORDINATE = "sweep.", "the coordinate "


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:32]


class Fingerprints:
    """Numbers count to fourteen digits, which hide differences between maths libraries.

    A longer whole number may be a seed, and counts in full.
    """

    def __init__(self, names: Namespace) -> None:
        self._names = names
        self._known: dict[str, complex | str] = {}
        for name in names.order:
            value = names.values[name]
            if names.is_swept(name):
                self._known[name] = f"{'axis' if name in names.axes else 'column'} {name}"
            elif (isinstance(value, Scalar) and value.constant is not None) and not names.pinned_in(
                name
            ):
                self._known[name] = value.constant
            else:
                self._known[name] = self._of(names.definitions[name].tree, ())

    def of(self, name: str) -> str:
        return self._text(self._known[name])

    def common(self) -> dict[str, str]:
        """The part of a run's identity that every swept workflow has."""
        names = self._names
        return {
            "sweep": ", ".join(names.grid.names),
            **{dotted(key): self._text(self._of(x, ())) for key, x in names.studied.items()},
            **{_AXIS + name: self._axis(names.axes[name]) for name in names.grid.names},
            **{
                f"{_AXIS}{axis}.columns.{name}": f"#{mark}"
                for axis, rows in names.tables.items()
                for name, mark in rows.fingerprints().items()
            },
            **{f"the file {path}": f"#{mark}" for path, mark in names.files.fingerprints().items()},
            **{_COORDINATE + name: self.of(name) for name in names.varying_scalars()},
        }

    def explanations(self) -> dict[str, str]:
        """Each written name's fingerprint. They only serve to say why two identities differ."""
        return {
            f"{key[0]}.{name}": self.of(name)
            for name, (key, _) in self._names.definitions.items()
            if key[0] in ("parameters", "operators") and key[1:] == (name,)
        }

    def _of(self, tree: Syntax, bound: tuple[str, ...]) -> complex | str:
        if tree.kind == "number":
            return complex(tree.value)
        if tree.kind == "given":
            return f"#{fingerprint(tree.value)}"
        if tree.kind == "name":
            if tree.value in bound:
                return f"variable {bound.index(tree.value)}"
            return self._known.get(tree.value, np.pi if tree.value == "pi" else tree.value)
        if tree.kind == "loop":
            source, body = tree.children
            parts = [self._of(source, bound), self._of(body, (tree.value, *bound))]
            return _digest(json.dumps(["loop", *map(self._text, parts)]))
        parts = [self._of(child, bound) for child in tree.children]
        is_function = tree.kind == "call" and tree.value in scalar.FUNCTIONS
        is_arithmetic = is_function or tree.kind in ("sum", "product", "power")
        if is_arithmetic and not any(isinstance(part, str) for part in parts):
            numbers = tuple(Syntax("number", part) for part in parts)
            with suppress(WorkflowError):  # a branch that is not taken may divide by zero
                folded = interpret(
                    Syntax(tree.kind, tree.value, numbers), {}, self._names.files.load
                )
                number = as_scalar(folded, "it").constant
                assert number is not None
                return number
        return _digest(json.dumps([tree.kind, tree.value, *map(self._text, parts)]))

    def _text(self, part: complex | str) -> str:
        if isinstance(part, str):
            return part
        if part.imag:
            return f"{part:.14g}"
        is_long = 1e14 <= abs(part.real) <= LARGEST_EXACT_WHOLE and part.real % 1 == 0
        return f"{part.real:.0f}" if is_long else f"{part.real + 0.0:.14g}"

    def _axis(self, axis: Axis) -> str:
        """A list and a range with the same values are the same axis."""
        summary = f"{axis.size} values from {axis.first:.10g} to {axis.last:.10g}"
        if axis.size <= _LONGEST_SPELLED_OUT:
            values: Iterable[float] = axis.at(np.arange(axis.size))
        elif axis.listed is not None:
            return f"{summary} #{fingerprint(axis.listed)}"
        else:
            values = (axis.first, axis.last, axis.log)
        return f"{summary} {_digest(' '.join(map(self._text, values)))}"


def recorded(value: Any) -> Any:
    """Stands in for what JSON cannot hold, when a workflow is written into its store."""
    if isinstance(value, complex):
        return str(value)
    if isinstance(value, Rows):
        return value.recorded
    array = from_python(value)
    assert array is not None
    return f"<array of shape {tuple(map(int, array.shape))}, #{fingerprint(array)}>"
