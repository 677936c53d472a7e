"""Running tasks in this process, one after another."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

from gpuflow.backends.base import Backend
from gpuflow.backends.choice import open_backend
from gpuflow.backends.progress import listening
from gpuflow.engine.executors.base import Moved, Observer, Outcome, describe_worker
from gpuflow.engine.plan import Plan
from gpuflow.engine.tasks.activity import Activities, Activity
from gpuflow.engine.tasks.runner import RunContext, Runner, TaskResult


class DirectLoop:
    dashboard: str | None = None

    def __init__(self, backend: str, observer: Observer) -> None:
        self._backend, self._observer = backend, observer
        self.workers = [describe_worker(backend)]
        self._activities = Activities()

    def activities(self) -> list[Activity]:
        return self._activities.now()

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        """The loop is in the process that opened them."""

    def call(self, function: Callable[[Backend], Any]) -> Any:
        return function(open_backend(self._backend))

    def run(self, job: RunContext, plan: Plan, moved: Moved) -> Generator[Outcome, None, None]:
        runner = Runner(job)
        self._activities = runner.activities
        begun: deque[tuple[range, Callable[[], TaskResult]]] = deque()

        def heard(task: range, points: float) -> None:
            self._observer.require_wanted()
            if points:
                moved(task.start, points)

        try:
            for task in plan.tasks():
                self._observer.require_wanted()
                try:
                    with listening(partial(heard, task)):
                        begun.append((task, runner.begin(task)))
                except Exception as error:
                    yield from _finished(begun, 0)
                    yield task, error
                yield from _finished(begun, 1)
            yield from _finished(begun, 0)
        finally:
            runner.close()


def _finished(begun: deque[tuple[range, Callable[[], TaskResult]]], left: int) -> Iterator[Outcome]:
    """All but the last so many, which go on writing and syncing."""
    while len(begun) > left:
        task, finish = begun.popleft()
        try:
            outcome: TaskResult | Exception = finish()
        except Exception as error:
            outcome = error
        yield task, outcome
