"""Refusing a system that is wrong at a sample of the grid, before the run."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.splitting.unitary_map import segment_tolerance
from gpuflow.dynamics.survey import Fault, Surveyor, is_hermitian, period_faults
from gpuflow.dynamics.system import System
from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.workloads.driven.settings import DURATION
from gpuflow.workloads.driven.system import SegmentKeys

_MOST_POINTS = 4096
_MOST_ENTRIES = 2**24  # of matrices that must be built for each point
_MOST_SLICES = 2**19
_FIRST_BATCH = 8


def precheck(
    system: System, grid: Grid, tolerance: float, parts: list[SegmentKeys], period_key: Key
) -> float:
    """Returns a rough count of the steps that a point needs, for planning."""
    if (closed := system.closed) is not None:
        precheck(closed, grid, tolerance, parts, period_key)
        # What is wrong with the Lindblad equation, and not with H, is due to `collapse`.
        parts = [part._replace(operator=("collapse",)) for part in parts]
        system = replace(system, periodicity=system.periodicity[len(closed.periodicity) :])
    count = min(_MOST_POINTS, max(_FIRST_BATCH, _MOST_ENTRIES // system.varying_entries))
    sample, steps = grid.sample(count), 0.0
    with np.errstate(all="ignore"):
        for points in _batches(system, grid, sample):
            _check_period(replace(system, periodicity=()), points, period_key)
        for segment, part in zip(system.segments, parts, strict=False):
            surveyor = Surveyor(segment, segment_tolerance(system, tolerance))
            steps += _check_segment(surveyor, system, grid, sample, part)
        for check in system.periodicity:
            with blame(*parts[0].operator):
                check.require(grid)
        for guard, part in zip(system.guards, parts, strict=False):
            if guard is not None and not is_hermitian(guard, grid, tolerance):
                cause = f"its operators must commute with {dotted(part.operator)}, but do not"
                raise WorkflowError(cause, ("sector",))
    return steps


def _batches(system: System, grid: Grid, sample: np.ndarray) -> Iterator[Points]:
    length = max(1, 2**22 // system.varying_entries)
    for first in range(0, len(sample), length):
        yield Points(grid, sample[first : first + length], CPU)


def _where(points: Points, row: int) -> str:
    return f" at {points.grid.describe(points.numbers[row])}" if points.grid.axes else ""


def _check_period(system: System, points: Points, key: Key) -> None:
    fault = period_faults(system, points)
    if not fault.any():
        return
    row = int(fault.argmax())
    period = points.value(system.period)[row]
    if fault[row] == Fault.PERIOD_NOT_POSITIVE:
        subject = "it" if key == DURATION else "the period"
        cause = f"{subject} must be positive and finite, but is {period:g}"
    else:
        others = (points.value(other)[row] for other in system.also_the_period)
        other = next(x for x in others if not abs(x - period) <= 1e-9 * period)
        cause = (
            "T, 2*pi/omega and the sum of any steps' durations must agree, "
            f"but the period is both {period:.10g} and {other:.10g}"
        )
        if key == DURATION:
            cause = f"it is {period:.10g}, but the steps' durations add up to {other:.10g}"
    raise WorkflowError(cause + _where(points, row), key)


def _check_segment(
    surveyor: Surveyor, system: System, grid: Grid, sample: np.ndarray, part: SegmentKeys
) -> float:
    # In a random order, so that what fits in the budget of slices is spread over the grid.
    # Band-limited drives always fit, and neighbours in a batch often share their matrices.
    if any(segment.drives.bandwidth is None for segment in system.segments):
        sample = np.random.default_rng(0).permutation(sample)
    waiting = list(_batches(system, grid, sample))[::-1]
    slices, steps, any_finite = 0, [], False
    while waiting and slices < _MOST_SLICES:
        points = waiting.pop()
        try:
            survey = surveyor.survey(points)
        except MemoryError:
            if len(points) == 1:
                raise
            waiting += [Points(grid, half, CPU) for half in np.array_split(points.numbers, 2)]
            continue
        _refuse(survey.fault, points, part)
        any_finite = any_finite or bool((survey.fault != Fault.NOT_FINITE).any())
        given_up = (survey.fault == Fault.UNRESOLVED).sum()
        slices += len(survey.slices.point) + _MOST_SLICES // 4 * given_up
        steps.append(surveyor.rough_steps(points, survey))
    if not any_finite:
        raise WorkflowError("it is NaN or Inf at every point that was tried", part.operator)
    return float(np.concatenate(steps).mean())


def _refuse(fault: np.ndarray, points: Points, part: SegmentKeys) -> None:
    rows = np.flatnonzero(fault == fault.max())
    where = _where(points, rows[points.numbers[rows].argmin()])
    match fault.max():
        case Fault.NEGATIVE_DURATION:
            cause = f"a duration cannot be negative, but is{where}"
            raise WorkflowError(cause, part.duration or ())
        case Fault.NOT_HERMITIAN:
            cause = f"it must be Hermitian, but differs from its adjoint{where}"
            raise WorkflowError(cause, part.operator)
