"""A workflow as a Python function of some of its parameters."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.tasks.solving import SharedSolver
from gpuflow.engine.workload import Batch, Workload
from gpuflow.errors import RunError, WorkflowError, listed, suggestion, with_details
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import SweepSettings
from gpuflow.linalg.containers import is_from
from gpuflow.solution import STATUS, Solution
from gpuflow.studies import building
from gpuflow.studies.inner import InnerSolver
from gpuflow.workloads import registry

_LEAST_SECONDS_FOR_A_GPU = 0.02  # on one core; less is done sooner than kernels are launched


class WorkflowFunction:
    def __init__(
        self,
        document: Document,
        arguments: Sequence[str],
        plugin: str | os.PathLike[str] | None = None,
    ) -> None:
        definition = registry.definition_of(document, plugin)
        settings = registry.settings_of(document, definition)
        if not isinstance(settings, SweepSettings):
            raise WorkflowError(f"the {settings.workflow} workflow has no parameters")
        workload = building.build(_with_arguments(settings, arguments), document, definition)
        self._backend = open_backend(settings.backend)
        if workload.trial is not None:
            workload = workload.trial.conclude(workload.trial.measure(self._backend))
        if (names := workload.names) is None:
            raise WorkflowError("a function goes with matrix, not with input", ("input",))
        self._workload, self._may_use_the_host = workload, settings.backend == "auto"
        self._lengths = {
            k: names.free[k].size if k in names.free_lists else None for k in arguments
        }
        self._axes = {axis: n for axis, n in workload.sizes.items() if axis not in arguments}
        shared = replace(workload, solver=partial(SharedSolver, workload))
        self._solvers = {x: InnerSolver(shared, x) for x in (self._backend, CPU)}
        self._at_one = _whole_grid(workload)

    def __call__(self, **arguments: Any) -> dict[str, Any]:
        if unknown := sorted(arguments.keys() - self._lengths.keys()):
            hint = suggestion(unknown[0], self._lengths) or f"; it takes {listed(self._lengths)}"
            raise TypeError(f"the function has no argument '{unknown[0]}'{hint}")
        if missing := [name for name in self._lengths if name not in arguments]:
            raise TypeError(f"the function needs {listed(missing)}")
        given = {name: self._checked(name, x) for name, x in arguments.items()}
        shape = np.broadcast_shapes(*(x.shape[:-1] for x in given.values()))
        free = {
            name: np.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1])
            for name, x in given.items()
        }
        arrays = self._arrays(self._solved(free, math.prod(shape)), shape)
        if any(is_from("cupy", x) for x in arguments.values()):
            import cupy

            return {name: cupy.asarray(x) for name, x in arrays.items()}
        return arrays

    def _checked(self, name: str, given: Any) -> np.ndarray:
        """With a last dimension for the parameter's entries."""
        values = np.asarray(given.get() if is_from("cupy", given) else given)
        length = self._lengths[name]
        if values.dtype.kind not in "biuf":
            raise TypeError(f"{name} must be real numbers, but its type is {values.dtype}")
        if length is not None and values.shape[-1:] != (length,):
            raise ValueError(f"the last dimension of {name} must be {length}, in {values.shape}")
        return values.astype(float)[..., None] if length is None else values.astype(float)

    def _solved(self, free: Mapping[str, np.ndarray], count: int) -> Solution:
        """For so many values of the arguments, each over the whole grid."""
        workload, each = self._workload, self._at_one.points.size
        if not count:
            return Solution.blank(workload.outputs, 0)
        batch = self._at_one.take(np.tile(np.arange(each), count))
        batch = batch.with_free({name: x.repeat(each, axis=0) for name, x in free.items()})
        is_small = count * each * workload.cost.core_seconds < _LEAST_SECONDS_FOR_A_GPU
        is_on_host = self._may_use_the_host and (is_small or workload.why_no_gpu)
        solver = self._solvers[CPU if is_on_host else self._backend]
        if (axis := workload.line_axis) is None:
            found = solver.compute(batch)
        else:
            rows = np.arange(count * each).reshape(count, *workload.sizes.values())
            lines = np.moveaxis(rows, 1 + list(workload.sizes).index(axis), -1)
            found = solver.follow(batch.take(lines.reshape(-1, lines.shape[-1])), None)[0]
            found = found.take(lines.ravel().argsort())
        if not found.status.all():
            raised = next(iter(found.raised.values()))
            raise with_details(RunError(f"{workload.name} raised an error:"), raised.traceback)
        return found

    def _arrays(self, found: Solution, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        arrays, axes = {}, self._axes
        for output in (*self._workload.outputs, STATUS):
            whole = found.arrays[output.name].reshape((*shape, *axes.values(), *output.shape))
            index = [0 if axis in output.without else slice(None) for axis in axes]
            arrays[output.name] = whole[..., *index, *[slice(None)] * len(output.shape)].astype(
                output.dtype, copy=False
            )
        return arrays


def _with_arguments(settings: SweepSettings, arguments: Sequence[str]) -> SweepSettings:
    """An axis among them is no longer swept, and a varied name is no longer searched for."""
    known = [*settings.parameters, *settings.sweep]
    for name in (x for x in arguments if x not in known):
        hint = suggestion(name, known) or f"; they are {listed(known)}"
        raise WorkflowError(f"the argument '{name}' names no parameter or axis{hint}")
    if search := settings.find:
        vary = {name: x for name, x in search.vary.items() if name not in arguments}
        search = search.model_copy(update={"vary": vary}) if vary else None
    pinned = {name: 0 for name in arguments if name in settings.sweep}
    return settings.varied({"find": search}, free=frozenset(arguments), pinned=pinned)


def _whole_grid(workload: Workload) -> Batch:
    size = workload.points * workload.bytes_per_point
    limits.require_within(
        size, limits.IN_MEMORY_BYTES, f"the {size:,} bytes of one call's result are"
    )
    return workload.batch(np.arange(workload.points))
