"""Work that failed: whether the run can go on, and what to tell the user."""

import errno
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from gpuflow.engine.plan import Layout
from gpuflow.engine.tally import Failed
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.workload import Workload
from gpuflow.errors import RunError, WorkflowError

_MOST_CAUSES, _MOST_PLACES = 4, 4
_LONGEST_CAUSE = 400


class Failure(NamedTuple):
    chunks: range
    cause: str
    traceback: str = ""

    @classmethod
    def of(cls, chunks: range, error: BaseException) -> "Failure":
        if isinstance(error, DeviceLostError):
            remedy = "" if error.slot else "; only a new process can use it, as in a cuda cluster"
            return cls(chunks, f"the GPU failed ({error}){remedy}", error.traceback_text)
        text = "".join(traceback.format_exception(error)).rstrip()
        if isinstance(error, RunError | WorkflowError):
            return cls(chunks, str(error), text)
        return cls(chunks, f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE], text)


def is_fatal(error: BaseException) -> bool:
    """Whether every other task would fail too, or at least every one on that worker."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_full or isinstance(error, RunError | WorkflowError)


class Failures:
    """The first few places for each of the first few causes."""

    def __init__(self) -> None:
        self._places: dict[str, list[range]] = {}
        self._tracebacks: dict[str, str] = {}  # the first of each cause
        self._untold = 0

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, failure: Failure, is_last: bool = False) -> None:
        if failure.cause in self._places or len(self._places) < _MOST_CAUSES or is_last:
            places = self._places.setdefault(failure.cause, [])
            self._tracebacks.setdefault(failure.cause, failure.traceback)
            if len(places) < _MOST_PLACES:
                places.append(failure.chunks)
                return
        self._untold += 1

    def as_error(
        self, workload: Workload, layout: Layout, done: int, raised: Iterable[Failed]
    ) -> RunError:
        """`raised` are the points at which a user's function did."""
        parts = [f"{workload.points - done:,} of {workload.points:,} points were not computed"]
        for cause, places in self._places.items():
            places.sort(key=lambda chunks: chunks.start)
            first = workload.describe(int(layout.points(places[0].start).flat[0]))
            where = " and ".join(map(layout.label, places)) + (f" (from {first})" if first else "")
            parts.append(f"At {where}: {cause.rstrip('.')}")
        details, in_order = [], sorted(raised, key=lambda failed: failed.first)
        for count, point, text in in_order[:_MOST_CAUSES]:
            where = workload.describe(point) or "the only point"
            others = f", and at {count - 1:,} more" if count > 1 else ""
            details.append(f"{workload.name} failed at {where}{others}:\n{text}")
        untold = self._untold + sum(failed.points for failed in in_order[_MOST_CAUSES:])
        error = RunError(". ".join(parts) + (f". {untold:,} more failed" if untold else ""))
        error._details = "\n".join(details)
        for text in filter(None, self._tracebacks.values()):
            error.add_note(f"In a task:\n{text}")
        return error
