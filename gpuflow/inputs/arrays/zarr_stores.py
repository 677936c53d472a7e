"""Arrays in zarr stores, zipped or not."""

import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays import labelled
from gpuflow.inputs.arrays.found import FoundArray, chosen, require_single
from gpuflow.inputs.arrays.packing import SCALING, Unpacked, packing_of
from gpuflow.inputs.paths import filesystem_of, zarr_store

if TYPE_CHECKING:
    from xarray import Dataset, Variable

_UNDECLARED_FOLDERS = (
    "{} keeps its chunks in folders without saying so, as zarr did before 2.8; "
    'set "dimension_separator": "/" in its .zarray'
)


def in_folder(url: str, variable: str | None, as_stored: bool = False) -> FoundArray:
    """`as_stored` leaves out what a group adds: coordinates, and a result's status."""
    import zarr

    node = zarr.open(zarr_store(url := url.rstrip("/")), mode="r")
    if isinstance(node, zarr.Group):
        return _member(node, variable, url, as_stored)
    require_single(variable)
    parent, _, name = url.rpartition("/")
    try:
        group = None if as_stored else zarr.open_group(zarr_store(parent), mode="r")
    except (OSError, ValueError):
        group = None
    if group is not None and labelled.is_result(group.attrs, group.get("status")):
        return _labelled([group], name, parent)
    return _plain(node, url, group)


@contextmanager
def in_zip(path: str, variable: str | None) -> Iterator[FoundArray]:
    import zarr

    # An archiver that is given the store's folder puts everything under that folder's name.
    with zipfile.ZipFile(path) as archive:
        names = list(map(PurePosixPath, archive.namelist()))
        roots = [x.parent.parts for x in names if x.name in ("zarr.json", ".zgroup", ".zarray")]
        nested = {x.parent for name in names for x in name.parents if x.name.isdecimal()}
        for name in (x for x in names if x.name == ".zarray" and x.parent in nested):
            if json.loads(archive.read(str(name))).get("dimension_separator") != "/":
                raise WorkflowError(_UNDECLARED_FOLDERS.format(name.parent.name or "it"))
    if not roots:
        raise WorkflowError("the archive holds no zarr store")
    outermost = min(roots, key=len)
    with closing(zarr.storage.ZipStore(path, mode="r")) as store:
        node = zarr.open(store, path="/".join(outermost), mode="r")
        if isinstance(node, zarr.Group):
            yield _member(node, variable, None)
        else:
            require_single(variable)
            yield _plain(node, None, None)


def _member(
    root: Any, variable: str | None, url: str | None, as_stored: bool = False
) -> FoundArray:
    """The URL is that of the root's folder, if it has one."""
    import zarr

    if variable is None and not list(root.array_keys()):
        variable = chosen(None, _array_paths(root))
    *path, name = (variable or "").strip("/").split("/")
    groups = [root]
    for part in path:
        groups.insert(0, groups[0].get(part))
        if not isinstance(groups[0], zarr.Group):
            chosen(variable, _array_paths(root))
    group, url = groups[0], url and "/".join([url, *path])
    if name and not isinstance(group.get(name), zarr.Array):
        chosen(variable, _array_paths(root))
    if _has_names(group) and not as_stored:
        return _labelled(groups, name or None, url)
    name = chosen(name or None, list(group.array_keys()))
    return _plain(group[name], url and f"{url}/{name}", None if as_stored else group)


def _array_paths(group: Any) -> list[str]:
    return [path for path, node in group.members(max_depth=None) if hasattr(node, "dtype")]


def _has_names(group: Any) -> bool:
    """Whether xarray can open it."""
    return all(_dimension_names(array) is not None for array in group.array_values())


