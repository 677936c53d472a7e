"""What workloads over a `sweep` share: names, coordinates, observables and their record."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import (
    Correction,
    Cost,
    Identity,
    Provenance,
    Solver,
    Workload,
    names_taken,
)
from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.language.values import Value, as_list, as_operator, lists_operators
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.document import Document
from gpuflow.inputs.identity import GRID_KEYS, Fingerprints, recorded
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import SweepSettings
from gpuflow.inputs.tables import Rows
from gpuflow.outputs import Coordinate, Output
from gpuflow.solution import STATUS
from gpuflow.workloads.common import corrections

_ENTRIES_AT_ONCE = 2**19


class Computation(NamedTuple):
    """What is done at each point, whatever the points' matrices come from."""

    summary: str
    outputs: tuple[Output, ...]
    solver: Callable[[Backend], Solver]
    cost: Cost
    decisive: dict[str, str]  # the plain settings that change the numbers
    line_axis: str | None = None
    coordinates: tuple[Coordinate, ...] = ()  # along the outputs' own dimensions
    corrections: tuple[Correction, ...] = ()


def workload(
    settings: SweepSettings,
    document: Document,
    names: Namespace,
    keys: Sequence[Key],
    computation: Computation,
) -> Workload:
    """The computation over the sweep's grid. `keys` are those of its own expressions."""
    resolved, decisive = _resolved(settings, names), {"workflow": settings.workflow}
    tables = [x.path for x in names.tables.values() if x.path]
    identity = _identity(names, decisive | computation.decisive, keys)
    paths = (*names.files.paths, *tables, *document.own_path)
    mended = computation.corrections + corrections.of_expressions(names)
    return Workload(
        name=settings.workflow,
        summary=computation.summary,
        sizes=dict(zip(names.grid.names, names.grid.shape, strict=True)),
        outputs=computation.outputs,
        coordinates=_coordinates(names, computation) + computation.coordinates,
        solver=computation.solver,
        cost=computation.cost,
        provenance=Provenance(identity, resolved, paths, GRID_KEYS, mended),
        line_axis=computation.line_axis,
        row_keys=names.row_keys(map(name_of, keys)),
        names=names,
    )


def name_of(key: Key) -> str:
    """The name under which a key's expression is defined. No expression can spell it."""
    return "T" if key == ("T",) else f"<{dotted(key)}>"


def operator_at(names: Namespace, size: int, *key: str | int) -> Operator:
    """One that must fit the system. A number stands for that multiple of the identity."""
    with blame(*key):
        return _fitting(names.values[name_of(key)], size, "it")


def operators_at(names: Namespace, size: int, *key: str | int) -> list[Operator]:
    """The same for a key that may also have a list of them."""
    if not lists_operators(value := names.values[name_of(key)]):
        return [operator_at(names, size, *key)]
    with blame(*key):
        return [_fitting(x, size, f"its entry {k}") for k, x in enumerate(as_list(value, "it"))]


def _fitting(value: Value, size: int, what: str) -> Operator:
    if isinstance(value, Scalar):
        return Operator.identity(size).scaled(value)
    operator = as_operator(value, what)
    if operator.size != size:
        raise WorkflowError(
            f"{what} is {operator.size} x {operator.size}, but the system is {size} x {size}"
        )
    return operator


def require_free(section: str, name: str, outputs: Sequence[Output], axes: Collection[str]) -> None:
    taken = dict.fromkeys(axes, "an axis or a coordinate")
    taken |= {dim: "a dimension of the results" for output in outputs for dim in output.sizes}
    taken |= {output.name: "another result" for output in (*outputs, STATUS)}
    if name in taken:
        raise WorkflowError(f"'{name}' is {taken[name]}; rename it", (section, name))
    if not name.isidentifier() or name.startswith("__"):
        cause = "a name must be letters, digits and _, and not start with a digit or __"
        raise WorkflowError(cause, (section, name))


def _coordinates(names: Namespace, computation: Computation) -> tuple[Coordinate, ...]:
    """The axes, and the named numbers that vary along them."""
    found = [x for axis in names.grid.axes for x in _along(axis, names.tables.get(axis.name))]
    for name, value in names.varying_scalars().items():
        pinned = {x for x in names.grid.axes if x.name in names.pinned_in(name)}
        grid = names.grid.along(value.re.axes | value.im.axes | pinned)
        dtype = "float64" if value.im == ZERO else "complex128"
        gaps = [
            (axis, np.isnan(rows.numbers[column][int(axis.first) :]))
            for axis in grid.axes
            if (rows := names.tables.get(axis.name))
            for column in names.needed_for(name) & rows.numbers.keys()
        ]
        found.append(Coordinate(name, grid.names, dtype, partial(_values, value, grid, gaps)))
    taken = {x.name: "a coordinate of the results" for x in computation.coordinates}
    taken |= names_taken(computation.outputs)
    for coordinate in found:
        key = names.definitions[coordinate.name].key
        if coordinate.name in taken:
            raise WorkflowError(f"'{coordinate.name}' is {taken[coordinate.name]}; rename it", key)
        if coordinate.name.startswith("__"):
            raise WorkflowError("zarr keeps names that start with __ for itself; rename it", key)
    return tuple(found)


def _along(axis: Axis, rows: Rows | None) -> list[Coordinate]:
    dims = (axis.name,)
    if rows is None:
        return [Coordinate(axis.name, dims, "float64", axis.at)]
    first, found = int(axis.first), []  # a pinned axis starts at its only row
    for name, header in rows.headers.items():
        dtype, cells = ("str", rows.texts) if name in rows.texts else ("float64", rows.numbers)
        values = partial(np.take, cells[name][first:])
        found.append(Coordinate(name, dims, dtype, values, {"long_name": header}))
    return [Coordinate(axis.name, dims, "int64", partial(np.add, first)), *found]


def _values(
    value: Scalar, grid: Grid, gaps: Sequence[tuple[Axis, np.ndarray]], numbers: np.ndarray
) -> np.ndarray:
    """`gaps` are the rows of tables that lack a number which it needs."""
    length = max(1, _ENTRIES_AT_ONCE // max(value.re.peak_entries, value.im.peak_entries))
    parts = []
    for first in range(0, len(numbers), length):
        points = Points(grid, numbers[first : first + length], CPU)
        with np.errstate(all="ignore"):
            real = points.value(value.re)
            for axis, is_missing in gaps:
                real = np.where(is_missing[points.index(axis)], np.nan, real)
            parts.append(real if value.im == ZERO else real + 1j * points.value(value.im))
    return np.concatenate(parts)


def _identity(names: Namespace, plain: Mapping[str, str], keys: Iterable[Key]) -> Identity:
    marks = Fingerprints(names)
    own = {dotted(key): marks.of(name_of(key)) for key in keys}
    return Identity({**plain, **own, **marks.common()}, marks.explanations())


def _resolved(settings: SweepSettings, names: Namespace) -> str:
    """The workflow as JSON, with defaults filled in and constant parameters worked out."""
    data = settings.recorded()
    for name in settings.parameters:
        value = names.values[name]
        number = value.constant if isinstance(value, Scalar) else None
        if number is not None and not names.pinned_in(name):
            data["parameters"][name] = number if number.imag else number.real
    return json.dumps(data, default=recorded, ensure_ascii=False)
