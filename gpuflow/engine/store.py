"""Creating, recognising and describing a result store. `docs/store.md` gives the format."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow._version import __version__
from gpuflow.engine import lease
from gpuflow.engine.chunks import ChunkedArray
from gpuflow.engine.location import PARTIAL, Location
from gpuflow.engine.plan import Layout
from gpuflow.engine.stored import FORMAT_VERSION, ROOT, require_known_format
from gpuflow.engine.tally import Tally
from gpuflow.engine.workload import STATUS, Coordinate, Identity, Status, Workload
from gpuflow.errors import WorkflowError, blame

_COORDINATE_CHUNK = 2**18
_MOST_DIFFERENCES = 6


class Existing(NamedTuple):
    arrays: list[str]  # those that gpuflow made
    chunk: tuple[int, ...] | None  # None if there is nothing to resume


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
            raise WorkflowError(
                f"{nearest} is a file, not a gpuflow store or a folder", ("output",)
            )
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise WorkflowError(f"there is no permission to write in {nearest}", ("output",))
    return location


def inspect(location: Location, workload: Workload, overwrite: bool) -> Existing:
    """What is at the output now. Refuses anything that the run may neither resume nor replace."""
    present = [n for n in location.names() if n != lease.FOLDER and not n.endswith(PARTIAL)]
    if not present:
        return Existing([], None)
    try:
        attributes = json.loads(location.read(ROOT) or b"")["attributes"]
        version, record = attributes["format_version"], json.loads(attributes["gpuflow"])
        ours = [name for name in record["arrays"] if _is_plain(name)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise WorkflowError(
            f"{location.url} exists and is not a gpuflow store; it is left alone, "
            "so choose another output",
            ("output",),
        ) from None
    with blame("output"):
        require_known_format(location.url, version)
    if overwrite or "identity" not in record:
        if foreign := sorted(set(present).intersection(_array_names(workload)).difference(ours)):
            raise WorkflowError(
                f"{location.url} holds '{foreign[0]}', which gpuflow did not write and would "
                "have to replace",
                ("output",),
            )
        return Existing(ours, None)
    if found := differences(Identity(*record["identity"]), workload.identity):
        raise WorkflowError(
            f"{location.url} holds a different run: {found}. "
            "Choose another output, or replace it with --overwrite",
            ("output",),
        )
    return Existing(ours, tuple(record["chunk"]))


def _is_plain(name: str) -> bool:
    """Whether it can only mean an entry of the store's own folder."""
    return name[:1] not in ("", ".") and not {"/", "\\"} & set(name)


def differences(old: Identity, new: Identity) -> str:
    if old.decisive == new.decisive:
        return ""
    shared = [name for name in new.explanatory if name in old.explanatory]
    pairs = [(name, old.explanatory[name], new.explanatory[name]) for name in shared]
    for name in {**new.decisive, **old.decisive}:
        pairs.append((name, old.decisive.get(name, "absent"), new.decisive.get(name, "absent")))
    found = []
    for name, before, after in pairs:
        was, now = (text.partition("#")[0].strip() for text in (before, after))
        if before != after:
            is_readable = was != now and "#" not in (before[:1], after[:1])
            found.append(
                f"{name} was {was or 'empty'} and is {now or 'empty'}"
                if is_readable
                else f"{name} differs"
            )
    more = len(found) - _MOST_DIFFERENCES
    return "; ".join(found[:_MOST_DIFFERENCES] + [f"and {more} more"] * (more > 0))


def _array_names(workload: Workload) -> list[str]:
    return [c.name for c in workload.coordinates] + [o.name for o in (*workload.outputs, STATUS)]


def prepare(location: Location, workload: Workload, layout: Layout, existing: Existing) -> None:
    """Make a new store, or restore what an old one has lost other than results."""
    names = _array_names(workload)
    if existing.chunk is None:
        # Until the record has an identity, a killed run leaves a store that the next one rebuilds.
        _write_root(location, {"arrays": sorted({*existing.arrays, *names})})
        for name in existing.arrays:
            location.remove(name)
    elif location.is_local:
        for leftover in (x for name in names for x in location.sizes(name) if x.endswith(PARTIAL)):
            location.remove(leftover)
    _write_array_metadata(location, workload, layout)
    for coordinate in workload.coordinates:
        _fill_coordinate(location, workload, coordinate)
    if existing.chunk is None:
        record = {"arrays": names, "chunk": layout.chunk, "identity": workload.identity}
        _write_root(location, record, first_attributes(workload), consolidate=names)


