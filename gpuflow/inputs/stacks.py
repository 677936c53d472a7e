"""A stack of matrices that a workflow reads: described and checked here, and read by the tasks."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from gpuflow import limits
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.inputs import zarr_arrays
from gpuflow.inputs.files import fingerprint, reading
from gpuflow.inputs.paths import resolve, zarr_store
from gpuflow.inputs.settings import MappingOr, TextOrArray, shown
from gpuflow.inputs.snapshots import Snapshot
from gpuflow.inputs.stack_sources import GoodPoints, NpyFile, RandomStack, Watched
from gpuflow.inputs.zarr_arrays import Unpacked, dimension_names
from gpuflow.keys import Model, Positive
from gpuflow.linalg.dispatch import is_from, plain_array, working_type

MATRIX_DIMS = ("row", "column")


class StackSettings(Model):
    """Give path or random."""

    path: str | None = None
    """A zarr array or group, as a path or a URL, or a .npy file."""
    variable: str | None = None
    """Which variable of a group. Not needed if it has only one."""
    dims: list[str] | None = None
    """The matrix's two dimensions, rows first. Default: the last two."""
    random: list[Positive] | None = None
    """The shape of a stack of standard normal entries."""
    dtype: Literal["float16", "float32", "float64", "complex64", "complex128"] | None = None
    """The type of a random stack. Default: float64."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed of a random stack. Default: 0."""


StackInput = MappingOr[StackSettings, TextOrArray]


class Labels(NamedTuple):
    """A coordinate of the input. Dates stay as the numbers and attributes that encode them."""

    name: str
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]


class Positions(NamedTuple):
    """A coordinate as xarray would give it, for comparing it with that of another input."""

    name: str
    axes: tuple[int, ...]  # counted from the end: -2 for rows and -1 for columns
    values: np.ndarray


@dataclass(frozen=True)
class Stack:
    source: Any  # indexed by slices, in its own order of dimensions
    order: tuple[int, ...]  # of its dimensions, with the matrix's last
    sizes: dict[str, int]  # of the leading dimensions
    shape: tuple[int, int]
    dtype: np.dtype
    chunks: dict[str, int]  # along the leading dimensions, if it is read in chunks
    fingerprint: str = ""
    labels: tuple[Labels, ...] = ()
    paths: tuple[str, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    positions: tuple[Positions, ...] = ()
    unpacked: Unpacked | None = None  # of a packed array that was not opened through its group

    @property
    def identity(self) -> str:
        shape = " x ".join(map(str, (*self.sizes.values(), *self.shape)))
        marks = [self.fingerprint, list(self.sizes), self.order, *map(_label_mark, self.labels)]
        digest = hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]
        dtype = self.dtype if self.unpacked is None else self.unpacked.array.dtype
        return f"{shape} of {dtype.name} #{digest}"

    @property
    def entries(self) -> int:
        return math.prod((*self.sizes.values(), *self.shape))

    @property
    def matrix_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, region: Sequence[slice]) -> np.ndarray:
        """The matrices in a box of the leading dimensions, in native byte order and C order."""
        index = [slice(None)] * len(self.order)
        for axis, part in zip(self.order, region, strict=False):
            index[axis] = part
        values = np.asarray(self.source[tuple(index)]).transpose(self.order)
        return np.ascontiguousarray(values, self.dtype)


def _label_mark(labels: Labels) -> list[Any]:
    values = labels.values
    mark = values.ravel().tolist() if values.dtype.kind == "U" else fingerprint(values)
    return [labels.name, labels.dims, mark, labels.attributes.get("units")]


def open_stack(given: Any, folder: Path) -> Stack:
    if isinstance(given, str):
        given = StackSettings(path=given)
    if not isinstance(given, StackSettings):
        if not hasattr(given, "__array__"):
            raise WorkflowError(f"must be a path or a mapping, but is {shown(given)}")
        return _in_memory(given)
    keys = {key for key, value in given if value is not None}
    if given.random is not None and keys <= {"random", "dtype", "seed"}:
        source = RandomStack(tuple(given.random), np.dtype(given.dtype), given.seed or 0)
        stack = _described(source, source.shape, source.dtype)
        return replace(stack, fingerprint=f"seed {source.seed}")
    if given.path is None or not keys <= {"path", "variable", "dims"}:
        raise WorkflowError(
            "it must be {path, variable, dims} or {random, dtype, seed}, but has "
            + (", ".join(sorted(keys)) or "no keys")
        )
    url = resolve(given.path, folder)
    with reading(given.path, url):
        is_zarr = "://" in url or Path(url).is_dir()
        return replace(_zarr(url, given) if is_zarr else _npy(url, given), paths=(url,))


