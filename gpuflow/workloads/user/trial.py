"""Trying a user's function at the first point, for its outputs' sizes and types, and its cost."""

import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.tasks.device_faults import require_working_device
from gpuflow.engine.workload import Batch, RaisedInTrialError, Workload
from gpuflow.errors import RunError, WorkflowError
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.user.returned import WrongResultError, conformed, outputs_of
from gpuflow.workloads.user.solver import Call
from gpuflow.workloads.user.tracebacks import traceback_text

_MOST_POINTS_TRIED = 8
_LEAST_SECONDS, _MOST_SECONDS = 0.02, 0.25  # of the batch that gives the cost of a point
_LONG_SECONDS, _FEW_POINTS = 1.0, 64  # so long a call is not repeated for so few
_GROWTH = 8


class Measured(NamedTuple):
    outputs: tuple[Output, ...]
    seconds: float  # for each point of a large batch
    working_bytes: int  # likewise
    is_on_gpu: bool


def measure(call: Call, workload: Workload, backend: Backend, attempt: int = 0) -> Measured:
    """The workload gives the points and their input. If the first raises, others are tried."""
    call.parcel.function()
    tried = np.linspace(0, workload.points - 1, min(workload.points, _MOST_POINTS_TRIED))
    tried = np.roll(tried, -attempt)
    first_traceback = ""
    with backend.exclusive(), call.surroundings(backend), np.errstate(all="ignore"):
        for number in map(int, tried):
            point, started = _point(workload, number), time.perf_counter()
            try:
                outputs = outputs_of(_results(call, point, 1, backend), call.declared)
            except WrongResultError as error:
                raise _refusal(call, workload, number, error) from None
            except (Exception, SystemExit) as error:
                require_working_device(backend, error)
                first_traceback = first_traceback or traceback_text(error)
                continue
            try:
                cost = _cost(call, workload, point, outputs, time.perf_counter() - started, backend)
            except WrongResultError as error:
                raise _refusal(call, workload, number, error) from None
            finally:
                backend.release_memory()
            return Measured(outputs, *cost, is_on_gpu=backend.xp is not np)
    others = f", and at each of {len(tried) - 1} more that were tried" if len(tried) > 1 else ""
    where = workload.describe(0) or "the only point"
    failure = RaisedInTrialError(f"{call.name} failed at {where}{others}:", ("workflow",))
    failure._details = first_traceback
    raise failure


def _refusal(call: Call, workload: Workload, number: int, error: Exception) -> WorkflowError:
    where = workload.describe(number)
    return WorkflowError(
        f"in the trial of {call.name}{where and f' at {where}'}, {error}", ("workflow",)
    )


def _point(workload: Workload, number: int) -> Batch:
    if workload.reader is None:
        return Batch(np.array([number]), {})
    shape = tuple(workload.sizes.values())
    region = tuple(
        slice(k, k + 1) for k in map(int, np.unravel_index(number, shape) if shape else ())
    )
    try:
        box = workload.reader.read(region)
    except RunError:
        raise
    except Exception as error:
        raise WorkflowError(f"it cannot be read: {error!r}", ("input",)) from None
    return Batch(
        np.array([number]), {k: x.reshape(1, *x.shape[len(shape) :]) for k, x in box.items()}
    )


def _results(call: Call, point: Batch, count: int, backend: Backend) -> Arrays:
    """For a batch that holds the point so many times."""
    if not call.is_batched:
        return call.results(next(call.arguments.one_by_one(point)), None, backend)
    batch = Batch(
        point.points.repeat(count), {k: x.repeat(count, 0) for k, x in point.inputs.items()}
    )
    return call.results(call.arguments.at(batch, backend), count, backend)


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
            with _watching_memory(backend, call.is_batched) as peak_bytes:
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


@contextmanager
def _watching_memory(backend: Backend, is_needed: bool) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the most that has been allocated since."""
    if backend.xp is not np and is_needed:
        backend.release_memory()
        pool = backend.xp.get_default_memory_pool()
        before = pool.total_bytes()
        yield lambda: int(pool.total_bytes() - before)
    elif is_needed and not tracemalloc.is_tracing():
        tracemalloc.start()
        try:
            yield lambda: tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    else:
        yield lambda: 0
