"""What runs on a Dask worker: a run's tasks, and the worker's replacement if its GPU fails."""

import asyncio
import os
import pickle
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cloudpickle
from distributed import WorkerPlugin, get_worker
from tornado.ioloop import PeriodicCallback

from gpuflow.backends.choice import may_use_gpu, open_backend
from gpuflow.backends.progress import listening
from gpuflow.backends.teamwork import working_in
from gpuflow.engine.code import CODE
from gpuflow.engine.executors import workers
from gpuflow.engine.executors.slurm.node import GPU_VARIABLE
from gpuflow.engine.executors.team import Teammate, answer_teammates
from gpuflow.engine.executors.tuning import tune_running_worker
from gpuflow.engine.tally import Share
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.tasks.fault_search import FaultSearch
from gpuflow.engine.tasks.runner import RunContext, Runner, TaskResult
from gpuflow.errors import RunError, WorkflowError

PROGRESS_TOPIC, ACTIVITY_TOPIC = "gpuflow progress", "gpuflow activity"
HERALD_SECONDS = 2.0  # between a worker's reports of what it has been computing for long


class JobPlugin(WorkerPlugin):
    """Brings the job to each worker once, also to one that joins or restarts later."""

    def __init__(self, job: RunContext, is_tuned: bool) -> None:
        # As bytes, so that the scheduler need not rebuild the operators.
        self._pickled, self._code = cloudpickle.dumps(job), CODE
        self._is_tuned, self.backend = is_tuned, job.backend
        self.run = job.run

    def setup(self, worker: Any) -> None:
        self._lock, self._address = threading.Lock(), worker.address
        self._threads = worker.state.nthreads
        self._runner: Runner | None = None
        self._limit: Any = None
        self._herald = PeriodicCallback(
            partial(self._tell_activities, worker), 1000 * HERALD_SECONDS
        )
        self._herald.start()
        self.teammate = Teammate(worker, self.run, partial(_require_wanted, worker, self.run))
        answer_teammates(worker, partial(_teammate, worker))

    def _tell_activities(self, worker: Any) -> None:
        found = [] if self._runner is None else self._runner.activities.now()
        if long := [list(x) for x in found if x.seconds > HERALD_SECONDS]:
            worker.log_event(ACTIVITY_TOPIC, [self.run, worker.address, long])

    def runner(self) -> Runner:
        if self._code != CODE:
            raise RunError(workers.other_gpuflow(f"the worker {self._address}", CODE, self._code))
        with self._lock:
            if self._runner is None:
                if not self._is_tuned:
                    self._limit, self._is_tuned = tune_running_worker(self._threads), True
                _require_backend(self.backend)
                self._runner = Runner(pickle.loads(self._pickled))
            return self._runner

    def teardown(self, worker: Any) -> None:
        self._herald.stop()
        if self._limit is not None:
            self._limit.restore_original_limits()
        if self._runner is not None:
            self._runner.close()


def _teammate(worker: Any, run: str) -> Teammate | None:
    plugins = worker.plugins.copy().values()
    return next((x.teammate for x in plugins if isinstance(x, JobPlugin) and x.run == run), None)


def _require_wanted(worker: Any, run: str) -> None:
    """Dask cannot stop a task that it has begun."""
    if _teammate(worker, run) is None:
        raise RunError("the run was cancelled")


def _require_backend(name: str) -> None:
    """The first workers could open it, so where that fails now, the GPU is to blame."""
    try:
        open_backend(name)
    except WorkflowError as error:
        raise DeviceLostError.caused_by(error) from None


def run_task(chunks: range, plugin: str, search: FaultSearch | None = None) -> TaskResult:
    worker, started = get_worker(), time.time()
    holder = worker.plugins[plugin]
    assert isinstance(holder, JobPlugin)

    def report(points: float) -> None:
        _require_wanted(worker, holder.run)
        if points:
            worker.log_event(PROGRESS_TOPIC, [plugin, chunks.start, float(points)])

    with _replaced_if_lost(worker), listening(report), working_in(holder.teammate):
        result = holder.runner().begin(chunks, search)()
    result.slot = _slot(worker)
    if result.tally.computed and may_use_gpu((backend := open_backend(holder.backend)).name):
        share = Share(result.tally.computed, started, time.time())
        result.tally.shares = {f"{_gpu_name()} ({backend.device})": share}
    return result


def call(pickled: bytes, backend: str) -> tuple[Any, Exception | None]:
    """A refusal is returned, since Dask would log it and cut a long message short."""
    try:
        with _replaced_if_lost(get_worker()):
            return pickle.loads(pickled)(open_backend(backend)), None
    except DeviceLostError:
        raise  # a result would have to be fetched from a worker that is gone by then
    except (WorkflowError, RunError) as error:
        return None, error


def _slot(worker: Any) -> str:
    """A nanny keeps its address when it replaces its worker."""
    return str(worker.nanny or worker.address)


def _gpu_name() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or "0"
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return f"GPU {os.environ.get(GPU_VARIABLE) or visible.split(',')[0]} on {host}"


_closing: dict[str, threading.Event] = {}  # by address, the workers here whose GPU is lost


@contextmanager
def _replaced_if_lost(worker: Any) -> Iterator[None]:
    """The task at fault reports it, and the worker closes, so that its nanny starts another.

    Its other tasks wait for that, and Dask then gives them to other workers. If they failed, the
    scheduler would send more at once, and one worker would drain the queue.
    """
    if worker.address in _closing:
        _closing[worker.address].wait()
    try:
        yield
    except DeviceLostError as error:
        closed = _closing.setdefault(worker.address, threading.Event())
        if error.is_bystander:
            closed.wait()
        else:
            error.gpu, error.slot = _gpu_name(), _slot(worker)
            worker.loop.add_callback(_close, worker, worker.get_current_task(), closed)
        raise


async def _close(worker: Any, key: Any, closed: threading.Event) -> None:
    while any(task.key == key for task in worker.state.executing):  # until its error is sent
        await asyncio.sleep(0.01)
    await worker.close(nanny=False, executor_wait=False, reason="its GPU has failed")
    closed.set()
