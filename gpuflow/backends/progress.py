"""How far a computation has got, for one that is too long to pass in silence."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpuflow.backends.base import Backend

_SECONDS_BETWEEN_REPORTS = 0.5
_MOST_CALLS_AHEAD = 32  # of the device, so that an interrupt never waits for a long queue
_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[float], None]) -> Iterator[None]:
    """In this block, and thread, the listener hears of further points or parts of points done."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(points: float) -> None:
    """The listener may raise, to end the computation."""
    if (listener := _listener.get()) is not None:
        listener(points)


class Progress:
    """Of so many points, which take about `work` in all, in any unit."""

    def __init__(self, points: int, work: float, backend: Backend) -> None:
        self._points, self._work, self._backend = points, max(work, 1e-300), backend
        self._done = self._reported = 0.0
        self._calls, self._last = 0, time.monotonic()

    def advance(self, work: float) -> None:
        self._done, self._calls = self._done + work, self._calls + 1
        if self._calls % _MOST_CALLS_AHEAD == 0:
            self._backend.to_host(self._backend.xp.zeros(1))
        if time.monotonic() - self._last > _SECONDS_BETWEEN_REPORTS:
            # The work is an estimate, so the last tenth is approached and never reached.
            share = self._done / self._work
            share = share if share <= 0.9 else 1 - 0.1 / (1 + 10 * (share - 0.9))
            report(self._points * (share - self._reported))
            self._reported, self._last = share, time.monotonic()
