"""What workloads over a `sweep` share: names, coordinates, observables and their record."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import (
    STATUS,
    Coordinate,
    Identity,
    LaterKey,
    Output,
    Status,
    names_taken,
)
from gpuflow.errors import Key, WorkflowError, blame, dotted, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import as_operator
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.identity import Fingerprints, recorded
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import SweepSettings

_ENTRIES_AT_ONCE = 2**19
_NO_PART_OF_IDENTITY = ("output", "backend", "cluster", "chunks")
_IMAGINARY_WITHIN = 1e-9


def name_of(key: Key) -> str:
    """The name under which a key's expression is defined. No expression can spell it."""
    return "T" if key == ("T",) else f"<{dotted(key)}>"


def operator_at(names: Namespace, size: int, *key: str | int) -> Operator:
    """One that must fit the system. A number stands for that multiple of the identity."""
    value = names.values[name_of(key)]
    with blame(*key):
        if isinstance(value, Scalar):
            return Operator.identity(size).scaled(value)
        operator = as_operator(value, "it")
        if operator.size != size:
            raise WorkflowError(
                f"it is {operator.size} x {operator.size}, but the system is {size} x {size}"
            )
    return operator


def require_free(section: str, name: str, outputs: list[Output], axes: Collection[str]) -> None:
    taken = dict.fromkeys(axes, "an axis")
    taken |= {dim: "a dimension of the results" for output in outputs for dim in output.sizes}
    taken |= {output.name: "another result" for output in (*outputs, STATUS)}
    if name in taken:
        raise WorkflowError(f"'{name}' is {taken[name]}; rename it", (section, name))
    if not name.isidentifier() or name.startswith("__"):
        raise WorkflowError(
            "a name must be letters, digits and _, and not start with a digit or __",
            (section, name),
        )


def require_axis(track: str | None, grid: Grid) -> None:
    if track is not None and track not in grid.names:
        hint = suggestion(track, grid.names)
        raise WorkflowError(f"must name an axis, but is '{track}'{hint}", ("track",))


def overlap_output(levels: int, axis: str) -> Output:
    description = "squared overlap with the point before"
    return Output("overlap", {"level": levels}, "float64", description, (("along", axis),))


def last_good(status: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The index of each line's last good point, if every line has one."""
    good = status == Status.GOOD
    if not good.any(axis=1).all():
        return None
    return np.arange(len(good)), good.shape[1] - 1 - good[:, ::-1].argmax(axis=1)


def make_real(
    measured: dict[str, Array],
    outputs: Sequence[Output],
    doubtful: Mapping[str, Array],
    count: int,
    xp: ArrayModule,
) -> Array:
    """Drop imaginary parts for real outputs. Returns where one was large, or any value NaN.

    `doubtful` has the size, at each point, of each operator that may not be Hermitian.
    """
    wrong = xp.zeros(count, bool)
    for output in outputs:
        if set(output.sizes) <= {"level"} and output.name in measured:
            values = measured[output.name].reshape(count, -1)
            size = abs(values).sum(axis=1)
            wrong |= ~xp.isfinite(size)
            if output.dtype == "float64":
                if output.name in doubtful:
                    allowed = _IMAGINARY_WITHIN * (doubtful[output.name] + size)
                    wrong |= abs(values.imag).sum(axis=1) > allowed
                measured[output.name] = measured[output.name].real
    return wrong


def coordinates(names: Namespace, outputs: Sequence[Output]) -> tuple[Coordinate, ...]:
    """The axes, and the named numbers that vary along them."""
    found = [Coordinate(axis.name, (axis.name,), "float64", axis.at) for axis in names.grid.axes]
    for name, value in names.varying_scalars().items():
        grid = names.grid.along(value.re.axes | value.im.axes)
        dtype = "float64" if value.im == ZERO else "complex128"
        found.append(Coordinate(name, grid.names, dtype, partial(_values, value, grid)))
    taken = names_taken(outputs)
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


def identity(
    settings: SweepSettings, names: Namespace, plain: Mapping[str, str], keys: Iterable[Key]
) -> tuple[Identity, dict[str, LaterKey]]:
    """From settings that are plain text, and the keys of the workload's own expressions."""
    own = {dotted(key): name_of(key) for key in keys}

    def fingerprints(marks: Fingerprints) -> dict[str, str]:
        return {key: marks.of(name) for key, name in own.items()} | marks.common()

    marks = Fingerprints(names)
    rounded, long_numbers = fingerprints(marks), {}
    if marks.has_long_numbers:
        exact = fingerprints(Fingerprints(names, every_digit=True))
        long_numbers = {
            f"{key} in all its digits": x for key, x in exact.items() if x != rounded[key]
        }
    later_keys = dict.fromkeys(long_numbers, partial(_is_written_alike, resolved(settings, names)))
    return Identity({**plain, **rounded, **long_numbers}, marks.explanations()), dict(later_keys)


def _is_written_alike(workflow: str, recorded_workflow: str) -> bool:
    new, old = json.loads(workflow), json.loads(recorded_workflow)
    return all(new.get(key) == x for key, x in old.items() if key not in _NO_PART_OF_IDENTITY)


def resolved(settings: SweepSettings, names: Namespace) -> str:
    """The workflow as JSON, with defaults filled in and constant parameters worked out."""
    data = settings.recorded()
    for name in settings.parameters:
        value = names.values[name]
        if isinstance(value, Scalar) and (number := value.constant) is not None:
            data["parameters"][name] = number if number.imag else number.real
    return json.dumps(data, default=recorded, ensure_ascii=False)