def _in_memory(given: Any) -> Stack:
    array = plain_array(given)
    stack = _described(array, array.shape, array.dtype)
    positions: tuple[Positions, ...] = ()
    if is_from("xarray", given) and hasattr(given, "coords"):
        found = ((name, x.dims, x.values) for name, x in given.coords.items())
        positions = _positions(found, given.dims, stack)
    return replace(stack, fingerprint=fingerprint(array), positions=positions)


def _npy(path: str, given: StackSettings) -> Stack:
    with open(path, "rb") as file:
        if file.read(6) != np.lib.format.MAGIC_PREFIX:
            raise WorkflowError("it is not a .npy file or a zarr array")
    _require_no_variable(given)
    source = Watched(NpyFile(path), ((Snapshot(path), None),))
    array = NpyFile(path).mapped()
    stack = _described(source, array.shape, array.dtype, matrix=given.dims)
    return replace(stack, fingerprint=source.fingerprint)


def _require_no_variable(given: StackSettings) -> None:
    if given.variable is not None:
        raise WorkflowError(f"it is a single array, so there is no variable '{given.variable}'")


def _zarr(url: str, given: StackSettings) -> Stack:
    import zarr

    if url.endswith(".npy") and "://" in url:
        raise WorkflowError("a .npy stack must be a local file; at a URL, use zarr")
    node = zarr_arrays.open_node(url := url.rstrip("/"))
    if isinstance(node, zarr.Array):
        _require_no_variable(given)
        parent, _, name = url.rpartition("/")
        try:
            group = zarr.open_group(zarr_store(parent), mode="r")
        except (OSError, ValueError):
            group = None
        if group is not None and _is_result(group):
            return _decoded(parent, group, name, given.dims)
        return _plain(node, url, group, given.dims)
    arrays = dict(node.arrays())
    if all(dimension_names(array) is not None for array in arrays.values()):
        return _decoded(url, node, given.variable, given.dims)
    name = _chosen(given.variable, sorted(arrays))
    return _plain(arrays[name], f"{url}/{name}", node, given.dims)


def _is_result(group: Any) -> bool:
    """Whether gpuflow wrote it. xarray replaces a group's attributes when it adds a variable."""
    if "status" not in group:
        return False
    meanings = str(group["status"].attrs.get("flag_meanings"))
    return "gpuflow" in group.attrs or meanings.startswith("not_computed good")


def _plain(array: Any, url: str, group: Any, matrix: list[str] | None) -> Stack:
    zarr_arrays.require_readable(array, url)
    unpacked, names = Unpacked.of(array), dimension_names(array)
    source = Watched(unpacked, ((Snapshot(url), array),))
    stack = _described(source, array.shape, unpacked.dtype, names, matrix, array.chunks)
    return replace(
        stack,
        fingerprint=source.fingerprint,
        positions=() if group is None else _stored_positions(array, group, stack),
        unpacked=unpacked if unpacked.packing else None,
    )


def _decoded(url: str, group: Any, variable: str | None, matrix: list[str] | None) -> Stack:
    import xarray

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about consolidated metadata, which any store may lack
        options: dict[str, Any] = {"chunks": None, "decode_times": False, "decode_timedelta": False}
        data = xarray.open_zarr(zarr_store(url), **options)
    is_result = _is_result(group)
    name = _chosen(variable, [str(n) for n in data.data_vars if n != "status" or not is_result])
    array = data[name]
    for key in (name, *array.coords):
        zarr_arrays.require_readable(group[key], f"{url}/{key}")
    if " since " in str(array.attrs.get("units")):
        raise WorkflowError(f"the array must hold numbers, but {name} holds dates")
    has_status = is_result and array.dims[: data.status.ndim] == data.status.dims
    source = Watched(
        GoodPoints(array.variable, data.status.variable) if has_status else array.variable,
        tuple((Snapshot(f"{url}/{x}"), group[x]) for x in [name, "status"][: 1 + has_status]),
    )
    dims = list(map(str, array.dims))
    stack = _described(source, array.shape, array.dtype, dims, matrix, array.encoding["chunks"])
    renamed = dict(zip([dims[axis] for axis in stack.order[-2:]], MATRIX_DIMS, strict=True))
    labels = []
    for key, coordinate in array.coords.items():
        values, own = coordinate.values, tuple(renamed.get(str(d), str(d)) for d in coordinate.dims)
        if values.dtype.kind not in "biufc":
            values = np.array(values.tolist(), str)
        attributes = {k: v for k, v in coordinate.attrs.items() if k != "bounds"}
        labels.append(Labels(renamed.get(str(key), str(key)), own, values, attributes))
    return replace(
        stack,
        fingerprint=source.fingerprint,
        labels=tuple(sorted(labels, key=lambda found: found.name)),
        attributes=dict(array.attrs),
        positions=_stored_positions(group[name], group, stack),
    )


