"""Timing the arms of a comparison, and keeping what was found."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from gpuflow.backends.choice import NAMES, missing_for
from gpuflow.backends.cpu.cores import blas_threads

Figures = Callable[[float], Mapping[str, float]]  # what else to show, from the median seconds
_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 25, 0.25
_LONG_SECONDS = 1.5  # a call that takes longer is timed twice
# An arm that would take longer than the first is timed on a part that takes about the second.
_WHOLE_SECONDS, _PART_SECONDS = 0.5, 0.05


@dataclass(frozen=True)
class Row:
    arm: str
    threads: int  # on the CPU, over all its processes
    runs: int
    seconds: float | None  # the median, for the whole case; None if the result was wrong
    fastest: float | None
    slowest: float | None
    error: float | None  # None if it is not finite
    figures: dict[str, float]
    remark: str


class Case(NamedTuple):
    """One comparison that a benchmark offers."""

    title: str
    measure: Callable[[], object]  # adds its rows to the table
    needs: tuple[str, ...] = ()  # the back ends and packages without which it is left out


@dataclass
class Comparison:
    """What a case has found."""

    title: str
    rows: list[Row] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Arm:
    name: str
    error: Callable[[Any], float]  # of a result, against a reference
    allowed: float
    threads: int = 1
    wait: Callable[[], Any] = lambda: None  # for a device
    figures: Figures | Mapping[str, float] = field(default_factory=dict)
    remark: str = ""


class Table:
    def __init__(
        self, quick: bool, only: Sequence[str], show: Callable[[Comparison], None]
    ) -> None:
        self.quick, self._only, self._show = quick, only, show
        self.cases: list[Comparison] = []
        self.left_out: dict[str, str] = {}
        blas_threads()  # loads the libraries whose threads are to be set

    def wants(self, title: str) -> bool:
        return not self._only or any(part.lower() in title.lower() for part in self._only)

    def run(self, cases: Iterable[Case]) -> None:
        """Measure those that are wanted and can run here. Each is shown, even if cut short."""
        for title, measure, needs in cases:
            if self.wants(title) and self.has(*needs):
                self.cases.append(Comparison(title))
                try:
                    measure()
                finally:
                    self._show(self.cases[-1])

    def has(self, *needs: str) -> bool:
        """Whether these back ends and packages are here. Those that are not are noted."""
        for need in needs:
            reason = missing_for(need) if need in NAMES else None
            if need not in NAMES and find_spec(need) is None:
                reason = "it is not installed"
            if reason:
                self.left_out[need] = reason
                return False
        return True

    def cluster_kind(self) -> str:
        return "cuda" if self.has("cupy", "dask_cuda") else "cpu"

    def conclude(self, finding: str) -> None:
        self.cases[-1].findings.append(finding)

    def add(self, arm: Arm, samples: Sequence[float], result: Any, remark: str = "") -> Row:
        """A time counts only if its result is right."""
        error, remarks = float(arm.error(result)), [arm.remark, remark]
        times: tuple[Any, ...] = (None,) * 3
        if is_right := error <= arm.allowed:
            times = statistics.median(samples), min(samples), max(samples)
        else:
            remarks.append(f"its error is over {arm.allowed:.0e}")
        figures = arm.figures if is_right else {}
        figures = figures(times[0]) if callable(figures) else figures
        row = Row(
            arm.name,
            arm.threads,
            len(samples),
            times[0],
            times[1],
            times[2],
            error if math.isfinite(error) else None,
            {name: float(x) for name, x in figures.items()},
            "; ".join(filter(None, remarks)),
        )
        self.cases[-1].rows.append(row)
        return row

    def time(self, arm: Arm, call: Callable[[], Any], together: int = 1) -> Row:
        """`together` calls are made for each wait, as in a program that keeps its device busy."""
        timed = partial(_timed, call, arm.wait, together)
        with threadpool_limits(arm.threads):
            call()
            samples, result = _repeated(timed, timed(), together)
        return self.add(arm, samples, result)

    def time_stack(self, arm: Arm, call: Callable[[int], Any], total: int, least: int = 1) -> Row:
        """`call` takes the first so many of `total` items."""

        def timed() -> _Timed:
            return _timed(partial(call, count), arm.wait)

        with threadpool_limits(arm.threads):
            call(count := min(least, total))
            while (first := timed()).seconds < _PART_SECONDS and count < total:
                count = min(total, math.ceil(count * min(16, 1.5 * _PART_SECONDS / first.seconds)))
            count = total if first.seconds * total / count <= _WHOLE_SECONDS else count
            if count > least:
                call(count)  # warms up at this size
                first = timed()
            samples, result = _repeated(timed, first)
        remark = f"scaled from {count:,}" if count < total else ""
        return self.add(arm, [x * total / count for x in samples], result, remark)


class _Timed(NamedTuple):
    seconds: float
    result: Any


def _timed(call: Callable[[], Any], wait: Callable[[], Any], together: int = 1) -> _Timed:
    wait()
    started = time.perf_counter()
    for _ in range(together - 1):
        call()
    result = call()
    wait()
    return _Timed((time.perf_counter() - started) / together, result)


def _repeated(
    timed: Callable[[], _Timed], first: _Timed, together: int = 1
) -> tuple[list[float], Any]:
    runs = min(_MOST_RUNS, max(_FEWEST_RUNS, int(_ENOUGH_SECONDS / together / first.seconds)))
    runs = 2 if first.seconds > _LONG_SECONDS else runs
    return [first.seconds, *(timed().seconds for _ in range(runs - 1))], first.result
