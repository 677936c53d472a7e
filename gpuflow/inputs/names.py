"""The one namespace that `parameters`, `operators` and `sweep` share."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.errors import Key, WorkflowError, blame, suggestion
from gpuflow.expr import real
from gpuflow.expr.free import Free
from gpuflow.expr.grid import Axis
from gpuflow.expr.language.interpreter import Factors, interpret
from gpuflow.expr.language.lattices import maps_of_sites
from gpuflow.expr.language.syntax import KEYWORDS, Syntax, parse
from gpuflow.expr.language.values import Value, as_constant, as_list, as_real, is_list
from gpuflow.expr.matrix_functions import HALF_THE_DIGITS
from gpuflow.expr.operators import Operator, subsystems_of
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.subsystems import Subsystem, of_kind
from gpuflow.inputs.axes import axis_of, checked_grid
from gpuflow.inputs.files import Files, from_python
from gpuflow.inputs.settings import Range, SweepSettings, shown
from gpuflow.inputs.tables import Rows

_SECTIONS = ("parameters", "operators", "sweep")
AS_SAMPLES = "give its values over one period as a parameter w, and write 'samples(w, t/T)'"
TOLERANCE = "<tolerance>"  # the name under which that key's expression is defined


class Definition(NamedTuple):
    key: Key
    tree: Syntax


def to_syntax(raw: Any, *key: str | int) -> Syntax:
    """The tree of an expression as a workflow gives it: text, number, range, list or matrix."""
    with blame(*key):
        if isinstance(raw, str):
            return parse(raw)
        if isinstance(raw, int | float | complex) and not isinstance(raw, bool):
            return Syntax("number", math.inf if abs(raw) > sys.float_info.max else raw)
        if isinstance(raw, Range):
            return Syntax(
                "list", None, tuple(to_syntax(x, *key, k) for k, x in raw.parts().items())
            )
        if isinstance(raw, list):
            if len(raw) > limits.LIST_LENGTH:
                raise WorkflowError(f"the list is longer than the limit of {limits.LIST_LENGTH:,}")
            entries = [to_syntax(item, *key, i) for i, item in enumerate(raw)]
            return Syntax("list", None, tuple(entries))
        if (array := from_python(raw)) is not None:
            is_qobj = getattr(raw, "isoper", False)
            return Syntax("given", array, factors=tuple(raw.dims[0]) if is_qobj else ())
        if callable(raw):
            raise WorkflowError(
                "a Python function cannot run on the device; write it as text, such as "
                f"'cos(omega*t)', or {AS_SAMPLES}"
            )
        raise WorkflowError(f"must be an expression, a number or a list, but is {shown(raw)}")


def written_definitions(settings: SweepSettings) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for key, raw in _written(settings):
        if (name := str(key[-1])) == "t":
            raise WorkflowError("t is the time, and cannot be defined", key)
        if name in KEYWORDS:
            raise WorkflowError(f"'{name}' is a word of expressions; rename it", key)
        if not name.isidentifier():
            cause = "a name must be letters, digits and _, and not start with a digit"
            raise WorkflowError(cause, key)
        if name in found:
            cause = f"'{name}' is defined twice: it is in {found[name].key[0]} too"
            raise WorkflowError(cause, key)
        found[name] = Definition(key, raw if isinstance(raw, Syntax) else to_syntax(raw, *key))
    return found


def _written(settings: SweepSettings) -> Iterator[tuple[Key, Any]]:
    for section in _SECTIONS:
        for name, raw in getattr(settings, section).items():
            if not isinstance(raw, Rows):
                yield (section, name), raw
                continue
            yield (section, name), raw.count
            # A column of text stands for the row's number, by which a function's text is found.
            for column in raw.headers:
                tree = Syntax("name", name)
                if column in raw.numbers:
                    tree = Syntax("index", None, (Syntax("given", raw.without_gaps(column)), tree))
                yield (section, name, "columns", column), tree


class Namespace:
    """Every definition, evaluated after those that it uses."""

    def __init__(
        self,
        settings: SweepSettings,
        definitions: Mapping[str, Definition],
        files: Files,
        variables: Mapping[str, Value] | None = None,
        system: Iterable[str] = (),
    ) -> None:
        """`variables` are further names, which the workload defines.

        `system` names the definitions that make up the system, such as its Hamiltonian.
        """
        self.definitions, self.files = definitions, files
        self.pinned = settings.variation.pinned
        self.tables = {k: x for k, x in settings.sweep.items() if isinstance(x, Rows)}
        self.axes: dict[str, Axis] = {}  # in full, where the grid has one value of a pinned one
        self.values: dict[str, Value] = dict.fromkeys(definitions, "")  # for suggestions
        self.values |= variables or {}
        self._factorings: dict[str, set[Factors]] = {name: set() for name in definitions}
        self._uses = {
            name: d.tree.free_names() & definitions.keys() for name, d in definitions.items()
        }
        self.order = self._sorted()
        self.studied = {
            key: to_syntax(x, *key) for key, x in settings.studied_expressions().items()
        }
        self._studied_names = set().union(*(x.free_names() for x in self.studied.values()))
        self.free: dict[str, Free] = {}
        self.free_lists: set[str] = set()
        self._require_variable(settings)
        # Only a function's argument may be text.
        users = (name for name, (key, _) in definitions.items() if key[0] != "argument")
        self.require_numbers(set().union(*(self._uses[name] for name in users)))
        self._evaluate(settings, fermions=())
        # What a map of the sites means depends on the system, whose definition may come later.
        operators = [x for name in system if isinstance(x := self.values[name], Operator)]
        fermions = of_kind("fermions", subsystems_of(operators))
        if fermions and self.calls(*maps_of_sites(fermions)):
            self._evaluate(settings, fermions)

    def _evaluate(self, settings: SweepSettings, fermions: Collection[Subsystem]) -> None:
        axes: dict[str, Axis] = {}
        accuracy = HALF_THE_DIGITS
        # An inverse is held to the tolerance, so that is worked out first.
        first = self.needed_for(TOLERANCE)
        for name in sorted(self.order, key=lambda name: name not in first):
            (key, tree), factorings = self.definitions[name], self._factorings[name]
            with blame(*key):
                value = interpret(
                    tree, self.values, self.files.load, accuracy, factorings, fermions
                )
                if name == TOLERANCE:
                    accuracy = checked_tolerance(value)
                if name in settings.sweep:
                    axis = axes[name] = self.axes[name] = axis_of(key, settings.sweep[name], value)
                    value = Scalar(real.along(axis))
                    if name in self.pinned:
                        axes[name] = Axis.of(name, axis.at(np.array([self.pinned[name]])))
                        value = Scalar.of(axes[name].first)
                if name in settings.variation.free:
                    value = self._freed(name, value)
            self.values[name] = value
        self.grid = checked_grid([axes[name] for name in settings.sweep])

    def _require_variable(self, settings: SweepSettings) -> None:
        written = [x for x in self.definitions if x in settings.parameters]
        for name in settings.find.vary if settings.find else ():
            if name not in written:
                hint = ", and not an axis" * (name in settings.sweep) or suggestion(name, written)
                raise WorkflowError(
                    f"it must be one of the parameters{hint}", ("find", "vary", name)
                )
            if not self.is_used(name):
                raise WorkflowError("the workflow does not use this name", ("find", "vary", name))
        written += [*settings.sweep, *(x for rows in self.tables.values() for x in rows.numbers)]
        for name, by in ((k, x.by) for k, x in settings.derivatives.items() if x.by not in written):
            cause = f"it must be a parameter or an axis, but is '{by}'{suggestion(by, written)}"
            raise WorkflowError(cause, ("derivatives", name, "by"))

    def _freed(self, name: str, value: Value) -> Value:
        what = "a name that is varied"
        entries = as_list(value, what) if is_list(value) else (value,)
        limits.require_within(
            len(entries), limits.VARIED_NUMBERS, f"{len(entries):,} varied numbers are"
        )
        if not entries:
            raise WorkflowError(f"{what} cannot be an empty list")
        self.free[name] = node = Free.of(name, [as_real(x, what) for x in entries])
        self.free_lists |= {name} if is_list(value) else set()
        freed = tuple(map(Scalar, node.entries()))
        return freed if is_list(value) else freed[0]

    def value_of(self, tree: Syntax) -> Value:
        """Of a further expression in these names."""
        return interpret(tree, self.values, self.files.load)

    def calls(self, *functions: str) -> list[Syntax]:
        """Every call of these in the definitions."""
        found, pending = [], [definition.tree for definition in self.definitions.values()]
        while pending:
            if (tree := pending.pop()).kind == "call" and tree.value in functions:
                found.append(tree)
            pending += tree.children
        return found

    def varies(self, tree: Syntax) -> bool:
        """Whether it has an axis in it, with its names written out."""
        return not self.needed_for(*tree.free_names()).isdisjoint(self.grid.names)

    def pinned_in(self, name: str) -> set[str]:
        """The pinned axes that a definition has in it, with its names written out."""
        return self.needed_for(name) & self.pinned.keys() if self.pinned else set()

    def require_numbers(self, used: Iterable[str]) -> None:
        """Refuse any of these names that is a table's column, and holds no numbers."""
        for name in sorted(used):
            for rows in (x for x in self.tables.values() if name in x.why_no_numbers):
                cause = f"the column {shown(rows.headers[name])} {rows.why_no_numbers[name]}"
                raise WorkflowError(cause, self.definitions[name].key[:2])

    def row_keys(self, used: Iterable[str]) -> dict[str, frozenset[str]]:
        """For each table, its columns and its own name, as far as these definitions use them."""
        columns = {x for rows in self.tables.values() for x in rows.headers}
        reached = self._studied_names.union(used) & self.definitions.keys()
        reached = reached.union(*(self._uses[x] for x in self.needed_for(*reached) - columns))
        return {k: frozenset(reached & {k, *x.headers}) for k, x in self.tables.items()}

    def needed_for(self, *names: str) -> set[str]:
        """Those of them that are defined, and all the definitions that they use."""
        needed, pending = set(), [name for name in names if name in self._uses]
        while pending:
            needed.add(name := pending.pop())
            pending += self._uses[name] - needed
        return needed

    def uses(self, name: str, variable: str) -> bool:
        """Whether a definition has the variable in it, with its names written out."""
        trees = (self.definitions[x].tree for x in self.needed_for(name))
        return any(variable in tree.free_names() for tree in trees)

    def factorings(self, names: Iterable[str], size: int) -> set[Factors]:
        """How the lattices and Qobjs of this size in these definitions split their space."""
        found = (x for name in self.needed_for(*names) for x in self._factorings[name])
        return {x for x in found if len(x) > 1 and math.prod(x) == size}

    def _sorted(self) -> list[str]:
        graph = {name: sorted(used) for name, used in self._uses.items()}
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            cause = f"the definitions form a cycle: {' -> '.join(cycle)}"
            raise WorkflowError(cause, self.definitions[cycle[0]].key) from None

    def is_swept(self, name: str) -> bool:
        """Whether it is an axis, or a column of a table."""
        return name in self.grid.names or any(name in x.headers for x in self.tables.values())

    def varying_scalars(self) -> dict[str, Scalar]:
        """Named numbers, other than axes and their columns, that change from point to point."""
        return {
            name: value
            for name, value in self.values.items()
            if name.isidentifier() and not self.is_swept(name)
            if isinstance(value, Scalar) and not value.timed
            if value.constant is None or self.pinned_in(name)
            if (value.re.axes | value.im.axes).issubset(self.grid.axes)
        }

    def is_used(self, name: str) -> bool:
        """The period is used by any workflow that has one."""
        return any(name in x for x in (*self._uses.values(), self._studied_names, ("T", "omega")))

    def refuse_unused(self, added: set[Key]) -> None:
        """A name that an option adds and nothing uses is a misspelt attempt to change another."""
        used = self._studied_names.union(*self._uses.values())
        for key in sorted(added, key=str):
            if len(key) == 2 and key[0] in _SECTIONS and key[1] not in used:
                hint = suggestion(str(key[1]), (name for name in used if name.isidentifier()))
                raise WorkflowError(f"the workflow does not use this name{hint}", key)


def checked_tolerance(value: Value) -> float:
    tolerance = as_constant(value, "it")
    if not 0 < tolerance < 1:
        raise WorkflowError(f"must be between 0 and 1, but is {tolerance:g}")
    return tolerance
