"""A stack of matrices that a workflow reads: described and checked here, and read by the tasks."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import google_crc32c
import numpy as np
from pydantic import Field, WithJsonSchema

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays.formats import entries_of, is_folder, open_array, reading
from gpuflow.inputs.arrays.found import FoundArray
from gpuflow.inputs.arrays.packing import Unpacked
from gpuflow.inputs.arrays.python_objects import of_object
from gpuflow.inputs.files import fingerprint
from gpuflow.inputs.labels import MATRIX_DIMS, Labels, labels_of, side_names
from gpuflow.inputs.paths import resolve
from gpuflow.inputs.settings import MappingOr, TextOrArray
from gpuflow.inputs.snapshots import FileStamps
from gpuflow.inputs.stack_sources import FileArray, GuardedSource, RandomStack
from gpuflow.keys import Model, Positive
from gpuflow.linalg.dense.svd import streaming
from gpuflow.linalg.dispatch import working_type

_DIMS_SCHEMA = {"type": "array", "items": {"type": ["string", "integer", "array"]}}
_LEAST_IN_A_BLOCK, _MOST_IN_A_BLOCK = 2**22, 2**26  # entries of a streamed matrix


class StackSettings(Model):
    """Give path or random."""

    path: TextOrArray = None
    """A zarr store or a file: NumPy, NetCDF, HDF5, MATLAB, Matrix Market or safetensors."""
    variable: str | None = None
    """Which member, such as run/H. Not needed if only one holds matrices."""
    dims: Annotated[list[Any] | None, WithJsonSchema(_DIMS_SCHEMA)] = None
    """The rows and columns: each a name, a position, or a list to join. Default: the last two."""
    random: list[Positive] | None = None
    """The shape of a stack of standard normal entries."""
    dtype: Literal["float16", "float32", "float64", "complex64", "complex128"] | None = None
    """The type of a random stack. Default: float64."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed of a random stack. Default: 0."""


StackInput = MappingOr[StackSettings, TextOrArray]


class Positions(NamedTuple):
    """A coordinate as xarray would give it, for comparing it with that of another input."""

    name: str
    axes: tuple[int, ...]  # counted from the end: -2 for rows and -1 for columns
    values: np.ndarray


class Cut(NamedTuple):
    """How the longer side of a streamed matrix is cut into blocks."""

    axis: int  # of the source: the first of those that make that side
    length: int
    step: int
    block_entries: int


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
    attributes: Mapping[str, Any] = field(default_factory=dict)
    positions: tuple[Positions, ...] = ()
    unpacked: Unpacked | None = None  # of a packed zarr array that was not opened through its group
    names: tuple[Labels, ...] = ()  # what the input calls its rows and columns
    is_lazy: bool = False  # then the fingerprint says nothing about its entries
    cut: Cut | None = None

    @property
    def is_streamed(self) -> bool:
        return self.cut is not None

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
        shape = values.shape[: len(self.sizes)] + self.shape
        return np.ascontiguousarray(values, self.dtype).reshape(shape)

    def blocks(self, place: Sequence[int]) -> Iterator[np.ndarray]:
        """One streamed matrix, a block of rows at a time. A wide one comes transposed."""
        assert self.cut is not None
        index, (rows, columns) = [slice(None)] * len(self.order), self.shape
        for axis, at in zip(self.order, place, strict=False):
            index[axis] = slice(at, at + 1)
        for first in range(0, self.cut.length, self.cut.step):
            index[self.cut.axis] = slice(first, min(first + self.cut.step, self.cut.length))
            values = np.asarray(self.source[tuple(index)]).transpose(self.order)
            values = np.ascontiguousarray(values, self.dtype)
            yield values.reshape(-1, columns) if rows >= columns else values.reshape(rows, -1).T

    def checksums(self, region: Sequence[slice]) -> np.ndarray:
        """Of each streamed matrix in a box of the leading dimensions."""
        found = np.zeros([part.stop - part.start for part in region], "<u4")
        for offsets in np.ndindex(found.shape):
            for block in self.blocks([x.start + k for x, k in zip(region, offsets, strict=True)]):
                # Row by row, so that it does not matter where the blocks are cut.
                entries = block.ravel().view(np.uint8)
                found[offsets] = google_crc32c.extend(int(found[offsets]), entries)
        return found

    def read_broadcast(self, region: Sequence[slice], own_axes: int = 0) -> np.ndarray:
        """For a box of a grid whose last axes are its leading ones, but for so many of its own.

        It is read once along an axis that it lacks, or along which it has length 1.
        """
        sizes = list(self.sizes.values())
        outer, inner = sizes[: len(sizes) - own_axes], sizes[len(sizes) - own_axes :]
        own = zip(region[len(region) - len(outer) :], outer, strict=True)
        values = self.read([part if size > 1 else slice(None) for part, size in own])
        box = [part.stop - part.start for part in region]
        return np.broadcast_to(values, (*box, *inner, *self.shape))


