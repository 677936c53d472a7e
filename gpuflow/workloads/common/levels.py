"""What the workloads with a spectrum share: following levels along an axis, and real values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import squared_modulus
from gpuflow.engine.causes import CAUSE
from gpuflow.engine.workload import STATUS, Batch, Status
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import TrackingState, track
from gpuflow.outputs import Arrays, Output, per_level

IMAGINARY_WITHIN = 1e-9
NOT_MEASURABLE = "a measured operator is NaN or Inf, or is not Hermitian"


class Levels(NamedTuple):
    arrays: dict[str, Array]  # (points, ...), on the device
    status: np.ndarray
    vectors: Array  # (points, n, k), in columns; they are needed only for tracking or labels
    causes: np.ndarray | None = None  # the codes of why points are flagged, if the solver knows

    @property
    def flags(self) -> Arrays:
        return {STATUS.name: self.status} | ({} if self.causes is None else {CAUSE: self.causes})

    def on_host(self, backend: Backend) -> Arrays:
        return {name: backend.to_host(x) for name, x in self.arrays.items()} | self.flags


class LevelSolver(ABC):
    """A solver whose outputs can have their levels put in tracked order, or labelled."""

    def __init__(
        self, outputs: Sequence[Output], backend: Backend, labels: Sequence[int] = ()
    ) -> None:
        """With `labels`, only the levels that match those states of the basis are kept."""
        self.outputs, self.backend, self.labels = outputs, backend, list(labels)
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
        order, overlap, state = track(found.vectors, is_good, state, first, self.backend)
        kept = slice(len(self.labels) or None)
        return self.in_order(found, order[:, kept], overlap[:, kept]), state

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
        return self._on_host(found)

    def state_after(self, points: np.ndarray, stored: Arrays) -> TrackingState | None:
        """From the last good point of each line, if every line has one."""
        is_good = stored[STATUS.name] == Status.GOOD
        if not is_good.any(axis=1).all():
            return None
        last = np.arange(len(points)), points.shape[1] - 1 - is_good[:, ::-1].argmax(axis=1)
        vectors = self.vectors_in_order(points[last], {k: x[last] for k, x in stored.items()})
        return None if vectors is None else TrackingState(vectors, np.ones(len(points), bool))

    def _on_host(self, found: Levels) -> Arrays:
        arrays = {x.name: self.backend.to_host(found.arrays[x.name]) for x in self.outputs}
        return arrays | found.flags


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
