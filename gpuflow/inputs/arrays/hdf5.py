"""Arrays in HDF5 and NetCDF files. Each is valid while its file is open."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays import labelled
from gpuflow.inputs.arrays.found import FoundArray, chosen
from gpuflow.inputs.arrays.packing import Unpacked, packing_of
from gpuflow.inputs.paths import is_local, path_or_file

if TYPE_CHECKING:
    from xarray import Dataset

# NetCDF puts this where nothing was written, without saying so in an attribute.
_UNWRITTEN = 9.969209968386869e36
_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def in_netcdf(url: str, variable: str | None) -> Iterator[FoundArray]:
    import xarray

    *path, name = (variable or "").strip("/").split("/")
    with ExitStack() as stack:

        def group(depth: int) -> "Dataset":
            file = stack.enter_context(path_or_file(url))
            where: dict[str, Any] = {"group": "/".join(path[:depth])} if depth else {}
            raw = xarray.open_dataset(file, decode_cf=False, create_default_indexes=False, **where)
            return _decoded(stack.enter_context(raw))

        data, *parents = map(group, range(len(path), -1, -1))
        if not data.variables:
            raise WorkflowError("it has no variables there; name one in a group as GROUP/NAME")
        yield labelled.of_dataset(data, labelled.variable_name(data, name or None), parents)


def _decoded(raw: "Dataset") -> "Dataset":
    import xarray

    for name, variable in raw.variables.items():
        if variable.dtype.kind in "biufc":
            packing_of(variable.attrs, str(name))
        if variable.dtype.kind == "f" and variable.dtype.itemsize >= 4:
            variable.attrs.setdefault("_FillValue", variable.dtype.type(_UNWRITTEN))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xarray.SerializationWarning)  # of several missing values
        return xarray.decode_cf(raw, decode_times=False, decode_timedelta=False)


@contextmanager
def hdf5_dataset(url: str, variable: str | None) -> Iterator[Any]:
    import h5py

    with path_or_file(url) as given, h5py.File(given, "r") as file:
        if variable is None or not isinstance(file.get(variable), h5py.Dataset):
            nodes: dict[str, Any] = {}
            file.visititems(nodes.__setitem__)
            names = [name for name, node in nodes.items() if isinstance(node, h5py.Dataset)]
            variable = chosen(variable, names, [x for x in names if nodes[x].ndim >= 2])
        yield file[variable]


@contextmanager
def in_hdf5(url: str, variable: str | None) -> Iterator[FoundArray]:
    from xarray import Variable

    with hdf5_dataset(url, variable) as dataset:
        unpacked, dims, coordinates = _unpacked(dataset), [], {}
        for axis, size in zip(dataset.dims, dataset.shape or (), strict=True):
            scale = axis[0] if len(axis) else None
            dims.append(axis.label or (scale.name.rpartition("/")[2] if scale else ""))
            if scale and scale.shape == (size,) and _NO_COORDINATE not in _text(scale, "NAME"):
                values = scale.asstr()[...] if scale.dtype.kind in "OS" else _unpacked(scale)[...]
                details = {x: _text(scale, x) for x in ("units", "calendar") if x in scale.attrs}
                coordinates[dims[-1]] = Variable(dims[-1:], values, details)
        has_names = all(dims) and len(set(dims)) == len(dims)
        yield FoundArray(
            unpacked,
            dataset.shape or (),
            unpacked.dtype,
            dims=dims if has_names else None,
            chunks=dataset.chunks,
            coordinates=coordinates if has_names else {},
            files=tuple((x, None) for x in _other_files(dataset, url)) if is_local(url) else (),
        )


def _text(dataset: Any, attribute: str) -> str:
    return str(np.asarray(dataset.attrs.get(attribute, "")).astype(str).item())


def _unpacked(dataset: Any) -> Unpacked:
    is_numeric = dataset.dtype.kind in "biufc"
    return Unpacked(dataset, packing_of(dataset.attrs, dataset.name) if is_numeric else {})


def _other_files(dataset: Any, path: str) -> list[str]:
    """Those that it is linked from. HDF5 would fill in zeros for one that is absent."""
    own = dataset.file.filename
    sources = [x.file_name for x in dataset.virtual_sources()] if dataset.is_virtual else []
    found = {own, *(os.path.join(os.path.dirname(own), x) for x in sources if x != ".")}
    if absent := sorted(x for x in found if not os.path.exists(x)):
        raise WorkflowError(f"a part of {dataset.name} is in {absent[0]}, which does not exist")
    return sorted(set(map(os.path.realpath, found)) - {path})
