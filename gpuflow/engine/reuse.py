"""Taking points from an earlier run, on other axes or on an input that has since grown."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np

from gpuflow.engine.input_matching import EarlierInput, offsets_in_grown
from gpuflow.engine.store.reader import Stored
from gpuflow.engine.store.record import read_record
from gpuflow.engine.workload import Batch, Identity, LineSolver, Solver, Workload
from gpuflow.errors import RunError, WorkflowError
from gpuflow.inputs.tables import numbers_in
from gpuflow.outputs import Arrays
from gpuflow.solution import Origin, Solution, Status, corner

_ROUNDING = 1e-14
_CHUNKS_AT_HAND = 16


@dataclass(frozen=True)
class Source:
    url: str
    indices: tuple[np.ndarray, ...]  # for each value of each new axis, the old index, or -1
    identity: Identity  # of its run
    # Where its input lies in this run's, along each axis. None if they are known to be the same.
    offsets: tuple[int, ...] | None = None

    @property
    def points(self) -> int:
        """How many points are on both grids."""
        return math.prod(int((index >= 0).sum()) for index in self.indices)


def source_for(url: str, workload: Workload) -> Source:
    old, provenance, reader = Stored(url, workload.line_axis), workload.provenance, workload.reader

    def is_of_the_grid(key: str) -> bool:
        return key.startswith(provenance.grid_keys)

    if found := old.record.differences(
        provenance, lambda key: is_of_the_grid(key) or key in provenance.input_keys
    ):
        allowed = "its axes' values" if reader is None else "the length of its input"
        raise WorkflowError(f"{url} differs in more than {allowed}: {found}")
    if faults := old.record.faults(provenance):
        raise WorkflowError(f"{url} {faults}. Run without --reuse, or replace it with --overwrite")
    _require_same_arrays(old, workload.keeping(old.record.arrays))
    offsets = None
    if reader is not None and (
        reader.is_lazy or old.record.differences(provenance, is_of_the_grid)
    ):
        try:
            offsets = offsets_in_grown(
                old.results, old.layout, reader, list(workload.sizes.values())
            )
        except WorkflowError as error:
            raise WorkflowError(f"{url} cannot be reused: {error}") from None
    indices: list[np.ndarray] = []
    for k, (axis, size) in enumerate(workload.sizes.items()):
        index, old_size = np.arange(size), old.layout.shape[k]
        if reader is not None and axis in reader.chunks:
            index -= offsets[k] if offsets else 0
            index[(index < 0) | (index >= old_size)] = -1
        elif axis in workload.row_keys:
            index = _same_rows(old, workload, axis)
        elif provenance.grid_keys:
            values = next(x.values for x in workload.coordinates if x.name == axis)
            index = matches(values(index), _axis_values(old, axis))
        if axis == workload.line_axis and not np.array_equal(index, np.arange(old_size)):
            index[:] = -1
        indices.append(index)
    return Source(url, tuple(indices), old.record.identity, offsets)


def _require_same_arrays(old: Stored, workload: Workload) -> None:
    url, held = old.location.url, {output.name: output for output in old.outputs}
    if old.layout.names != tuple(workload.sizes):
        before, now = (", ".join(x) or "none" for x in (old.layout.names, workload.sizes))
        raise WorkflowError(
            f"the axes in {url} have other names or another order: {before}, not {now}"
        )
    for output in workload.outputs:
        own = held.get(output.name)
        fits = own is not None and (own.shape == output.shape or bool(workload.size_axes))
        if own is None or not fits or not np.can_cast(own.dtype, output.dtype):
            both = (
                ""
                if own is None
                else f": {own.shape} of {own.dtype}, not {output.shape} of {output.dtype}"
            )
            raise WorkflowError(f"the {output.name} in {url} has another shape or type{both}")


def _axis_values(old: Stored, axis: str) -> np.ndarray:
    try:
        return np.asarray(old.location.zarr_array(axis)[:])
    except (OSError, ValueError):
        raise WorkflowError(
            f"the axis {axis} of {old.location.url} is damaged; run its sweep again to mend it"
        ) from None


def _same_rows(old: Stored, workload: Workload, axis: str) -> np.ndarray:
    """Each row's index in the old table, or -1. Only the columns that are used must agree."""
    import pandas

    rows, used = np.arange(workload.sizes[axis]), workload.row_keys[axis] or {axis}
    new = pandas.DataFrame({x.name: x.values(rows) for x in workload.coordinates if x.name in used})
    before = pandas.DataFrame({name: _axis_values(old, name) for name in new})
    for name in (x for x in new if new[x].dtype.kind == "f" and before[x].dtype.kind == "O"):
        before[name] = numbers_in(before[name])
    places = before.drop_duplicates().reset_index(names="<old row>")
    return np.array(new.merge(places, how="left", on=list(new))["<old row>"].fillna(-1), int)


