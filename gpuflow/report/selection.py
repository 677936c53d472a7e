"""Opening a store and narrowing it to what one picture can show."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray

from gpuflow.engine.store.reader import open_record
from gpuflow.errors import WorkflowError, remote_cause, suggestion
from gpuflow.floquet.results import RESULTS
from gpuflow.floquet.results.base import Picture
from gpuflow.inputs.paths import zarr_store


class View(NamedTuple):
    data: xarray.Dataset  # lazy
    axes: tuple[str, ...]  # that are still free: at most two
    fixed: dict[str, float]  # what was selected, for the title

    def omega(self) -> xarray.DataArray:
        """The width of the zone at each point; NaN for levels that have no zone."""
        found: Any = math.nan
        if "quasienergy" in standard_results(self.data):
            found = self.data.coords.get("omega", self.data.quasienergy.attrs.get("omega", found))
        omega: xarray.DataArray = xarray.ones_like(self.data.status, dtype=float) * found
        return omega


def result_pictures(data: xarray.Dataset) -> dict[str, Picture]:
    """For each optional result in the store, how it is shown."""
    workflow = json.loads(data.attrs["workflow"])
    return {name: result.picture for result in RESULTS for name in result.names(workflow)}


def standard_results(data: xarray.Dataset) -> set[str]:
    """Those that the workload itself names. A user's may have any name, and mean something else."""
    written = set(json.loads(data.attrs["gpuflow"])["arrays"]).intersection(data.data_vars)
    workflow = json.loads(data.attrs["workflow"])
    return written.difference(*(x.names(workflow) for x in RESULTS if not x.is_saved))


def open_result(url: str) -> xarray.Dataset:
    """With gpuflow's attributes, even if xarray has replaced them."""
    _, record = open_record(url)
    try:
        data: xarray.Dataset = xarray.open_zarr(zarr_store(url))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        data = xarray.Dataset()
    except Exception as error:
        raise WorkflowError(f"{url} cannot be read: {remote_cause(url, error)}") from None
    if "status" not in data:
        raise WorkflowError(f"{url} has lost some metadata; run its sweep again to mend it")
    data = data.assign_attrs(record.attributes)
    # An input's dates and labels are shown, and selected, by their position.
    numeric = {dim for dim, index in data.indexes.items() if index.dtype.kind in "iuf"}
    positions = {
        dim: np.arange(size) for dim, size in data.status.sizes.items() if dim not in numeric
    }
    return data.assign_coords(positions)


def narrowed(data: xarray.Dataset, selected: Mapping[str, float], most_axes: int) -> View:
    """At the nearest value of each selection, and the first value of any further axis."""
    indices = {dim: _nearest(data, dim, value) for dim, value in selected.items()}
    others = [str(dim) for dim in data.status.dims if dim not in indices]
    axes = [dim for dim in others if data.sizes[dim] > 1][:most_axes]
    indices |= {dim: 0 for dim in others if dim not in axes}
    fixed = {dim: float(data[dim][index]) for dim, index in indices.items()}
    along_axes = {d: i for d, i in indices.items() if d in data.status.dims}
    return View(data.isel(along_axes), tuple(axes), fixed)


def _nearest(data: xarray.Dataset, dim: str, value: float) -> int:
    names = [str(name) for name in data.sizes]
    if dim not in names:
        hint = suggestion(dim, names) or f"; the store has {', '.join(names)}"
        raise WorkflowError(f"--select: there is no axis or dimension '{dim}'{hint}")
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