def _stored_positions(array: Any, group: Any, stack: Stack) -> tuple[Positions, ...]:
    found = (
        (name, dimension_names(x) or [], zarr_arrays.coordinate_values(x))
        for name, x in zarr_arrays.coordinates_of(array, group)
    )
    return _positions(found, dimension_names(array) or [], stack)


def _positions(
    coordinates: Iterable[tuple[str, Sequence[str], np.ndarray]], dims: Sequence[str], stack: Stack
) -> tuple[Positions, ...]:
    from_the_end = {dim: stack.order.index(axis) - len(dims) for axis, dim in enumerate(dims)}
    return tuple(
        Positions(name, tuple(from_the_end[dim] for dim in own), values)
        for name, own, values in coordinates
        if own
    )


def _chosen(variable: str | None, names: list[str]) -> str:
    if variable in names or (variable is None and len(names) == 1):
        return variable or names[0]
    listed = ", ".join(sorted(names)) or "no variables"
    if variable is None:
        raise WorkflowError(f"it holds {listed}; name one with variable")
    hint = suggestion(variable, names) or f"; it holds {listed}"
    raise WorkflowError(f"it has no variable '{variable}'{hint}")


def _described(
    source: Any,
    shape: tuple[int, ...],
    dtype: np.dtype,
    names: list[str] | None = None,
    matrix: list[str] | None = None,
    chunks: Sequence[int] | None = None,
) -> Stack:
    if working_type(dtype) is None:
        raise WorkflowError(
            f"the array must hold numbers of at most double precision, but its type is {dtype}"
        )
    if len(shape) < 2:
        raise WorkflowError(f"the array needs at least two dimensions, but has shape {shape}")
    # A masked product whose mask keeps nothing has no blocks.
    if not all(size or (names and names[k] == "block") for k, size in enumerate(shape)):
        raise WorkflowError(f"the array is empty: it has shape {shape}")
    last = _matrix_axes(len(shape), names, matrix)
    leading = [axis for axis in range(len(shape)) if axis not in last]
    if names is None:
        names = ["batch"] if len(leading) == 1 else [f"batch_{axis}" for axis in leading]
    sizes = {names[axis]: shape[axis] for axis in leading}
    if len(sizes) < len(leading):
        raise WorkflowError(f"its dimensions must have different names, but are {names}")
    rows, columns = (shape[axis] for axis in last)
    entries, count = rows * columns, math.prod(sizes.values())
    limits.require_within(entries, limits.ARRAY_ENTRIES, f"{entries:,} entries in a matrix are")
    limits.require_within(count, limits.GRID_POINTS, f"{count:,} matrices are")
    limits.require_within(len(sizes), limits.AXES, f"{len(sizes)} leading dimensions are")
    along = {names[axis]: min(chunks[axis], shape[axis]) for axis in leading} if chunks else {}
    return Stack(source, (*leading, *last), sizes, (rows, columns), dtype.newbyteorder("="), along)


def _matrix_axes(count: int, names: list[str] | None, matrix: list[str] | None) -> list[int]:
    if matrix is None:
        return [count - 2, count - 1]
    if names is None:
        raise WorkflowError("dims cannot be used, since the array's dimensions have no names")
    if len(matrix) != 2 or len(set(matrix) & set(names)) != 2:
        raise WorkflowError(
            f"dims must be two of {', '.join(names)}, but is {', '.join(matrix) or 'empty'}"
        )
    return [names.index(name) for name in matrix]
