"""One run from start to end."""

import os
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from gpuflow.engine import preflight
from gpuflow.engine.executors.base import Executor
from gpuflow.engine.executors.opening import open_executor, require_commands
from gpuflow.engine.gathering import TaskCollector
from gpuflow.engine.heartbeat import Heartbeat
from gpuflow.engine.pace import Pacer
from gpuflow.engine.request import Finished, Listener, Planned, Request
from gpuflow.engine.store import creation, lease, record
from gpuflow.engine.store.chunks import Results, written_chunks
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.memory import MemoryResult
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.runner import RunContext
from gpuflow.errors import ClusterLostError, RunError, WorkflowError

_CLUSTERS_LOST_IN_A_ROW = 3  # without any progress, before a detached run gives up


class Checked(NamedTuple):
    request: Request
    location: Location | None
    lines: int  # how many workers it could keep busy
    planned: Planned | None  # on workers that are guessed; None if only a worker can do the trial


def check(request: Request, with_plan: bool = False) -> Checked:
    """Refuse what can be refused without a worker. It writes nothing."""
    protected = [*request.workload.provenance.input_paths, *filter(None, [request.reuse])]
    location = None if request.url is None else creation.open_location(request.url, protected)
    if not request.dry_run:
        require_commands(request.placement)
        if location is not None:
            preflight.require_free(request, location)
    request = preflight.tried_here(request)
    if request.workload.trial is not None:
        return Checked(request, location, request.workload.points, None)
    request, layout, existing = preflight.checked(request, location)
    lines, planned = layout.chunk_count // layout.chunks_per_line, None
    if with_plan:
        workers = preflight.expected_workers(request.placement, lines)
        planned = preflight.planned(request, location, layout, existing, workers, None)
    return Checked(request, location, lines, planned)


def run(request: Request, listener: Listener) -> Finished:
    request, location, lines, planned = check(request, with_plan=request.dry_run)
    if planned is not None:
        listener.planned(planned)
        return Finished(Tally(), None, planned.plan.task_count)
    run_id = lease.new_name()
    name = request.detached.name if request.detached else name_for(run_id)
    placement = request.placement.on_slurm_with(name=name)
    # The cluster ends first, so nothing is left running once the store is seen to be free.
    with ExitStack() as holding:
        attempts = _Attempts(replace(request, placement=placement), run_id, name, listener)
        if location is not None:
            attempts.hold(location, holding)
        progress: list[int] = []  # at each loss of the cluster
        while True:
            try:
                with open_executor(placement, lines, attempts.heartbeat) as executor:
                    finished = attempts.compute(executor, *attempts.prepare(executor))
                    if request.keep_open and executor.dashboard:
                        holding.close()
                        listener.hold_open(executor.dashboard)
                    return finished
            except OSError as error:
                raise RunError(str(error)) from error
            except ClusterLostError as error:
                if request.detached is None or location is None or not placement.is_own:
                    raise
                progress.append(written_chunks(location))
                if progress.count(progress[-1]) > _CLUSTERS_LOST_IN_A_ROW:
                    raise
                listener.note(f"The cluster is started again, since {error}")


def name_for(run_id: str) -> str:
    return f"gpuflow-{run_id[:8]}"


class _Attempts:
    """A run on one cluster, or on one after another."""

    def __init__(self, request: Request, run_id: str, name: str, listener: Listener) -> None:
        self._request, self._run_id, self._listener = request, run_id, listener
        self._held: lease.HeldLocation | None = None
        self.heartbeat = Heartbeat(request, name, listener)

    def hold(self, location: Location, stack: ExitStack) -> None:
        self._held = hold(location, self._run_id, stack)
        stack.enter_context(self.heartbeat.kept_in(self._held))

    def prepare(self, executor: Executor) -> tuple[Planned, float]:
        """Also the time from which the run's seconds count."""
        if self._request.workload.trial is not None:
            tried = preflight.tried_on_a_worker(self._request, executor)
            self._request, *_ = preflight.checked(tried, self._held)
        started = time.perf_counter()
        request, held, workload = self._request, self._held, self._request.workload
        inputs = workload.reader.paths if workload.reader else ()
        inputs += (request.source.url,) if request.source else ()
        executor.require_files(request.url, self._run_id, inputs)
        layout, existing = preflight.laid_out(request, held)  # it may have changed meanwhile
        if workload.provenance.needs_spot_check:
            preflight.require_same_results(request, existing, executor)
        planned = preflight.planned(
            request, held, layout, existing, executor.workers, executor.dashboard
        )
        self._listener.planned(planned)
        if held is not None:
            try:
                creation.prepare(held, workload, layout, existing)
            except OSError:
                held.require_held()  # a takeover is the better explanation
                raise
        self._request = replace(request, overwrite=False)
        self.heartbeat.prepared(executor.dashboard)
        return planned, started

    def compute(self, executor: Executor, planned: Planned, started: float) -> Finished:
        request, held, plan = self._request, self._held, planned.plan
        workload, layout, backend = request.workload, plan.layout, request.placement.backend
        job = RunContext(
            self._run_id, workload, layout, backend, request.url, planned.resuming, request.source
        )
        memory = MemoryResult(workload, layout) if held is None else None
        pacer = Pacer(workload, sum(worker.threads for worker in executor.workers))
        collector = TaskCollector(
            layout, memory, started, pacer, executor.activities, self._listener, self.heartbeat
        )
        tally = collector.tally
        try:
            with (
                collector.reporting(),
                closing(executor.run(job, plan, collector.moved)) as outcomes,
            ):
                for task, outcome in outcomes:
                    if not collector.take(task, outcome):
                        break
        finally:
            if memory is not None:
                memory.attributes = collector.added_to(record.first_attributes(workload))
            elif held is not None and tally.done > tally.kept:
                # A full disk must not hide the failure that it caused.
                with suppress(OSError) if collector.failures else nullcontext():
                    if lease.is_held(held, self._run_id):
                        record.update_attributes(held, collector.added_to)
        if collector.failures or tally.failed:
            done = tally.done
            if held is not None:
                # A task that failed may have stored some chunks, and others were never seen.
                with suppress(OSError):
                    done = Results(held, workload.outputs, layout).status_counts().total()
            failure = collector.failures.as_error(workload, layout, done, tally.failed.values())
            failure.result = memory and memory.dataset()
            raise failure
        self._listener.finished(tally, collector.seconds)
        return Finished(tally, memory, plan.task_count)


def hold(location: Location, run_id: str, stack: ExitStack) -> lease.HeldLocation:
    def remove_if_empty() -> None:
        with suppress(OSError):
            os.rmdir(location.url)

    if location.is_local and not location.exists():
        stack.callback(remove_if_empty)
    try:
        return stack.enter_context(lease.hold(location.url, run_id))
    except OSError as error:
        raise WorkflowError(f"{location.url} cannot be written: {error}", ("output",)) from None
