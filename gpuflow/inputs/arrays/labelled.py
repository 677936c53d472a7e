"""A variable of an xarray Dataset, whether that is in memory, in zarr or in NetCDF."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.inputs.arrays.found import FoundArray, chosen
from gpuflow.linalg.containers import plain_array

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

# Dates stay as the numbers that encode them, so that no calendar needs to be known.
OPENING: dict[str, Any] = {"chunks": None, "decode_times": False, "decode_timedelta": False}


@dataclass(frozen=True)
class Computed:
    """An xarray Variable or a Dask array. A task computes its part in its own thread."""

    array: Any

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        part = self.array[index]
        part = part.compute(scheduler="synchronous")
        return plain_array(part.data if hasattr(part, "dims") else part)

    @property
    def is_in_memory(self) -> bool:
        # xarray has no public way to tell a loaded variable from one that is still in its file.
        return bool(getattr(self.array, "_in_memory", False))

    def at_once(self) -> np.ndarray:
        """All of it, computed by whichever scheduler the program uses."""
        return plain_array(self.array.data if hasattr(self.array, "dims") else self.array)


@dataclass(frozen=True)
class GoodPoints:
    """A variable of a gpuflow result, with NaN wherever the result does not vouch for it."""

    variable: Computed
    status: Computed  # its dimensions are the variable's first

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        # The status is written last, so it is read first.
        is_good = self.status[index[: self.status.array.ndim]] == 1
        values = np.array(self.variable[index])
        if not is_good.all():
            values[~is_good] = math.nan
        return values

    @property
    def is_in_memory(self) -> bool:
        return self.variable.is_in_memory

    def at_once(self) -> np.ndarray:
        is_good, values = self.status.at_once() == 1, self.variable.at_once().copy()
        values[~is_good] = math.nan
        return values


def is_result(attributes: Mapping[str, Any], status: Any) -> bool:
    """Whether gpuflow wrote it. xarray replaces a group's attributes when it adds a variable."""
    if status is None:
        return False
    meanings = str(status.attrs.get("flag_meanings"))
    is_own = "gpuflow" in attributes or {"format_version", "workflow"} <= set(attributes)
    return is_own or meanings.startswith("not_computed good")


def variable_name(data: "Dataset", variable: str | None) -> str:
    """Without a name, the only variable that holds matrices is meant."""
    if variable in data.variables:
        return str(variable)
    status = data.get("status") if is_result(data.attrs, data.get("status")) else None
    names = [str(name) for name in data.data_vars if name != "status" or status is None]
    bounds = {x.attrs.get("bounds") for x in data.variables.values()}
    least = 2 if status is None else 2 + status.ndim
    return chosen(variable, names, [x for x in names if data[x].ndim >= least and x not in bounds])


def of_dataset(data: "Dataset", name: str, parents: Sequence["Dataset"] = ()) -> FoundArray:
    """`parents` are the groups above it, nearest first, whose coordinates it inherits."""
    array, status = data[name], data.get("status")
    for parent in parents:
        sizes, own = array.sizes.items(), array.coords
        inherited = {k: x.variable for k, x in parent.coords.items() if x.sizes.items() <= sizes}
        array = array.assign_coords({k: x for k, x in inherited.items() if k not in own})
    if status is None or not is_result(data.attrs, status) or name == "status":
        return of_array(array)
    if not set(status.dims) <= set(array.dims):
        return of_array(array)
    array = array.transpose(*status.dims, ...)
    if array.dtype.kind not in "fc":  # the cast would load all that is not a Dask array
        is_loaded = Computed(array.variable).is_in_memory
        array = (array if is_loaded else array.chunk(status.chunksizes)).astype(float)
    return of_array(array, GoodPoints(Computed(array.variable), Computed(status.variable)))


def of_array(array: "DataArray", source: Any = None) -> FoundArray:
    chunks = tuple(map(max, array.chunks)) if array.chunks else None
    stored = array.encoding.get("preferred_chunks") or {}
    # A MultiIndex holds tuples. Its levels are coordinates too, and say the same.
    stacked = {k for k, index in array.indexes.items() if index.nlevels > 1 and k in array.dims}
    return FoundArray(
        source or Computed(array.variable),
        array.shape,
        array.dtype,
        dims=list(map(str, array.dims)),
        chunks=chunks or [stored.get(dim, 1) for dim in array.dims],
        coordinates={str(k): x.variable for k, x in array.coords.items() if k not in stacked},
        attributes=array.attrs,
    )
