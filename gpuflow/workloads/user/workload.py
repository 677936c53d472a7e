"""A user's function as the engine sees it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.engine.workload import Cost, Identity, Reader, Trial, Workload
from gpuflow.errors import Key, WorkflowError, blame, listed
from gpuflow.inputs.arrays.python_objects import recorded_array
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.names import Definition as Named
from gpuflow.inputs.names import Namespace, to_syntax, written_definitions
from gpuflow.inputs.stacks import Stack, open_stack
from gpuflow.outputs import Arrays, Output
from gpuflow.plugin import Definition
from gpuflow.workloads.common import stacked, swept
from gpuflow.workloads.user.arguments import (
    INPUT,
    XP,
    Arguments,
    evaluator,
    is_written_whole,
    names_wanted,
)
from gpuflow.workloads.user.marks import Marks
from gpuflow.workloads.user.parcel import Parcel
from gpuflow.workloads.user.settings import UserSettings
from gpuflow.workloads.user.solver import Call, Solver
from gpuflow.workloads.user.trial import Measured, measure

_VERSION = "the function's version"
_REMEDY = 'If its finished points are still right, go on by giving gpuflow.workload version="{}"'
# The first point may be far cheaper than the rest, so the trial alone does not size the chunks.
_LEAST_CHUNKS, _MOST_IN_A_LOOP = 16, 256
_GPU_AS_CORES = 30  # for an array function that was tried on a CPU


def build(settings: UserSettings, document: Document, definition: Definition) -> Workload:
    """It is complete only after its trial."""
    job = _Job(settings, document, definition)
    # Names that clash are refused before the function is run.
    blank = tuple(
        Output(k, dict.fromkeys(dims, 0), "float64", k) for k, dims in definition.outputs.items()
    )
    untried = job.workload(Measured(blank, 1.0, 1, is_on_gpu=False))
    trial = Trial(partial(measure, job.call, untried), job.workload, job.call.parcel.why_not_sent)
    return replace(untried, trial=trial)


class _Job:
    def __init__(self, settings: UserSettings, document: Document, definition: Definition) -> None:
        self._settings, self._document, self._definition = settings, document, definition
        written = written_definitions(settings)
        with blame(INPUT):
            self._stack = (
                None if settings.input is None else open_stack(settings.input, document.folder)
            )
        from_input = {} if self._stack is None else _along_input(self._stack)
        for name in written.keys() & {XP, INPUT, *(self._stack.sizes if self._stack else ())}:
            what = (
                "a function's own argument" if name in (XP, INPUT) else "a dimension of the input"
            )
            raise WorkflowError(f"'{name}' is {what}; rename it", written[name].key)
        offered = [
            *written,
            *([INPUT] if self._stack else []),
            *(x for x in from_input if x not in written),
        ]
        with blame("workflow"):
            wanted = names_wanted(definition, offered)
        if self._stack is not None and INPUT not in wanted:
            raise WorkflowError(f"{definition.name} has no argument called input", (INPUT,))
        self._from_input = {k: x for k, x in from_input.items() if k in wanted and k not in written}
        used = [name for name in wanted if name in written]
        self._keys: list[Key] = [("argument", name) for name in used]
        own = {swept.name_of(key): Named(key, to_syntax(key[1])) for key in self._keys}
        self._names = names = Namespace(settings, written | own, Files(document.folder))
        names.refuse_unused(document.added)
        raw = {**settings.parameters, **settings.operators, **settings.sweep}
        whole = frozenset(x for x in used if is_written_whole(raw[x], names.values[x]))
        arguments = Arguments(
            names.grid, {x: evaluator(names, x) for x in used}, whole, XP in wanted
        )
        self._marks = Marks(definition.function)
        if self._marks.unmarked and definition.version is None:
            raise WorkflowError(
                f"{definition.name} uses {self._marks.unmarked[0]}, whose state cannot be "
                "recorded; make it inside the function, or give gpuflow.workload a version",
                ("workflow",),
            )
        parcel = Parcel(definition, self._marks)
        self.call = Call(definition.name, parcel, arguments, definition.outputs, definition.batched)

    def workload(self, measured: Measured) -> Workload:
        definition, outputs, stack = self._definition, measured.outputs, self._stack
        points = self._names.grid.size * (math.prod(stack.sizes.values()) if stack else 1)
        limits.require_within(points, limits.GRID_POINTS, f"{points:,} points are")
        may_speed_up = definition.batched and not measured.is_on_gpu
        cost = Cost(
            max(measured.seconds, 1e-9),
            measured.working_bytes,
            gpu_as_cores=_GPU_AS_CORES if may_speed_up else 1,
            most_in_chunk=min(
                math.ceil(points / _LEAST_CHUNKS),
                math.inf if definition.batched else _MOST_IN_A_LOOP,
            ),
        )
        decisive = {
            _VERSION: definition.version or self._marks.digest[:16],
            **{f"the output {x.name}": _described(x) for x in outputs},
        }
        manner = "in batches" if definition.batched else "one point at a time"
        summary = f"{listed(definition.outputs)}, {manner}"
        computation = swept.Computation(
            summary, outputs, partial(Solver, self.call, outputs), cost, decisive
        )
        settings = self._settings.model_copy(update={INPUT: None})
        workload = swept.workload(settings, self._document, self._names, self._keys, computation)
        workload = self._with_function(workload)
        return workload if stack is None else self._with_input(workload, stack)

    def _with_function(self, workload: Workload) -> Workload:
        definition, provenance = self._definition, workload.provenance
        decisive, explanatory = provenance.identity
        if definition.version is None:
            explanatory = {**explanatory, **{k: f"#{x}" for k, x in self._marks.table.items()}}
        function = {
            "outputs": definition.outputs,
            "batched": definition.batched,
            "version": decisive[_VERSION],
        }
        provenance = replace(
            provenance,
            identity=Identity(decisive, explanatory),
            resolved=_with_keys(provenance.resolved, function=function),
            remedies={_VERSION: _REMEDY},
        )
        is_on_host = not (definition.batched or self.call.arguments.takes_xp)
        why_no_gpu = f"{definition.name} takes one point at a time, and no xp" if is_on_host else ""
        return replace(workload, provenance=provenance, why_no_gpu=why_no_gpu)

    def _with_input(self, workload: Workload, stack: Stack) -> Workload:
        """Its leading dimensions go before the sweep's axes."""
        outputs, provenance = workload.outputs, workload.provenance
        sizes = {**stack.sizes, **workload.sizes}
        limits.require_within(len(sizes), limits.AXES, f"{len(sizes)} axes are")
        # An output's `row` or `column` has the input's coordinates, if it is as long.
        sides = dict(zip(("row", "column"), stack.shape, strict=True))
        other = {
            dim for x in outputs for dim, size in x.sizes.items() if sides.get(dim, size) != size
        }
        labels, names = (
            [x for x in found if other.isdisjoint(x.dims)] for found in (stack.labels, stack.names)
        )
        taken = {x.name for x in workload.coordinates}
        with blame(INPUT):
            coordinates = stacked.coordinates(
                stack.sizes, labels, outputs, (x for x in names if x.name not in taken)
            )
            if clash := sorted(taken.intersection(x.name for x in coordinates)):
                raise WorkflowError(f"its '{clash[0]}' is in the workflow too; rename one")
        decisive, explanatory = provenance.identity
        provenance = replace(
            provenance,
            identity=Identity({**decisive, INPUT: stack.identity}, explanatory),
            resolved=_with_keys(provenance.resolved, input=self._settings.recorded()[INPUT]),
            input_paths=(*provenance.input_paths, *stack.paths),
            input_keys=(INPUT,),
        )
        read = partial(_read, stack, self._from_input)
        return replace(
            workload,
            sizes=sizes,
            coordinates=coordinates + workload.coordinates,
            provenance=provenance,
            reader=Reader(read, stack.matrix_bytes, stack.chunks, stack.paths, stack.is_lazy),
        )


