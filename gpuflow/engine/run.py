"""One run from start to end. Everything that can be refused is refused before anything starts."""

import os
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpuflow.backends.choice import may_use_gpu
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.cpu.cores import host_memory_bytes
from gpuflow.backends.cuda.devices import Gpu, visible_gpus
from gpuflow.engine.executors.base import Executor, Outcome
from gpuflow.engine.executors.cluster_host import GPU_THREADS
from gpuflow.engine.executors.opening import local_workers, open_executor
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.plan import Layout, Plan, Worker, chunk_shape, plan_tasks
from gpuflow.engine.reuse import Source
from gpuflow.engine.store import creation, lease, record
from gpuflow.engine.store.chunks import Results
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.memory import MemoryResult, require_fit
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.failures import Failure, Failures, cause_of, is_fatal
from gpuflow.engine.tasks.runner import Job, TaskResult
from gpuflow.engine.workload import Workload
from gpuflow.errors import RunError, WorkflowError

_USUAL_GPU = Gpu("a GPU", 40 * 2**30, 80)
_SURELY_FITS_BYTES = 2**26


@dataclass(frozen=True)
class Request:
    workload: Workload
    placement: Placement
    url: str | None  # None for a result in memory
    chunks: dict[str, int]
    overwrite: bool = False
    dry_run: bool = False
    keep_open: bool = False
    source: Source | None = None  # of points to reuse
    chunks_per_task: int | None = None  # for benchmarks, in place of the planned number


class Planned(NamedTuple):
    request: Request
    plan: Plan
    workers: list[Worker]
    dashboard: str | None
    resuming: bool
    lacking_bytes: int  # that the disk is too small by
    lacking_memory: int  # that the smallest worker's memory is too small by, for a single point
    is_outdated: bool  # it keeps or reuses points whose results have since been corrected


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def planned(self, planned: Planned) -> None: ...

    def prepared(self) -> None:
        """The output is now a store of this run."""

    def advanced(self, tally: Tally, under_way: float) -> None:
        """The tasks that are still running have done about `under_way` points more."""

    def finished(self, tally: Tally, seconds: float) -> None: ...

    def hold_open(self, dashboard: str) -> None:
        """Return when the user is done with the dashboard."""


class Finished(NamedTuple):
    tally: Tally
    in_memory: MemoryResult | None
    tasks: int


def run(request: Request, listener: Listener) -> Finished:
    workload, url = request.workload, request.url
    protected = workload.provenance.input_paths + ((request.source.url,) if request.source else ())
    location = None if url is None else creation.open_location(url, protected)
    if location is None:
        require_fit(workload)
    layout, existing = _layout(request, location, must_be_free=not request.dry_run)
    lines = layout.chunk_count // layout.chunks_per_line
    if request.dry_run:
        workers = _expected_workers(request.placement, lines)
        planned = _planned(request, location, layout, existing, workers, None)
        listener.planned(planned)
        return Finished(Tally(), None, planned.plan.task_count)
    with open_executor(request.placement, lines, listener.note) as executor:
        try:
            finished = _compute(request, location, executor, listener)
        except OSError as error:
            raise RunError(str(error)) from error
        if request.keep_open and executor.dashboard:
            listener.hold_open(executor.dashboard)
        return finished


def _layout(
    request: Request, location: Location | None, must_be_free: bool = False
) -> tuple[Layout, creation.Existing]:
    workload = request.workload
    chunk = chunk_shape(workload, request.chunks)
    existing = creation.Existing([])
    if location is not None:
        try:
            if must_be_free:
                lease.require_free(location)
            existing = creation.inspect(location, workload, request.overwrite)
        except OSError as error:
            raise WorkflowError(f"{location.url} cannot be read: {error}", ("output",)) from None
    kept = existing.record and existing.record.chunk
    return creation.layout_of(workload, kept or chunk), existing


def _planned(
    request: Request,
    location: Location | None,
    layout: Layout,
    existing: creation.Existing,
    workers: list[Worker],
    dashboard: str | None,
) -> Planned:
    plan = plan_tasks(request.workload, layout, workers, request.chunks_per_task)
    lacking_memory, cost = _lacking_memory(request, workers), request.workload.cost
    if lacking_memory and cost.must_fit and not request.dry_run:
        needed, available = (
            x / 2**30 for x in (cost.working_bytes, cost.working_bytes - lacking_memory)
        )
        raise WorkflowError(
            f"the vectors of one point ({request.workload.summary}) need {needed:,.1f} GiB, "
            f"but a worker has {available:,.1f} GiB"
        )
    return Planned(
        request,
        plan,
        workers,
        dashboard,
        resuming=existing.record is not None,
        lacking_bytes=_lacking_bytes(request, location, existing),
        lacking_memory=lacking_memory,
        is_outdated=_revision(request, existing) < request.workload.provenance.revision,
    )


def _revision(request: Request, existing: creation.Existing) -> int:
    """The revision of the oldest points that the result will hold."""
    return min([record.REVISION, *(x.revision for x in (request.source, existing.record) if x)])


