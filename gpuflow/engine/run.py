"""One run from start to end. Everything that can be refused is refused before anything starts."""

import time
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpuflow.backends.cpu import CPU
from gpuflow.backends.devices import visible_gpus
from gpuflow.engine import lease, store
from gpuflow.engine.clusters import Executor, local_workers, open_executor
from gpuflow.engine.location import Location
from gpuflow.engine.memory import MemoryResult, require_fit
from gpuflow.engine.placement import Placement
from gpuflow.engine.plan import Layout, Plan, Worker, chunk_shape, plan_tasks
from gpuflow.engine.task import Job, Tally, TaskResult
from gpuflow.engine.workload import Workload
from gpuflow.errors import RunError, WorkflowError

# If this many tasks fail before one succeeds, the rest would only fail too.
_FAILURES_TO_GIVE_UP = 8


@dataclass(frozen=True)
class Request:
    workload: Workload
    placement: Placement
    url: str | None  # None for a result in memory
    chunks: dict[str, int]
    overwrite: bool = False
    dry_run: bool = False
    keep_open: bool = False


class Planned(NamedTuple):
    request: Request
    plan: Plan
    workers: list[Worker]
    dashboard: str | None
    resuming: bool


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def planned(self, planned: Planned) -> None: ...

    def advanced(self, tally: Tally) -> None: ...

    def finished(self, tally: Tally, seconds: float) -> None: ...

    def hold_open(self, dashboard: str) -> None:
        """Return when the user is done with the dashboard."""


class Finished(NamedTuple):
    tally: Tally
    in_memory: MemoryResult | None


def run(request: Request, listener: Listener) -> Finished:
    workload, url = request.workload, request.url
    location = None if url is None else store.open_location(url, workload.input_paths)
    if location is None:
        require_fit(workload)
    elif not request.dry_run:
        lease.require_free(location)
    layout, existing = _layout(request, location)
    lines = layout.chunk_count // layout.chunks_per_line
    if request.dry_run:
        workers = _expected_workers(request.placement, lines)
        plan = plan_tasks(workload, layout, workers)
        listener.planned(Planned(request, plan, workers, None, existing.chunk is not None))
        return Finished(Tally(), None)
    with open_executor(request.placement, lines, listener.note) as executor:
        try:
            finished = _compute(request, location, executor, listener)
        except OSError as error:
            raise RunError(str(error)) from error
        if request.keep_open and executor.dashboard:
            listener.hold_open(executor.dashboard)
        return finished


def _layout(request: Request, location: Location | None) -> tuple[Layout, store.Existing]:
    workload = request.workload
    chunk = chunk_shape(workload, request.chunks)
    existing = store.Existing([], None)
    if location is not None:
        try:
            existing = store.inspect(location, workload, request.overwrite)
        except OSError as error:
            raise WorkflowError(f"{location.url} cannot be read: {error}", ("output",)) from None
    names, shape = tuple(workload.sizes), tuple(workload.sizes.values())
    return Layout(names, shape, existing.chunk or chunk, workload.whole_axis), existing


def _expected_workers(placement: Placement, lines: int) -> list[Worker]:
    """For a dry run. A running scheduler is taken to have one worker like this machine."""
    worker = Worker(CPU.name, CPU.device, 1, CPU.batch_bytes())
    if placement.backend != "numpy" and not placement.reason and visible_gpus():
        gpu = visible_gpus()[0]
        name = "cupy" if placement.backend == "auto" else placement.backend
        worker = Worker(name, gpu.name, 2 if placement.kind == "cuda" else 1, gpu.batch_bytes())
    return [worker] * (1 if placement.kind == "running" else local_workers(placement, lines))


def _compute(
    request: Request, location: Location | None, executor: Executor, listener: Listener
) -> Finished:
    started, workload, run_id = time.perf_counter(), request.workload, uuid.uuid4().hex
    tally = Tally()
    with ExitStack() as stack:
        if location is not None:
            stack.enter_context(lease.hold(location, run_id))
        layout, existing = _layout(request, location)  # again: it may have changed meanwhile
        plan, resuming = plan_tasks(workload, layout, executor.workers), existing.chunk is not None
        listener.planned(Planned(request, plan, executor.workers, executor.dashboard, resuming))
        memory = None
        if location is None:
            memory = MemoryResult(workload, layout)
        else:
            store.prepare(location, workload, layout, existing)
        job = Job(run_id, workload, layout, request.placement.backend, request.url, resuming)
        last_write = started

        def with_this_run(attributes: dict[str, Any]) -> dict[str, Any]:
            return store.with_run(attributes, tally, last_write - started)

        failures: list[tuple[range, BaseException]] = []
        try:
            with closing(executor.run(job, plan.tasks())) as outcomes:
                for task, outcome in outcomes:
                    if isinstance(outcome, TaskResult):
                        last_write = time.perf_counter()
                        tally.add(outcome.tally)
                        listener.advanced(tally)
                        for number, arrays in outcome.chunks.items():
                            assert memory is not None
                            memory.write(number, arrays)
                        continue
                    failures.append((task, outcome))
                    hopeless = len(failures) >= _FAILURES_TO_GIVE_UP and not tally.done
                    if hopeless or isinstance(outcome, lease.LeaseLostError):
                        break
        finally:
            if memory is not None:
                memory.attributes = with_this_run(store.first_attributes(workload))
            elif (
                location is not None and tally.done > tally.kept and lease.is_held(location, run_id)
            ):
                store.update_attributes(location, with_this_run)
    if failures:
        task, cause = failures[0]
        missing = workload.points - tally.done
        raise RunError(
            f"{missing:,} of {workload.points:,} points were not computed. The first task to fail, "
            f"{layout.label(task)}, gave {type(cause).__name__}: {cause}"
        ) from cause
    listener.finished(tally, last_write - started)
    return Finished(tally, memory)
