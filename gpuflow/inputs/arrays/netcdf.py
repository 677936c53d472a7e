"""Variables in NetCDF files. Each is valid while its file is open."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays import labelled
from gpuflow.inputs.arrays.found import FoundArray, OnDemand
from gpuflow.inputs.arrays.packing import packing_of
from gpuflow.inputs.paths import filesystem_of, is_local
from gpuflow.linalg.containers import type_with_nan

VALID_RANGE = frozenset({"valid_range", "valid_min", "valid_max"})
_MARKS_OF_MISSING = VALID_RANGE | {"_FillValue", "missing_value"}


@contextmanager
def in_netcdf(url: str, variable: str | None) -> Iterator[FoundArray]:
    """xarray names dimensions and coordinates. Only netCDF4 knows every kind of missing value."""
    import netCDF4
    import xarray
    from scipy.io import netcdf_file

    *path, name = (variable or "").strip("/").split("/")
    filesystem, place = filesystem_of(url)
    contents = None if is_local(url) else filesystem.cat_file(place)
    with netCDF4.Dataset(place, memory=contents, auto_complex=True) as file:
        if is_local(url) and file.data_model in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"):
            netcdf_file(place).close()  # it fails on a cut file, where netCDF4 would read zeros
        groups = [file["/".join(path[:k])] if k else file for k in range(len(path), -1, -1)]
        stores = map(xarray.backends.NetCDF4DataStore, groups)
        with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
            data, *parents = (xarray.open_dataset(x, **labelled.OPENING) for x in stores)
        if not data.variables:
            raise WorkflowError("it has no variables there; name one in a group as GROUP/NAME")
        name = labelled.variable_name(data, name or None)
        found, stored = labelled.of_dataset(data, name, parents), groups[0][name]
        if found.dtype.kind in "biufc" and not isinstance(found.source, labelled.GoodPoints):
            packing_of(vars(stored), name)
            source = OnDemand(partial(_decoded, stored))
            found = replace(found, source=source, dtype=source[(slice(0),) * stored.ndim].dtype)
        yield replace(found, is_read_whole=not is_local(url))


def _decoded(variable: Any, index: tuple[slice, ...]) -> np.ndarray:
    variable.set_auto_scale(True)
    # By the conventions a byte has no default fill, since all of its few values may be in use.
    variable.set_auto_mask(
        variable.dtype.itemsize > 1 or bool(_MARKS_OF_MISSING & vars(variable).keys())
    )
    with warnings.catch_warnings(action="error", category=UserWarning):  # of an attribute left out
        values = np.ma.asarray(variable[index])
    return np.ma.filled(values.astype(type_with_nan(values.dtype)), np.nan)
