"""What the workloads with a spectrum share: following levels along an axis, or labelling them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.backends.stacks import dagger, squared_modulus
from gpuflow.engine.workload import Batch
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr.grid import FREE, Grid
from gpuflow.expr.moving_bases import moving_along, transported
from gpuflow.expr.subsystems import Subsystems
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import TrackingState, track
from gpuflow.measure.flags import Measured
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.outputs import Arrays, Output, per_level
from gpuflow.solution import STATUS, Solution, Status
from gpuflow.workloads.common import guides
from gpuflow.workloads.common.guides import Levels


class Bases(NamedTuple):
    """What it takes to compare the vectors of two points."""

    grid: Grid
    subsystems: Subsystems
    embedding: FixedMatrix | None

    def transported(
        self, vectors: Array, axis: str, old: Batch, new: Batch, backend: Backend
    ) -> Array:
        """From the bases of the old points to those of the new, which differ along the axis."""
        if not moving_along(axis, self.subsystems):
            return vectors
        ends, embedding = (x.on(self.grid, backend) for x in (old, new)), self.embedding
        vectors = vectors if embedding is None else embedding.apply(vectors, backend)
        vectors = transported(vectors, self.subsystems, axis, *ends)
        return vectors if embedding is None else embedding.adjoint().apply(vectors, backend)


class LevelSolver(ABC):
    """A solver whose levels can be tracked, labelled, or kept as a guide has them."""

    def __init__(
        self,
        outputs: Sequence[Output],
        backend: Backend,
        bases: Bases,
        line_axis: str | None,
        labels: Sequence[int] = (),
    ) -> None:
        """With `labels`, only the levels that match those states of the basis are kept."""
        self.outputs, self.backend, self.labels = outputs, backend, list(labels)
        self._bases, self._line_axis, self._names = bases, line_axis, [x.name for x in outputs]
        self._kept = outputs[0].sizes["level"]
        self.methods: set[str] = set()

    @abstractmethod
    def solve(self, batch: Batch) -> Measured:
        """With the vectors, if there are labels or a line axis, or if the batch has a guide."""

    @abstractmethod
    def levels(self, found: Measured, batch: Batch) -> Levels: ...

    @abstractmethod
    def first_vectors(self, batch: Batch, vectors: Array, rows: Array) -> Array:
        """The vectors (rows, n, n) that set the order of a line that starts at those points."""

    @abstractmethod
    def matches(self, points: np.ndarray, stored: Arrays, found: Measured) -> np.ndarray | None:
        """Each stored level's place (points, k) among those found again; None if unclear."""

    def compute(self, batch: Batch) -> Solution:
        found = self.solve(batch)
        return (
            self._guided(found, batch, batch.guide) if batch.guide else self.ordered(found, batch)
        )

    def ordered(self, found: Measured, batch: Batch) -> Solution:
        xp = self.backend.xp
        if self.labels:
            order = best_matches(squared_modulus(found.vectors), self.backend)
            order = order[:, xp.asarray(self.labels)]
            return self.in_order(found, batch, order, self._weights_of_labels(found, order))
        if batch.guide is None:
            return found.on_host(self._names, self.backend)
        return self.in_order(found, batch, xp.tile(xp.arange(self._kept), (len(batch.points), 1)))

    def _weights_of_labels(self, found: Measured, order: Array) -> Array:
        xp = self.backend.xp
        rows, labels = xp.arange(len(order))[:, None], xp.asarray(self.labels)
        return squared_modulus(found.vectors[rows, labels, order[:, : self._kept]])

    def _guided(self, found: Measured, batch: Batch, guide: Arrays) -> Solution:
        backend, prefix = self.backend, guides.FREE_PREFIX
        free = {k.removeprefix(prefix): x for k, x in guide.items() if k.startswith(prefix)}
        modes, old = backend.xp.asarray(guide[guides.MODES]), batch._replace(free=free)
        modes = self._bases.transported(modes, FREE.name, old, batch, backend)
        weights = squared_modulus(dagger(modes) @ found.vectors)
        order, overlap = best_matches(weights, backend), guide.get("overlap")
        if self.labels and not self._line_axis:
            overlap = self._weights_of_labels(found, order)
        weights = backend.to_host(reordered(weights, order[:, : self._kept], backend.xp))
        return self.in_order(found, batch, order, overlap, weights)

    def follow(self, lines: Batch, state: TrackingState | None) -> tuple[Solution, TrackingState]:
        batch = lines.flat()
        found = self.solve(batch)
        is_good = (found.status == Status.GOOD).reshape(lines.points.shape)
        first = partial(self.first_vectors, batch, found.vectors)
        if self.labels:
            first = partial(self._labelled_first, found.vectors.shape[1])

        def transport(vectors: Array, old: np.ndarray) -> Array:
            ends = batch._replace(points=old), batch
            return self._bases.transported(vectors, str(self._line_axis), *ends, self.backend)

        order, overlap, state = track(
            found.vectors, lines.points, is_good, state, first, transport, self.backend
        )
        return self.in_order(found, batch, order, overlap[:, : self._kept]), state

    def _labelled_first(self, size: int, rows: Array) -> Array:
        others = np.setdiff1d(np.arange(size), self.labels)
        return self.backend.xp.asarray(np.eye(size)[:, [*self.labels, *others]])

    def in_order(
        self,
        found: Measured,
        batch: Batch,
        order: Array,
        overlap: MaybeArray = None,
        weights: np.ndarray | None = None,
    ) -> Solution:
        """`order` starts with the levels that are kept. `weights` are as a guide describes them."""
        xp, guide = self.backend.xp, {}
        if batch.guide is not None:
            guide = self._guide(found, batch, order, weights)
            guide |= {} if overlap is None else {"overlap": self.backend.to_host(overlap)}
        order = order[:, : self._kept]
        for output in (x for x in self.outputs if x.name in found.arrays):
            for axis in (1 + list(output.sizes).index(dim) for dim in output.level_dims):
                levels_last = found.arrays[output.name].swapaxes(axis, -1)
                found.arrays[output.name] = reordered(levels_last, order, xp).swapaxes(axis, -1)
        found.arrays["overlap"] = overlap
        kept = {k: reordered(x, order, xp) for k, x in found.doubts.items() if x.shape[1] > 1}
        found.doubts |= kept
        return replace(found.on_host(self._names, self.backend), guide=guide)

    def _guide(
        self, found: Measured, batch: Batch, first: Array, weights: np.ndarray | None
    ) -> Arrays:
        levels, first = self.levels(found, batch), self.backend.to_host(first)
        ranks = np.full(levels.values.shape, first.shape[1])
        np.put_along_axis(ranks, first, np.arange(first.shape[1]), axis=1)
        order = ranks.argsort(axis=1, kind="stable")
        levels = levels._replace(values=np.take_along_axis(levels.values, order, axis=1))
        modes = np.take_along_axis(self.backend.to_host(found.vectors), order[:, None], axis=2)
        free = {guides.FREE_PREFIX + name: x for name, x in (batch.free or {}).items()}
        described = guides.described(levels, self._kept, batch.guide or {}, weights)
        return described | free | {guides.MODES: modes.astype(complex)}

    def state_after(self, points: np.ndarray, stored: Arrays) -> TrackingState | None:
        """From the last valid point of each line, if all those are good."""
        is_good = stored[STATUS.name] == Status.GOOD
        # A point of status 2 may have had only a doubt, and then the line went through it.
        is_valid = stored[STATUS.name] != Status.INVALID
        last = np.arange(len(points)), points.shape[1] - 1 - is_valid[:, ::-1].argmax(axis=1)
        if not is_good[last].all():
            return None
        found, xp = self.solve(Batch(points[last], {})), self.backend.xp
        order = self.matches(points[last], {k: x[last] for k, x in stored.items()}, found)
        if order is None:
            return None
        return TrackingState(reordered(found.vectors, xp.asarray(order), xp), points[last])


def require_axis(track: str | None, grid: Grid) -> None:
    if track is not None and track not in grid.names:
        hint = suggestion(track, grid.names)
        raise WorkflowError(f"must name an axis, but is '{track}'{hint}", ("track",))


def overlap_output(levels: int, axis: str | None) -> Output:
    """Below 1/2, another mode may have as good a claim to the level's label."""
    description = f"squared overlap with {'the point before' if axis else 'the product state'}"
    output = per_level("overlap", {"level": levels}, "float64", description)
    return output._replace(
        details=(("along", axis),) if axis else (), doubtful_below=0.5, is_estimate=True
    )
