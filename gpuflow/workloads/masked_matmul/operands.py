"""The stacks and masks of a masked product, and the leading dimensions that they make together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays.formats import reading
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.stacks import Stack, default_names, is_default_name, open_stack
from gpuflow.linalg.masked.masks import MOST_CELLS, Mask, described
from gpuflow.linalg.masked.storage import Blocked, Dense, Storage
from gpuflow.workloads.masked_matmul.settings import MaskSettings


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


class OpenedMask(NamedTuple):
    mask: Mask | None
    stack: Stack | None = None  # that it was read from


def open_mask(given: Any, shape: tuple[int, int], folder: Path) -> OpenedMask:
    if given is None:
        return OpenedMask(None)
    keys = {"path": given}
    if isinstance(given, MaskSettings):
        keys = {key.rstrip("_"): value for key, value in given if value is not None}
    sources = [keys.pop(key) for key in ("path", "array") if key in keys]
    if len(sources) > 1:
        raise WorkflowError("give path or array, not both")
    if not sources:
        return OpenedMask(described(keys, shape))
    stack = open_stack(sources[0], folder)
    limits.require_within(stack.entries, MOST_CELLS, f"{stack.entries:,} entries are")
    with reading("it", "."):
        keys["array"] = stack.read([])
    return OpenedMask(described(keys, shape), stack)


class Axes(NamedTuple):
    sizes: dict[str, int]
    chunks: dict[str, int]
    labels: list[Labels]


def leading_axes(leading: tuple[int, ...], stacks: Sequence[tuple[Stack, dict[str, int]]]) -> Axes:
    """Each takes its name and coordinates from the first stack that names it at its full size."""
    default = default_names(len(leading))
    names, chunks = list(default), [1] * len(leading)
    positions: dict[str, int] = {}
    for stack, sizes in stacks:
        for axis, (name, size) in enumerate(sizes.items(), len(leading) - len(sizes)):
            chunks[axis] = max(chunks[axis], stack.chunks.get(name, 1))
            if is_default_name(name) and name not in {x.name for x in stack.labels}:
                continue
            if positions.setdefault(name, axis) != axis:
                raise WorkflowError(
                    f"the inputs have the dimension '{name}' in different places; they are "
                    "matched by position, from the last"
                )
            if size == leading[axis] and names[axis] == default[axis]:
                names[axis] = name
    if len(set(names)) < len(names):
        raise WorkflowError(f"the leading dimensions must have different names, but are {names}")
    labels: dict[str, Labels] = {}
    for stack, sizes in stacks:
        own = set(sizes.items()) & set(zip(names, leading, strict=True))
        for found in stack.labels:
            if all((dim, sizes.get(dim)) in own for dim in found.dims):
                labels.setdefault(found.name, found)
    lengths, chunk_lengths = (dict(zip(names, x, strict=True)) for x in (leading, chunks))
    return Axes(lengths, chunk_lengths, list(labels.values()))
