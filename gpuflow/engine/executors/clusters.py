"""Starting, reaching and stopping the place where tasks run."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple, Protocol

from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.plan import Plan, Worker
from gpuflow.engine.tasks.runner import Job, Runner, TaskResult
from gpuflow.errors import RunError, WorkflowError

Outcome = tuple[range, TaskResult | BaseException]


class Executor(Protocol):
    workers: list[Worker]
    dashboard: str | None

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        """Refuse workers that do not see this run's lock in its store, or its inputs."""

    def run(self, job: Job, plan: Plan) -> Generator[Outcome, None, None]:
        """Each task with its result or its error, as they finish. Closing it drops the rest."""


def describe_worker(backend: str, threads: int = 1) -> Worker:
    import zarr  # noqa: F401 (so that it counts as the worker's start, not as the run)

    opened = open_backend(backend)
    return Worker(opened.name, opened.device, threads, opened.batch_bytes(), opened.memory_bytes)


class DirectLoop:
    dashboard: str | None = None

    def __init__(self, backend: str) -> None:
        self.workers = [describe_worker(backend)]

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        """The loop is in the process that opened them."""

    def run(self, job: Job, plan: Plan) -> Generator[Outcome, None, None]:
        runner = Runner(job)
        try:
            for task in plan.tasks():
                try:
                    outcome: TaskResult | Exception = runner.run(task)
                except Exception as error:
                    outcome = error
                yield task, outcome
        finally:
            runner.close()


def local_workers(placement: Placement, chunks: int) -> int:
    """No more than there are chunks to share out."""
    if placement.kind == "direct":
        return 1
    return placement.workers or min(cpu_cores(), chunks)


@contextmanager
def open_executor(
    placement: Placement, chunks: int, tell: Callable[[str], None]
) -> Iterator[Executor]:
    if placement.kind == "direct":
        yield DirectLoop(placement.backend)
        return
    if placement.kind == "slurm" and shutil.which("sbatch") is None:
        raise WorkflowError(
            "sbatch is not on the PATH; run this where jobs are submitted", ("cluster",)
        )
    with ExitStack() as stack:
        host = None
        if placement.scheduler is None:
            host = stack.enter_context(own_cluster(placement, local_workers(placement, chunks)))
        # Imported only now, while the cluster starts.
        import zarr  # noqa: F401

        from gpuflow.engine.executors.dask_graph import DaskGraph, connect

        scheduler = placement.scheduler if host is None else host.address()
        client = (
            stack.enter_context(connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        assert client is not None
        yield DaskGraph(client, placement, tell, host.require_alive if host else lambda: None)


class _Host(NamedTuple):
    process: "subprocess.Popen[str]"
    log: IO[bytes]

    def _answer(self) -> str:
        assert self.process.stdout is not None
        return self.process.stdout.readline().strip()

    def address(self) -> str:
        """Waits for it."""
        if re.fullmatch(r"[a-z]+://\S+", answer := self._answer()):
            return answer
        raise RunError(
            f"the cluster did not start: {answer or self._cause()}; "
            "--cluster direct runs without one"
        )

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise RunError(f"the cluster has stopped: {self._answer() or self._cause()}")

    def _cause(self) -> str:
        self.log.seek(0)
        text = self.log.read().decode(errors="replace")
        # The first exception is the cause; those after it only report that something failed.
        cause = re.search(r"^[\w.]*(Error|Exception)\w*\b.*", text, re.MULTILINE)
        return cause[0] if cause else text[-300:].strip() or "its process was killed"


@contextmanager
def own_cluster(placement: Placement, workers: int) -> Iterator[_Host]:
    with (
        tempfile.TemporaryDirectory(prefix="gpuflow-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as log,
    ):
        settings = {
            "kind": placement.kind,
            "workers": workers,
            "dashboard": placement.dashboard,
            "threads": max(1, cpu_cores() // workers),
            "devices": placement.devices,
            "slurm": placement.slurm,
            "scratch": scratch,
        }
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "gpuflow.engine.executors.cluster_host",
                json.dumps(settings),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # Workers must import the very gpuflow that the driver did.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the driver to handle
        ) as host:
            yield _Host(host, log)