def _label_mark(labels: Labels) -> list[Any]:
    values = labels.values
    mark = values.ravel().tolist() if values.dtype.kind == "U" else fingerprint(values)
    return [labels.name, labels.dims, mark, labels.attributes.get("units")]


def holds_vectors(given: Any) -> bool:
    """Whether its `dims` has a single side. Such a stack is read as one of columns."""
    return isinstance(given, StackSettings) and len(given.dims or ()) == 1


def open_stack(given: Any, folder: Path, may_stream: bool = False, vectors: bool = False) -> Stack:
    """With `may_stream`, a large matrix that is far from square is read only in blocks."""
    if not isinstance(given, StackSettings):
        given = StackSettings(path=given)
    if holds_vectors(given) and not vectors:
        raise WorkflowError("dims must give the rows and the columns, but has one entry")
    keys = {key for key, value in given if value is not None}
    if given.random is not None and keys <= {"random", "dtype", "seed"}:
        source = RandomStack(tuple(given.random), np.dtype(given.dtype), given.seed or 0)
        stack = _described(FoundArray(source, source.shape, source.dtype), None, may_stream=False)
        return replace(stack, fingerprint=f"seed {source.seed}")
    if given.path is None or not keys <= {"path", "variable", "dims"}:
        raise WorkflowError(
            "it must be {path, variable, dims} or {random, dtype, seed}, but has "
            + (", ".join(sorted(keys)) or "no keys")
        )
    if isinstance(given.path, str):
        url = resolve(given.path, folder)
        with reading(given.path, url):
            return _in_file(url, given, may_stream)
    stack = _described(of_object(given.path, given.variable), given.dims, may_stream)
    if isinstance(stack.source, np.ndarray):
        return replace(stack, fingerprint=fingerprint(stack.source))
    return replace(stack, fingerprint="lazy", is_lazy=True)


def _in_file(url: str, given: StackSettings, may_stream: bool) -> Stack:
    with open_array(url, given.variable) as found:
        stack, files = _described(found, given.dims, may_stream), found.files
        if is_folder(url):
            source = found.source
            if isinstance(source, Unpacked) and source.packing:
                stack = replace(stack, unpacked=source)
        else:
            entries_of(found, (slice(1),) * len(found.shape))  # a cut file is refused now
            source, files = FileArray(url, given.variable), ((url, None), *files)
    watched = GuardedSource(source, tuple((FileStamps(path), array) for path, array in files))
    mark = watched.fingerprint if is_folder(url) else _member_mark(watched, given.variable)
    return replace(stack, source=watched, fingerprint=mark, paths=(url,))


def _member_mark(file: GuardedSource, variable: str | None) -> str:
    """Two members of one file have the same files, but are different inputs."""
    return file.fingerprint if variable is None else f"{file.fingerprint} {variable.strip('/')}"


