"""What a function does: marks of its code, and of every value and helper that it uses.

The marks follow the bytecode, so comments, docstrings and line numbers change nothing. An installed
library counts by its names alone. Stores hold these marks, so the recipe must not change.
"""

import copyreg
import dis
import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.linalg.containers import is_from, is_tensor, plain_array
from gpuflow.workloads.user.discovery import PLUGIN_MODULE
from gpuflow.workloads.user.libraries import is_installed

# Their functions travel to the workers. Those of any other module are imported there.
TRAVELLING_MODULES = ("__main__", PLUGIN_MODULE)
_LITERALS = (type(None), bool, int, float, complex, str, range, type(...), type(NotImplemented))
_WRAPPED_METHODS = {
    staticmethod: ["__func__"],
    classmethod: ["__func__"],
    property: ["fget", "fset"],
    cached_property: ["func"],
}


class UnmarkableError(Exception):
    """A value, such as a lock or an open file, whose state cannot be seen."""


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Marks:
    def __init__(self, function: Any) -> None:
        self.table: dict[str, str] = {}  # by words for what is marked
        self.imported: dict[str, str] = {}  # those that a worker takes from its own modules
        self.of_code: set[str] = set()  # those that mark code, and not values
        self.files: set[str] = set()  # of the user's code
        self.unmarked: list[str] = []  # values that had to be left out
        self._root = inspect.unwrap(function.func if isinstance(function, partial) else function)
        self._package = str(getattr(self._root, "__module__", None)).partition(".")[0]
        self._enclosing: list[int] = []  # the values that are being marked, to see a cycle
        # Both hold their values, so that no other value gets the same id.
        self._known: dict[int, tuple[Any, str]] = {}
        self._titles: dict[int, tuple[Any, str]] = {}  # of functions and classes
        self._marked_globals: set[tuple[int, str, str]] = set()
        self._enter("the function", function, is_imported=False)

    @property
    def digest(self) -> str:
        return _digest(sorted(self.table.items()))

    def _enter(
        self, words: str, value: Any, is_imported: bool, names: Set[str] = frozenset()
    ) -> None:
        """Mark a value under words that no other has. `names` are those that its user looks up."""
        while words in self.table:
            words += "'"
        self.table[words], enclosing, self._enclosing = "", self._enclosing, []
        try:
            self.table[words] = self._of(value)
        except (UnmarkableError, RecursionError):
            self.unmarked.append(words)
        self._enclosing = enclosing
        if is_imported:
            self.imported[words] = self.table[words]
        if isinstance(value, ModuleType) and self._is_own_module(value.__name__):
            self._enter_globals(vars(value), names, names)

    def _enter_globals(self, space: dict[str, Any], wanted: Set[str], names: Set[str]) -> None:
        module = str(space.get("__name__"))
        for name in sorted(wanted & space.keys()):
            # A module is visited again for a function that looks up other names in it.
            looked_up = " ".join(sorted(names)) if isinstance(space[name], ModuleType) else ""
            if (id(space), name, looked_up) not in self._marked_globals and name[:2] != "__":
                self._marked_globals.add((id(space), name, looked_up))
                is_home = module in (*TRAVELLING_MODULES, getattr(self._root, "__module__", None))
                words = name if is_home else f"{module}.{name}"
                self._enter(words, space[name], _is_imported(space), names)

    def _is_own_module(self, name: str) -> bool:
        if name.partition(".")[0] in (self._package, *TRAVELLING_MODULES):
            return True
        module = sys.modules.get(name)
        path = getattr(module, "__file__", None) or next(
            iter(getattr(module, "__path__", ())), None
        )
        return path is not None and not is_installed(path)

    def _of(self, value: Any) -> str:
        if type(value) in _LITERALS:
            return hex(value) if type(value) is int else repr(value)
        if id(value) in self._enclosing:
            return f"cycle {self._enclosing.index(id(value))}"
        # Objects that refer to each other can be reached along exponentially many paths.
        if id(value) not in self._known:
            (enclosing := self._enclosing).append(id(value))
            try:
                self._known[id(value)] = value, _digest(self._parts(value))
            finally:
                enclosing.pop()
        return self._known[id(value)][1]

    def _new_title(self, value: Any, title: str) -> str:
        while title in self.table:
            title += "'"
        self._titles[id(value)] = value, title
        return title

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if kind in (tuple, list):
            return [kind.__name__, *map(self._of, value)]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self._of, value))]
        if kind in (dict, MappingProxyType):
            return ["dict", *((self._of(key), self._of(item)) for key, item in value.items())]
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if kind in _WRAPPED_METHODS:
            return [self._of(getattr(value, name)) for name in _WRAPPED_METHODS[kind]]
        if (entries := _entries(value)) is not None:
            return entries
        if value is np.random.mtrand._rand:  # SciPy's distributions hold it, used or not
            return "NumPy's global generator"
        # A cache or a compiler round a function has a state that says nothing about its results.
        if "__wrapped__" in getattr(value, "__dict__", ()) and not self._is_own_module(
            kind.__module__
        ):
            return [kind.__name__, self._of(value.__wrapped__)]
        return self._reduced(value)

    def _reduced(self, value: Any) -> Any:
        """Any other object counts as what pickle would make it from."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise UnmarkableError from error
        if isinstance(recipe, str):
            return [str(getattr(value, "__module__", "")).partition(".")[0], recipe]
        return [self._of(list(x) if isinstance(x, Iterator) else x) for x in recipe]

    def _code(self, code: CodeType) -> Any:
        def operand(instruction: dis.Instruction) -> str:
            is_constant = instruction.opcode in dis.hasconst
            return (
                self._of(code.co_consts[instruction.arg or 0])
                if is_constant
                else instruction.argrepr or repr(instruction.arg)
            )

        counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
        steps = [(x.opname, operand(x)) for x in dis.get_instructions(code)]
        return [counts, code.co_varnames, steps, code.co_exceptiontable.hex()]

    def _function(self, function: FunctionType) -> Any:
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        is_own = function is self._root or self._is_own_module(module)
        if not is_own and hasattr(function, "__wrapped__"):
            return [code.co_qualname, self._of(function.__wrapped__)]
        if not is_own and "<" not in code.co_qualname:
            return [module.partition(".")[0], code.co_qualname]
        if id(function) in self._titles:
            return self._titles[id(function)][1]
        title = self._new_title(function, f"the code of {code.co_name}")
        self.of_code.add(title)
        is_imported = function is not self._root and "<" not in code.co_qualname
        body = (
            (code, function.__defaults__, function.__kwdefaults__) if is_own else code.co_qualname
        )
        self._enter(title, body, is_imported and _is_imported(function.__globals__))
        used = list(_instructions(code))
        names = {x.argval for x in used if x.opcode in dis.hasname}
        for name, value in _closure(function).items():
            self._enter(f"{name} in {code.co_name}", value, False, names)
        if is_own:
            self.files.add(code.co_filename)
            wanted = {x.argval for x in used if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            self._enter_globals(function.__globals__, wanted, names)
            for imported in sorted({x.argval for x in used if x.opname == "IMPORT_NAME"}):
                self._enter_source(imported)
        return title

    def _enter_source(self, module: str) -> None:
        """A module that is imported inside a function may not be loaded yet, so its text counts."""
        top, *inner = module.split(".")
        try:
            spec = find_spec(top) if top else None
        except ValueError:
            return
        if spec is None or not spec.has_location or is_installed(str(spec.origin)):
            return
        stem = Path(str(spec.origin)).parent.joinpath(*inner)
        paths = (
            [stem / "__init__.py", stem.with_suffix(".py")] if inner else [Path(str(spec.origin))]
        )
        for path in filter(Path.is_file, paths):
            if (words := f"the module {module}") not in self.table:
                self.of_code.add(words)
                self._enter(words, path.read_bytes(), is_imported=True)

    def _class(self, kind: type) -> Any:
        if not self._is_own_module(kind.__module__):
            return [kind.__module__.partition(".")[0], kind.__qualname__]
        if id(kind) in self._titles:
            return self._titles[id(kind)][1]
        members = {
            name: x
            for name, x in sorted(vars(kind).items())
            if isinstance(x, (FunctionType, *_WRAPPED_METHODS))
            or not (name.startswith("__") or name == "_abc_impl" or inspect.isdatadescriptor(x))
        }
        title = self._new_title(kind, f"the class {kind.__name__}")
        is_imported = kind.__module__ not in TRAVELLING_MODULES and "<" not in kind.__qualname__
        self._enter(title, (kind.__bases__, members), is_imported)
        return title


def _entries(value: Any) -> Any:
    """The mark of an array of any kind. Its pickle would hold caches and unused memory too."""
    if is_from("qutip", value) and hasattr(value, "data_as"):
        return [value.dims, _entries(value.data_as())]
    if is_from("qutip", value) and hasattr(value, "to_array"):
        return _entries(value.to_array())
    if sparse.issparse(value):
        matrix = sparse.coo_array(value, copy=True)
        matrix.sum_duplicates()
        return [matrix.shape, _entries(matrix.data), _entries(np.array(matrix.coords, np.int64))]
    if is_tensor(value) or (is_from("cupy", value) and hasattr(value, "__cuda_array_interface__")):
        return _entries(plain_array(value))
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        entries = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [str(value.dtype), value.shape, hashlib.sha256(entries.data).hexdigest()]
    return None


def _is_imported(space: Mapping[str, Any]) -> bool:
    name = space.get("__name__")
    return (
        name not in TRAVELLING_MODULES
        and getattr(sys.modules.get(str(name)), "__dict__", None) is space
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Its own, and those of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found
