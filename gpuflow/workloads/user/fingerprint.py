"""Digests of a function's code, of the values that it names, and of the user's modules behind it.

Comments, docstrings and line numbers change nothing, and an installed library counts by its names
alone. No such record can be complete, so `engine/spot_check.py` also computes old points again.
"""

import dis
import hashlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from scipy import sparse

from gpuflow.linalg.containers import is_from, is_tensor, plain_array
from gpuflow.workloads.user.own_files import SENT_MODULES, is_own_module, source_digests

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, stand_in: Callable[[Any], int | None]) -> None:
        self._stand_in = stand_in
        super().__init__(file, protocol=4)

    def persistent_id(self, value: Any) -> int | None:
        return self._stand_in(value)


def _hashed(contents: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:16])


class Fingerprint:
    """A value counts by its pickle, with a digest for each part whose pickle varies by chance."""

    def __init__(self, function: Any) -> None:
        self.digests: dict[str, str] = {}  # under the words by which a refusal names them
        self.imported: dict[str, str] = {}  # those that a worker takes from its own modules
        self.of_code: set[str] = set()
        self.unrecorded: list[str] = []  # values without a visible state, such as a lock
        self.files: set[str] = set()  # of the functions
        self.modules: set[str] = set()
        self._root = inspect.unwrap(function.func if isinstance(function, partial) else function)
        # Their order tells lambdas apart. The values are held, so that no id is used twice.
        self._visits: dict[tuple[int, str], tuple[int, Any]] = {}
        self._add("the function", function, is_imported=False)
        self._visits.clear()  # they hold whole modules, and this is pickled with a detached run
        for name, digest in source_digests(self.modules).items():
            self.of_code.add(title := f"the module {name}")
            self.digests[title] = self.imported[title] = digest

    @property
    def digest(self) -> str:
        return f"{self._of(sorted(self.digests.items())):032x}"

    def _add(self, title: str, value: Any, is_imported: bool, used: Set[str] = frozenset()) -> None:
        """`used` are the attributes that may be looked up in it, if it is a module."""
        while title in self.digests:
            title += "'"
        self.digests[title] = ""
        try:
            self.digests[title] = f"{self._of(value):032x}"
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
            self.unrecorded.append(title)
        self.imported |= {title: self.digests[title]} if is_imported else {}
        if isinstance(value, ModuleType) and is_own_module(value.__name__):
            self._add_globals(vars(value), used, used)

    def _add_globals(self, space: dict[str, Any], names: Set[str], used: Set[str]) -> None:
        module = str(space.get("__name__"))
        for name in sorted(names & space.keys()):
            key = f"{name} {sorted(used) if isinstance(space[name], ModuleType) else ''}"
            if not name.startswith("__") and self._is_first_visit(space, key):
                is_imported = _is_imported(space)
                self._add(
                    f"{module}.{name}" if is_imported else name, space[name], is_imported, used
                )

    def _is_first_visit(self, value: Any, key: str = "") -> bool:
        count = len(self._visits)
        return self._visits.setdefault((id(value), key), (count, value))[0] == count

    def _of(self, value: Any) -> int:
        _CanonicalPickler(file := io.BytesIO(), self._stand_in).dump(value)
        return _hashed(file.getbuffer())

    def _stand_in(self, value: Any) -> int | None:
        if type(value) in (
            str,
            bytes,
        ):  # a pickle would tell two equal ones from the same one twice
            return _hashed(repr(value).encode())
        parts = self._parts(value)
        return None if parts is None else self._of(parts)

    def _parts(self, value: Any) -> list[Any] | None:
        if type(value) in (set, frozenset):
            return sorted(map(self._of, value))
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, CodeType):
            steps = [
                (
                    x.opname,
                    value.co_consts[x.arg or 0] if x.opcode in dis.hasconst else x.argrepr or x.arg,
                )
                for x in dis.get_instructions(value)
            ]
            return [inspect.getargs(value).args, value.co_exceptiontable, steps]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, cached_property):
            return [value.func]
        if value is np.random.mtrand._rand:  # SciPy's distributions hold it, used or not
            return []
        # A cache or a compiler round a function has a state that says nothing about its results.
        is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
        if is_wrapper and not is_own_module(type(value).__module__):
            return [value.__wrapped__]
        return _entries(value)

    def _function(self, function: FunctionType) -> list[Any]:
        code, space = function.__code__, function.__globals__
        module, is_inner = str(space.get("__name__")), "<" in code.co_qualname
        # A function that was generated, as by sympy.lambdify, belongs to no module.
        is_own = function is self._root or is_own_module(module) or module not in sys.modules
        if not is_own and (hasattr(function, "__wrapped__") or not is_inner):
            wrapped = getattr(function, "__wrapped__", None)
            return [module.partition(".")[0], code.co_qualname, wrapped]
        if self._is_first_visit(function):
            steps = list(_instructions(code))
            used = {x.argval for x in steps if x.opcode in dis.hasname}
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # it has no value yet
                    self._add(f"{name} in {code.co_name}", cell.cell_contents, False, used)
            if is_own:
                self.of_code.add(title := f"the code of {code.co_name}")
                body = code, function.__defaults__, function.__kwdefaults__
                self._add(title, body, _is_imported(space) and not is_inner)
                self._add_globals(space, {x.argval for x in steps if x.opname in _LOADS}, used)
                self.files.add(code.co_filename)
                self.modules |= {module, *(x.argval for x in steps if x.opname == "IMPORT_NAME")}
        return [code.co_qualname, self._visits[id(function), ""][0] if is_inner else None]

    def _class(self, kind: type) -> list[Any]:
        if not is_own_module(kind.__module__):
            return [kind.__module__.partition(".")[0], kind.__qualname__]
        if self._is_first_visit(kind):
            members = [
                (name, x)
                for name, x in sorted(vars(kind).items())
                if isinstance(x, FunctionType | property)
                or not (name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(x))
            ]
            is_imported = kind.__module__ not in SENT_MODULES and "<" not in kind.__qualname__
            self._add(f"the class {kind.__name__}", (kind.__bases__, members), is_imported)
            self.modules.add(kind.__module__)
        return [kind.__qualname__]


def _entries(value: Any) -> list[Any] | None:
    """Of an array of any kind. Its pickle would hold caches and unused memory too."""
    if is_from("qutip", value) and hasattr(value, "data_as"):
        return [value.dims, value.data_as()]
    if is_from("qutip", value) and hasattr(value, "to_array"):
        return [value.to_array()]
    if sparse.issparse(value):
        matrix = sparse.coo_array(value, copy=True)
        matrix.sum_duplicates()
        return [matrix.shape, matrix.data, np.array(matrix.coords, np.int64)]
    if is_tensor(value) or (is_from("cupy", value) and hasattr(value, "__cuda_array_interface__")):
        return [plain_array(value)]
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        entries = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [str(value.dtype), value.shape, _hashed(entries.data)]
    return None


def _is_imported(space: dict[str, Any]) -> bool:
    name = str(space.get("__name__"))
    return name not in SENT_MODULES and getattr(sys.modules.get(name), "__dict__", None) is space


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Its own, and those of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
