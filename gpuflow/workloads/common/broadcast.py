"""Input stacks whose leading dimensions broadcast, and so become a workload's first axes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.engine.workload import Identity, Reader, Workload
from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.inputs.labels import MATRIX_DIMS, Labels
from gpuflow.inputs.stacks import Stack, holds_vectors, open_stack
from gpuflow.outputs import Arrays
from gpuflow.workloads.common import corrections, stacked
from gpuflow.workloads.common.leading import Axes, leading_axes
from gpuflow.workloads.common.pairing import Input, require_agreeing_coordinates


class BroadcastStacks:
    def __init__(self, folder: Path) -> None:
        self._folder, self.axes = folder, Axes({}, {}, [])
        self.stacks: dict[Key, Stack] = {}
        self._names: dict[Key, str] = {}  # among a batch's inputs
        self._vectors: set[Key] = set()

    def open(
        self, key: Key, name: str, given: Any, may_stream: bool = False, vectors: bool = False
    ) -> Stack:
        """Add the stack that a workflow gives under that key."""
        with blame(*key):
            stack = self.stacks[key] = open_stack(given, self._folder, may_stream, vectors)
            self._names[key] = name
            self._vectors |= {key} if holds_vectors(given) else set()
            own, others = (tuple(x.sizes.values()) for x in (stack, self.axes))
            try:
                leading = np.broadcast_shapes(own, others)
            except ValueError:
                cause = f"its leading dimensions {own} and the input's {others} do not broadcast"
                raise WorkflowError(cause) from None
            count = math.prod(leading)
            limits.require_within(count, limits.GRID_POINTS, f"{count:,} matrices are")
            self.axes = Axes(stack.sizes, stack.chunks, [x for x in stack.labels if _is_leading(x)])
            if len(self.stacks) > 1:
                self.axes = leading_axes(leading, [(x, x.sizes) for x in self.stacks.values()])
        # Rows and columns of different inputs need not run along the same thing.
        require_agreeing_coordinates(
            Input(dotted(k), x, (f"{k} rows", f"{k} columns")) for k, x in self.stacks.items()
        )
        return stack

    @property
    def labels(self) -> dict[str, Labels]:
        """The coordinates along the axes. Empty values stand for an axis's positions."""
        counted = {dim: Labels(dim, (dim,), np.empty(0), {}) for dim in self.axes.sizes}
        return counted | {x.name: x for x in self.axes.labels}

    def added_to(self, workload: Workload, wanted: Collection[str] = ()) -> Workload:
        """The workload at each of their matrices. A batch also gets the `wanted` labels."""
        if not self.stacks:
            return workload
        stacks, outputs, provenance = self.stacks, workload.outputs, workload.provenance
        (first_key, first), *_ = stacks.items()
        sizes = {**self.axes.sizes, **workload.sizes}
        limits.require_within(len(sizes), limits.AXES, f"{len(sizes)} axes are")
        # An output's `row` or `column` has the first input's coordinates, if it is as long.
        sides = dict(zip(MATRIX_DIMS, first.shape, strict=True))
        other = {dim for x in outputs for dim, n in x.sizes.items() if sides.get(dim, n) != n}
        labels = [*self.axes.labels, *(x for x in first.labels if not _is_leading(x))]
        taken = {x.name for x in workload.coordinates}
        with blame(*first_key):
            coordinates = stacked.coordinates(
                self.axes.sizes,
                (x for x in labels if other.isdisjoint(x.dims)),
                outputs,
                (x for x in first.names if other.isdisjoint(x.dims) and x.name not in taken),
            )
            if clash := sorted(taken.intersection(x.name for x in coordinates)):
                raise WorkflowError(f"its '{clash[0]}' is in the workflow too; rename one")
        identities = {dotted(key): x.identity for key, x in stacks.items()}
        paths = tuple(path for x in stacks.values() for path in x.paths)
        decisive, explanatory = provenance.identity
        provenance = replace(
            provenance,
            identity=Identity({**decisive, **identities}, explanatory),
            input_paths=(*provenance.input_paths, *paths),
            input_keys=(*provenance.input_keys, *identities),
            corrections=provenance.corrections + corrections.of_stacks(stacks.values()),
        )
        read_bytes = sum(x.matrix_bytes for x in stacks.values())
        is_lazy = any(x.is_lazy for x in stacks.values())
        reader = Reader(partial(self._read, wanted), read_bytes, self.axes.chunks, paths, is_lazy)
        coordinates += workload.coordinates
        return replace(
            workload, sizes=sizes, coordinates=coordinates, provenance=provenance, reader=reader
        )

    def _read(self, wanted: Collection[str], region: Sequence[slice]) -> Arrays:
        """Each is repeated along the sweep's axes, which come last in the region."""
        box, count, found = [x.stop - x.start for x in region], len(self.axes.sizes), {}
        for key, stack in self.stacks.items():
            if stack.is_streamed:  # then the solver reads it
                return {"checksums": stack.checksums(region)}
            values = np.expand_dims(stack.read_broadcast(region[:count]), [*range(count, len(box))])
            values = np.broadcast_to(values, (*box, *stack.shape))
            found[self._names[key]] = values[..., 0] if key in self._vectors else values
        indices = dict(zip(self.axes.sizes, np.ogrid[tuple(region)] if box else (), strict=False))
        for name, dims, values, _ in map(self.labels.__getitem__, wanted):
            at_points = (
                values[tuple(indices[dim] for dim in dims)] if values.size else indices[name]
            )
            found[name] = np.broadcast_to(at_points, box)
        return found


def _is_leading(labels: Labels) -> bool:
    return set(labels.dims).isdisjoint(MATRIX_DIMS)
