"""Adding up what a run's tasks send back."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gpuflow.engine.heartbeat import Heartbeat
from gpuflow.engine.pace import Pacer
from gpuflow.engine.plan import Layout
from gpuflow.engine.request import Listener
from gpuflow.engine.store import record
from gpuflow.engine.store.memory import MemoryResult
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.activity import Activity
from gpuflow.engine.tasks.failures import Failure, Failures, is_fatal
from gpuflow.engine.tasks.runner import TaskResult

_MOST_FAILURES_LOGGED = 100
_REPORT_SECONDS = 1.0


class TaskCollector:
    def __init__(
        self,
        layout: Layout,
        memory: MemoryResult | None,
        started: float,
        pacer: Pacer,
        activities: Callable[[], list[Activity]],
        listener: Listener,
        heartbeat: Heartbeat,
    ) -> None:
        self._layout, self._memory, self._started = layout, memory, started
        self._listener, self._heartbeat = listener, heartbeat
        self._pacer, self._activities, self._reporting = pacer, activities, threading.Lock()
        self._failed = 0
        self._traced: set[str] = set()  # the tracebacks that have been shown
        self._under_way: dict[int, float] = {}  # by the task's first chunk
        self.tally, self.failures = Tally(), Failures()
        self.seconds = 0.0  # to the last write

    def moved(self, task: int, points: float) -> None:
        self._under_way[task] = self._under_way.get(task, 0) + points
        self._report()

    def _report(self) -> None:
        with self._reporting:
            under_way = sum(self._under_way.copy().values())
            self._pacer.advanced(self.tally.computed + under_way, self.tally.done + under_way)
            pace = self._pacer.pace(self._activities())
            self._heartbeat.advanced(pace)
            self._listener.advanced(self.tally.done + under_way, pace)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Report now and then in this block, since a run that is held up sends nothing."""
        has_ended = threading.Event()

        def report() -> None:
            while not has_ended.wait(_REPORT_SECONDS):
                self._report()

        (reporter := threading.Thread(target=report, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            reporter.join()

    def _add(self, failure: Failure, is_last: bool = False) -> None:
        self.failures.add(failure, is_last)
        self._failed += 1
        if self._failed <= _MOST_FAILURES_LOGGED:
            self._listener.detail(f"At {self._layout.label(failure.chunks)}: {failure.cause}")
        # Messages differ from point to point, so a traceback is known by its other lines.
        if (frames := failure.traceback.rpartition("\n")[0]) not in self._traced:
            self._traced.add(frames)
            self._listener.detail(failure.traceback)

    def take(self, task: range, outcome: TaskResult | BaseException) -> bool:
        """Returns whether the run can go on."""
        self._under_way.pop(task.start, None)
        if not isinstance(outcome, TaskResult):
            self._add(Failure.of(task, outcome), is_last=is_fatal(outcome))
            return not is_fatal(outcome)
        self.seconds = time.perf_counter() - self._started
        with self._reporting:
            self.tally.add(outcome.tally)
        self._report()
        for failure in outcome.failures:
            self._add(failure)
        for number, arrays in outcome.chunks.items():
            assert self._memory is not None
            self._memory.write(number, arrays)
        return True

    def added_to(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return record.with_run(attributes, self.tally, self.seconds)
