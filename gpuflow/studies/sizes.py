"""Axes that change a size. Each size is a workload of its own, and their results are padded."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Identity, LineSolver, Provenance, Trial, Workload
from gpuflow.errors import AxisDependenceError, WorkflowError, listed
from gpuflow.inputs.identity import GRID_KEYS
from gpuflow.inputs.settings import SweepSettings
from gpuflow.outputs import SETS_A_SIZE, Arrays, Coordinate, Output
from gpuflow.solution import Solution, corner
from gpuflow.studies.inner import Build, widest


def over_sizes(settings: SweepSettings, build: Build) -> Workload:
    """An axis is one of sizes if the workflow cannot be built while it varies."""
    try:
        return build(settings)
    except AxisDependenceError as error:
        refusal = latest = error
    counts: dict[str, int] = {}
    while True:
        if not all(axis.whole and axis.name in settings.sweep for axis in latest.axes):
            raise latest
        counts |= {axis.name: axis.size for axis in latest.axes}
        counts = {name: counts[name] for name in settings.sweep if name in counts}
        subject = f"the {math.prod(counts.values()):,} sizes along {listed(counts)} are"
        limits.require_within(math.prod(counts.values()), limits.SIZES, subject, latest._key)
        try:
            places = itertools.product(*map(range, counts.values()))
            pins = (dict(zip(counts, place, strict=True)) for place in places)
            parts = [
                _one_size(settings.varied(pinned={**settings.variation.pinned, **x}), build)
                for x in pins
            ]
        except AxisDependenceError as error:
            latest = error
        else:
            return _after_trials(parts, partial(_joined, counts, refusal))


def _one_size(settings: SweepSettings, build: Build) -> Workload:
    try:
        return build(settings)
    except AxisDependenceError:
        raise
    except WorkflowError as error:
        place = listed(f"value {k + 1} of {name}" for name, k in settings.variation.pinned.items())
        error._cause += f" (for {place})"
        raise


def _after_trials(parts: list[Workload], join: Callable[[list[Workload]], Workload]) -> Workload:
    if not (trials := [x.trial for x in parts if x.trial]):
        return join(parts)

    def conclude(measured: list[Any]) -> Workload:
        return join([trial.conclude(x) for trial, x in zip(trials, measured, strict=True)])

    measure = partial(_measured, [x.measure for x in trials])
    return replace(join(parts), trial=Trial(measure, conclude, trials[0].why_not_sent))


def _measured(measures: Sequence[Callable[..., Any]], *args: Any, **keywords: Any) -> list[Any]:
    return [measure(*args, **keywords) for measure in measures]


def _joined(counts: Mapping[str, int], refusal: WorkflowError, parts: list[Workload]) -> Workload:
    """`refusal` says what depends on the axes, and is raised if the parts do not fit together."""
    first = parts[0]
    for key, axes in (("track", [first.line_axis]), ("find", first.joint_axes)):
        for name in counts.keys() & set(axes):
            cause = f"it cannot run along {name}, since that axis changes a size"
            raise WorkflowError(cause, (key,))
    if len({_outline(x) for x in parts}) > 1:
        raise refusal
    dearest = max(parts, key=lambda x: x.cost.core_seconds)
    joined = replace(
        dearest,
        summary=f"{len(parts)} sizes, up to {dearest.summary}",
        sizes={**first.sizes, **counts},
        outputs=widest(parts),
        cost=dearest.cost._replace(working_bytes=max(x.cost.working_bytes for x in parts)),
        provenance=_provenance([x.provenance for x in parts]),
        size_axes=tuple(counts),
        costs=tuple(x.cost for x in parts),
    )
    by_part = zip(*(x.coordinates for x in parts), strict=True)
    coordinates = tuple(_coordinate(joined, parts, x, refusal) for x in by_part)
    return replace(joined, coordinates=coordinates, solver=partial(SizesSolver, joined, parts))


def _outline(part: Workload) -> tuple[Any, ...]:
    """What all sizes must have in common."""
    decisive = part.provenance.identity.decisive
    return (
        *(decisive.get(GRID_KEYS[0] + name) for name in part.sizes),
        *((x.name, *x.sizes) for x in part.outputs),
        *(x.name for x in part.coordinates),
    )


def _provenance(parts: Sequence[Provenance]) -> Provenance:
    """What differs from size to size follows from the axes' values, as a coordinate does."""
    decisive = {}
    for key in dict.fromkeys(key for x in parts for key in x.identity.decisive):
        values = [x.identity.decisive.get(key, "") for x in parts]
        is_shared = len(set(values)) == 1
        decisive[key if is_shared else GRID_KEYS[1] + key] = "; ".join(dict.fromkeys(values))
    return replace(
        parts[0],
        identity=Identity(decisive, parts[0].identity.explanatory),
        input_paths=tuple({path: None for x in parts for path in x.input_paths}),
        corrections=tuple({fault: None for x in parts for fault in x.corrections}),
    )


