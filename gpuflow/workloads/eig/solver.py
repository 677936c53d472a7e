"""Computing a batch of eigenproblems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.tasks.batches import Arrays
from gpuflow.engine.workload import Output, Status, statuses
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.floquet.results.quantities import Expectation, Observable, doubtful_sizes
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import Trail, track
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.matrices import Matrices

_DISTINCT = 1e-9  # of the largest eigenvalue: closer levels cannot be told apart on resuming


@dataclass(frozen=True)
class Problem:
    matrices: Matrices
    structure: eigen.Structure
    save: frozenset[str]
    expect: Mapping[str, Operator]
    tracked: bool
    outputs: Sequence[Output]


class Solver:
    def __init__(self, problem: Problem, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        self._expect = {name: Observable(x, backend) for name, x in problem.expect.items()}
        self._methods: set[str] = set()

    def methods(self) -> set[str]:
        return self._methods

    def _solve(self, numbers: np.ndarray, inputs: Arrays) -> eigen.Solved:
        problem, backend = self._problem, self._backend
        left = "left_vectors" in problem.save
        right = "vectors" in problem.save or problem.tracked or bool(problem.expect)
        matrices = problem.matrices.at(numbers, inputs, backend)
        count, size, _ = matrices.shape
        self._methods = self._methods | {
            eigen.method(count, size, problem.structure, left, backend)
        }
        return eigen.solve(matrices, backend, problem.structure, left, right)

    def trail_after(self, numbers: np.ndarray, stored: Mapping[str, np.ndarray]) -> Trail | None:
        """Solve each line's last good point again, and order its vectors by the stored values."""
        if (last := swept.last_good(stored["status"])) is None:
            return None
        solved, tracked = self._solve(numbers[last], {}), stored["eigenvalue"][last]
        distances = abs(tracked[:, :, None] - self._backend.to_host(solved.values)[:, None, :])
        is_near = distances <= _DISTINCT * abs(tracked).max(axis=1)[:, None, None]
        if not (is_near.sum(axis=2) == 1).all():
            return None
        order = self._backend.xp.asarray(is_near.argmax(axis=2))
        return Trail(reordered(solved.right, order, self._backend.xp), np.ones(len(tracked), bool))

    def compute(
        self, numbers: np.ndarray, trail: Trail | None, inputs: Arrays
    ) -> tuple[Arrays, Trail | None]:
        problem, backend, xp = self._problem, self._backend, self._backend.xp
        solved = self._solve(numbers, inputs)
        arrays = {
            "eigenvalue": solved.values,
            "eigenvector": solved.right,
            "left_eigenvector": solved.left,
        }
        invalid = solved.invalid
        if self._expect:
            assert problem.matrices.grid is not None
            points = Points(problem.matrices.grid, numbers.ravel(), backend)
            where = xp.zeros(len(points)), xp.arange(len(points))
            vectors = solved.right.astype(complex, copy=False)
            measured = {k: Expectation(x, points)(vectors, *where) for k, x in self._expect.items()}
            doubtful = doubtful_sizes(self._expect, {}, None, points)
            wrong = swept.make_real(measured, problem.outputs, doubtful, len(points), xp)
            arrays, invalid = arrays | measured, invalid | (wrong & ~solved.failed)
        arrays = {o.name: arrays[o.name] for o in problem.outputs if o.name in arrays}
        status = statuses(invalid, solved.failed, backend)
        if problem.tracked:
            good = (status == Status.GOOD).reshape(numbers.shape)
            vectors = solved.right
            order, overlap, trail = track(vectors, good, trail, vectors.__getitem__, backend)
            arrays = {name: reordered(x, order, xp) for name, x in arrays.items()}
            arrays["overlap"] = overlap
        return {name: backend.to_host(x) for name, x in arrays.items()} | {"status": status}, trail
