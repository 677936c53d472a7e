"""Starting, reaching and stopping the place where tasks run."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Protocol

from gpuflow.backends.choice import open_backend
from gpuflow.backends.cores import cpu_cores
from gpuflow.engine.placement import Placement
from gpuflow.engine.plan import Worker
from gpuflow.engine.task import Job, Runner, TaskResult
from gpuflow.errors import RunError

Outcome = tuple[range, TaskResult | BaseException]


class Executor(Protocol):
    workers: list[Worker]
    dashboard: str | None

    def run(self, job: Job, tasks: Iterable[range]) -> Generator[Outcome, None, None]:
        """Each task with its result or its error, as they finish. Closing it drops the rest."""


def describe_worker(backend: str, threads: int = 1) -> Worker:
    opened = open_backend(backend)
    return Worker(opened.name, opened.device, threads, opened.batch_bytes())


class DirectLoop:
    dashboard: str | None = None

    def __init__(self, backend: str) -> None:
        self.workers = [describe_worker(backend)]

    def run(self, job: Job, tasks: Iterable[range]) -> Generator[Outcome, None, None]:
        runner = Runner(job)
        try:
            for task in tasks:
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
    with ExitStack() as stack:
        address = None
        if placement.scheduler is None:
            address = stack.enter_context(_own_cluster(placement, local_workers(placement, chunks)))
        # Imported only now, while the cluster starts.
        from gpuflow.engine.graph import DaskGraph, connect

        scheduler = placement.scheduler if address is None else address()
        client = (
            stack.enter_context(connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        assert client is not None
        yield DaskGraph(client, placement.backend, tell)


@contextmanager
def _own_cluster(placement: Placement, workers: int) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the scheduler's address."""
    with (
        tempfile.TemporaryDirectory(prefix="gpuflow-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as log,
    ):
        settings = {
            "kind": placement.kind,
            "workers": workers,
            "dashboard": placement.dashboard,
            "threads": max(1, cpu_cores() // workers),
            "scratch": scratch,
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuflow.engine.cluster_host", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # Workers must import the very gpuflow that the driver did.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the driver to handle
        ) as host:
            yield lambda: _scheduler_address(host, log)


def _scheduler_address(host: "subprocess.Popen[str]", log: IO[bytes]) -> str:
    assert host.stdout is not None
    if address := host.stdout.readline().strip():
        return address
    log.seek(0)
    text = log.read().decode(errors="replace")
    # The first exception is the cause; those after it only report that something failed.
    cause = re.search(r"^[\w.]*(Error|Exception)\w*\b.*", text, re.MULTILINE)
    raise RunError(
        f"the cluster did not start: {cause[0] if cause else text[-300:].strip()}; "
        "--cluster direct runs without one"
    )
