"""What the workloads with a spectrum share: following levels along an axis, and real values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import squared_modulus
from gpuflow.engine.causes import CAUSE, cause_codes
from gpuflow.engine.workload import STATUS, Batch, Status
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.moving_bases import moving_along, transported
from gpuflow.expr.points import Points
from gpuflow.expr.subsystems import Subsystems
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import TrackingState, track
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.outputs import Arrays, Output, per_level

IMAGINARY_WITHIN = 1e-9
NOT_MEASURABLE = "a measured operator is NaN or Inf, or is not Hermitian"


class Levels(NamedTuple):
    arrays: dict[str, Array]  # (points, ...), on the device
    status: np.ndarray
    vectors: Array  # (points, n, k), in columns; they are needed only for tracking or labels
    causes: np.ndarray  # the codes of why points are flagged
    # By cause, masks (points, k) or (points, 1) of levels that no further steps would make right.
    # They give a good point status 2 once it is known that the level is kept.
    doubts: Mapping[str, Array] = {}

    def flags(self, backend: Backend) -> Arrays:
        status, causes = self.status, self.causes
        if self.doubts:
            masks = {cause: x.view(np.uint8).max(axis=1) > 0 for cause, x in self.doubts.items()}
            codes = cause_codes(masks, len(status), backend) * (status == Status.GOOD)
            status, causes = np.where(codes, np.uint8(Status.NOT_CONVERGED), status), causes + codes
        return {STATUS.name: status, CAUSE: causes}

    def on_host(self, backend: Backend) -> Arrays:
        return {name: backend.to_host(x) for name, x in self.arrays.items()} | self.flags(backend)

    def with_rows(self, rows: np.ndarray, new: "Levels", backend: Backend) -> "Levels":
        """With other results for some of the points. The arrays may be changed in place."""
        xp, on_device = backend.xp, backend.xp.asarray(rows)

        def replaced(old: Array, part: Array) -> Array:
            old = old.astype(np.result_type(old.dtype, part.dtype), copy=False)
            old[on_device] = part
            return old

        self.status[rows], self.causes[rows] = new.status, new.causes
        arrays = {name: replaced(x, new.arrays[name]) for name, x in self.arrays.items()}
        vectors = None if self.vectors is None else replaced(self.vectors, new.vectors)
        doubts = {k: xp.zeros((len(self.status), x.shape[1]), bool) for k, x in new.doubts.items()}
        doubts |= self.doubts
        for cause, mask in doubts.items():
            mask[on_device] = new.doubts.get(cause, False)
        return self._replace(arrays=arrays, vectors=vectors, doubts=doubts)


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
        self._bases = bases
        self.methods: set[str] = set()

    @abstractmethod
    def solve(self, batch: Batch) -> Levels: ...

    @abstractmethod
    def first_vectors(self, points: np.ndarray, vectors: Array, rows: Array) -> Array:
        """The vectors (rows, n, n) that set the order of a line that starts at those points."""

    @abstractmethod
    def vectors_in_order(self, points: np.ndarray, stored: Arrays) -> Array | None:
        """Solve good points again, with the levels as stored; None if those are ambiguous."""

    def compute(self, batch: Batch) -> Arrays:
        found, xp = self.solve(batch), self.backend.xp
        if not self.labels:
            return self._on_host(found)
        weights, labels = squared_modulus(found.vectors), xp.asarray(self.labels)
        order = best_matches(weights, self.backend)[:, labels]
        return self.in_order(found, order, weights[xp.arange(len(order))[:, None], labels, order])

    def follow(
        self, points: np.ndarray, state: TrackingState | None
    ) -> tuple[Arrays, TrackingState]:
        found = self.solve(Batch(points.ravel(), {}))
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

    def in_order(self, found: Levels, order: Array, overlap: Array = None) -> Arrays:
        xp = self.backend.xp
        for output in (x for x in self.outputs if x.name in found.arrays):
            for axis in (1 + list(output.sizes).index(dim) for dim in output.level_dims):
                levels_last = found.arrays[output.name].swapaxes(axis, -1)
                found.arrays[output.name] = reordered(levels_last, order, xp).swapaxes(axis, -1)
        found.arrays["overlap"] = overlap
        kept = {k: reordered(x, order, xp) for k, x in found.doubts.items() if x.shape[1] > 1}
        return self._on_host(found._replace(doubts={**found.doubts, **kept}))

    def state_after(self, points: np.ndarray, stored: Arrays) -> TrackingState | None:
        """From the last valid point of each line, if all those are good."""
        is_good = stored[STATUS.name] == Status.GOOD
        # A point of status 2 may have had only a doubt, and then the line went through it.
        is_valid = stored[STATUS.name] != Status.INVALID
        last = np.arange(len(points)), points.shape[1] - 1 - is_valid[:, ::-1].argmax(axis=1)
        if not is_good[last].all():
            return None
        vectors = self.vectors_in_order(points[last], {k: x[last] for k, x in stored.items()})
        return None if vectors is None else TrackingState(vectors, points[last])

    def _on_host(self, found: Levels) -> Arrays:
        arrays = {x.name: self.backend.to_host(found.arrays[x.name]) for x in self.outputs}
        return arrays | found.flags(self.backend)


def require_axis(track: str | None, grid: Grid) -> None:
    if track is not None and track not in grid.names:
        hint = suggestion(track, grid.names)
        raise WorkflowError(f"must name an axis, but is '{track}'{hint}", ("track",))


def overlap_output(levels: int, axis: str | None) -> Output:
    """Below 1/2, another mode may have as good a claim to the level's label."""
    description = f"squared overlap with {'the point before' if axis else 'the product state'}"
    output = per_level("overlap", {"level": levels}, "float64", description)
    return output._replace(details=(("along", axis),) if axis else (), doubtful_below=0.5)


def make_real(
    measured: dict[str, Array],
    outputs: Sequence[Output],
    doubtful: Mapping[str, Array],
    points: Points,
) -> Array:
    """Drop imaginary parts for real outputs. Returns where one was large, or any value NaN.

    `doubtful` has the size, at each point, of each operator that may not be Hermitian.
    """
    xp, count = points.backend.xp, len(points)
    wrong = xp.zeros(count, bool)
    for output in outputs:
        if set(output.sizes) <= set(output.level_dims) and output.name in measured:
            values = measured[output.name].reshape(count, -1)
            size = abs(values).sum(axis=1)
            wrong |= ~xp.isfinite(size)
            if output.dtype == "float64":
                if output.name in doubtful:
                    allowed = IMAGINARY_WITHIN * (doubtful[output.name] + size)
                    wrong |= abs(values.imag).sum(axis=1) > allowed
                measured[output.name] = measured[output.name].real
    return wrong