def _lacking_memory(request: Request, workers: list[Worker]) -> int:
    needed = request.workload.cost.working_bytes
    if needed < _SURELY_FITS_BYTES:
        return 0
    available = min(worker.memory_bytes or host_memory_bytes() for worker in workers)
    if request.placement.kind == "cpu":
        available = min(available, host_memory_bytes() // len(workers))
    return max(0, needed - available)


def _lacking_bytes(request: Request, location: Location | None, existing: creation.Existing) -> int:
    if location is None or (free := location.free_bytes()) is None:
        return 0
    lacking = request.workload.points * request.workload.bytes_per_point - free
    if lacking > 0:  # what the store holds already is kept or replaced
        lacking -= sum(sum(location.sizes(name).values()) for name in existing.arrays)
    return max(0, lacking)


def _expected_workers(placement: Placement, lines: int) -> list[Worker]:
    """Guess a dry run's workers. A running scheduler is taken to have one like this machine."""
    worker = Worker(CPU.name, CPU.device, 1, CPU.batch_bytes())
    gpus = (_USUAL_GPU,) if placement.kind == "slurm" else visible_gpus()
    if may_use_gpu(placement.backend) and not placement.reason and gpus:
        gpu = gpus[0]
        name = "cupy" if placement.backend == "auto" else placement.backend
        threads = GPU_THREADS if placement.kind == "cuda" else 1
        worker = Worker(name, gpu.name, threads, gpu.batch_bytes(), gpu.memory_bytes)
    elif placement.slurm is not None:
        from gpuflow.engine.executors import slurm

        worker = worker._replace(memory_bytes=slurm.job_memory_bytes(placement.slurm))
    return [worker] * (1 if placement.kind == "running" else local_workers(placement, lines))


def _compute(
    request: Request, location: Location | None, executor: Executor, listener: Listener
) -> Finished:
    started, workload, run_id = time.perf_counter(), request.workload, uuid.uuid4().hex
    with ExitStack() as stack:
        held = None if location is None else _hold(location, run_id, stack)
        inputs = workload.reader.paths if workload.reader else ()
        inputs += (request.source.url,) if request.source else ()
        executor.require_files(request.url, run_id, inputs)
        layout, existing = _layout(request, location)  # again: it may have changed meanwhile
        planned = _planned(
            request, location, layout, existing, executor.workers, executor.dashboard
        )
        listener.planned(planned)
        plan, resuming = planned.plan, planned.resuming
        memory = None
        if held is None:
            memory = MemoryResult(workload, layout)
        else:
            try:
                creation.prepare(held, workload, layout, existing, _revision(request, existing))
            except OSError:
                held.require_held()  # a takeover is the better explanation
                raise
        listener.prepared()
        backend = request.placement.backend
        job = Job(run_id, workload, layout, backend, request.url, resuming, request.source)
        gathered = _Gathered(memory, started, listener)
        try:
            with closing(executor.run(job, plan, gathered.moved)) as outcomes:
                gathered.take(outcomes)
        finally:
            tally = gathered.tally
            if memory is not None:
                memory.attributes = gathered.added_to(record.first_attributes(workload))
            elif held is not None and tally.done > tally.kept:
                # A full disk must not hide the failure that it caused.
                with suppress(OSError) if gathered.failures else nullcontext():
                    if lease.is_held(held, run_id):
                        record.update_attributes(held, gathered.added_to)
    if gathered.failures:
        done = tally.done
        if location is not None:
            # A task that failed may have stored some chunks, and others may never have been seen.
            with suppress(OSError):
                done = Results(location, workload.outputs, layout).status_counts().total()
        raise RunError(gathered.failures.summary(workload, layout, done))
    listener.finished(tally, gathered.seconds)
    return Finished(tally, memory, plan.task_count)


def _hold(location: Location, run_id: str, stack: ExitStack) -> lease.HeldLocation:
    def remove_if_empty() -> None:
        with suppress(OSError):
            os.rmdir(location.url)

    if location.is_local and not location.exists():
        stack.callback(remove_if_empty)
    try:
        return stack.enter_context(lease.hold(location.url, run_id))
    except OSError as error:
        raise WorkflowError(f"{location.url} cannot be written: {error}", ("output",)) from None


class _Gathered:
    """What the tasks have sent back so far."""

    def __init__(self, memory: MemoryResult | None, started: float, listener: Listener) -> None:
        self._memory, self._started, self._listener = memory, started, listener
        self._under_way: dict[int, float] = {}  # by the task's first chunk
        self.tally, self.failures = Tally(), Failures()
        self.seconds = 0.0  # to the last write

    def moved(self, task: int, points: float) -> None:
        self._under_way[task] = self._under_way.get(task, 0) + points
        self._report()

    def _report(self) -> None:
        self._listener.advanced(self.tally, sum(self._under_way.copy().values()))

    def take(self, outcomes: Iterable[Outcome]) -> None:
        for task, outcome in outcomes:
            self._under_way.pop(task.start, None)
            if not isinstance(outcome, TaskResult):
                self.failures.add(Failure(task, cause_of(outcome)), is_last=is_fatal(outcome))
                if is_fatal(outcome):
                    return
                continue
            self.seconds = time.perf_counter() - self._started
            self.tally.add(outcome.tally)
            self._report()
            for failure in outcome.failures:
                self.failures.add(failure)
            for number, arrays in outcome.chunks.items():
                assert self._memory is not None
                self._memory.write(number, arrays)

    def added_to(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return record.with_run(attributes, self.tally, self.seconds)
