"""Computing a batch of eigenproblems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, invert, or_
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend, MaybeArray
from gpuflow.backends.stacks import replace_rows, with_fixed_phases
from gpuflow.dynamics.states import Kets
from gpuflow.engine.workload import Batch
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.eig.perturbation import Accuracy
from gpuflow.linalg.dense.hermitian import solving as hermitian
from gpuflow.linalg.dense.structure import Structure, rounding_of
from gpuflow.measure.close_levels import doubts_in_eigenvectors
from gpuflow.measure.flags import Flags, Measured
from gpuflow.measure.measurements import NOT_MEASURABLE, Measurements
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import UNKNOWN, cause_codes, statuses
from gpuflow.workloads.common.guides import EIGENVALUE, Levels
from gpuflow.workloads.common.levels import Bases, LevelSolver
from gpuflow.workloads.common.matrices import Matrices
from gpuflow.workloads.eig.sector import Sector

_DISTINCT = 1e-9  # of the largest eigenvalue: closer levels cannot be told apart on resuming
_LEAVES_THE_SECTOR = "the matrix leaves the sector"
_INACCURATE = "rounding can move an eigenvalue by more than the tolerance; see error"
_FIXED_BASES = Bases(Grid(()), frozenset(), None)


@dataclass(frozen=True)
class Eigenproblem:
    matrices: Matrices
    metrics: Matrices | None
    structure: Structure
    levels: int  # how many of the lowest
    left: bool  # whether those vectors are needed
    right: bool
    tolerance: float
    sector: Sector | None = None
    measurements: Measurements | None = None
    outputs: Sequence[Output] = ()
    bases: Bases = _FIXED_BASES
    line_axis: str | None = None

    @property
    def users_size(self) -> int:
        return self.matrices.shape[0] if self.sector is None else self.sector.embedding.shape[0]


class _Decomposed(NamedTuple):
    values: Array
    left: Array
    right: Array
    comparable: Array  # orthonormal vectors, whose overlaps from point to point have a meaning
    error: Array  # (batch,): of the values, relative to the matrix's norm
    rounding: MaybeArray  # (batch,): the absolute error that mixes orthonormal vectors
    invalid: dict[str, np.ndarray]  # masks by their cause
    failed: dict[str, np.ndarray]

    def lowest(self, count: int) -> "_Decomposed":
        values, left, right, comparable = (x if x is None else x[..., :count] for x in self[:4])
        return self._replace(values=values, left=left, right=right, comparable=comparable)


class EigSolver(LevelSolver):
    def __init__(self, problem: Eigenproblem, backend: Backend) -> None:
        super().__init__(problem.outputs, backend, problem.bases, problem.line_axis)
        self._problem = problem

    def solve(self, batch: Batch) -> Measured:
        problem, backend, count = self._problem, self.backend, len(batch.points)
        found = self._hermitian(batch) if problem.structure == "hermitian" else self._other(batch)
        doubts, grid, measurements = {}, problem.matrices.grid, problem.measurements
        points = None if grid is None else batch.on(grid, backend)
        if points is not None and measurements is not None:
            states = Kets(measurements.problem.system, points, found.right)
            doubts = doubts_in_eigenvectors(
                measurements, states, found.values, found.rounding, problem.levels
            )
        found = found.lowest(problem.levels)
        arrays = {"eigenvalue": found.values, "error": found.error + 0 * found.values[:, 0].real}
        arrays |= {"eigenvector": found.right, "left_eigenvector": found.left}
        if points is not None:
            arrays |= self._measured(found, points)
        found.failed[_INACCURATE] = backend.to_host(found.error > problem.tolerance)
        none = np.zeros(count, bool)
        invalid, failed = (reduce(or_, x.values(), none) for x in (found.invalid, found.failed))
        causes = cause_codes(found.invalid | found.failed, count, backend)
        return Measured(
            arrays, statuses(invalid, failed, backend), causes, found.comparable, doubts
        )

    def _other(self, batch: Batch) -> _Decomposed:
        problem, backend = self._problem, self.backend
        matrices, structure = problem.matrices.at(batch, backend), problem.structure
        self.methods |= {
            eigen.method(len(matrices), matrices.shape[1], structure, problem.left, backend)
        }
        accuracy = Accuracy(lambda values: problem.tolerance)
        has_right = problem.right or batch.guide is not None
        values, left, right, invalid, failed, errors = eigen.solve(
            matrices, backend, structure, problem.left, has_right, accuracy
        )
        error, flags = (
            errors.max(axis=1),
            ({UNKNOWN: backend.to_host(x)} for x in (invalid, failed)),
        )
        return _Decomposed(values, left, right, right, error, error, *flags)

    def _hermitian(self, batch: Batch) -> _Decomposed:
        problem, backend = self._problem, self.backend
        matrices = problem.matrices.at(batch, backend)
        has_vectors = problem.left or problem.right or batch.guide is not None
        metrics = None if problem.metrics is None else problem.metrics.at(batch, backend)
        count, size, xp = problem.levels, matrices.shape[1], backend.xp
        if problem.measurements:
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
        if problem.measurements:
            norms = abs(values) if count == size else abs(matrices).sum(axis=2)
            rounding = relative * norms.max(axis=1)
        comparable = vectors if metrics is None else orthonormal
        return _Decomposed(values, vectors, vectors, comparable, error, rounding, invalid, failed)

    def _measured(self, found: _Decomposed, points: Points) -> dict[str, Array]:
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
        if (measurements := problem.measurements) is not None:
            flags = Flags(found.error, problem.tolerance, backend)
            arrays |= measurements.of(Kets(measurements.problem.system, points, found.right), flags)
            is_wrong = backend.to_host(measurements.make_real(arrays, points))
            found.invalid[NOT_MEASURABLE] = reduce(
                and_, map(invert, found.failed.values()), is_wrong
            )
        return arrays

    def levels(self, found: Measured, batch: Batch) -> Levels:
        values, error = (self.backend.to_host(found.arrays[x]) for x in (EIGENVALUE, "error"))
        return Levels(EIGENVALUE, values, error * abs(values).max(axis=1), np.zeros(len(error)))

    def first_vectors(self, batch: Batch, vectors: Array, rows: Array) -> Array:
        return vectors[rows]

    def matches(self, points: np.ndarray, stored: Arrays, found: Measured) -> np.ndarray | None:
        tracked = stored["eigenvalue"]
        values = self.backend.to_host(found.arrays["eigenvalue"])
        distances = abs(tracked[:, :, None] - values[:, None, :])
        is_near = distances <= _DISTINCT * abs(tracked).max(axis=1)[:, None, None]
        return is_near.argmax(axis=2) if (is_near.sum(axis=2) == 1).all() else None
