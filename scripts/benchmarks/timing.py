"""Timing calls that may run on a GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

_ENOUGH_SECONDS = 1.0


def seconds(call: Callable[[], Any], wait: Callable[[], Any] = lambda: None) -> float:
    """The median of up to nine calls, after one that warms up. `wait` drains the device."""
    call()
    times: list[float] = []
    while len(times) < 9 and sum(times) < _ENOUGH_SECONDS:
        wait()
        started = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
