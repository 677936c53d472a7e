"""`workflow: svd`"""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Cost, Workload, statuses
from gpuflow.errors import WorkflowError
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Positive
from gpuflow.linalg.dense.svd import singular
from gpuflow.outputs import Arrays, Output
from gpuflow.workloads.common.matrices import Matrices, MatrixSettings, source_of
from gpuflow.workloads.common.swept import Computation

Saved = Literal["vectors"]


class SvdSettings(MatrixSettings):
    """Singular values and vectors of many matrices. Give matrix or input."""

    workflow: Literal["svd"]
    rank: Positive | None = None
    """Keep the largest so many. Default: all."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""


@dataclass
class Solver:
    source: Matrices
    rank: int
    vectors: bool
    backend: Backend
    methods: set[str] = field(default_factory=set)

    def compute(self, batch: Batch) -> Arrays:
        source, backend, count = self.source, self.backend, len(batch.points)
        self.methods.add(singular.method(count, source.shape, source.dtype, self.vectors, backend))
        matrices = source.at(batch, backend)
        *found, invalid, failed = singular.solve(matrices, backend, self.rank, self.vectors)
        named = zip(("singular_value", "u", "vh"), found, strict=True)
        arrays = {name: backend.to_host(x) for name, x in named if x is not None}
        return arrays | {"status": statuses(invalid, failed, backend)}


def build(settings: SvdSettings, document: Document) -> Workload:
    source, vectors = source_of(settings, document, {}), "vectors" in settings.save
    shape, dtype = source.matrices.shape, source.matrices.dtype
    (rows, columns), rank = shape, settings.rank or min(shape)
    if rank > min(shape):
        raise WorkflowError(
            f"it is {rank}, but a {rows} x {columns} matrix has only {min(shape)} singular values",
            ("rank",),
        )
    outputs = [
        Output("singular_value", {"component": rank}, np.finfo(dtype).dtype.name, "singular value"),
        Output("u", {"row": rows, "component": rank}, dtype.name, "left singular vectors"),
        Output("vh", {"component": rank, "column": columns}, dtype.name, "right ones, conjugated"),
    ]
    seconds = rows * columns * (5e-8 + 3e-10 * min(shape))
    seconds = 2e-6 + seconds * (3 if vectors else 1) * (2 if dtype.kind == "c" else 1)
    computation = Computation(
        f"the largest {rank} components" if rank < min(shape) else "all components",
        tuple(outputs if vectors else outputs[:1]),
        partial(Solver, source.matrices, rank, vectors),
        Cost(seconds, singular.working_bytes(shape, dtype, vectors)),
        {"rank": str(rank), "save": "vectors" if vectors else ""},
    )
    return source.workload(computation)