def _write_root(
    location: Location,
    record: Mapping[str, Any],
    attributes: Mapping[str, Any] | None = None,
    consolidate: Iterable[str] = (),
) -> None:
    """One write, so the attributes and the consolidated metadata appear together."""
    arrays = {name: json.loads(location.read(f"{name}/{ROOT}") or b"") for name in consolidate}
    own = {"format_version": FORMAT_VERSION, "gpuflow": json.dumps(record)}
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {**(attributes or {}), **own},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    location.replace(ROOT, json.dumps(root, indent=1).encode())


def _write_array_metadata(location: Location, workload: Workload, layout: Layout) -> None:
    import zarr
    from zarr.codecs import BytesCodec, Crc32cCodec

    store = location.zarr_store()

    def ensure(
        name: str, sizes: Mapping[str, int], chunk: tuple[int, ...], dtype: str, attributes: Any
    ) -> None:
        if location.is_file(f"{name}/{ROOT}"):
            return
        fill = {"f": math.nan, "c": complex(math.nan, math.nan)}.get(np.dtype(dtype).kind, 0)
        is_text = dtype == "str"
        zarr.create_array(
            store,
            name=name,
            shape=tuple(sizes.values()),
            chunks=tuple(max(1, length) for length in chunk),
            dtype=str if is_text else dtype,
            fill_value="" if is_text else fill,
            serializer="auto" if is_text else BytesCodec(endian="little"),
            filters=None,
            # Compression would halve the speed, save little and hide flipped bits.
            compressors=[Crc32cCodec()],
            dimension_names=tuple(sizes),
            attributes=attributes,
        )

    for coordinate in workload.coordinates:
        own = _coordinate_layout(workload, coordinate)
        ensure(
            coordinate.name,
            dict(zip(own.names, own.shape, strict=True)),
            own.chunk,
            coordinate.dtype,
            coordinate.attributes or {},
        )
    derived = [c for c in workload.coordinates if c.dims != (c.name,)]
    for output in (*workload.outputs, STATUS):
        attributes, sizes = output.attributes, {**workload.sizes, **output.sizes}
        if own_names := [c.name for c in derived if set(c.dims) <= sizes.keys()]:
            attributes["coordinates"] = " ".join(own_names)
        if output is STATUS:
            attributes["flag_values"] = [status.value for status in Status]
            attributes["flag_meanings"] = " ".join(status.name.lower() for status in Status)
        ensure(output.name, sizes, (*layout.chunk, *output.shape), output.dtype, attributes)


def _coordinate_layout(workload: Workload, coordinate: Coordinate) -> Layout:
    shape = tuple(workload.all_sizes[name] for name in coordinate.dims)
    chunk: list[int] = []
    for size in reversed(shape):
        chunk.insert(0, max(1, min(size, _COORDINATE_CHUNK // math.prod(chunk))))
    return Layout(coordinate.dims, shape, tuple(chunk))


def _fill_coordinate(location: Location, workload: Workload, coordinate: Coordinate) -> None:
    layout = _coordinate_layout(workload, coordinate)
    array = ChunkedArray(location, coordinate.name, layout)
    for number in range(layout.chunk_count):
        if array.read(number) is None:
            points = layout.points(number)
            array.write(number, coordinate.values(points.ravel()).reshape(points.shape))


def first_attributes(workload: Workload) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "workflow": workload.resolved,
        "versions": json.dumps({"gpuflow": __version__}),
        "devices": [],
        "solvers": [],
        "seconds": 0.0,
    }


def with_run(attributes: dict[str, Any], tally: Tally, seconds: float) -> dict[str, Any]:
    """The attributes with one more run's share."""
    return attributes | {
        "versions": json.dumps(json.loads(attributes["versions"]) | tally.versions),
        "devices": sorted({*attributes["devices"], *tally.devices}),
        "solvers": sorted({*attributes["solvers"], *tally.solvers}),
        "seconds": attributes["seconds"] + seconds,
    }


def update_attributes(
    location: Location, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> None:
    """Edits the document itself: zarr would drop the consolidated metadata beside them."""
    root = json.loads(location.read(ROOT) or b"")
    root["attributes"] = change(root["attributes"])
    location.replace(ROOT, json.dumps(root, indent=1).encode())
