"""A user's function as the engine sees it."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from gpuflow import limits
from gpuflow.engine.workload import Cost, Identity, Provenance, Trial, Workload
from gpuflow.errors import Key, WorkflowError, blame, listed
from gpuflow.inputs.arrays.python_objects import recorded_array
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files, fingerprint
from gpuflow.inputs.names import Definition, Namespace, to_syntax, written_definitions
from gpuflow.outputs import Coordinate, Output
from gpuflow.plugin import UserFunction
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.broadcast import BroadcastStacks
from gpuflow.workloads.user import arguments
from gpuflow.workloads.user.arguments import INPUT, XP
from gpuflow.workloads.user.fingerprint import Fingerprint
from gpuflow.workloads.user.own_files import file_digest, source_digests
from gpuflow.workloads.user.pickling import PickledFunction
from gpuflow.workloads.user.settings import UserSettings
from gpuflow.workloads.user.solver import Call, FunctionSolver
from gpuflow.workloads.user.trial import TrialResult, measure

_VERSION, _FILE = "the function's version", "the data file "
_REMEDY = 'If its finished points are still right, go on by giving gpuflow.workload version="{}"'
# The first point may be far cheaper than the rest, so the trial alone does not size the chunks.
_LEAST_CHUNKS, _MOST_IN_A_LOOP = 16, 256
_GPU_AS_CORES = 30  # for an array function that was tried on a CPU


def build(settings: UserSettings, document: Document, definition: UserFunction) -> Workload:
    """It is complete only after its trial."""
    job = _FunctionWorkflow(settings, document, definition)
    # Names that clash are refused before the function is run.
    blank = (Output(k, dict.fromkeys(x, 0), "float64", k) for k, x in definition.outputs.items())
    untried = job.workload(TrialResult(tuple(blank), 1.0, 1, is_on_gpu=False))
    trial = Trial(partial(measure, job.call, untried), job.workload, job.call.pickled.why_not_sent)
    return replace(untried, trial=trial)


class _FunctionWorkflow:
    def __init__(
        self, settings: UserSettings, document: Document, definition: UserFunction
    ) -> None:
        self._given, self._document, self._definition = settings, document, definition
        files, defined = Files(document.folder), {*settings.parameters, *settings.sweep}
        found = {k: arguments.texts_of(x, defined, files) for k, x in settings.sweep.items()}
        self._texts = {name: x for name, x in found.items() if x is not None}
        # To the expressions, an axis of text is one of positions.
        axes = settings.sweep | {name: list(range(len(x))) for name, x in self._texts.items()}
        self._settings = settings.model_copy(update={INPUT: None, "inputs": {}, "sweep": axes})
        written = written_definitions(self._settings)
        stacks: dict[Key, object] = {} if settings.input is None else {(INPUT,): settings.input}
        stacks |= {("inputs", name): x for name, x in settings.inputs.items()}
        self._inputs = inputs = BroadcastStacks(document.folder)
        for key, given in stacks.items():
            inputs.open(key, str(key[-1]), given, vectors=True)
        taken = dict.fromkeys((XP, INPUT), "a function's own argument")
        taken |= dict.fromkeys(inputs.axes.sizes, "a dimension of the input")
        for key in (*(x.key for x in written.values()), *(x for x in stacks if x != (INPUT,))):
            if (name := str(key[-1])) in taken:
                raise WorkflowError(f"'{name}' is {taken[name]}; rename it", key)
            taken[name] = f"in {key[0]} too"
        own = [*written, *(str(key[-1]) for key in stacks)]
        with blame("workflow"):
            wanted = arguments.names_wanted(definition, list(dict.fromkeys([*own, *inputs.labels])))
            self._fingerprint = Fingerprint(definition.function)
        for key in (key for key in stacks if key[-1] not in wanted):
            raise WorkflowError(f"{definition.name} has no argument called {key[-1]}", key)
        if self._fingerprint.unrecorded and definition.version is None:
            raise WorkflowError(
                f"{definition.name} uses {self._fingerprint.unrecorded[0]}, whose state cannot be "
                "recorded; make it inside the function, or give gpuflow.workload a version",
                ("workflow",),
            )
        self._labels = [name for name in wanted if name in inputs.labels and name not in own]
        used = [name for name in wanted if name in written]
        self._keys: list[Key] = [("argument", name) for name in used]
        passed = {swept.name_of(key): Definition(key, to_syntax(key[1])) for key in self._keys}
        self._names = Namespace(self._settings, written | passed, files)
        self._names.refuse_unused(document.added)
        raw = {**settings.parameters, **settings.operators, **settings.sweep}
        texts = dict(self._texts)
        for axis, rows in self._names.tables.items():
            self._names.require_numbers(rows.with_commas.intersection(used))
            raw |= {axis: 0} | {name: 0 if name in rows.whole else 0.0 for name in rows.headers}
            texts |= {name: rows.texts[name] for name in rows.why_no_numbers}
        filled = arguments.filled(self._names, {x: raw[x] for x in used}, texts, XP in wanted)
        pickled = PickledFunction(definition, self._fingerprint)
        self.call = Call(definition.name, pickled, filled, definition.outputs, definition.batched)

    def workload(self, measured: TrialResult) -> Workload:
        definition, outputs, inputs = self._definition, measured.outputs, self._inputs
        source_digests(self._fingerprint.modules)  # so that those that the trial imported are noted
        points = self._names.grid.size * math.prod(inputs.axes.sizes.values())
        limits.require_within(points, limits.GRID_POINTS, f"{points:,} points are")
        cost = Cost(
            max(measured.seconds, 1e-9),
            measured.working_bytes,
            gpu_as_cores=_GPU_AS_CORES if definition.batched and not measured.is_on_gpu else 1,
            most_in_chunk=min(
                math.ceil(points / _LEAST_CHUNKS),
                math.inf if definition.batched else _MOST_IN_A_LOOP,
            ),
        )
        decisive = {
            _VERSION: definition.version or self._fingerprint.digest[:16],
            **{f"the output {x.name}": _described(x) for x in outputs},
        }
        manner = "in batches" if definition.batched else "one point at a time"
        summary = f"{listed(definition.outputs)}, {manner}"
        solver = partial(FunctionSolver, self.call, outputs)
        computation = swept.Computation(summary, outputs, solver, cost, decisive)
        workload = swept.workload(
            self._settings, self._document, self._names, self._keys, computation
        )
        texts = {k: Coordinate(k, (k,), "str", x.take) for k, x in self._texts.items()}
        is_on_host = not (definition.batched or self.call.arguments.takes_xp)
        workload = replace(
            workload,
            coordinates=tuple(texts.get(x.name, x) for x in workload.coordinates),
            provenance=self._provenance(workload.provenance, measured.files_read),
            why_no_gpu=f"{definition.name} takes one point at a time, and no xp" * is_on_host,
        )
        return inputs.added_to(workload, self._labels)

    def _provenance(self, swept: Provenance, files_read: Mapping[str, str]) -> Provenance:
        definition, (decisive, explanatory) = self._definition, swept.identity
        texts = {f"sweep.{name}": f"#{fingerprint(x)}" for name, x in self._texts.items()}
        whole, keys = self.call.arguments.whole, self._names.definitions
        observed = {
            f"{keys[name].key[0]}.{name} as int or float": "int" if name in whole else "float"
            for name in (() if definition.batched else self.call.arguments.evaluators)
        }
        is_unversioned = definition.version is None
        if is_unversioned:
            files = {**definition._files_read, **files_read}
            observed |= {_FILE + path: f"#{x}" for path, x in files.items()}
            parts = self._fingerprint.digests.items()
            explanatory = {**explanatory, **{title: f"#{x}" for title, x in parts}}
        function = {"outputs": definition.outputs, "batched": definition.batched}
        resolved = json.loads(swept.resolved)
        resolved["function"] = function | {"version": decisive[_VERSION]}
        resolved |= {k: x for k, x in self._given.recorded().items() if k in (INPUT, "inputs")}
        resolved["sweep"] |= {name: x.tolist() for name, x in self._texts.items()}
        return replace(
            swept,
            identity=Identity({**decisive, **texts}, {**explanatory, **observed}),
            resolved=json.dumps(resolved, default=recorded_array, ensure_ascii=False),
            corrections=swept.corrections + (corrections.CHANGED_FUNCTION,) * is_unversioned,
            remedies={_VERSION: _REMEDY},
            still_holds=partial(_still_holds, observed, is_unversioned),
            needs_spot_check=is_unversioned,
        )


def _still_holds(observed: Mapping[str, str], reads_files: bool, key: str, recorded: str) -> bool:
    """A file that this trial did not open may be in a cache, or may have moved with its project."""
    if key in observed or not (reads_files and key.startswith(_FILE)):
        return observed.get(key, recorded) == recorded
    path = key.removeprefix(_FILE)
    is_unchanged = os.path.isfile(path) and recorded == f"#{file_digest(path)}"
    return is_unchanged or recorded in observed.values()


def _described(output: Output) -> str:
    dims = ", ".join(f"{dim} {size}" for dim, size in output.sizes.items())
    return f"{output.dtype} ({dims})" if dims else output.dtype
