"""What the workloads with a spectrum share: following levels along an axis, or labelling them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.backends.stacks import squared_modulus
from gpuflow.engine.workload import Batch
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.moving_bases import moving_along, transported
from gpuflow.expr.points import Points
from gpuflow.expr.subsystems import Subsystems
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import TrackingState, track
from gpuflow.measure.flags import Measured
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.outputs import Arrays, Output, per_level
from gpuflow.solution import STATUS, Solution, Status


class Bases(NamedTuple):
    """What it takes to compare vectors along the tracked axis."""

    grid: Grid
    axis: str
    subsystems: Subsystems
    embedding: FixedMatrix | None

    @classmethod
    def of(
        cls, grid: Grid, axis: str | None, subsystems: Subsystems, embedding: FixedMatrix | None
    ) -> "Bases | None":
        """None if the vectors' entries can be compared as they are."""
        return (
            cls(grid, axis, subsystems, embedding)
            if axis and moving_along(axis, subsystems)
            else None
        )

    def transported(self, vectors: Array, old: Array, new: Array, backend: Backend) -> Array:
        ends, embedding = (Points(self.grid, x, backend) for x in (old, new)), self.embedding
        vectors = vectors if embedding is None else embedding.apply(vectors, backend)
        vectors = transported(vectors, self.subsystems, self.axis, *ends)
        return vectors if embedding is None else embedding.adjoint().apply(vectors, backend)


class LevelSolver(ABC):
    """A solver whose outputs can have their levels put in tracked order, or labelled."""

    def __init__(
        self,
        outputs: Sequence[Output],
        backend: Backend,
        bases: Bases | None,
        labels: Sequence[int] = (),
    ) -> None:
        """With `labels`, only the levels that match those states of the basis are kept."""
        self.outputs, self.backend, self.labels = outputs, backend, list(labels)
        self._bases, self._names = bases, [x.name for x in outputs]
        self.methods: set[str] = set()

    @abstractmethod
    def solve(self, batch: Batch) -> Measured: ...

    @abstractmethod
    def first_vectors(self, points: np.ndarray, vectors: Array, rows: Array) -> Array:
        """The vectors (rows, n, n) that set the order of a line that starts at those points."""

    @abstractmethod
    def matches(self, points: np.ndarray, stored: Arrays, found: Measured) -> np.ndarray | None:
        """Each stored level's place (points, k) among those found again; None if unclear."""

    def compute(self, batch: Batch) -> Solution:
        return self.ordered(self.solve(batch), batch)

    def ordered(self, found: Measured, batch: Batch) -> Solution:
        if not self.labels:
            return found.on_host(self._names, self.backend)
        xp, weights = self.backend.xp, squared_modulus(found.vectors)
        order = best_matches(weights, self.backend)[:, labels := xp.asarray(self.labels)]
        return self.in_order(found, order, weights[xp.arange(len(order))[:, None], labels, order])

    def follow(self, lines: Batch, state: TrackingState | None) -> tuple[Solution, TrackingState]:
        found, points = self.solve(lines.flat()), lines.points
        is_good = (found.status == Status.GOOD).reshape(points.shape)
        first = partial(self.first_vectors, points.ravel(), found.vectors)
        if self.labels:
            first = partial(self._labelled_first, found.vectors.shape[1])
        order, overlap, state = track(
            found.vectors, points, is_good, state, first, self._transported, self.backend
        )
        kept = slice(len(self.labels) or None)
        return self.in_order(found, order[:, kept], overlap[:, kept]), state

    def _transported(self, vectors: Array, old: np.ndarray, new: np.ndarray) -> Array:
        return self._bases.transported(vectors, old, new, self.backend) if self._bases else vectors

    def _labelled_first(self, size: int, rows: Array) -> Array:
        others = np.setdiff1d(np.arange(size), self.labels)
        return self.backend.xp.asarray(np.eye(size)[:, [*self.labels, *others]])

    def in_order(self, found: Measured, order: Array, overlap: MaybeArray = None) -> Solution:
        xp = self.backend.xp
        for output in (x for x in self.outputs if x.name in found.arrays):
            for axis in (1 + list(output.sizes).index(dim) for dim in output.level_dims):
                levels_last = found.arrays[output.name].swapaxes(axis, -1)
                found.arrays[output.name] = reordered(levels_last, order, xp).swapaxes(axis, -1)
        found.arrays["overlap"] = overlap
        kept = {k: reordered(x, order, xp) for k, x in found.doubts.items() if x.shape[1] > 1}
        found.doubts |= kept
        return found.on_host(self._names, self.backend)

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
