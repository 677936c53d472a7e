"""How far a computation has got, for one that is too long to pass in silence."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def uncounted() -> AbstractContextManager[None]:
    """For points that are only steps on the way to others. The listener can still end the run."""
    listener = _listener.get() or (lambda points: None)
    return listening(lambda points: listener(0))


@contextmanager
def settling() -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many points this block has really done so far.

    It corrects what was estimated meanwhile, and speaks for batches too short to report themselves.
    """
    listener, told, last = _listener.get() or (lambda points: None), 0.0, time.monotonic()

    def hear(points: float) -> None:
        nonlocal told
        told += points
        listener(points)

    def settle(points: int) -> None:
        nonlocal last
        if is_due := time.monotonic() - last > _SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
        hear(points - told if is_due else 0)  # even 0 lets the listener end a cancelled run

    with listening(hear):
        yield settle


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
        listener = _listener.get()
        if listener is not None and time.monotonic() - self._last > _SECONDS_BETWEEN_REPORTS:
            # The work is an estimate, so the last tenth is approached and never reached.
            share = self._done / self._work
            share = share if share <= 0.9 else 1 - 0.1 / (1 + 10 * (share - 0.9))
            listener(self._points * (share - self._reported))
            self._reported, self._last = share, time.monotonic()
