"""Creating a result store, and recognising and mending one. `docs/store.md` gives the format."""

import json
import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpuflow.engine.plan import Layout
from gpuflow.engine.store import lease, record, run_note
from gpuflow.engine.store.chunks import ChunkedArray, array_metadata, is_laid_out_alike
from gpuflow.engine.store.location import PARTIAL, Location
from gpuflow.engine.store.record import METADATA, Record, read_document
from gpuflow.engine.store.syncing import SYNCING_THREADS, Syncing
from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.outputs import Coordinate
from gpuflow.solution import STATUS, Status

_COORDINATE_CHUNK = 2**18


class Existing(NamedTuple):
    arrays: list[str]  # those that gpuflow made
    record: Record | None = None  # None if there is nothing to resume


class _StoreArray(NamedTuple):
    metadata: dict[str, Any]
    chunks: ChunkedArray
    layout: Layout
    coordinate: Coordinate | None = None


def layout_of(workload: Workload, chunk: tuple[int, ...]) -> Layout:
    names, shape = tuple(workload.sizes), tuple(workload.sizes.values())
    return Layout(names, shape, chunk, workload.line_axis, workload.size_axes)


def open_location(url: str, protected: Iterable[str]) -> Location:
    """Refuse an output that cannot be written, or that overlaps something the run reads."""
    for other in protected:
        a, b = (Path(path.replace("://", "/")) for path in (url, other))
        if a.is_relative_to(b) or b.is_relative_to(a):
            raise WorkflowError(f"{url} overlaps the input {other}", ("output",))
    try:
        location = Location(url)
    except OSError as error:
        raise WorkflowError(f"this URL cannot be used: {error}", ("output",)) from None
    if location.is_local:
        nearest = next(path for path in (Path(url), *Path(url).parents) if os.path.exists(path))
        if not nearest.is_dir():
            cause = f"{nearest} is a file, not a gpuflow store or a folder"
            raise WorkflowError(cause, ("output",))
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise WorkflowError(f"there is no permission to write in {nearest}", ("output",))
    return location


def own_record(location: Location) -> Record | None:
    """None if nothing is at the output yet. Refuses what is not a gpuflow store."""
    if not _present(location):
        return None
    with blame("output"):
        found = record.read_record(location)
    if found is None:
        _refuse(
            location,
            "exists and is not a gpuflow store; it is left alone, so choose another output",
        )
    return found


def _present(location: Location) -> list[str]:
    transient = lease.FOLDER, run_note.FOLDER
    return [x for x in location.names() if x not in transient and not x.endswith(PARTIAL)]


def inspect(location: Location, workload: Workload, overwrite: bool) -> Existing:
    """What is at the output now. Refuses anything that the run may neither resume nor replace."""
    if (found := own_record(location)) is None:
        return Existing([])
    if overwrite or found.chunk is None:
        in_the_way = set(_present(location)).intersection(_array_names(workload))
        if foreign := sorted(in_the_way.difference(found.arrays)):
            _refuse(
                location,
                f"holds '{foreign[0]}', which gpuflow did not write and would have to replace",
            )
        return Existing(found.arrays)
    remedy = "Choose another output, or replace it with --overwrite"
    if found.has_other_copy:
        _refuse(location, f"has had the attributes of another run written over its own. {remedy}")
    faults = found.faults(workload.provenance)
    if differences := found.differences(workload.provenance):
        _refuse(
            location, f"{faults and f'{faults}. It '}holds a different run: {differences}. {remedy}"
        )
    if faults:
        _refuse(location, f"{faults}. {remedy}")
    listed = record.consolidated(read_document(location, METADATA))
    for name, array in _arrays(location, workload, layout_of(workload, found.chunk), found).items():
        if _is_rewritten(location, name, array, listed.get(name)) or _has_other_values(array):
            _refuse(
                location,
                f"is a copy whose {name} has other chunks, codecs or values, so it cannot be "
                "resumed in place. Its finished points can go into a new output with --reuse",
            )
    return Existing(found.arrays, found)


def _refuse(location: Location, cause: str) -> NoReturn:
    raise WorkflowError(f"{location.url} {cause}", ("output",))


def _is_rewritten(location: Location, name: str, array: _StoreArray, listed: Any) -> bool:
    """Whether another program wrote it. If only its metadata is wrong, that can be mended."""
    found = read_document(location, f"{name}/{METADATA}")
    if is_laid_out_alike(found, array.metadata):
        return False
    if listed is not None and not is_laid_out_alike(listed, array.metadata):
        return True
    if found.get("node_type") != "array":
        return False
    chunks = (array.chunks.read(number) for number in range(array.layout.chunk_count))
    has_files = any(f"{key}/".startswith(f"{name}/c/") for key in location.sizes(name))
    is_other_grid = listed is None and found.get("shape") == array.metadata["shape"]
    return is_other_grid or (has_files and all(values is None for values in chunks))


def _has_other_values(array: _StoreArray) -> bool:
    """Whether an axis was sorted or edited. Other machines may round its values differently."""
    axis = array.coordinate
    if axis is None or axis.dims != (axis.name,) or (stored := array.chunks.read(0)) is None:
        return False
    values = axis.values(np.arange(len(stored)))
    if values.dtype.kind != "f":
        return not np.array_equal(stored, values)
    rounding = 1e-12 * abs(np.nan_to_num(values)).max()
    return not np.allclose(stored, values, rtol=0, atol=rounding, equal_nan=True)


