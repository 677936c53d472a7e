"""The action in a CUDA kernel, which also adds up the stages of a Runge-Kutta step."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.kernels import Kernel, Struct
from gpuflow.dynamics.density.actions import Action, Table
from gpuflow.dynamics.density.stages import STAGES, tableau

_LARGEST_TILE, _ROWS, _BLOCK = 32, 4, 256
_ARGUMENTS = Struct(
    starts="const int*",
    sources="const int*",  # each entry's column
    values="const Complex*",  # (points, entries)
    argument="const Complex*",  # (points, columns, n, n), as are the next two
    state="const Complex*",  # or null for 0
    result="Complex*",
    slopes="Complex*",  # (STAGES - 1, points, columns, n, n), or null
    weights="const double*",  # (stage + 1,)
    slope_stride="long long",
    size="int",
    jumps="int",
    entries="int",
    columns="int",
    stage="int",
)


def kernel_for(size: int, is_hermitian: bool) -> Kernel:
    tile = min(_LARGEST_TILE, 1 << (size - 1).bit_length())
    rows = max(1, _ROWS * tile // _LARGEST_TILE)
    macros = {"TILE": tile, "ROWS": rows, "HERMITIAN": is_hermitian, "STAGES": STAGES, "COMPLEX": 1}
    path = Path(__file__).with_name("lindblad_stage.cu")
    return Kernel(path, macros | {"ARGUMENTS": _ARGUMENTS}, tile**2 // rows, _BLOCK)


class FusedAction(Action):
    method = "a fused CUDA kernel"

    @cached_property
    def _pattern(self) -> dict[str, Any]:
        entries, xp = self.entries, self.xp
        starts, sources = (xp.asarray(x.astype(np.int32)) for x in (entries.starts, entries.column))
        sizes = {"size": entries.size, "jumps": entries.jumps, "entries": len(entries)}
        return {"starts": starts, "sources": sources, **sizes}

    def _prepared(self, argument: Array, is_hermitian: bool, **fields: Any) -> Callable[..., None]:
        assert self.backend.launcher is not None
        count, columns, size, _ = argument.shape
        kernel = kernel_for(self.entries.size, is_hermitian)
        tiles = count * columns * (-(-size // kernel.macros["TILE"])) ** 2
        fields |= {"argument": argument, "columns": columns, "slope_stride": argument.size}
        return self.backend.launcher.prepared(kernel, tiles, **self._pattern, **fields)

    def tables(self, values: Array) -> Iterable[Table]:
        return self.xp.ascontiguousarray(values)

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
