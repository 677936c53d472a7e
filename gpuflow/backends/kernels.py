"""Describing one of the package's CUDA kernels, and launching it by any compiler.

A kernel's file lies beside the module that calls it. Whatever both sides must agree on is written
once. Constants and layouts go from Python to CUDA as macros. Sizes of shared memory and workspace,
which follow from the kernel's own structs, come back in its global `memory_needs`.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from struct import pack_into
from typing import Any, NamedTuple

import numpy as np

WARP = 32
BLOCK_THREADS = 128
MEMORY_NEEDS = "memory_needs"
_HEADERS = Path(__file__).with_name("headers")
_NUMBERS = (int, float, np.number, list)
_NUMPY_TYPES = {"int": "i4", "long long": "i8", "double": "f8"}


class Struct:
    """A layout, from each field's C type: "int", "int[4][4]" or "const double*", for example.

    Python fills it through `dtype`. As the value of a macro, it declares the fields in CUDA.
    """

    def __init__(self, **c_types: str) -> None:
        fields, declarations = [], []
        for name, c_type in c_types.items():
            element, bracket, extents = c_type.partition("[")
            dtype = "u8" if element.endswith("*") else _NUMPY_TYPES[element]
            fields.append((name, dtype, tuple(map(int, re.findall(r"\d+", extents)))))
            declarations.append(f"{element} {name}{bracket}{extents};")
        self.dtype = np.dtype(fields, align=True)
        self.names, self.declaration = tuple(c_types), " ".join(declarations)
        self._places = {name: (x[0].char, x[1]) for name, x in (self.dtype.fields or {}).items()}

    def with_fields(self, contents: bytes, scalars: Mapping[str, Any]) -> bytearray:
        """NumPy would take as long over this as the launch itself does."""
        filled = bytearray(contents)
        for name, value in scalars.items():
            code, offset = self._places[name]
            pack_into(code, filled, offset, address_or_number(value))
        return filled


class Kernel(NamedTuple):
    """A kernel's first argument is always the number of items that it is to work on."""

    path: Path
    macros: Mapping[str, Any]  # text, numbers, tuples of numbers, or structs
    threads_each: int = 1  # for one item
    block: int = BLOCK_THREADS
    entry_point: str = ""  # by default, the file's stem
    architecture: str = ""  # such as "90a", if it has instructions that only that one has

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.path, self.entry_point, self.block, *self.macros.items())

    def blocks_for(self, count: int) -> int:
        return math.ceil(count * self.threads_each / self.block)

    def source(self, shared_limit: int = 0) -> str:
        """The whole text. Headers are pasted in, because compilers' caches miss a change in one."""
        macros = {"WARP": WARP, "THREADS": self.block, "SHARED_LIMIT": shared_limit, **self.macros}
        definitions = "".join(f"#define {name} {_as_c(x)}\n" for name, x in macros.items())
        return definitions + _with_headers(self.path, set())


def team_kernel(path: Path, lanes: int, **macros: Any) -> Kernel:
    """A kernel in which a team of at least so many threads owns one item. See `team.cuh`."""
    team = 1 << (lanes - 1).bit_length() if lanes <= WARP else math.ceil(lanes / WARP) * WARP
    return Kernel(path, {**macros, "TEAM": team}, team, max(team, WARP))


def _as_c(value: Any) -> str:
    if isinstance(value, Struct):
        return value.declaration
    if isinstance(value, tuple):
        return ", ".join(map(_as_c, value))
    return str(int(value) if isinstance(value, bool | np.bool_) else value)


def _with_headers(path: Path, included: set[Path]) -> str:
    """Each header is pasted once. It is looked for beside the file, then among the shared ones."""

    def pasted(match: re.Match[str]) -> str:
        header = beside if (beside := path.with_name(match[1])).exists() else _HEADERS / match[1]
        return "" if header in included else _with_headers(header, included)

    included.add(path)
    return re.sub(r'(?m)^#include "(.+)"$', pasted, path.read_text(encoding="utf-8"))


