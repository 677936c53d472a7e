"""Running tasks on a Dask cluster."""

import asyncio
import pickle
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from distributed import Client, Future, Security, WorkerPlugin, as_completed, get_worker, rpc

from gpuflow.engine.clusters import Outcome, describe_worker
from gpuflow.engine.plan import Worker
from gpuflow.engine.task import Job, Runner, TaskResult
from gpuflow.errors import WorkflowError

_CONNECT_SECONDS = 10
# Only so many tasks are known to the scheduler at once, so memory does not grow with the sweep.
_LEAST_WINDOW = 1024
_WINDOW_PER_THREAD = 8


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
            f"no Dask scheduler answers at {address} ({reason}); start one with: dask scheduler",
            ("cluster",),
        ) from None


class _JobPlugin(WorkerPlugin):
    """Brings the job to each worker once, also to one that joins or restarts later."""

    def __init__(self, job: Job) -> None:
        # As bytes, so that the scheduler need not rebuild the operators.
        self._pickled = pickle.dumps(job)

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._runner: Runner | None = None

    def runner(self) -> Runner:
        with self._lock:
            self._runner = self._runner or Runner(pickle.loads(self._pickled))
            return self._runner

    def teardown(self, worker: Any) -> None:
        if self._runner is not None:
            self._runner.close()


def _run_task(chunks: range, plugin: str) -> TaskResult:
    holder = get_worker().plugins[plugin]
    assert isinstance(holder, _JobPlugin)
    return holder.runner().run(chunks)


def _describe(backend: str, dask_worker: Any) -> Worker:
    return describe_worker(backend, dask_worker.state.nthreads)


class DaskGraph:
    def __init__(self, client: Client, backend: str, tell: Callable[[str], None]) -> None:
        self._client = client
        self.dashboard: str | None = client.dashboard_link or None
        if not client.nthreads():
            tell("Waiting for a worker to join the scheduler")
            client.wait_for_workers(1)
        self.workers: list[Worker] = list(client.run(_describe, backend).values())

    def run(self, job: Job, tasks: Iterable[range]) -> Generator[Outcome, None, None]:
        client, waiting, plugin = self._client, iter(tasks), f"gpuflow-{job.run}"
        window = max(_LEAST_WINDOW, _WINDOW_PER_THREAD * sum(w.threads for w in self.workers))
        running: dict[Future[TaskResult], range] = {}
        finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)

        def submit(count: int) -> None:
            if batch := list(islice(waiting, count)):
                name = f"{job.workload.name}-{job.run}"
                keys = [(name, job.layout.label(task), task.start) for task in batch]
                futures = client.map(_run_task, batch, key=keys, plugin=plugin)
                running.update(zip(futures, batch, strict=True))
                finished.update(futures)

        client.register_plugin(_JobPlugin(job), name=plugin)
        try:
            submit(window)
            for future, result in finished:
                # A failure comes as (type, exception, traceback).
                yield running.pop(future), result[1] if isinstance(result, tuple) else result
                if len(running) <= window * 3 // 4:
                    submit(window - len(running))
        finally:
            with suppress(OSError, RuntimeError):  # the scheduler may be what failed
                if client.status == "running":
                    if running:
                        client.cancel(list(running))
                    client.unregister_worker_plugin(plugin)
