"""From the settings of an axis to its values."""

import math
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.language.values import Value, as_constant, as_count, kind
from gpuflow.inputs.settings import Range
from gpuflow.inputs.tables import Rows

_LANDS_WITHIN = 1e-9  # of a step


def axis_of(key: Key, written: Any, value: Value) -> Axis:
    """From what is written under the key, and its value. The key's last part is its name."""
    if isinstance(written, Rows):
        return Axis(str(key[-1]), written.count, 0, written.count - 1, 1.0)
    return _range(key, written, value) if isinstance(written, Range) else _listed(key, value)


def _listed(key: Key, values: Value) -> Axis:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        if np.iscomplexobj(values):
            raise WorkflowError("an axis's values must be real, but are complex")
        numbers = values
    elif isinstance(values, tuple):
        numbers = np.array([as_constant(value, "an axis's value") for value in values])
    else:
        raise WorkflowError(
            "an axis must be a list, {start, stop, num}, {start, stop, step} or {table}, "
            f"but is {kind(values)}"
        )
    _check_length(len(numbers))
    return Axis.of(str(key[-1]), numbers)


def _range(key: Key, written: Range, values: Any) -> Axis:
    name, given = str(key[-1]), dict(zip(written.parts(), values, strict=True))
    log, endpoint = written.scale == "log", written.endpoint is not False

    def number(part: str) -> float:
        with blame(*key, part):
            return as_constant(given[part], part)

    start, stop = number("start"), number("stop")
    if ("num" in given) == ("step" in given):
        raise WorkflowError("a range needs either num or step")
    if not math.isfinite(stop - start):
        raise WorkflowError("the distance from start to stop is not a finite number")
    if "step" in given:
        if log:
            raise WorkflowError("scale: log needs num, not step")
        if not endpoint:
            raise WorkflowError("endpoint: false needs num, not step")
        return _stepped(name, start, stop, number("step"))
    with blame(*key, "num"):
        size = as_count(given["num"], "num", 1, limits.AXIS_LENGTH)
    if log and not (min(start, stop) > 0 or max(start, stop) < 0):
        raise WorkflowError(
            f"with scale: log, {start:g} and {stop:g} must be nonzero and of one sign"
        )
    if size == 1:
        return Axis.of(name, [start])
    span = math.log10(abs(stop)) - math.log10(abs(start)) if log else stop - start
    step = span / (size - 1 if endpoint else size)
    if not endpoint:
        stop = start * 10 ** (step * (size - 1)) if log else start + step * (size - 1)
    return Axis(name, size, start, stop, step, log)


def _stepped(name: str, start: float, stop: float, step: float) -> Axis:
    if step == 0 or (stop - start) / step < 0:
        raise WorkflowError(f"a step of {step:g} does not lead from {start:g} to {stop:g}")
    steps = (stop - start) / step
    _check_length(steps + 1)
    # A small step far from zero inherits the rounding of the ends.
    slack = min(0.25, _LANDS_WITHIN + 2 * math.ulp(max(abs(start), abs(stop))) / abs(step))
    count = math.floor(steps + slack)
    last = stop if count and abs(steps - count) <= slack else start + count * step
    return Axis(name, count + 1, start, last, step)


def _check_length(length: float) -> None:
    if length < 1:
        raise WorkflowError("an axis needs at least one value")
    limits.require_within(length, limits.AXIS_LENGTH, f"{length:.3g} values are")


def checked_grid(axes: list[Axis]) -> Grid:
    grid = Grid(tuple(axes))
    limits.require_within(len(axes), limits.AXES, f"{len(axes)} axes are", ("sweep",))
    subject = f"the grid has {grid.size:,} points,"
    limits.require_within(grid.size, limits.GRID_POINTS, subject, ("sweep",))
    return grid
