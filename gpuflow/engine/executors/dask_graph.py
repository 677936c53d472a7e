"""Running tasks on a Dask cluster."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, performance_report
from distributed.client import ClosedClientError

from gpuflow.backends.base import Backend
from gpuflow.engine.executors import worker_side, workers
from gpuflow.engine.executors.base import Moved, Observer, Outcome
from gpuflow.engine.executors.dashboard import WholeSweep, end_display, link_of
from gpuflow.engine.executors.in_flight import TasksInFlight
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.executors.recovery import Attempt, Recovery
from gpuflow.engine.executors.roster import Roster
from gpuflow.engine.executors.slurm.node import are_all_here
from gpuflow.engine.executors.team import Dealer
from gpuflow.engine.executors.watchdog import Watchdog
from gpuflow.engine.plan import Plan, Worker
from gpuflow.engine.tasks.activity import Activity
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.tasks.runner import RunContext, TaskResult
from gpuflow.errors import ClusterLostError, RunError

_PLUGIN = "gpuflow "
_LOOK_SECONDS = 0.2  # between looks at the cluster, and at whether the run is cancelled
_LATE_NODE_SECONDS = 60  # after which an allocation's run starts without it
_SPARE_NODES = 2  # on which Slurm may replace jobs whose GPUs were given up


def _orphans(dask_scheduler: Any) -> list[str]:
    """The plugins of killed runs, which would hold the workers' memory."""
    ours = (name for name in dask_scheduler.worker_plugins if name.startswith(_PLUGIN))
    return [name for name in ours if name.split(" ", 2)[2] not in dask_scheduler.clients]


