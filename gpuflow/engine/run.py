"""One run from start to end."""

import os
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

from gpuflow.engine import preflight
from gpuflow.engine.executors.base import Executor, Outcome
from gpuflow.engine.executors.opening import open_executor
from gpuflow.engine.request import Finished, Listener, Request
from gpuflow.engine.store import creation, lease, record
from gpuflow.engine.store.chunks import Results
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.memory import MemoryResult
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.failures import Failure, Failures, cause_of, is_fatal
from gpuflow.engine.tasks.runner import Job, TaskResult
from gpuflow.errors import RunError, WorkflowError


def run(request: Request, listener: Listener) -> Finished:
    protected = [*request.workload.provenance.input_paths, *filter(None, [request.reuse])]
    location = None if request.url is None else creation.open_location(request.url, protected)
    request, lines = preflight.tried_here(request), request.workload.points
    if request.workload.trial is None:
        request, layout, existing = preflight.checked(request, location)
        lines = layout.chunk_count // layout.chunks_per_line
    if request.dry_run:
        workers = preflight.expected_workers(request.placement, lines)
        planned = preflight.planned(request, location, layout, existing, workers, None)
        listener.planned(planned)
        return Finished(Tally(), None, planned.plan.task_count)
    with open_executor(request.placement, lines, listener.note) as executor:
        if request.workload.trial is not None:
            request, *_ = preflight.checked(
                preflight.tried_on_a_worker(request, executor), location
            )
        try:
            finished = _compute(request, location, executor, listener)
        except OSError as error:
            raise RunError(str(error)) from error
        if request.keep_open and executor.dashboard:
            listener.hold_open(executor.dashboard)
        return finished


def _compute(
    request: Request, location: Location | None, executor: Executor, listener: Listener
) -> Finished:
    started, workload, run_id = time.perf_counter(), request.workload, uuid.uuid4().hex
    with ExitStack() as stack:
        held = None if location is None else _hold(location, run_id, stack)
        inputs = workload.reader.paths if workload.reader else ()
        inputs += (request.source.url,) if request.source else ()
        executor.require_files(request.url, run_id, inputs)
        layout, existing = preflight.laid_out(request, location)  # it may have changed meanwhile
        planned = preflight.planned(
            request, location, layout, existing, executor.workers, executor.dashboard
        )
        listener.planned(planned)
        plan, resuming = planned.plan, planned.resuming
        memory = None
        if held is None:
            memory = MemoryResult(workload, layout)
        else:
            try:
                creation.prepare(
                    held, workload, layout, existing, preflight.oldest_revision(request, existing)
                )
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
    if gathered.failures or tally.failed:
        done = tally.done
        if location is not None:
            # A task that failed may have stored some chunks, and others may never have been seen.
            with suppress(OSError):
                done = Results(location, workload.outputs, layout).status_counts().total()
        failure = gathered.failures.as_error(workload, layout, done, tally.failed.values())
        failure.result = memory and memory.dataset()
        raise failure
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
