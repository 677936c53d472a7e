"""The tasks that the scheduler knows: only so many, so that memory does not grow with the sweep."""

import queue
from functools import partial
from itertools import islice

from distributed import Client, Future, as_completed

from gpuflow.engine.executors.recovery import Attempt
from gpuflow.engine.executors.worker_side import run_task
from gpuflow.engine.plan import Plan
from gpuflow.engine.tasks.runner import Job, TaskResult

_LEAST_WINDOW = 1024
_WINDOW_PER_THREAD = 8


class Window:
    def __init__(self, client: Client, job: Job, plan: Plan, plugin: str, threads: int) -> None:
        self._client, self._layout, self._plugin = client, job.layout, plugin
        self._waiting = plan.tasks()
        self._size = max(_LEAST_WINDOW, _WINDOW_PER_THREAD * threads)
        self._finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)
        self.group = f"{job.workload.name}-{job.run}"
        self.running: dict[Future[TaskResult], Attempt] = {}

    def top_up(self) -> None:
        step = self._size // 4
        while len(self.running) + step <= self._size and (
            batch := list(islice(self._waiting, step))
        ):
            keys = [(self.group, self._layout.label(task), task.start) for task in batch]
            futures = self._client.map(run_task, batch, key=keys, plugin=self._plugin)
            self.running.update(zip(futures, map(Attempt, batch), strict=True))
            self._finished.update(futures)

    def retry(self, attempt: Attempt, preferred: list[str]) -> None:
        """Before the other tasks, and on one of these workers while there is any."""
        chunks = attempt.chunks
        future = self._client.submit(
            partial(run_task, chunks, self._plugin, attempt.caution),
            key=(f"retry-{self.group}", self._layout.label(chunks), attempt.number),
            priority=1,
            workers=preferred or None,
            allow_other_workers=bool(preferred),
        )
        self.running[future] = attempt
        self._finished.add(future)

    def next_finished(self, seconds: float) -> tuple[Attempt, TaskResult | BaseException] | None:
        """None if no task ends within that time."""
        try:
            future, result = self._finished.queue.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(result, tuple):  # a failure comes as (type, exception, traceback)
            result = result[1].with_traceback(result[2])
        return self.running.pop(future), result
