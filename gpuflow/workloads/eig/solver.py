"""Computing a batch of eigenproblems."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, invert, or_
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.stacks import replace_rows, with_fixed_phases
from gpuflow.engine.causes import UNKNOWN, cause_codes
from gpuflow.engine.workload import Batch, statuses
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.points import Points
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.eig.perturbation import Accuracy
from gpuflow.linalg.dense.hermitian import solving as hermitian
from gpuflow.linalg.dense.structure import Structure, rounding_of
from gpuflow.linalg.entanglement import Bipartition
from gpuflow.linalg.mixing import (
    UNRESOLVED,
    WIDEST_ANGLE,
    harmless_angle,
    mixing_angles,
    unsteady_levels,
)
from gpuflow.linalg.ordering import reordered
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.common.levels import NOT_MEASURABLE, Bases, Levels, LevelSolver, make_real
from gpuflow.workloads.common.matrices import Matrices
from gpuflow.workloads.eig.sector import Sector

_DISTINCT = 1e-9  # of the largest eigenvalue: closer levels cannot be told apart on resuming
_LEAVES_THE_SECTOR = "the matrix leaves the sector"
_INACCURATE = "rounding can move an eigenvalue by more than the tolerance; see error"
_CUT = "lowest cuts through a degenerate level, and a measured value depends on the choice"


@dataclass(frozen=True)
class Problem:
    matrices: Matrices
    metrics: Matrices | None
    structure: Structure
    levels: int  # how many of the lowest
    left: bool  # whether those vectors are needed
    right: bool
    tolerance: float
    sector: Sector | None = None
    expect: Mapping[str, Observable] = field(default_factory=dict)
    entanglement: Mapping[str, Bipartition] = field(default_factory=dict)
    outputs: Sequence[Output] = ()
    bases: Bases | None = None

    @property
    def measured(self) -> list[Output]:
        return [x for x in self.outputs if x.name in self.expect or x.name in self.entanglement]

    @property
    def users_size(self) -> int:
        return self.matrices.shape[0] if self.sector is None else self.sector.embedding.shape[0]


class _Found(NamedTuple):
    values: Array
    left: Array
    right: Array
    comparable: Array  # orthonormal vectors, whose overlaps from point to point have a meaning
    error: Array  # (batch,): of the values, relative to the matrix's norm
    rounding: Array  # (batch,): the absolute error that mixes orthonormal vectors
    invalid: dict[str, np.ndarray]  # masks by their cause
    failed: dict[str, np.ndarray]

    def lowest(self, count: int) -> "_Found":
        by_level = zip(self._fields, self[:4], strict=False)
        return self._replace(**{k: x[..., :count] for k, x in by_level if x is not None})


class Solver(LevelSolver):
    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem.outputs, backend, problem.bases)
        self._problem = problem

    def solve(self, batch: Batch) -> Levels:
        problem, backend, count = self._problem, self.backend, len(batch.points)
        found = self._hermitian(batch) if problem.structure == "hermitian" else self._other(batch)
        doubts, grid = {}, problem.matrices.grid
        if grid is not None and problem.measured:
            doubts = self._doubts(found, Points(grid, batch.points, backend))
        found = found.lowest(problem.levels)
        arrays = {"eigenvalue": found.values, "error": found.error + 0 * found.values[:, 0].real}
        arrays |= {"eigenvector": found.right, "left_eigenvector": found.left}
        if grid is not None:
            arrays |= self._measured(found, Points(grid, batch.points, backend))
        found.failed[_INACCURATE] = backend.to_host(found.error > problem.tolerance)
        none = np.zeros(count, bool)
        invalid, failed = (reduce(or_, x.values(), none) for x in (found.invalid, found.failed))
        causes = cause_codes(found.invalid | found.failed, count, backend)
        return Levels(arrays, statuses(invalid, failed, backend), found.comparable, causes, doubts)

    def _other(self, batch: Batch) -> _Found:
        problem, backend = self._problem, self.backend
        matrices, structure = problem.matrices.at(batch, backend), problem.structure
        self.methods |= {
            eigen.method(len(matrices), matrices.shape[1], structure, problem.left, backend)
        }
        accuracy = Accuracy(lambda values: problem.tolerance)
        values, left, right, invalid, failed, errors = eigen.solve(
            matrices, backend, structure, problem.left, problem.right, accuracy
        )
        error, flags = (
            errors.max(axis=1),
            ({UNKNOWN: backend.to_host(x)} for x in (invalid, failed)),
        )
        return _Found(values, left, right, right, error, error, *flags)

    def _hermitian(self, batch: Batch) -> _Found:
        problem, backend = self._problem, self.backend
        matrices, has_vectors = problem.matrices.at(batch, backend), problem.left or problem.right
        metrics = None if problem.metrics is None else problem.metrics.at(batch, backend)
        count, size, xp = problem.levels, matrices.shape[1], backend.xp
        if problem.measured:
            # The next level can mix with the last. With a metric, only all of them show the norm.
            count = min(count + 1, size) if metrics is None else size
        wanted = count, has_vectors, backend
        self.methods |= {hermitian.method(len(matrices), size, matrices.dtype, *wanted)}
        values, vectors, faults, orthonormal, condition = hermitian.solve(
            matrices, metrics, *wanted
        )
        invalid = {f"the matrix {k}": x for k, x in faults.items() if k in hermitian.INVALID}
        failed = {f"the matrix {k}": x for k, x in faults.items() if k not in hermitian.INVALID}
        relative = xp.zeros(len(values)) + rounding_of(size) + 8 * EPSILON * (condition - 1)
        error, rounding = relative + float(np.finfo(values.dtype).eps), None
        if problem.measured:
            norms = abs(values) if count == size else abs(matrices).sum(axis=2)
            rounding = relative * norms.max(axis=1)
        comparable = vectors if metrics is None else orthonormal
        return _Found(values, vectors, vectors, comparable, error, rounding, invalid, failed)

    def _doubts(self, found: _Found, points: Points) -> dict[str, Array]:
        """Masks (batch, 1) of where rounding, or the cut by `lowest`, decides a measured value."""
        problem, xp, kept = self._problem, self.backend.xp, self._problem.levels
        values, rounding = found.values, found.rounding[:, None, None]
        gaps = abs(values[:, :, None] - values[:, None])
        angles = mixing_angles(xp.where(gaps <= 2 * rounding, math.inf, gaps), rounding, xp)
        is_kept = xp.arange(values.shape[1]) < kept
        is_cut = (gaps <= 2 * rounding) & (is_kept[:, None] != is_kept)
        angles = xp.where(is_cut, WIDEST_ANGLE, angles)
        is_mixed = angles[:, :kept].max(axis=(1, 2)) > harmless_angle(problem.tolerance)
        if not len(rows := xp.flatnonzero(is_mixed)):
            return {}
        some, vectors = points.take(rows), found.right[rows]
        unsteady = xp.zeros((len(values), 1), bool)
        by_level = unsteady_levels(
            lambda versions: (self._in_vectors(x, some) for x in versions),
            vectors,
            angles[rows],
            xp.full(len(rows), vectors.dtype.kind == "f"),
            problem.measured,
            lambda _: {name: x.initial_size(some) for name, x in problem.expect.items()},
            problem.tolerance,
            xp,
        )
        unsteady[rows, 0] = (1.0 * by_level[:, :kept]).max(axis=1) > 0
        return {
            _CUT: unsteady & ((1.0 * is_cut).max(axis=(1, 2)) > 0)[:, None],
            UNRESOLVED: unsteady,
        }

    def _in_vectors(self, vectors: Array, points: Points) -> dict[str, Array]:
        problem, backend = self._problem, self.backend
        found = {k: Expectation(x, points).initial(vectors) for k, x in problem.expect.items()}
        if problem.entanglement and problem.sector is not None:
            vectors = problem.sector.embedding.apply(vectors, backend)
        return found | {
            k: cut.entropies(vectors, backend) for k, cut in problem.entanglement.items()
        }

    def _measured(self, found: _Found, points: Points) -> dict[str, Array]:
        """What only a sweep of a `matrix` can ask for. Any new faults are added to the others."""
        problem, backend, states, arrays = self._problem, self.backend, found.right, {}
        if problem.sector is not None:
            is_left = found.invalid[_LEAVES_THE_SECTOR] = backend.to_host(
                problem.sector.is_left(points)
            )
            replace_rows((found.values, states), np.flatnonzero(is_left), (math.nan,) * 2)
            if saved := [x for x in self.outputs if "basis" in x.sizes]:
                states = with_fixed_phases(
                    problem.sector.embedding.apply(states, backend), backend.xp
                )
                arrays = {x.name: states if x.dtype == "complex128" else states.real for x in saved}
        arrays |= self._in_vectors(found.right, points)
        if named := problem.expect.items():
            doubtful = {k: x.initial_size(points) for k, x in named if not x.is_surely_hermitian}
            outputs = [x for x in self.outputs if x.name in problem.expect]
            is_wrong = backend.to_host(make_real(arrays, outputs, doubtful, points))
            found.invalid[NOT_MEASURABLE] = reduce(
                and_, map(invert, found.failed.values()), is_wrong
            )
        return arrays

    def first_vectors(self, points: np.ndarray, vectors: Array, rows: Array) -> Array:
        return vectors[rows]

    def vectors_in_order(self, points: np.ndarray, stored: Arrays) -> Array | None:
        found, tracked, xp = self.solve(Batch(points, {})), stored["eigenvalue"], self.backend.xp
        values = self.backend.to_host(found.arrays["eigenvalue"])
        distances = abs(tracked[:, :, None] - values[:, None, :])
        is_near = distances <= _DISTINCT * abs(tracked).max(axis=1)[:, None, None]
        if not (is_near.sum(axis=2) == 1).all():
            return None
        return reordered(found.vectors, xp.asarray(is_near.argmax(axis=2)), xp)