def _array_names(workload: Workload) -> list[str]:
    return [c.name for c in workload.coordinates] + [o.name for o in (*workload.outputs, STATUS)]


def prepare(location: Location, workload: Workload, layout: Layout, existing: Existing) -> None:
    """Make a new store, or restore what an old one has lost other than results."""
    arrays = _arrays(location, workload, layout, existing.record)
    if existing.record is None:
        # Until the record has an identity, a killed run leaves a store that the next one rebuilds.
        record.write_root(location, record.recorded(arrays=sorted({*existing.arrays, *arrays})), {})
        for name in existing.arrays:
            location.remove(name)
    elif location.is_local:
        for leftover in (x for name in arrays for x in location.sizes(name) if x.endswith(PARTIAL)):
            location.remove(leftover)
    members = {name: _restored(location, name, array) for name, array in arrays.items()}
    with ThreadPoolExecutor(SYNCING_THREADS) as threads:
        syncing = Syncing(location, threads)
        for name, array in arrays.items():
            chunks = range(array.layout.chunk_count if array.coordinate else 0)
            syncing.add([f"{name}/{METADATA}", *map(array.chunks.key, chunks)])
        syncing.wait()
    if existing.record is not None:
        _mend_root(location, existing.record, members)
        return
    run, revision = workload.provenance.identity, record.REVISION
    own = record.recorded(arrays=list(arrays), chunk=layout.chunk, identity=run, revision=revision)
    attributes = record.first_attributes(workload) | own
    record.write_copy(location, attributes)
    record.write_root(location, attributes, members)


def _restored(location: Location, name: str, array: _StoreArray) -> dict[str, Any]:
    """Write whatever is missing of its metadata, or of a coordinate. Returns the metadata."""
    metadata = read_document(location, key := f"{name}/{METADATA}")
    if metadata.get("node_type") != "array" or not is_laid_out_alike(metadata, array.metadata):
        metadata = array.metadata
        location.make_room_for(key)
        location.replace(key, json.dumps(metadata, indent=2).encode())
    if array.coordinate is not None:
        for number in range(array.layout.chunk_count):
            if array.chunks.read(number) is None:
                points = array.layout.points(number)
                values = array.coordinate.values(points.ravel())
                array.chunks.write(number, values.reshape(points.shape))
    return metadata


def _mend_root(location: Location, found: Record, members: dict[str, Any]) -> None:
    """The variables and attributes that a user has added stay."""
    root = read_document(location, METADATA)
    listed = record.consolidated(root)
    if not found.is_only_in_copy and listed.keys() >= members.keys():
        return
    documents = {name: read_document(location, f"{name}/{METADATA}") for name in location.names()}
    present = {name: x for name, x in documents.items() if "node_type" in x}
    kept = {name: x for name, x in listed.items() if name.partition("/")[0] in present}
    added = root.get("attributes", {}) if root.get("node_type") == "group" else {}
    record.write_root(location, {**added, **found.attributes}, kept | present)


def _arrays(
    location: Location, workload: Workload, layout: Layout, found: Record | None
) -> dict[str, _StoreArray]:
    """A store that was made without one of the coordinates stays without it."""
    coordinates = [x for x in workload.coordinates if found is None or x.name in found.arrays]
    arrays = {}
    for coordinate in coordinates:
        name, dtype = coordinate.name, coordinate.dtype
        own = _coordinate_layout(workload, coordinate)
        sizes = dict(zip(own.names, own.shape, strict=True))
        metadata = array_metadata(sizes, own.chunk, dtype, coordinate.attributes or {})
        chunks = ChunkedArray(location, name, own, (), dtype)
        arrays[name] = _StoreArray(metadata, chunks, own, coordinate)
    derived = [c for c in coordinates if c.dims != (c.name,)]
    for output in (*workload.outputs, STATUS):
        own, attributes = layout.without(output.without), output.attributes
        sizes = dict(zip(own.names, own.shape, strict=True)) | dict(output.sizes)
        if own_names := [c.name for c in derived if set(c.dims) <= sizes.keys()]:
            attributes["coordinates"] = " ".join(own_names)
        if output is STATUS:
            attributes["flag_values"] = [status.value for status in Status]
            attributes["flag_meanings"] = " ".join(status.name.lower() for status in Status)
        metadata = array_metadata(sizes, (*own.chunk, *output.shape), output.dtype, attributes)
        if np.dtype(output.dtype).kind in "iu":
            metadata["fill_value"] = output.fill_value
        chunks = ChunkedArray(location, output.name, own, output.shape, output.dtype)
        arrays[output.name] = _StoreArray(metadata, chunks, own)
    return arrays


def _coordinate_layout(workload: Workload, coordinate: Coordinate) -> Layout:
    shape = tuple(workload.all_sizes[name] for name in coordinate.dims)
    chunk: list[int] = []
    for size in reversed(shape):
        chunk.insert(0, max(1, min(size, _COORDINATE_CHUNK // math.prod(chunk))))
    return Layout(coordinate.dims, shape, tuple(chunk))
