"""The two stacks of a masked product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.stacks import Stack, open_stack
from gpuflow.linalg.masked.storage import Blocked, Dense, Storage


@dataclass(frozen=True)
class Operand:
    stack: Stack
    storage: Storage

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of the leading dimensions."""
        sizes = list(self.stack.sizes.items())
        return dict(sizes[:-1] if isinstance(self.storage, Blocked) else sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sizes.values(), *self.storage.shape)

    @property
    def bytes_each(self) -> int:
        return math.prod(self.storage.array_shape) * self.stack.dtype.itemsize

    def read(self, region: Sequence[slice]) -> np.ndarray:
        """Its matrices for a box of the result's. It is read once along a dimension it lacks."""
        return self.stack.read_broadcast(region, own_axes=isinstance(self.storage, Blocked))


def open_operand(given: Any, folder: Path) -> Operand:
    stack = open_stack(given, folder)
    places = {x.name: x.values for x in stack.labels if x.dims == ("block",)}
    if not {"block_row", "block_column", "rows", "columns"} <= {*places, *stack.attributes}:
        return Operand(stack, Dense(stack.shape))
    shape = int(stack.attributes["rows"]), int(stack.attributes["columns"])
    if list(stack.sizes)[-1] != "block" or stack.shape[0] != stack.shape[1]:
        raise WorkflowError("a result in blocks must end in the dimensions block, row, column")
    storage = Blocked(shape, stack.shape[0], places["block_row"], places["block_column"])
    return Operand(stack, storage)