def _described(output: Output) -> str:
    dims = ", ".join(f"{dim} {size}" for dim, size in output.sizes.items())
    return f"{output.dtype} ({dims})" if dims else output.dtype


def _with_keys(resolved: str, **keys: Any) -> str:
    return json.dumps(json.loads(resolved) | keys, default=recorded_array, ensure_ascii=False)


def _along_input(stack: Stack) -> dict[str, Labels]:
    """The numbers that label its matrices. A dimension without any has its positions."""
    counted = {dim: Labels(dim, (dim,), np.empty(0), {}) for dim in stack.sizes}
    usable = (
        x for x in stack.labels if set(x.dims) <= stack.sizes.keys() and x.values.dtype.kind != "U"
    )
    return counted | {x.name: x for x in usable}


def _read(stack: Stack, labels: Mapping[str, Labels], region: Sequence[slice]) -> Arrays:
    """Each is repeated along the sweep's axes, which come last in the region."""
    own = dict(zip(stack.sizes, region, strict=False))
    box = [part.stop - part.start for part in region]
    lengths, repeated = box[: len(own)], [1] * (len(box) - len(own))
    matrices = stack.read(list(own.values())).reshape(*lengths, *repeated, *stack.shape)
    found = {INPUT: np.broadcast_to(matrices, (*box, *stack.shape))}
    indices = dict(zip(own, np.ix_(*(np.arange(x.start, x.stop) for x in region)), strict=False))
    for name, (_, dims, values, _) in labels.items():
        at_points = values[tuple(indices[dim] for dim in dims)] if values.size else indices[name]
        found[name] = np.broadcast_to(at_points, box)
    return found
