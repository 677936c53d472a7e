"""Trying a user's function at the first point, for its outputs' sizes and types, and its cost."""

import math
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.tasks.device_faults import require_working_device
from gpuflow.engine.workload import Batch, RaisedInTrialError, Workload
from gpuflow.errors import WorkflowError, blame, with_details
from gpuflow.inputs.arrays.formats import reading
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.user.own_files import recording_reads
from gpuflow.workloads.user.returned import WrongResultError, conformed, on_host, outputs_of
from gpuflow.workloads.user.solver import Call
from gpuflow.workloads.user.tracebacks import traceback_text

_MOST_POINTS_TRIED = 8
_LEAST_SECONDS, _MOST_SECONDS = 0.02, 0.25  # of the batch that gives the cost of a point
_LONG_SECONDS, _FEW_POINTS = 1.0, 64  # so long a call is not repeated for so few
_GROWTH = 8


class TrialResult(NamedTuple):
    outputs: tuple[Output, ...]
    seconds: float  # for each point of a large batch
    working_bytes: int  # likewise
    is_on_gpu: bool
    files_read: Mapping[str, str] = {}  # their digests


def measure(call: Call, workload: Workload, backend: Backend, attempt: int = 0) -> TrialResult:
    """The workload gives the points and their input. If the first raises, others are tried."""
    call.pickled.function()
    tried = np.linspace(0, workload.points - 1, min(workload.points, _MOST_POINTS_TRIED))
    tried = np.roll(tried, -attempt)
    first_traceback = ""
    files: dict[str, str] = {}
    with backend.exclusive(), call.surroundings(backend), np.errstate(all="ignore"):
        for number in map(int, tried):
            point, started = _point(workload, number), time.perf_counter()
            try:
                with recording_reads(files):
                    arrays = _results(call, point, 1, backend)
                outputs, seconds = outputs_of(arrays, call.declared), time.perf_counter() - started
            except WrongResultError as error:
                raise _refusal(call, workload, number, error) from None
            except (Exception, SystemExit) as error:
                require_working_device(backend, error)
                first_traceback = first_traceback or traceback_text(error)
                continue
            try:
                cost = _cost(call, workload, point, outputs, seconds, backend)
            except WrongResultError as error:
                raise _refusal(call, workload, number, error) from None
            finally:
                backend.release_memory()
            # An array that is built from Python's numbers may hold only whole ones by chance.
            if any(x.dtype == "int64" for x in outputs) and seconds < _LONG_SECONDS:
                for other in map(int, tried):
                    with suppress(Exception, SystemExit):
                        more = _results(call, _point(workload, other), 1, backend)
                        arrays = {
                            k: x.astype(np.result_type(x, more[k])) for k, x in arrays.items()
                        }
            outputs = outputs_of(arrays, call.declared)
            return TrialResult(outputs, *cost, not backend.tuning.computes_on_the_host, files)
    others = f", and at each of {len(tried) - 1} more that were tried" if len(tried) > 1 else ""
    where = workload.describe(0) or "the only point"
    cause = f"{call.name} failed at {where}{others}:"
    raise with_details(RaisedInTrialError(cause, ("workflow",)), first_traceback)


def _refusal(call: Call, workload: Workload, number: int, error: Exception) -> WorkflowError:
    where = workload.describe(number)
    place = f" at {where}" if where else ""
    return WorkflowError(f"in the trial of {call.name}{place}, {error}", ("workflow",))


def _point(workload: Workload, number: int) -> Batch:
    with blame("input"), reading("it", "."):
        return workload.batch(np.array([number]))


def _results(call: Call, point: Batch, count: int, backend: Backend) -> Arrays:
    """For a batch that holds the point so many times."""
    if not call.is_batched:
        return call.results_at_one(next(call.arguments.one_by_one(point)), backend)
    returned, _ = call.returned_for(point.take(np.zeros(count, int)), backend)
    return on_host(returned, call.declared, count, backend)


def _cost(
    call: Call,
    workload: Workload,
    point: Batch,
    outputs: tuple[Output, ...],
    first_seconds: float,
    backend: Backend,
) -> tuple[float, int]:
    """Seconds and bytes for each point. The first call may have imported and compiled much."""
    seconds, count = first_seconds, 1
    held = sum(x.nbytes for x in call.arguments.at(point, CPU).values())
    held = 2 * (held + sum(x.bytes_per_point for x in outputs)) + 32
    if workload.points == 1 or (seconds > _LONG_SECONDS and workload.points <= _FEW_POINTS):
        return seconds, held
    working, before = held, math.inf
    while True:
        count = min(workload.points, max(2, count)) if call.is_batched else 1
        try:
            with backend.watching_memory() if call.is_batched else nullcontext(int) as peak_bytes:
                started = time.perf_counter()
                conformed(_results(call, point, count, backend), outputs)
                taken, peak = time.perf_counter() - started, peak_bytes()
        except WrongResultError:
            raise
        except (Exception, SystemExit):  # the run halves a batch that fails, so it is not refused
            return seconds, working
        seconds, working = taken / count, max(held, peak // count)
        is_full = _GROWTH * count * working > backend.batch_bytes() or count == workload.points
        # Until a GPU is full, a larger batch takes no longer, and the time is that of the call.
        is_in_proportion = taken > max(_LEAST_SECONDS, _GROWTH / 2 * before)
        if is_in_proportion or taken > _MOST_SECONDS or is_full or not call.is_batched:
            return seconds, working
        count, before = _GROWTH * count, taken
