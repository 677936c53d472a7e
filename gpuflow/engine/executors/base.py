"""What a run asks of the place where its tasks run."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from gpuflow.backends.base import Backend
from gpuflow.backends.choice import open_backend
from gpuflow.engine.plan import Plan, Worker
from gpuflow.engine.tasks.activity import Activity
from gpuflow.engine.tasks.runner import RunContext, TaskResult

# A task that raises ends the run only if the error `is_fatal`.
Outcome = tuple[range, TaskResult | BaseException]
# Hears, on any thread, that the task that starts at a chunk has done so many more points, or parts.
Moved = Callable[[int, float], None]


class Observer(Protocol):
    """What an executor tells the run, and asks it, on any thread."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def detail(self, text: str) -> None:
        """For the log."""

    def waiting(self, dashboard: str | None) -> None:
        """The scheduler is up, and has no worker yet."""

    def held_up(self, cause: str | None) -> None:
        """Why no worker comes, or None once that is over."""

    def require_wanted(self) -> None:
        """Raises if the run has been cancelled."""


class Executor(Protocol):
    workers: list[Worker]
    dashboard: str | None

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        """Refuse workers that do not see this run's lock in its store, or its inputs."""

    def activities(self) -> list[Activity]:
        """On any thread: what the workers are computing. Short batches may be left out."""

    def call(self, function: Callable[[Backend], Any]) -> Any:
        """Call it once, with the back end of a worker."""

    def run(self, job: RunContext, plan: Plan, moved: Moved) -> Generator[Outcome, None, None]:
        """Each task with its result or its error, as they finish. Closing it drops the rest."""


def describe_worker(backend: str, threads: int = 1) -> Worker:
    opened = open_backend(backend)
    return Worker(opened.name, opened.device, threads, opened.batch_bytes(), opened.memory_bytes)
