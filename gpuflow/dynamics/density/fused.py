"""The action in a CUDA kernel, which also adds up the stages of a Runge-Kutta step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel, Struct
from gpuflow.dynamics.density.actions import Action, Table
from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.density.stages import STAGES, tableau

_LARGEST_TILE, _ROWS, _BLOCK = 32, 4, 256
_ARGUMENTS = Struct(
    starts="const int*",  # of `_Slots`
    sources="const int*",  # the column of the entry at each place, or -1
    values="const Complex*",  # (points, places)
    argument="const Complex*",  # (points, columns, n, n), as are the next two
    state="const Complex*",  # or null for 0
    result="Complex*",
    slopes="Complex*",  # (STAGES - 1, points, columns, n, n), or null
    weights="const double*",  # (stage + 1,)
    slope_stride="long long",
    size="int",
    jumps="int",
    places="int",
    columns="int",
    stage="int",
)


def _tile_for(size: int) -> int:
    return min(_LARGEST_TILE, 1 << (size - 1).bit_length())


def kernel_for(size: int, is_hermitian: bool) -> Kernel:
    tile = _tile_for(size)
    rows = max(1, _ROWS * tile // _LARGEST_TILE)
    macros = {"TILE": tile, "ROWS": rows, "HERMITIAN": is_hermitian, "STAGES": STAGES, "COMPLEX": 1}
    path = Path(__file__).with_name("lindblad_stage.cu")
    return Kernel(path, macros | {"ARGUMENTS": _ARGUMENTS}, tile**2 // rows, _BLOCK)


def _slot_counts(entries: Entries) -> np.ndarray:
    """(operators, slices): the entries in the longest of a tile's rows."""
    lengths = np.diff(entries.starts).reshape(-1, entries.size)
    return np.maximum.reduceat(lengths, range(0, entries.size, _tile_for(entries.size)), axis=1)


class _Slots(NamedTuple):
    """The entries in the sliced ELLPACK layout.

    A slice is a tile's rows of one operator. Each of its slots has a place for each of those rows.
    """

    starts: np.ndarray  # the first place of each slice, and the end of the last
    entry: np.ndarray  # at each place, or -1

    @classmethod
    def of(cls, entries: Entries) -> "_Slots":
        tile, slots = _tile_for(entries.size), _slot_counts(entries)
        starts, numbers = tile * np.append(0, slots.cumsum()), np.arange(len(entries))
        own_slice = entries.operator * slots.shape[1] + entries.row // tile
        slot = numbers - entries.starts[entries.operator * entries.size + entries.row]
        entry = np.full(starts[-1], -1)
        entry[starts[own_slice] + slot * tile + entries.row % tile] = numbers
        return cls(starts, entry)


class FusedAction(Action):
    method = "a fused CUDA kernel"

    def __init__(self, entries: Entries, backend: Backend) -> None:
        super().__init__(entries, backend)
        slots, xp = _Slots.of(entries), self.xp
        self._entry = xp.asarray(slots.entry.clip(min=0))
        self._pattern: dict[str, Any] = {
            "starts": xp.asarray(slots.starts.astype(np.int32)),
            "sources": xp.asarray(np.append(entries.column, -1)[slots.entry].astype(np.int32)),
            "size": entries.size,
            "jumps": entries.jumps,
            "places": len(slots.entry),
        }

    @classmethod
    def table_entries(cls, entries: Entries) -> int:
        return _tile_for(entries.size) * int(_slot_counts(entries).sum())

    def _prepared(self, argument: Array, is_hermitian: bool, **fields: Any) -> Callable[..., None]:
        assert self.backend.launcher is not None
        count, columns, size, _ = argument.shape
        kernel = kernel_for(self.entries.size, is_hermitian)
        tiles = count * columns * (-(-size // kernel.macros["TILE"])) ** 2
        fields |= {"argument": argument, "columns": columns, "slope_stride": argument.size}
        return self.backend.launcher.prepared(kernel, tiles, **self._pattern, **fields)

    def tables(self, values: Array) -> Iterable[Table]:
        return self.xp.ascontiguousarray(values[..., self._entry])

    def apply(self, table: Table, states: Array, is_hermitian: bool) -> Array:
        states, images = self.xp.ascontiguousarray(states), self.xp.empty(states.shape, complex)
        self._prepared(states, is_hermitian, result=images, weights=self.xp.ones(1))(values=table)
        return images

    def stepped(
        self, states: Array, tables: Iterator[Table], steps: Iterable[int], is_hermitian: bool
    ) -> Array:
        xp, state = self.xp, self.xp.array(states, order="C")
        weights, work = xp.asarray(tableau().weights), xp.empty((STAGES + 1, *state.shape), complex)
        # A stage reads all of its argument, so two arrays take turns. The last updates the state.
        arguments = [state, *(work[stage % 2] for stage in range(STAGES - 1)), state]
        common = {"state": state, "slopes": work[2:]}
        launches = [
            self._prepared(x, is_hermitian, result=after, weights=weights[s], stage=s, **common)
            for s, (x, after) in enumerate(pairwise(arguments))
        ]
        for _ in steps:
            for launch in launches:
                launch(values=next(tables))
        return state
