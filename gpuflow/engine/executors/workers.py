"""Asking the workers of a Dask cluster what they are, and whether they can take part in a run."""

import time
from collections.abc import Sequence
from typing import Any

from distributed import Client, WorkerPlugin

from gpuflow.backends.cpu.cores import host_memory_bytes
from gpuflow.engine.code import CODE
from gpuflow.engine.executors.base import describe_worker
from gpuflow.engine.plan import Worker
from gpuflow.engine.store import lease
from gpuflow.engine.store.location import Location
from gpuflow.errors import WorkflowError

_LOOKS, _SECONDS_BETWEEN = 4, 1.0  # a network file system may show a new file late


def require_same_gpuflow(client: Client) -> None:
    # Nested, so that it is sent whole, to where this module may be absent.
    def mark() -> str:
        try:
            from gpuflow.engine.code import CODE
        except ImportError:
            return "no gpuflow"
        return CODE

    answers = client.run(mark, on_error="ignore")  # a worker may die meanwhile
    found = {f"the worker {address}": x for address, x in answers.items()}
    for who, theirs in (found | {"the scheduler": client.run_on_scheduler(mark)}).items():
        if theirs != CODE:
            raise WorkflowError(other_gpuflow(who, theirs, CODE), ("cluster",))


def other_gpuflow(who: str, theirs: str, ours: str) -> str:
    return f"{who} has {theirs}, but this run has {ours}; install the same there, and restart it"


def _describe(backend: str, dask_worker: Any) -> Worker:
    worker = describe_worker(backend, dask_worker.state.nthreads)
    own = dask_worker.memory_manager.memory_limit or host_memory_bytes()
    return worker._replace(memory_bytes=worker.memory_bytes or own)


def described(client: Client, backend: str) -> list[Worker]:
    """A worker that dies meanwhile is left out."""
    answers = client.run(_describe, backend, on_error="return").values()
    for answer in answers:
        if isinstance(answer, Exception) and not isinstance(answer, OSError):
            raise answer
    return [answer for answer in answers if isinstance(answer, Worker)]


def _unseen(url: str | None, run: str, inputs: Sequence[str]) -> str:
    for look in range(_LOOKS):
        time.sleep(_SECONDS_BETWEEN * bool(look))
        try:
            if url is not None and not lease.is_held(Location(url), run):
                cause = f"does not see the same {url} as this machine"
            elif absent := [path for path in inputs if not Location(path).exists()]:
                cause = f"does not see {absent[0]}"
            else:
                return ""
        except OSError as error:
            cause = f"cannot reach the run's files: {error}"
    return cause


def require_same_files(client: Client, url: str | None, run: str, inputs: Sequence[str]) -> None:
    for address, cause in client.run(_unseen, url, run, inputs, on_error="ignore").items():
        if cause:
            raise WorkflowError(
                f"the worker {address} {cause}; use a shared file system or a URL", ("cluster",)
            )


def register(client: Client, plugin: WorkerPlugin, name: str) -> None:
    """The scheduler keeps it for later workers, so one that dies meanwhile is no failure."""
    for remaining in reversed(range(_LOOKS)):
        try:
            client.register_plugin(plugin, name=name)
            return
        except OSError:
            if not remaining:
                raise
