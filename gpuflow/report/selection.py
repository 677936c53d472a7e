"""Narrowing a result to what one picture can show."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import xarray

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.outputs import SETS_A_SIZE
from gpuflow.report.opening import level_positions, omega_of, workflow_of


class View(NamedTuple):
    data: xarray.Dataset  # lazy
    axes: tuple[str, ...]  # that are still free: at most two
    fixed: dict[str, float]  # what was selected, for the title
    x: str | None = None  # a coordinate to draw against, in place of the first axis
    log: bool = False
    mean: str | None = None  # an axis that is left in the data, to be averaged over

    @property
    def is_scatter(self) -> bool:
        """Whether the first axis is a table, whose neighbouring rows need not belong together."""
        return bool(self.axes and columns_of(self.data, self.axes[0]))

    @property
    def horizontal(self) -> str:
        return self.x or self.axes[0]

    def omega(self) -> xarray.DataArray:
        """The width of the zone at each point; NaN for levels that have no zone."""
        return omega_of(self.data)


def columns_of(data: xarray.Dataset, axis: str) -> list[str]:
    """The names of its columns, if the axis is a table."""
    written = workflow_of(data).get("sweep", {}).get(axis)
    return (
        [x for x in written.get("columns", ()) if x in data.coords]
        if isinstance(written, dict)
        else []
    )


def size_axes(data: xarray.Dataset) -> list[str]:
    return [str(x) for x in data.status.dims if SETS_A_SIZE in data[x].attrs]


def usual_x(data: xarray.Dataset, free: Sequence[str]) -> str | None:
    """A table's first column that varies, or the first axis beside one of sizes."""
    for name in (x for axis in free for x in columns_of(data, axis)):
        if data[name].dtype.kind == "f" and data[name].min() < data[name].max():
            return name
    others = [x for x in free if x not in size_axes(data)]
    return others[0] if 0 < len(others) < len(free) else None


def narrowed(
    data: xarray.Dataset,
    selected: Mapping[str, float],
    most_axes: int,
    x: str | None = None,
    mean: str | None = None,
) -> View:
    """At the nearest value of each selection, and the first value of any further axis.

    The dimensions of the coordinate x come first, and count as axes. An axis of sizes is next.
    """
    indices = {dim: _nearest(data, dim, value) for dim, value in selected.items()}
    first = [] if x is None else _free_dims(data, x, indices, most_axes)
    if inner := {dim: data.sizes[dim] for dim in first if dim not in data.status.dims}:
        data = data.assign_coords({dim: data[dim] for dim in inner})
        data = data.assign(status=data.status.variable.set_dims({**data.status.sizes, **inner}))
    others = [str(dim) for dim in data.status.dims if dim not in (*indices, *first, mean)]
    others.sort(key=lambda dim: dim not in size_axes(data))
    axes = (first + [dim for dim in others if data.sizes[dim] > 1])[:most_axes]
    indices |= {dim: 0 for dim in others if dim not in axes}
    fixed = {dim: float(data[dim][index]) for dim, index in indices.items()}
    along_axes = {d: i for d, i in indices.items() if d in data.status.dims}
    return View(data.isel(along_axes).transpose(*axes, ...), tuple(axes), fixed, x, mean=mean)


def along_time(
    data: xarray.Dataset, selected: Collection[str], x: str | None
) -> tuple[xarray.Dataset, str | None]:
    """An evolution is drawn against time, unless another x is given: the data, and that x."""
    own = {dim for dim in ("period", "time") if dim in data.sizes and dim not in data.status.dims}
    free = sorted(own.difference(selected))
    if x is not None or ("period" not in own and workflow_of(data).get("workflow") != "evolve"):
        return data, x
    if len(free) == 2:
        times = (data.period + data.time).values.ravel()
        data = data.stack(_times=free, create_index=False).drop_vars(free)
        data = data.rename(_times="period").assign_coords(period=times)
    return data, next((dim for dim in free if data.sizes.get(dim, 1) > 1), None)


def _free_dims(data: xarray.Dataset, x: str, selected: Collection[str], most: int) -> list[str]:
    names = [str(name) for name in {**data.sizes, **data.coords}]
    if x not in names:
        hint = suggestion(x, names) or f"; the store has {', '.join(names)}"
        raise WorkflowError(f"--x: there is no coordinate '{x}'{hint}")
    dims = [str(dim) for dim in data[x].dims if dim not in selected]
    if not 0 < len(dims) <= most:
        cause = f"varies along {' and '.join(dims)}; select some" if dims else "is fixed"
        raise WorkflowError(f"--x: {x} {cause}")
    if data[x].dtype.kind == "c":
        raise WorkflowError(f"--x: {x} is complex")
    return dims


def with_levels(data: xarray.Dataset, levels: Sequence[int]) -> xarray.Dataset:
    """Only these levels, which keep their numbers."""
    if "level" not in data.sizes:
        raise WorkflowError("--levels: the store has no levels")
    chosen = level_positions(levels, data.sizes["level"], "--levels")
    return data.assign_coords(level=data.level).isel(level=chosen)


def _nearest(data: xarray.Dataset, dim: str, value: float) -> int:
    names = [str(name) for name in data.sizes]
    if dim not in names:
        hint = suggestion(dim, names) or f"; the store has {', '.join(names)}"
        raise WorkflowError(f"--select: there is no axis or dimension '{dim}'{hint}")
    if not isinstance(value, Real):
        raise WorkflowError(f"--select: {dim} needs a number, but was given {value!r}")
    values = data[dim].values
    slack = np.ptp(values) / max(len(values) - 1, 1) / 2 + 1e-9 * abs(value)
    if not values.min() - slack <= value <= values.max() + slack:
        raise WorkflowError(
            f"--select: {dim} runs from {values.min():g} to {values.max():g}, not to {value:g}"
        )
    return int(abs(values - value).argmin())


def thinned(view: View, most: int) -> tuple[View, xarray.DataArray, xarray.DataArray]:
    """At most so many points along each axis, in ascending order, and two masks.

    They mark the points that stand for any flagged point, and for any missing one, so that
    thinning hides neither.
    """
    strides = {axis: math.ceil(view.data.sizes[axis] / most) for axis in view.axes}
    data = view.data.isel({axis: slice(None, None, stride) for axis, stride in strides.items()})
    status = view.data.status.reset_coords(drop=True).drop_vars(view.axes)
    order = {axis: np.argsort(data[axis].values) for axis in view.axes}

    def anywhere(mask: xarray.DataArray) -> xarray.DataArray:
        if max(strides.values(), default=1) > 1:
            mask = mask.astype(np.float32).coarsen(strides, boundary="pad").max() > 0
        return mask.compute().isel(order)

    is_sorted = all((np.diff(index) == 1).all() for index in order.values())
    data = data if is_sorted else data.isel(order)
    return view._replace(data=data), anywhere(status > 1), anywhere(status == 0)
