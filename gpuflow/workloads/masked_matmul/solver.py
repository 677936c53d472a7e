"""Computing a batch of masked products."""

from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch
from gpuflow.linalg.masked import product
from gpuflow.linalg.masked.work import Work
from gpuflow.outputs import Output
from gpuflow.solution import Solution, Status


@dataclass
class ProductSolver:
    work: Work
    leading: tuple[int, ...]
    output: Output
    scale: float
    softmax: bool
    backend: Backend

    def __post_init__(self) -> None:
        method = product.method(self.work, np.dtype(self.output.dtype), self.backend)
        self.methods = {f"masked product by {method}"}

    def compute(self, batch: Batch) -> Solution:
        xp, dtype, own = self.backend.xp, self.output.dtype, np.arange(len(batch.points))
        a, b = (xp.asarray(batch.inputs[name]).astype(dtype, copy=False) for name in "ab")
        picks = np.stack([own, own, self.work.variants(batch.points, self.leading)], 1, dtype="i")
        found, invalid = product.multiply(
            self.work, a, b, picks, self.backend, scale=self.scale, softmax=self.softmax
        )
        status = np.where(invalid, Status.INVALID, Status.GOOD).astype(np.uint8)
        return Solution.of({self.output.name: self.backend.to_host(found)}, status)
