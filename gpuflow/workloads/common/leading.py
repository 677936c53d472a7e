"""The leading dimensions that several input stacks make together."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuflow.errors import WorkflowError
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.stacks import Stack, default_names, is_default_name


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
