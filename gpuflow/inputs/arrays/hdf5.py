"""Datasets in HDF5 files. Each is valid while its file is open."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays.found import FoundArray, chosen
from gpuflow.inputs.arrays.netcdf import in_netcdf
from gpuflow.inputs.arrays.packing import Unpacked, packing_of
from gpuflow.inputs.paths import is_local, path_or_file


@contextmanager
def in_hdf5(url: str, variable: str | None) -> Iterator[FoundArray]:
    import h5py

    with path_or_file(url) as given, h5py.File(given, "r") as file:
        if "_NCProperties" not in file.attrs:  # NetCDF-4 is HDF5 with further rules, and says so
            if variable is None or not isinstance(file.get(variable), h5py.Dataset):
                nodes: dict[str, Any] = {}
                file.visititems(nodes.__setitem__)
                names = [name for name, node in nodes.items() if isinstance(node, h5py.Dataset)]
                variable = chosen(variable, names, [x for x in names if nodes[x].ndim >= 2])
            yield _found(file[variable], url)
            return
    with in_netcdf(url, variable) as found:
        yield found


def _found(dataset: Any, url: str) -> FoundArray:
    from xarray import Variable

    unpacked, dims, coordinates = _unpacked(dataset), [], {}
    for axis, size in zip(dataset.dims, dataset.shape or (), strict=True):
        scale = axis[0] if len(axis) else None
        dims.append(axis.label or (scale.name.rpartition("/")[2] if scale else ""))
        if scale and scale.shape == (size,):
            values = scale.asstr()[...] if scale.dtype.kind in "OS" else _unpacked(scale)[...]
            given = scale.attrs.keys() & {"units", "calendar"}
            details = {x: np.asarray(scale.attrs[x]).astype(str).item() for x in sorted(given)}
            coordinates[dims[-1]] = Variable(dims[-1:], values, details)
    has_names = all(dims) and len(set(dims)) == len(dims)
    return FoundArray(
        unpacked,
        dataset.shape or (),
        unpacked.dtype,
        dims=dims if has_names else None,
        chunks=dataset.chunks,
        coordinates=coordinates if has_names else {},
        files=tuple((x, None) for x in sorted(_files_of(dataset) - {url})) if is_local(url) else (),
    )


def _unpacked(dataset: Any) -> Unpacked:
    is_numeric = dataset.dtype.kind in "biufc"
    return Unpacked(dataset, packing_of(dataset.attrs, dataset.name) if is_numeric else {})


def _files_of(dataset: Any) -> set[str]:
    """With those that it is linked from. HDF5 would fill in zeros for a part that is absent."""
    import h5py

    found = {own := os.path.realpath(dataset.file.filename)}
    for place, file, name, part in dataset.virtual_sources() if dataset.is_virtual else ():
        path = own if file == "." else os.path.join(os.path.dirname(own), file)
        if not os.path.exists(path):
            raise WorkflowError(f"a part of {dataset.name} is in {path}, which does not exist")
        with h5py.File(path, "r") as source:
            held, last = source.get(name), part.get_select_bounds()[1] if part.shape else ()
            is_there = getattr(held, "size", 0) >= place.get_select_npoints()
            if not is_there or any(k >= n for k, n in zip(last, held.shape, strict=False)):
                raise WorkflowError(f"a part of {dataset.name} is missing from {name} in {path}")
            found |= _files_of(held)
    return found
