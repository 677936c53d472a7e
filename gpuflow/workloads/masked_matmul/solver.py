"""Computing a batch of masked products."""

from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Status
from gpuflow.linalg.masked import product
from gpuflow.linalg.masked.work import Work
from gpuflow.outputs import Arrays, Output


@dataclass(frozen=True)
class Problem:
    work: Work
    leading: tuple[int, ...]
    output: Output
    scale: float
    softmax: bool


class Solver:
    def __init__(self, problem: Problem, backend: Backend) -> None:
        self._problem, self._backend, self._dtype = problem, backend, np.dtype(problem.output.dtype)

    def methods(self) -> set[str]:
        return {
            f"masked product by {product.method(self._problem.work, self._dtype, self._backend)}"
        }

    def compute(self, batch: Batch) -> Arrays:
        points, inputs = batch
        problem, backend, own = self._problem, self._backend, np.arange(len(points))
        a, b = (backend.xp.asarray(inputs[name]).astype(self._dtype, copy=False) for name in "ab")
        picks = np.stack([own, own, problem.work.variants(points, problem.leading)], 1, dtype="i")
        found, invalid = product.multiply(
            problem.work, a, b, picks, backend, scale=problem.scale, softmax=problem.softmax
        )
        status = np.where(invalid, Status.INVALID, Status.GOOD).astype(np.uint8)
        return {problem.output.name: backend.to_host(found), "status": status}
