"""What workloads over a `sweep` share: coordinates, name clashes and the record of the workflow."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuflow.backends.cpu import CPU
from gpuflow.engine.workload import STATUS, Coordinate, Output
from gpuflow.errors import WorkflowError
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.scalar import Scalar
from gpuflow.spec.identity import recorded
from gpuflow.spec.names import Namespace
from gpuflow.spec.settings import SweepSettings

_ENTRIES_AT_ONCE = 2**19


def coordinates(names: Namespace, outputs: Sequence[Output]) -> tuple[Coordinate, ...]:
    """The axes, and the named numbers that vary along them."""
    found = [Coordinate(axis.name, (axis.name,), "float64", axis.at) for axis in names.grid.axes]
    for name, value in names.varying_scalars().items():
        grid = names.grid.along(value.re.axes | value.im.axes)
        dtype = "float64" if value.im == ZERO else "complex128"
        found.append(Coordinate(name, grid.names, dtype, partial(_values, value, grid)))
    taken = {dim: "a dimension of the results" for output in outputs for dim in output.sizes}
    taken |= {output.name: "a result" for output in (*outputs, STATUS)}
    for coordinate in found:
        key = names.definitions[coordinate.name].key
        if coordinate.name in taken:
            raise WorkflowError(f"'{coordinate.name}' is {taken[coordinate.name]}; rename it", key)
        if coordinate.name.startswith("__"):
            raise WorkflowError("zarr keeps names that start with __ for itself; rename it", key)
    return tuple(found)


def _values(value: Scalar, grid: Grid, numbers: np.ndarray) -> np.ndarray:
    length = max(1, _ENTRIES_AT_ONCE // max(value.re.bulk, value.im.bulk))
    parts = []
    for first in range(0, len(numbers), length):
        points = Points(grid, numbers[first : first + length], CPU)
        with np.errstate(all="ignore"):
            real = points.value(value.re)
            parts.append(real if value.im == ZERO else real + 1j * points.value(value.im))
    return np.concatenate(parts)


def resolved(settings: SweepSettings, names: Namespace) -> str:
    """The workflow as JSON, with defaults filled in and constant parameters worked out."""
    data = settings.model_dump(exclude={"output", "backend", "cluster"}, exclude_none=True)
    for name in settings.parameters:
        value = names.values[name]
        if isinstance(value, Scalar) and (number := value.constant) is not None:
            data["parameters"][name] = number if number.imag else number.real
    return json.dumps(data, default=recorded, ensure_ascii=False)
