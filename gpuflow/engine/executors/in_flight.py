"""The tasks that the scheduler knows: only so many, so that memory does not grow with the sweep."""

import queue
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice

from distributed import Client, Future

from gpuflow.engine.executors.recovery import Attempt
from gpuflow.engine.executors.worker_side import run_task
from gpuflow.engine.plan import Plan
from gpuflow.engine.tasks.runner import RunContext, TaskResult

_LEAST_WINDOW = 1024
_WINDOW_PER_THREAD = 8
_Finished = tuple["Future[TaskResult]", TaskResult | BaseException]


class TasksInFlight:
    def __init__(
        self, client: Client, job: RunContext, plan: Plan, plugin: str, threads: int
    ) -> None:
        self._client, self._layout, self._plugin = client, job.layout, plugin
        self._waiting = plan.tasks()
        self._size = max(_LEAST_WINDOW, _WINDOW_PER_THREAD * threads)
        self._finished: queue.SimpleQueue[_Finished] = queue.SimpleQueue()
        self.group = f"{job.workload.name}-{job.run}"
        self.running: dict[Future[TaskResult], Attempt] = {}

    def top_up(self) -> None:
        step = self._size // 4
        while len(self.running) + step <= self._size and (
            batch := list(islice(self._waiting, step))
        ):
            keys = [(self.group, self._layout.label(task), task.start) for task in batch]
            futures = self._client.map(run_task, batch, key=keys, plugin=self._plugin)
            for future, task in zip(futures, batch, strict=True):
                self._follow(future, Attempt(task))

    def retry(self, attempt: Attempt, preferred: list[str]) -> None:
        """Before the other tasks, and rather on one of these workers, if any are named."""
        chunks = attempt.chunks
        future = self._client.submit(
            partial(run_task, chunks, self._plugin, attempt.search),
            key=(f"retry-{self.group}", self._layout.label(chunks), attempt.number),
            priority=1,
            workers=preferred or None,
            allow_other_workers=bool(preferred),
        )
        self._follow(future, attempt)

    def withdraw(self) -> list[Attempt]:
        """Take back all that the scheduler has."""
        withdrawn, self.running = self.running, {}
        self._client.cancel(list(withdrawn))
        return list(withdrawn.values())

    def _follow(self, future: "Future[TaskResult]", attempt: Attempt) -> None:
        self.running[future] = attempt
        assert self._client.loop is not None
        self._client.loop.add_callback(self._await, future)

    async def _await(self, future: "Future[TaskResult]") -> None:
        """Dask's `as_completed` forgets a task whose result is lost and that then fails."""
        try:
            self._finished.put((future, await future))
        except Exception as error:
            is_the_tasks_own = future.status == "error"
            self._finished.put((future, error if is_the_tasks_own else CancelledError(str(error))))

    def next_finished(self, seconds: float) -> tuple[Attempt, TaskResult | BaseException] | None:
        """None if no task ends within that time."""
        try:
            future, result = self._finished.get(timeout=seconds)
        except queue.Empty:
            return None
        return (self.running.pop(future), result) if future in self.running else None