def _coordinate(
    joined: Workload, parts: list[Workload], own: Sequence[Coordinate], refusal: WorkflowError
) -> Coordinate:
    dims = {dim for x in own for dim in x.dims}
    if dims <= joined.sizes.keys() - joined.size_axes:
        return own[0]
    if dims.isdisjoint(joined.sizes):
        counts = (math.prod(part.all_sizes[dim] for dim in dims) for part in parts)
        values = [x.values(np.arange(count)) for x, count in zip(own, counts, strict=True)]
        longest = int(np.argmax(list(map(len, values))))
        if all(np.array_equal(x, values[longest][: len(x)]) for x in values):
            return own[longest]
        if own[0].name in dims:
            raise refusal
        dims |= set(joined.size_axes)
    sizes = {dim: size for dim, size in joined.all_sizes.items() if dim in dims}
    dtype = "complex128" if any(x.dtype == "complex128" for x in own) else own[0].dtype
    values_at = partial(_coordinate_values, joined, parts, own, sizes, dtype)
    attributes = {SETS_A_SIZE: "yes"} if own[0].name in joined.size_axes else own[0].attributes
    return Coordinate(own[0].name, tuple(sizes), dtype, values_at, attributes)


def _coordinate_values(
    joined: Workload,
    parts: list[Workload],
    own: Sequence[Coordinate],
    sizes: Mapping[str, int],
    dtype: str,
    numbers: np.ndarray,
) -> np.ndarray:
    index = dict(zip(sizes, np.unravel_index(numbers, tuple(sizes.values())), strict=True))
    which = joined.size_number({dim: index.get(dim, 0 * numbers) for dim in joined.size_axes})
    fill = "" if dtype == "str" else Output("", {}, dtype, "").fill_value
    found = np.full(len(numbers), fill, object if dtype == "str" else dtype)
    for k in np.unique(which):
        shape = np.array([parts[k].all_sizes[dim] for dim in own[k].dims])
        place = np.array([index[dim] * (dim not in joined.size_axes) for dim in own[k].dims])
        rows = (which == k) & (place < shape[:, None]).all(axis=0)
        found[rows] = own[k].values(np.ravel_multi_index(tuple(place[:, rows]), tuple(shape)))
    return found.astype(dtype)


class SizesSolver:
    """A task has points of one size, but any batch may be given."""

    def __init__(self, joined: Workload, parts: Sequence[Workload], backend: Backend) -> None:
        self._joined, self._parts, self._backend = joined, parts, backend
        self._solvers: dict[int, LineSolver] = {}
        self.methods: set[str] = set()

    def _by_size(self, points: np.ndarray) -> list[tuple[int, np.ndarray]]:
        which = self._joined.size_number(self._joined.indices(points))
        return [(int(k), np.flatnonzero(which == k)) for k in np.unique(which)]

    def _solver(self, k: int) -> LineSolver:
        if k not in self._solvers:
            self._solvers[k] = cast(LineSolver, self._parts[k].solver(self._backend))
        return self._solvers[k]

    def _renumbered(self, points: np.ndarray) -> np.ndarray:
        index, shape = self._joined.indices(points), tuple(self._parts[0].sizes.values())
        return np.asarray(np.ravel_multi_index(tuple(index.values()), shape, mode="clip"))

    def _put(self, whole: Solution, rows: np.ndarray, k: int, part: Solution) -> None:
        whole.put(rows, part)
        whole.add_effort(part)
        self.methods = self.methods | self._solvers[k].methods

    def compute(self, batch: Batch) -> Solution:
        found = Solution.blank(self._joined.outputs, len(batch.points))
        for k, rows in self._by_size(batch.points):
            own = batch.take(rows)._replace(points=self._renumbered(batch.points[rows]))
            part = self._solver(k).compute(own)
            numbers = dict(zip(own.points.tolist(), batch.points[rows].tolist(), strict=True))
            part.raised = {numbers[point]: x for point, x in part.raised.items()}
            self._put(found, rows, k, part)
        return found

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        found, states = Solution.blank(self._joined.outputs, lines.points.size), dict(state or {})
        places = np.arange(lines.points.size).reshape(lines.points.shape)
        for k, rows in self._by_size(lines.points[:, 0]):
            own = lines.take(rows)._replace(points=self._renumbered(lines.points[rows]))
            part, states[k] = self._solver(k).follow(own, states.get(k))
            self._put(found, places[rows].ravel(), k, part)
        return found, states

    def state_after(self, points: np.ndarray, stored: Arrays) -> Any:
        states = {}
        for k, rows in self._by_size(points[:, 0]):
            boxes = {x.name: corner(x.shape) for x in self._parts[k].outputs}
            own = {name: x[boxes.get(name, ...)][rows] for name, x in stored.items()}
            states[k] = self._solver(k).state_after(self._renumbered(points[rows]), own)
        return None if any(x is None for x in states.values()) else states