def _described(found: FoundArray, matrix: list[Any] | None, may_stream: bool) -> Stack:
    shape, dtype = found.shape, found.dtype
    if working_type(dtype) is None:
        raise WorkflowError(
            f"the array must hold numbers of at most double precision, but its type is {dtype}"
        )
    if " since " in str(found.attributes.get("units")):
        raise WorkflowError("the array must hold numbers, but holds dates")
    if len(shape) < len(matrix or MATRIX_DIMS):
        raise WorkflowError(f"the array needs at least two dimensions, but has shape {shape}")
    # A masked product whose mask keeps nothing has no blocks.
    if not all(size or (found.dims and found.dims[k] == "block") for k, size in enumerate(shape)):
        raise WorkflowError(f"the array is empty: it has shape {shape}")
    sides = _sides(len(shape), found.dims, matrix)
    leading = [axis for axis in range(len(shape)) if axis not in (*sides[0], *sides[1])]
    names = default_names(len(leading)) if found.dims is None else [found.dims[k] for k in leading]
    sizes = {name: shape[axis] for name, axis in zip(names, leading, strict=True)}
    if len(sizes) < len(leading):
        raise WorkflowError(f"its dimensions must have different names, but are {found.dims}")
    rows, columns = (math.prod(shape[axis] for axis in side) for side in sides)
    cut = _cut(found, sides[rows < columns][0], (rows, columns)) if may_stream else None
    entries, count = rows * columns if cut is None else cut.block_entries, math.prod(sizes.values())
    part = "a matrix" if cut is None else "the smallest block of a matrix"
    limits.require_within(entries, limits.ARRAY_ENTRIES, f"{entries:,} entries in {part} are")
    limits.require_within(count, limits.GRID_POINTS, f"{count:,} matrices are")
    limits.require_within(len(sizes), limits.AXES, f"{len(sizes)} leading dimensions are")
    chunks = found.chunks or [1] * len(shape)
    labels = labels_of(found, sides)
    from_the_end = {dim: k - len(sizes) - 2 for k, dim in enumerate((*sizes, *MATRIX_DIMS))}
    own_names = list(side_names(found, sides, labels))
    called = {x.dims[0]: x.name for x in own_names}
    return Stack(
        found.source,
        (*leading, *sides[0], *sides[1]),
        sizes,
        (rows, columns),
        dtype.newbyteorder("="),
        {name: min(chunks[axis], shape[axis]) for name, axis in zip(names, leading, strict=True)},
        labels=tuple(labels) if found.keeps_coordinates else (),
        attributes=dict(found.attributes),
        positions=tuple(
            Positions(
                called.get(x.name, x.name), tuple(from_the_end[d] for d in x.dims), x.decoded()
            )
            for x in labels
            if x.dims
        ),
        names=tuple(own_names),
        cut=cut,
    )


def _cut(found: FoundArray, axis: int, shape: tuple[int, int]) -> Cut | None:
    """In whole chunks where they are small enough. None if the matrix is better read at once."""
    length, chunk = found.shape[axis], found.chunks[axis] if found.chunks else 1
    would_read_again = chunk >= length and math.prod(shape) <= limits.ARRAY_ENTRIES
    if found.is_read_whole or would_read_again or not streaming.is_worth_it(shape):
        return None
    entries_each = math.prod(shape) // length
    wanted = max(_LEAST_IN_A_BLOCK, streaming.LEAST_ASPECT * min(shape) ** 2) / entries_each
    step = min(chunk * math.ceil(wanted / chunk), max(1, _MOST_IN_A_BLOCK // entries_each))
    return Cut(axis, length, step, step * entries_each)


def default_names(count: int) -> list[str]:
    """Those of so many leading dimensions that have none."""
    return ["batch"] if count == 1 else [f"batch_{axis}" for axis in range(count)]


def is_default_name(name: str) -> bool:
    return re.fullmatch(r"batch(_\d+)?", name) is not None


def _sides(count: int, names: Sequence[str] | None, matrix: list[Any] | None) -> list[list[int]]:
    """The axes that make the rows, and those that make the columns."""
    if matrix is None:
        return [[count - 2], [count - 1]]
    groups = [side if isinstance(side, list) else [side] for side in matrix]
    given = [dim for group in groups for dim in group]
    if names is None and any(isinstance(dim, str) for dim in given):
        raise WorkflowError(
            "the array's dimensions have no names, so dims must count them, as in [0, [1, 2]]"
        )
    known: dict[Any, int] = {k: k % count for k in range(-count, count)}
    known |= {name: axis for axis, name in enumerate(names or ())}
    axes = {known.get(dim) if type(dim) in (str, int) else None for dim in given}
    if len(groups) not in (1, 2) or not all(groups) or None in axes or len(axes) < len(given):
        listed = ", ".join(names or map(str, range(count)))
        raise WorkflowError(
            f"dims must be two of {listed}, or two lists of them, with none twice, but is {matrix}"
        )
    return [[known[dim] for dim in group] for group in (*groups, [])[:2]]
