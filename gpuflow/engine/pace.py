"""How fast a run goes, and what holds it up if it does not."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from gpuflow.engine.tasks.activity import Activity
from gpuflow.engine.workload import Workload
from gpuflow.text import duration

_LEAST_SILENCE_SECONDS, _LEAST_SLOW_SECONDS = 5.0, 10.0
_LEAST_TIMED_SECONDS = 2.0
_SLOW = 10  # times what as many points usually take


class Pace(NamedTuple):
    rate: float | None  # points a second; None while that says nothing of the time that is left
    holdup: str | None


class Pacer:
    def __init__(self, workload: Workload, threads: int) -> None:
        self._workload, self._threads = workload, threads
        self._started = self._last_advance = time.monotonic()
        self._computed = self._done = self._longest_silence = 0.0
        # A thread's first piece of work includes compiling and planning, so the rate is counted
        # from when there have been as many pieces as threads.
        self._pieces, self._warm_since, self._computed_cold = 0, self._started, 0.0

    def advanced(self, computed: float, done: float) -> None:
        """So many points in all. Those that are done include the kept and the reused."""
        if done != self._done:
            now = time.monotonic()
            self._longest_silence = max(self._longest_silence, now - self._last_advance)
            self._pieces += computed > self._computed
            self._computed, self._done, self._last_advance = computed, done, now
            if self._pieces <= self._threads:
                self._warm_since, self._computed_cold = now, computed

    def pace(self, activities: Iterable[Activity]) -> Pace:
        now, activities = time.monotonic(), list(activities)
        if noted := [x for x in activities if x.note]:
            return Pace(self._rate(now), max(noted, key=lambda x: x.seconds).note)
        if slow := [x for x in activities if x.seconds > self._slow_seconds(x.points)]:
            first, points, seconds, _ = max(slow, key=lambda x: x.seconds)
            where = self._workload.describe(first) or "the only point"
            what = f"the batch of {points:,} points from {where}" if points > 1 else where
            return Pace(None, f"{what} has been running for {duration(seconds)}")
        if not self._computed:
            return Pace(None, None)
        silence = now - self._last_advance
        if silence > max(_LEAST_SILENCE_SECONDS, 2 * self._longest_silence):
            return Pace(None, f"nothing has finished for {duration(silence)}")
        return Pace(self._rate(now), None)

    def _rate(self, now: float) -> float | None:
        if self._workload.size_axes:  # then the points so far say nothing of the rest
            return None
        seconds, computed = now - self._warm_since, self._computed - self._computed_cold
        if self._pieces < 2 * self._threads or seconds < _LEAST_TIMED_SECONDS or computed <= 0:
            return None
        return computed / seconds

    def _slow_seconds(self, points: int) -> float:
        if not self._computed:
            return _LEAST_SLOW_SECONDS
        each = self._threads * (self._last_advance - self._started) / self._computed
        return max(_LEAST_SLOW_SECONDS, _SLOW * points * each)