class DaskGraph:
    def __init__(
        self,
        client: Client,
        placement: Placement,
        observer: Observer,
        require_alive: Callable[..., None],
    ) -> None:
        self._client, self._placement, self._require_alive = client, placement, require_alive
        self._observer, self._roster = observer, Roster(client, observer)
        self.workers: list[Worker] = []
        self._activities: dict[str, tuple[float, list[Activity]]] = {}  # by worker, and when heard
        with self._reaching():
            self.dashboard = link_of(client, placement.dashboard)
            if placement.slurm is not None:
                self._roster.follow_jobs()
            if not client.nthreads():
                observer.waiting(self.dashboard)
            while not self.workers:
                self._wait_until(client.nthreads)
                if not placement.is_local:
                    workers.require_same_gpuflow(client)
                if not self._roster.most_at_once:
                    self._roster.follow_workers()
                self._wait_for_allocation()
                self.workers = workers.described(client, placement.backend)

    def close(self) -> None:
        if self._client.status == "running" and not self._placement.is_own:
            with suppress(OSError, RuntimeError, ValueError):  # the scheduler may be what failed
                self._roster.leave()

    def _look(self) -> None:
        self._observer.require_wanted()
        self._require_alive(is_unreachable=False)

    def _wait_until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            self._look()
            time.sleep(_LOOK_SECONDS)

    def _wait_for_allocation(self) -> None:
        """Its workers start together, and tasks are shared out among those that are there."""
        if self._placement.kind == "allocation":
            deadline = time.monotonic() + _LATE_NODE_SECONDS
            self._wait_until(
                lambda: (
                    are_all_here(member.name for member in self._roster.members.values())
                    or time.monotonic() > deadline
                )
            )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ClosedClientError) as error:
            raise self._lost(error) from None

    def _lost(self, error: BaseException) -> RunError:
        self._require_alive(is_unreachable=True)
        return ClusterLostError(f"the scheduler no longer answers, or cancelled the run ({error})")

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        if not self._placement.is_local:
            with self._reaching():
                workers.require_same_files(self._client, url, run, inputs)

    def activities(self) -> list[Activity]:
        oldest = time.monotonic() - 1.5 * worker_side.HERALD_SECONDS
        return [x for heard, own in self._activities.copy().values() if heard > oldest for x in own]

    def call(self, function: Callable[[Backend], Any]) -> Any:
        arguments = cloudpickle.dumps(function), self._placement.backend
        watchdog = Watchdog(self._client, self._placement)

        def submitted() -> Any:
            return self._client.submit(
                worker_side.call, *arguments, key=f"trial-{uuid.uuid4().hex}"
            )

        with self._reaching():
            try:
                future = submitted()
                while not future.done():
                    self._look()
                    future = submitted() if watchdog.is_stalled() else future
                    time.sleep(_LOOK_SECONDS)
                found, error = future.result()
            except KilledWorker:
                raise RunError("the trial ended the process of each worker that ran it") from None
            except CancelledError as cancelled:
                raise self._lost(cancelled) from None
        if error is not None:
            raise error
        return found

    def run(self, job: RunContext, plan: Plan, moved: Moved) -> Generator[Outcome, None, None]:
        client, plugin = self._client, f"{_PLUGIN}{job.run} {self._client.id}"
        window = TasksInFlight(client, job, plan, plugin, self._threads)
        watchdog = Watchdog(client, self._placement)

        def heard(event: tuple[float, Sequence[Any]]) -> None:
            if event[1][0] == plugin:
                watchdog.moved()
                moved(*event[1][1:])

        def heard_of_activities(event: tuple[float, Sequence[Any]]) -> None:
            run, worker, activities = event[1]
            if run == job.run:
                self._activities[worker] = time.monotonic(), [Activity(*x) for x in activities]

        with self._reaching(), self._reporting():
            client.subscribe_topic(worker_side.PROGRESS_TOPIC, heard)
            client.subscribe_topic(worker_side.ACTIVITY_TOPIC, heard_of_activities)
            for orphan in client.run_on_scheduler(_orphans):
                with suppress(ValueError, KeyError):  # another run has just done so
                    client.unregister_worker_plugin(orphan)
            client.register_plugin(dealer := Dealer(job.run, client.id))
            workers.register(client, worker_side.JobPlugin(job, self._placement.is_own), plugin)
            display = WholeSweep(job.workload.name, window.group, plan.task_count, client.id)
            client.register_plugin(display)
            try:
                recovery = Recovery(job.layout, job.stored, self._observer)
                yield from self._outcomes(window, recovery, watchdog)
            finally:
                with suppress(OSError, RuntimeError, KeyError):  # the scheduler may be what failed
                    if client.status == "running" and not self._placement.is_own:
                        if window.running:
                            client.cancel(list(window.running))
                        client.unregister_worker_plugin(plugin)
                        client.run_on_scheduler(end_display, window.group)
                        client.unregister_scheduler_plugin(dealer.name)

    @property
    def _threads(self) -> int:
        return sum(worker.threads for worker in self.workers)

    def _outcomes(
        self, window: TasksInFlight, recovery: Recovery, watchdog: Watchdog
    ) -> Iterator[Outcome]:
        next_look = time.monotonic()
        window.top_up()
        while window.running:
            if (now := time.monotonic()) >= next_look:
                next_look = now + _LOOK_SECONDS
                self._look()
                self._roster.close_slots(set(recovery.given_up))
            preferred = []
            if (finished := window.next_finished(_LOOK_SECONDS)) is not None:
                watchdog.moved()
                if (outcome := self._judged(*finished, recovery)) is not None:
                    yield finished[0].chunks, outcome
                # Dask can strand a task whose named workers all die, so few tasks name any.
                members = self._roster.members if recovery.faulty_slots else {}
                preferred = [x for x in members if members[x].slot not in recovery.faulty_slots]
            elif watchdog.is_stalled():
                self._observer.detail("Tasks wait while workers are idle, and are handed in again")
                recovery.again(window.withdraw())
            while (attempt := recovery.next_attempt()) is not None:
                window.retry(attempt, preferred)
            window.top_up()

    def _judged(
        self, attempt: Attempt, result: TaskResult | BaseException, recovery: Recovery
    ) -> TaskResult | BaseException | None:
        """None if the task runs again."""
        recovery.ended(attempt)
        if isinstance(result, CancelledError):
            raise self._lost(result)
        if isinstance(result, DeviceLostError):
            spare = _SPARE_NODES if self._placement.kind == "slurm" else 0
            failure = recovery.after_fault(attempt, result, self._roster.most_at_once + spare)
        elif isinstance(result, KilledWorker):
            failure = recovery.after_deaths(attempt, result, self._threads)
        else:
            if isinstance(result, TaskResult):
                recovery.succeeded_on(result.slot)
            return result
        return failure and TaskResult(failures=[failure])

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A run that fails or is interrupted gets its report too."""
        path, client = self._placement.report, self._client
        if path is None:
            yield
            return
        with tempfile.TemporaryDirectory() as folder:
            report = performance_report(f"{folder}/report.html", mode="inline")
            with client.as_current():
                report.__enter__()
            try:
                yield
            finally:
                if client.status == "running":
                    with client.as_current():
                        report.__exit__(None, None, None)
                    try:
                        shutil.copyfile(f"{folder}/report.html", path)
                    except OSError as error:
                        raise RunError(f"the report cannot be written: {error}") from None
