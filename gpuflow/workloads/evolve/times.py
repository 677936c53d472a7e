"""The keys `periods`, `duration` and `times`: when an evolving state is stored."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.schedule import Schedule
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.grid import FREE
from gpuflow.expr.language.values import Value, as_count, as_list, as_real, grid_of, is_list
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO, Real, split_constant
from gpuflow.inputs.names import Namespace
from gpuflow.measure.times import time_coordinate, time_count
from gpuflow.outputs import Coordinate
from gpuflow.workloads.common.swept import name_of

_ROUNDING = 1e-12
_SAMPLED_POINTS = 256


class StoredTimes(NamedTuple):
    schedule: Schedule
    coordinates: dict[str, Coordinate]  # by the results' dimensions
    sizes: dict[str, int]


def in_periods(names: Namespace) -> StoredTimes:
    with blame("periods"):
        periods = _periods(names.values[name_of(("periods",))])
    sizes = {"period": len(periods)}
    coordinates = {"period": Coordinate("period", ("period",), "int64", partial(np.take, periods))}
    if (times := names.values.get(name_of(("times",)))) is not None:
        sizes["time"] = time_count(times)
        coordinates["time"] = time_coordinate(sizes["time"])
        count = math.prod(sizes.values())
        limits.require_within(count, limits.STORED_TIMES, f"{count:,} stored times are", ("times",))
    count = sizes.get("time", 1)
    return StoredTimes(Schedule.storing(periods, np.arange(count) / count), coordinates, sizes)


def _periods(value: Value) -> np.ndarray:
    if not is_list(value):
        last = as_count(value, "it", 0, limits.PERIODS)
        if last >= limits.STORED_TIMES:
            raise WorkflowError(
                f"{last + 1:,} stored periods are over the limit of {limits.STORED_TIMES:,}; "
                f"list those to store, as in [0, 10, {last}]"
            )
        return np.arange(last + 1)
    periods = np.array([as_count(x, "a period", 0, limits.PERIODS) for x in as_list(value, "it")])
    if not len(periods) or (np.diff(periods) <= 0).any():
        raise WorkflowError("the list must have at least one period, and must rise")
    return periods


def in_a_duration(names: Namespace, duration: Real) -> StoredTimes:
    """The duration is one period, whose end is the start of the next."""
    if (given := names.values.get(name_of(("times",)))) is None:
        return StoredTimes(Schedule.storing(np.ones(1, int), np.zeros(1)), {}, {})
    with blame("times"):
        if is_list(given):
            times, fractions = _listed(given, duration)
        else:
            count = as_count(given, "a count of times with both ends", 2, limits.TIMES)
            times, fractions = (np.linspace(0, x or 1, count) for x in (duration.constant, 1))
    varies = duration.constant is None or names.pinned_in(name_of(("duration",)))
    label, values = (
        "t / duration" if varies else "t",
        partial(np.take, fractions if varies else times),
    )
    coordinate = Coordinate("time", ("time",), "float64", values, {"long_name": label})
    schedule = Schedule.storing(np.zeros(1, int), fractions)
    return StoredTimes(schedule, {"time": coordinate}, {"time": len(fractions)})


def _listed(given: Value, duration: Real) -> tuple[np.ndarray, np.ndarray]:
    """The times at the first point, and their fractions of the duration at all of them."""
    entries = [as_real(x, "a time") for x in as_list(given, "it")]
    limits.require_within(len(entries), limits.TIMES, f"{len(entries):,} times are")
    grid = grid_of(duration, *entries)
    points = Points(grid, grid.sample(_SAMPLED_POINTS), CPU)
    times = np.array([points.value(x) for x in entries]).reshape(len(entries), len(points))
    shares = times / points.value(duration)
    # No sample shows what a study will do to a free name, so only the form can tell.
    forms = {split_constant(x)[1] for x in (duration, *entries) if x != ZERO}
    keeps_its_share = FREE not in grid.axes or len(forms) == 1
    if not entries or not (np.diff(fractions := np.minimum(shares[:, 0], 1)) > 0).all():
        cause = "the list must have at least one time, and must rise"
    elif not (abs(shares - shares[:, :1]) <= _ROUNDING).all() or not keeps_its_share:
        cause = "each time must be the same share of the duration at every point, as in [0, tau/2]"
    else:
        cause = ""
    if not ((shares >= 0) & (shares <= 1 + _ROUNDING)).all():
        cause = "each time must be from 0 to the duration"
    if cause:
        raise WorkflowError(cause)
    return times[:, 0], np.where(fractions < 1 - _ROUNDING, fractions, 1.0)
