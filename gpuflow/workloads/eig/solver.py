"""Computing a batch of eigenproblems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.workload import Batch, statuses
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.points import Points
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.ordering import reordered
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.common.levels import Levels, LevelSolver, make_real
from gpuflow.workloads.common.matrices import Matrices

_DISTINCT = 1e-9  # of the largest eigenvalue: closer levels cannot be told apart on resuming


@dataclass(frozen=True)
class Problem:
    matrices: Matrices
    structure: eigen.Structure
    left: bool  # whether those vectors are needed
    right: bool
    expect: Mapping[str, Observable]
    outputs: Sequence[Output]


class Solver(LevelSolver):
    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem.outputs, backend)
        self._problem = problem

    def solve(self, batch: Batch) -> Levels:
        problem, backend = self._problem, self.backend
        matrices, (size, _) = problem.matrices.at(batch, backend), problem.matrices.shape
        method = eigen.method(len(matrices), size, problem.structure, problem.left, backend)
        self.methods |= {method}
        values, left, right, invalid, failed = eigen.solve(
            matrices, backend, problem.structure, problem.left, problem.right
        )
        arrays = {"eigenvalue": values, "eigenvector": right, "left_eigenvector": left}
        if problem.expect:
            assert problem.matrices.grid is not None
            points = Points(problem.matrices.grid, batch.points, backend)
            named = problem.expect.items()
            measured = {name: Expectation(x, points).initial(right) for name, x in named}
            doubtful = {
                name: x.initial_size(points) for name, x in named if not x.is_surely_hermitian
            }
            wrong = make_real(measured, self.outputs, doubtful, points)
            arrays, invalid = arrays | measured, invalid | (wrong & ~failed)
        return Levels(arrays, statuses(invalid, failed, backend), right)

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
