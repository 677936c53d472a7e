"""Running tasks on a Dask cluster."""

import asyncio
import pickle
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import cloudpickle
from distributed import (
    Client,
    Future,
    KilledWorker,
    Security,
    WorkerPlugin,
    as_completed,
    get_worker,
    performance_report,
    rpc,
)
from distributed.client import ClosedClientError

from gpuflow.backends.base import Backend
from gpuflow.backends.choice import open_backend
from gpuflow.backends.progress import listening
from gpuflow.engine.code import CODE
from gpuflow.engine.executors import workers
from gpuflow.engine.executors.base import Moved, Outcome
from gpuflow.engine.executors.dashboard import WholeSweep, end_display
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.plan import Plan, Worker
from gpuflow.engine.tasks.runner import Job, Runner, TaskResult
from gpuflow.errors import RunError, WorkflowError

_CONNECT_SECONDS = 10
# Only so many tasks are known to the scheduler at once, so memory does not grow with the sweep.
_LEAST_WINDOW = 1024
_WINDOW_PER_THREAD = 8
_PLUGIN, _TOPIC = "gpuflow ", "gpuflow progress"


async def _greet(address: str) -> None:
    arguments = Security().get_connection_args("client")
    async with (
        asyncio.timeout(_CONNECT_SECONDS),
        rpc(address, connection_args=arguments) as scheduler,
    ):
        await scheduler.identity()


def connect(address: str) -> Client:
    try:
        # A client waits for ever on a port that is open but silent. The thread is for callers whose
        # own event loop is running, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _greet(address)).result()
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        reason = str(error) or "timed out"
        raise WorkflowError(
            f"no Dask scheduler answers at {address} ({reason}); start one with: dask scheduler; "
            "a tls:// address needs Dask's TLS settings",
            ("cluster",),
        ) from None


class _JobPlugin(WorkerPlugin):
    """Brings the job to each worker once, also to one that joins or restarts later."""

    def __init__(self, job: Job) -> None:
        # As bytes, so that the scheduler need not rebuild the operators.
        self._pickled, self._code = cloudpickle.dumps(job), CODE

    def setup(self, worker: Any) -> None:
        self._lock, self._address = threading.Lock(), worker.address
        self._runner: Runner | None = None

    def runner(self) -> Runner:
        if self._code != CODE:
            raise RunError(workers.other_gpuflow(f"the worker {self._address}", CODE, self._code))
        with self._lock:
            self._runner = self._runner or Runner(pickle.loads(self._pickled))
            return self._runner

    def teardown(self, worker: Any) -> None:
        if self._runner is not None:
            self._runner.close()


def _run_task(chunks: range, plugin: str) -> TaskResult:
    worker = get_worker()
    holder = worker.plugins[plugin]
    assert isinstance(holder, _JobPlugin)

    def report(points: float) -> None:
        if plugin not in worker.plugins:  # Dask cannot stop a task that it has begun
            raise RunError("the run was cancelled")
        worker.log_event(_TOPIC, [plugin, chunks.start, float(points)])

    with listening(report):
        return holder.runner().run(chunks)


def _call(pickled: bytes, backend: str) -> tuple[Any, Exception | None]:
    """A refusal is returned, since Dask would log it and cut a long message short."""
    try:
        return pickle.loads(pickled)(open_backend(backend)), None
    except (WorkflowError, RunError) as error:
        return None, error


def _orphans(dask_scheduler: Any) -> list[str]:
    """The plugins of killed runs, which would hold the workers' memory."""
    ours = (name for name in dask_scheduler.worker_plugins if name.startswith(_PLUGIN))
    return [name for name in ours if name.split(" ", 2)[2] not in dask_scheduler.clients]


class DaskGraph:
    def __init__(
        self,
        client: Client,
        placement: Placement,
        tell: Callable[[str], None],
        require_alive: Callable[[], None],
    ) -> None:
        self._client, self._placement, self._require_alive = client, placement, require_alive
        self.dashboard: str | None = client.dashboard_link or None
        self.workers: list[Worker] = []
        with self._reaching():
            if not client.nthreads():
                tell(f"Waiting for a worker to join; the dashboard is at {self.dashboard}")
            while not self.workers:
                while not client.nthreads():
                    require_alive()
                    time.sleep(0.2)
                if not placement.is_local:
                    workers.require_same_gpuflow(client)
                self.workers = workers.described(client, placement.backend)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ClosedClientError) as error:
            raise self._lost(error) from None

    def _lost(self, error: BaseException) -> RunError:
        self._require_alive()
        return RunError(f"the scheduler no longer answers, or cancelled the run ({error})")

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        if not self._placement.is_local:
            with self._reaching():
                workers.require_same_files(self._client, url, run, inputs)

    def call(self, function: Callable[[Backend], Any]) -> Any:
        arguments = cloudpickle.dumps(function), self._placement.backend
        with self._reaching():
            try:
                key = f"trial-{uuid.uuid4().hex}"
                found, error = self._client.submit(_call, *arguments, key=key).result()
            except KilledWorker:
                raise RunError("the trial ended the process of each worker that ran it") from None
            except CancelledError as cancelled:
                raise self._lost(cancelled) from None
        if error is not None:
            raise error
        return found

    def run(self, job: Job, plan: Plan, moved: Moved) -> Generator[Outcome, None, None]:
        client, waiting = self._client, plan.tasks()
        plugin = f"{_PLUGIN}{job.run} {client.id}"
        window = max(_LEAST_WINDOW, _WINDOW_PER_THREAD * sum(w.threads for w in self.workers))
        name = f"{job.workload.name}-{job.run}"
        running: dict[Future[TaskResult], range] = {}
        finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)

        def top_up() -> None:
            step = window // 4
            while len(running) + step <= window and (batch := list(islice(waiting, step))):
                keys = [(name, job.layout.label(task), task.start) for task in batch]
                futures = client.map(_run_task, batch, key=keys, plugin=plugin)
                running.update(zip(futures, batch, strict=True))
                finished.update(futures)

        def heard(event: tuple[float, Sequence[Any]]) -> None:
            if event[1][0] == plugin:
                moved(*event[1][1:])

        with self._reaching(), self._reporting():
            client.subscribe_topic(_TOPIC, heard)
            for orphan in client.run_on_scheduler(_orphans):
                with suppress(ValueError, KeyError):  # another run has just done so
                    client.unregister_worker_plugin(orphan)
            client.register_plugin(_JobPlugin(job), name=plugin)
            client.register_plugin(WholeSweep(job.workload.name, name, plan.task_count, client.id))
            try:
                top_up()
                for future, result in finished:
                    if isinstance(result, CancelledError):
                        raise self._lost(result)
                    # A failure comes as (type, exception, traceback).
                    yield running.pop(future), result[1] if isinstance(result, tuple) else result
                    del future  # so that the scheduler forgets it
                    top_up()
            finally:
                with suppress(OSError, RuntimeError, KeyError):  # the scheduler may be what failed
                    if client.status == "running" and not self._placement.is_own:
                        if running:
                            client.cancel(list(running))
                        client.unregister_worker_plugin(plugin)
                        client.run_on_scheduler(end_display, name)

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