def _dataset(group: Any) -> "Dataset":
    import xarray
    from zarr.storage import ZipStore

    options: dict[str, Any] = {"create_default_indexes": False, **labelled.OPENING}
    if isinstance(group.store, ZipStore):  # its root, where xarray would look, may be no group
        options["consolidated"] = False
    with warnings.catch_warnings(action="ignore"):  # any store may lack consolidated metadata
        raw = xarray.open_zarr(group.store, group.path or None, decode_cf=False, **options)
        for variable in raw.variables.values():  # xarray fails on a list of one factor
            variable.attrs |= {
                k: x[0] for k in SCALING if np.shape(x := variable.attrs.get(k)) == (1,)
            }
        return xarray.decode_cf(raw, decode_times=False, decode_timedelta=False)


def _labelled(groups: Sequence[Any], variable: str | None, url: str | None) -> FoundArray:
    """A variable of the first group. The others lie above it."""
    group, data = groups[0], _dataset(groups[0])
    name = labelled.variable_name(data, variable)
    for key in map(str, (name, *data[name].coords)):
        _require_readable(group[key], url and f"{url}/{key}")
    found = labelled.of_dataset(data, name, [_dataset(x) for x in groups[1:] if _has_names(x)])
    read = [name, "status"] if isinstance(found.source, labelled.GoodPoints) else [name]
    return replace(found, files=tuple((f"{url}/{key}", group[key]) for key in read if url))


def _plain(array: Any, url: str | None, group: Any) -> FoundArray:
    _require_readable(array, url)
    unpacked = _unpacked(array)
    return FoundArray(
        unpacked,
        array.shape,
        unpacked.dtype,
        dims=_dimension_names(array),
        chunks=array.chunks,
        coordinates={} if group is None else dict(_coordinates(array, group)),
        keeps_coordinates=False,
        files=((url, array),) if url else (),
    )


def _dimension_names(array: Any) -> list[str] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [] if not array.ndim else list(names) if names and all(names) else None


def _require_readable(array: Any, url: str | None) -> None:
    """Refuse an array that zarr or xarray would read wrongly, or fail on only later."""
    name = url.rpartition("/")[2] if url else array.basename
    _unpacked(array, name)
    if url and array.ndim > 1 and getattr(array.metadata, "dimension_separator", None) == ".":
        filesystem, path = filesystem_of(url)
        entries = (x.rstrip("/").rpartition("/")[2] for x in filesystem.ls(path, detail=False))
        if any(map(str.isdecimal, entries)):
            raise WorkflowError(_UNDECLARED_FOLDERS.format(name))


def _unpacked(array: Any, name: str = "") -> Unpacked:
    from xarray.backends.zarr import FillValueCoder

    if array.dtype.kind not in "biufc":
        return Unpacked(array, {})
    attributes = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        # Only in xarray's format 2 does the value of an absent chunk also mark missing entries.
        if "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif isinstance(attributes.get("_FillValue"), str | list):
        attributes["_FillValue"] = FillValueCoder.decode(attributes["_FillValue"], array.dtype)
    return Unpacked(array, packing_of(attributes, name or array.basename))


def _coordinates(array: Any, group: Any) -> Iterator[tuple[str, "Variable"]]:
    """The arrays of its group that label it."""
    from xarray import Variable

    own = _dimension_names(array) or []
    for name in dict.fromkeys([*own, *str(array.attrs.get("coordinates", "")).split()]):
        with suppress(KeyError, AttributeError):  # it is absent, or a group
            found = group[name]
            if set(dims := _dimension_names(found) or [""]) <= set(own):
                yield name, Variable(dims, _unpacked(found)[...], dict(found.attrs))


def chunk_files(array: Any, index: Sequence[slice]) -> list[str]:
    """The names, within the array's folder, of the files that hold a box of it."""
    ranges = []
    for part, size, length in zip(index, array.shape, array.shards or array.chunks, strict=False):
        start, stop, _ = part.indices(size)
        ranges.append(range(start // length, math.ceil(stop / length)))
    return [array.metadata.encode_chunk_key(position) for position in product(*ranges)]
