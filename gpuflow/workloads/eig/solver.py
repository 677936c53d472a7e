"""Computing a batch of eigenproblems."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, invert, or_
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import replace_rows, with_fixed_phases
from gpuflow.engine.causes import UNKNOWN, cause_codes
from gpuflow.engine.workload import Batch, statuses
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.points import Points
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.hermitian import solving as hermitian
from gpuflow.linalg.dense.structure import Structure
from gpuflow.linalg.entanglement import entropies
from gpuflow.linalg.ordering import reordered
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.common.levels import NOT_MEASURABLE, Levels, LevelSolver, make_real
from gpuflow.workloads.common.matrices import Matrices
from gpuflow.workloads.eig.sector import Sector

_DISTINCT = 1e-9  # of the largest eigenvalue: closer levels cannot be told apart on resuming
_LEAVES_THE_SECTOR = "the matrix leaves the sector"


@dataclass(frozen=True)
class Problem:
    matrices: Matrices
    metrics: Matrices | None
    structure: Structure
    levels: int  # how many of the lowest
    left: bool  # whether those vectors are needed
    right: bool
    sector: Sector | None = None
    expect: Mapping[str, Observable] = field(default_factory=dict)
    dims: tuple[int, ...] = ()
    entanglement: Mapping[str, Sequence[int]] = field(default_factory=dict)  # some of the dims
    outputs: Sequence[Output] = ()

    @property
    def users_size(self) -> int:
        return self.matrices.shape[0] if self.sector is None else self.sector.embedding.shape[0]


class _Found(NamedTuple):
    values: Array
    left: Array
    right: Array
    comparable: Array  # orthonormal vectors, whose overlaps from point to point have a meaning
    invalid: dict[str, np.ndarray]  # masks by their cause
    failed: dict[str, np.ndarray]


class Solver(LevelSolver):
    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem.outputs, backend)
        self._problem = problem

    def solve(self, batch: Batch) -> Levels:
        problem, backend, count = self._problem, self.backend, len(batch.points)
        found = self._hermitian(batch) if problem.structure == "hermitian" else self._other(batch)
        arrays = {"eigenvalue": found.values, "eigenvector": found.right}
        arrays["left_eigenvector"] = found.left
        if problem.matrices.grid is not None:
            arrays |= self._measured(found, Points(problem.matrices.grid, batch.points, backend))
        none = np.zeros(count, bool)
        invalid, failed = (reduce(or_, x.values(), none) for x in (found.invalid, found.failed))
        causes = cause_codes(found.invalid | found.failed, count, backend)
        return Levels(arrays, statuses(invalid, failed, backend), found.comparable, causes)

    def _other(self, batch: Batch) -> _Found:
        problem, backend = self._problem, self.backend
        matrices, structure = problem.matrices.at(batch, backend), problem.structure
        self.methods |= {
            eigen.method(len(matrices), matrices.shape[1], structure, problem.left, backend)
        }
        *found, invalid, failed = eigen.solve(
            matrices, backend, structure, problem.left, problem.right
        )
        values, left, right = found
        flags = ({UNKNOWN: backend.to_host(x)} for x in (invalid, failed))
        return _Found(values, left, right, right, *flags)

    def _hermitian(self, batch: Batch) -> _Found:
        problem, backend = self._problem, self.backend
        matrices, has_vectors = problem.matrices.at(batch, backend), problem.left or problem.right
        metrics = None if problem.metrics is None else problem.metrics.at(batch, backend)
        wanted = problem.levels, has_vectors, backend
        self.methods |= {
            hermitian.method(len(matrices), matrices.shape[1], matrices.dtype, *wanted)
        }
        values, vectors, faults, orthonormal = hermitian.solve(matrices, metrics, *wanted)
        invalid = {f"the matrix {k}": x for k, x in faults.items() if k in hermitian.INVALID}
        failed = {f"the matrix {k}": x for k, x in faults.items() if k not in hermitian.INVALID}
        comparable = vectors if metrics is None else orthonormal
        return _Found(values, vectors, vectors, comparable, invalid, failed)

    def _measured(self, found: _Found, points: Points) -> dict[str, Array]:
        """What only a sweep of a `matrix` can ask for. Any new faults are added to the others."""
        problem, backend, states, arrays = self._problem, self.backend, found.right, {}
        if problem.sector is not None:
            is_left = found.invalid[_LEAVES_THE_SECTOR] = backend.to_host(
                problem.sector.is_left(points)
            )
            replace_rows((found.values, states), np.flatnonzero(is_left), (math.nan,) * 2)
            saved = [x for x in self.outputs if "basis" in x.sizes]
            if saved or problem.entanglement:
                states = with_fixed_phases(
                    problem.sector.embedding.apply(states, backend), backend.xp
                )
                arrays = {x.name: states if x.dtype == "complex128" else states.real for x in saved}
        for name, factors in problem.entanglement.items():
            arrays[name] = entropies(states, problem.dims, factors, backend)
        if named := problem.expect.items():
            measured = {name: Expectation(x, points).initial(found.right) for name, x in named}
            doubtful = {k: x.initial_size(points) for k, x in named if not x.is_surely_hermitian}
            is_wrong = backend.to_host(make_real(measured, self.outputs, doubtful, points))
            found.invalid[NOT_MEASURABLE] = reduce(
                and_, map(invert, found.failed.values()), is_wrong
            )
            arrays |= measured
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
