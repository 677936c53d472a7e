"""Reading a result one plane of two axes at a time, and a large plane in strips."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xarray

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.report.opening import omega_of, workflow_of
from gpuflow.solution import Status

MOST_BYTES = 2**26  # that are read at once


def needed(
    data: xarray.Dataset, vectors: str, over: Sequence[str], all_levels: bool
) -> xarray.Dataset:
    """The `vectors`, the `phase` εT, and its `error`, which is NaN at a point that is not good."""
    if not {vectors, "quasienergy", "error", "status"} <= set(data.data_vars):
        raise WorkflowError(
            f"this needs the whole result of a floquet workflow with save: {vectors}"
        )
    if all_levels and "states" in workflow_of(data):
        raise WorkflowError("this needs all the levels, but the workflow's states keep only some")
    axes = list(map(str, data.status.dims))
    if isinstance(over, str) or len(over) != 2 or over[0] == over[1]:
        raise WorkflowError(f"two different axes are needed, but {over!r} was given")
    for axis in over:
        if axis not in axes:
            hint = suggestion(str(axis), axes) or f"; its axes are {', '.join(axes) or 'none'}"
            raise WorkflowError(f"the result has no axis '{axis}'{hint}")
    chosen = {
        "vectors": data[vectors],
        "phase": data.quasienergy * (math.tau / omega_of(data)),
        "error": data.error.where(data.status == Status.GOOD),
    }
    return xarray.Dataset(chosen).reset_coords(drop=True).transpose(*over, ...)


def over_planes(
    data: xarray.Dataset,
    over: Sequence[str],
    function: Callable[[xarray.Dataset], np.ndarray | float],
    sizes: dict[str, int],
) -> xarray.DataArray:
    """The function's value, with these sizes, for each combination of the other axes."""
    others = {str(dim): size for dim, size in data.error.sizes.items() if dim not in over}
    found = np.empty((*others.values(), *sizes.values()))
    # Small planes are read many at once, since they may share their chunks.
    room, lengths = MOST_BYTES * math.prod(others.values()) // data.nbytes, {}
    for dim, size in reversed(others.items()):
        lengths[dim] = max(1, min(size, room))
        room //= size
    for corner in itertools.product(*(range(0, others[dim], lengths[dim]) for dim in others)):
        block = data.isel(
            {dim: slice(k, k + lengths[dim]) for dim, k in zip(others, corner, strict=True)}
        )
        block = block.compute() if block.nbytes <= 2 * MOST_BYTES else block
        for index in np.ndindex(*(block.sizes[dim] for dim in others)):
            with np.errstate(all="ignore"):
                value = function(block.isel(dict(zip(others, index, strict=True))))
            found[*np.add(corner, index, dtype=int, casting="unsafe")] = value
    return xarray.DataArray(found, dims=(*others, *sizes))


def labelled(array: xarray.DataArray, data: xarray.Dataset, name: str) -> xarray.DataArray:
    """With a name, and those coordinates of the result that fit it."""
    sizes = array.sizes.items()
    fitting = {key: x.variable for key, x in data.coords.items() if x.sizes.items() <= sizes}
    return array.assign_coords(fitting).rename(name)


def strips(plane: xarray.Dataset, copies: int = 1, margin: int = 0) -> Iterator[xarray.Dataset]:
    """Stretches of the first axis, in memory, of which so many copies fit.

    Each has a margin of so many rows before and after it, round the torus.
    """
    axis, rows = plane.error.dims[0], len(plane.error)
    height = max(1, 4 * MOST_BYTES * rows // (plane.nbytes * copies))
    for first in range(0, rows, height):
        wanted = np.arange(first - margin, min(first + height, rows) + margin)
        yield plane.isel({axis: wanted % rows}).compute()


def torus_strips(plane: xarray.Dataset, copies: int) -> Iterator[tuple[xarray.Dataset, bool]]:
    """Strips with a margin of one row, and whether that last row lies across the seam."""
    rows = 0
    for strip in strips(plane, copies, margin=1):
        rows += len(strip.error) - 2
        yield strip, rows == len(plane.error)


def orientation(data: xarray.Dataset, over: Sequence[str]) -> int:
    """1 if both axes rise or both fall, else -1."""
    sign = 1
    for axis in over:
        directions = np.unique(np.sign(np.diff(data[axis].values)))
        if directions.tolist() not in ([1], [-1]):
            raise WorkflowError(f"{axis} must have several values, that only rise or only fall")
        sign *= int(directions[0])
    return sign


class Seam:
    """Tells whether a plane closes up into a torus, from the lengths of the steps across it."""

    _LONGER = 2.5  # than any step inside, that a step across the seam may be

    def __init__(self) -> None:
        self._inside = self._across = 0.0

    def add(self, along_first: np.ndarray, along_second: np.ndarray, is_closing: bool) -> None:
        """Lengths (rows, columns, ...) in a strip.

        Its last column leads across the seam, and so does its last row if it `is_closing`.
        """
        inside, across = [along_second[:, :-1], along_first[:-1]], [along_second[:, -1]]
        (across if is_closing else inside).append(along_first[-1])
        self._inside = np.max([self._inside, *(x.max(initial=0) for x in inside)])
        self._across = np.max([self._across, *(x.max(initial=0) for x in across)])

    @property
    def longest(self) -> float:
        return float(np.maximum(self._inside, self._across))

    @property
    def is_closed(self) -> bool:
        return bool(self._across <= self._LONGER * self._inside + 1e-4)