class Compiled(NamedTuple):
    start: Callable[[int, Sequence[Any]], None]  # so many blocks, with these arguments
    workspace_bytes: int  # for each item


class Launcher(ABC):
    """Compiles each kernel once for one GPU, and runs it there."""

    def __init__(self, capability: int, shared_limit: int) -> None:
        self.capability = capability  # the compute capability, times ten
        self.shared_limit = shared_limit  # the most shared memory of a block, in bytes
        self.architecture = ""  # for which it can also compile, with that card's own instructions
        self._compiled: dict[tuple[Any, ...], Compiled] = {}

    @abstractmethod
    def _compile(self, source: str, entry_point: str, block: int) -> Compiled: ...

    def _build(self, kernel: Kernel) -> Compiled:
        source, name = kernel.source(self.shared_limit), kernel.entry_point or kernel.path.stem
        return self._compile(source, name, kernel.block)

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:  # noqa: B027 (it is optional)
        """These may be needed soon. A launcher that can compiles them side by side meanwhile."""

    def compiled(self, kernel: Kernel) -> Compiled:
        if (key := kernel.key) not in self._compiled:
            self._compiled[key] = self._build(kernel)
        return self._compiled[key]

    def workspace(self, kernel: Kernel, count: int, xp: Any) -> Any:
        """The scratch memory that the kernel asks for, for so many items. It is not zeroed."""
        return xp.empty(count * self.compiled(kernel).workspace_bytes, np.uint8)

    def run(self, kernel: Kernel, count: int, /, *arguments: Any, **fields: Any) -> None:
        """Arrays must be contiguous. Keywords fill the struct that is the macro ARGUMENTS."""
        if fields:
            struct = kernel.macros["ARGUMENTS"]
            values = tuple(address_or_number(fields[name]) for name in struct.names)
            arguments += (np.array(values, struct.dtype)[()],)
        self.compiled(kernel).start(kernel.blocks_for(count), (np.int64(count), *arguments))

    def prepared(self, kernel: Kernel, count: int, /, **fields: Any) -> Callable[..., None]:
        """For a launch that is repeated. What this returns takes what is still missing."""
        layout, start = kernel.macros["ARGUMENTS"], self.compiled(kernel).start
        blocks, items = kernel.blocks_for(count), np.int64(count)
        template = np.zeros((), layout.dtype)
        for name, value in fields.items():
            template[name] = address_or_number(value)
        known = template.tobytes()

        # The default keeps the arrays alive whose addresses the template holds.
        def launch(*arguments: Any, _kept: Any = fields, **others: Any) -> None:
            filled = self._by_value(layout.with_fields(known, others), layout.dtype)
            start(blocks, (items, *arguments, filled))

        return launch

    def _by_value(self, contents: bytearray, dtype: np.dtype) -> Any:
        """A struct as a kernel's argument."""
        return np.frombuffer(contents, dtype)[0]

    def tensor_maps(
        self, addresses: tuple[int, ...], shapes: tuple[tuple[int, int, int], ...], box_rows: int
    ) -> Any:
        """The argument from which a kernel for its own `architecture` copies these stacks."""
        raise NotImplementedError

    def host_flags(self, count: int) -> np.ndarray:
        """False at first. A kernel sets them in the host's memory, so no copy has to follow it.

        Call `wait` before they are read or dropped.
        """
        return np.zeros(count, bool)

    def wait(self) -> None:  # noqa: B027 (a launcher need not be asynchronous)
        """Until the kernels that were launched have ended."""

    def has_room_for(self, size: int, entry_bytes: int) -> bool:
        """Whether shared memory holds a square matrix, and a dozen vectors of its size."""
        return size * (size + 12) * entry_bytes <= self.shared_limit


def address_or_number(value: Any) -> Any:
    return value if isinstance(value, _NUMBERS) else address_of(value)


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