def matches(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Each new value's index among the old, or -1. Ranges round the same value differently."""
    if not (np.issubdtype(new.dtype, np.number) and np.issubdtype(old.dtype, np.number)):
        places = {value: k for k, value in enumerate(old.tolist())}
        return np.array([places.get(value, -1) for value in new.tolist()])
    order = np.argsort(old)
    above = np.minimum(np.searchsorted(old[order], new), len(old) - 1)
    below, above = order[np.maximum(above - 1, 0)], order[above]
    nearest = np.where(abs(old[below] - new) < abs(old[above] - new), below, above)
    allowed = _ROUNDING * abs(new)
    if _is_even(new) and _is_even(old):  # then the ends set the size of a rounding
        steps = min(abs(new[1] - new[0]), abs(old[1] - old[0]))
        largest_end = max(*abs(new[[0, -1]]), *abs(old[[0, -1]]))
        allowed = np.minimum(allowed + _ROUNDING / 8 * largest_end, 1e-6 * steps)
    allowed[(new % 1 == 0) & (old[nearest] % 1 == 0)] = 0  # seeds, however large
    return np.where(abs(old[nearest] - new) <= allowed, nearest, -1)


def _is_even(values: np.ndarray) -> bool:
    return len(values) > 2 and np.allclose(np.diff(values), values[1] - values[0], 1e-6, 0)


class Reuser:
    """A solver that copies the source's good points in intact chunks, and computes the others."""

    def __init__(self, source: Source, workload: Workload, solver: Solver) -> None:
        self._solver = cast(LineSolver, solver)
        old = Stored(source.url, workload.line_axis)
        self._indices, self._workload, self._layout = source.indices, workload, old.layout
        self._old, self._identity = old, source.identity
        self._input = None
        if source.offsets is not None and workload.reader is not None:
            self._input = EarlierInput(old.results, old.layout, workload.reader, source.offsets)
        self._chunk = lru_cache(_CHUNKS_AT_HAND)(self._read)
        self._good_lines = lru_cache(1024)(self._find_good_lines)
        self.devices, self.methods = (
            set(old.record.attributes[key]) for key in ("devices", "solvers")
        )

    def _read(self, number: int) -> Solution | None:
        arrays = self._old.results.stored(number)
        chunk = None if arrays is None else Solution.stored(arrays)
        if chunk is not None:
            chunk.origin[...] = np.where(
                chunk.status == Status.GOOD, Origin.REUSED, Origin.COMPUTED
            )
            if self._input is not None and not self._input.is_same(number):
                chunk.origin[chunk.status != Status.NOT_COMPUTED] = Origin.CHANGED
        # A run that overwrites a store changes its record first.
        record = read_record(self._old.location)
        if record is None or record.identity != self._identity:
            raise RunError(f"{self._old.location.url} was replaced while its points were reused")
        return chunk

    def _places(self, points: np.ndarray) -> list[tuple[int, np.ndarray, tuple[np.ndarray, ...]]]:
        """For each old chunk that has some of them: its number, which they are, and where."""
        if not self._indices:
            return [(0, np.zeros(1, int), ())]
        new = np.unravel_index(points, tuple(self._workload.sizes.values()))
        old = np.array([index[i] for index, i in zip(self._indices, new, strict=True)])
        rows = np.flatnonzero((old >= 0).all(axis=0))
        position, within = divmod(old[:, rows], np.array(self._layout.chunk)[:, None])
        numbers = self._layout.number(position)
        order = np.argsort(numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        return [(int(numbers[x[0]]), rows[x], tuple(within[:, x])) for x in groups if len(x)]

    def _find_good_lines(self, first: int) -> np.ndarray:
        """Through the row of old chunks that starts there, with length 1 along the line axis."""
        layout = self._layout
        axis = layout.names.index(str(layout.line_axis))
        good = np.ones_like(layout.points(first), bool).all(axis, keepdims=True)
        for number in range(first, first + layout.chunks_per_line):
            chunk = self._chunk(number)
            good &= chunk is not None and (chunk.origin == Origin.REUSED).all(axis, keepdims=True)
        return np.asarray(good)

    def has_lines(self, points: np.ndarray) -> np.ndarray:
        """For points (lines, length): whether each line is good all along the line axis."""
        found = np.zeros(len(points), bool)
        axis = self._layout.names.index(str(self._layout.line_axis))
        for number, rows, within in self._places(points[:, 0]):
            good = self._good_lines(number - number % self._layout.chunks_per_line)
            found[rows] = good[*within[:axis], 0, *within[axis + 1 :]]
        return found

    def copied(self, points: np.ndarray) -> Solution:
        """What the source has at these points. Only those whose origin is `REUSED` may be kept."""
        found = Solution.blank(self._workload.outputs, len(points))
        for number, rows, within in self._places(points):
            if (chunk := self._chunk(number)) is not None:
                for name in found.results.keys() & chunk.results.keys():
                    # Along an axis of sizes, either run may have the longer padding.
                    new, old = found.results[name], chunk.results[name]
                    shared = corner(map(min, new.shape[1:], old.shape[len(within) :]))
                    new[shared][rows] = old[shared][within]
                found.status[rows], found.origin[rows] = chunk.status[within], chunk.origin[within]
        return found

    def compute(self, batch: Batch) -> Solution:
        found = self.copied(batch.points)
        is_new = found.origin != Origin.REUSED
        if self._workload.joint_axes:
            groups = self._workload.groups(batch.points)
            is_new = np.isin(groups, groups[is_new])
            found.origin[is_new] = Origin.COMPUTED
        if is_new.any():
            found.put(is_new, self._solver.compute(batch.take(is_new)))
        return found

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """Only whole lines are reused, so the state covers only the lines that are computed."""
        points = lines.points
        found, is_new_line = self.copied(points.ravel()), ~self.has_lines(points)
        if (is_new := np.repeat(is_new_line, points.shape[1])).any():
            computed, state = self._solver.follow(lines.take(is_new_line), state)
            found.put(is_new, computed)
            found.origin[is_new] = Origin.COMPUTED
        return found, state

    def state_after(self, points: np.ndarray, stored: Arrays) -> Any:
        if not (is_new := ~self.has_lines(points)).any():
            return ()
        return self._solver.state_after(points[is_new], {k: x[is_new] for k, x in stored.items()})
