"""What a thread is computing and since when, so that a point that takes long can be named."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np


class Activity(NamedTuple):
    first: int  # of its points
    points: int
    seconds: float
    note: str = ""  # from the solver, on how far it has got


class _Stopwatch:
    note = ""

    def start(self, first: int, points: int) -> None:
        self._started = first, points, time.monotonic()

    def read(self) -> Activity:
        first, points, since = self._started
        return Activity(first, points, time.monotonic() - since, self.note)


_own_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


class Activities:
    """Those of one run in one process. Any thread may ask."""

    def __init__(self) -> None:
        self._stopwatches: set[_Stopwatch] = set()

    @contextmanager
    def computing(self, points: np.ndarray) -> Iterator[None]:
        (stopwatch := _Stopwatch()).start(int(points.flat[0]), points.size)
        token = _own_stopwatch.set(stopwatch)
        self._stopwatches.add(stopwatch)
        try:
            yield
        finally:
            self._stopwatches.discard(stopwatch)
            _own_stopwatch.reset(token)

    def now(self) -> list[Activity]:
        return [stopwatch.read() for stopwatch in self._stopwatches.copy()]


def narrow_to(point: int) -> None:
    """A solver that takes its batch one point at a time says which one it begins."""
    if (stopwatch := _own_stopwatch.get()) is not None:
        stopwatch.start(point, 1)


def note(text: str) -> None:
    if (stopwatch := _own_stopwatch.get()) is not None:
        stopwatch.note = text
