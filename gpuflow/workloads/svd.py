"""`workflow: svd`"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpuflow import limits
from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Cost, Workload
from gpuflow.errors import WorkflowError
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import one_or_list
from gpuflow.inputs.stacks import Stack
from gpuflow.keys import Positive
from gpuflow.linalg.dense.svd import singular, streaming
from gpuflow.outputs import Output
from gpuflow.solution import Solution, statuses
from gpuflow.workloads.common import corrections
from gpuflow.workloads.common.matrices import Matrices, MatrixSettings, StackSource, source_of
from gpuflow.workloads.common.swept import Computation

Saved = Literal["vectors", "u", "vh"]


class SvdSettings(MatrixSettings):
    """Singular values and vectors of many matrices. Give matrix or input."""

    workflow: Literal["svd"]
    rank: Positive | None = None
    """Keep the largest so many. Default: all."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs; vectors are both u and vh."""


@dataclass
class SvdSolver:
    source: Matrices
    rank: int
    sides: frozenset[str]  # of u and vh, those that are saved
    backend: Backend
    methods: set[str] = field(default_factory=set)

    def compute(self, batch: Batch) -> Solution:
        source, backend, vectors = self.source, self.backend, bool(self.sides)
        problem = len(batch.points), source.shape, source.dtype, self.rank, vectors
        self.methods.add(singular.method(*problem, backend))
        solved = singular.solve(source.at(batch, backend), backend, self.rank, vectors)
        return _on_host(solved, self.sides, backend)


@dataclass
class StreamingSolver:
    stack: Stack
    dtype: np.dtype
    rank: int
    sides: frozenset[str]
    backend: Backend
    methods: set[str] = field(default_factory=lambda: {"SVD by way of a QR of one block at a time"})

    def compute(self, batch: Batch) -> Solution:
        return Solution.joined([self._of_one(int(point)) for point in batch.points])

    def _of_one(self, point: int) -> Solution:
        stack, is_wide = self.stack, self.stack.shape[0] < self.stack.shape[1]
        place = [int(k) for k in np.unravel_index(point, (1, *stack.sizes.values()))[1:]]
        long, short = (x in self.sides for x in (("vh", "u") if is_wide else ("u", "vh")))
        solved = streaming.solve(
            partial(stack.blocks, place), self.dtype, self.backend, self.rank, long, short
        )
        return _on_host(solved.transposed() if is_wide else solved, self.sides, self.backend)


def _on_host(
    solved: singular.SingularTriplets, sides: frozenset[str], backend: Backend
) -> Solution:
    arrays = {"singular_value": solved.values} | {name: getattr(solved, name) for name in sides}
    status = statuses(solved.invalid, solved.failed, backend)
    return Solution.of({name: backend.to_host(x) for name, x in arrays.items()}, status)


def build(settings: SvdSettings, document: Document) -> Workload:
    source = source_of(settings, document, {}, may_stream=True)
    sides = frozenset(("u", "vh") if "vectors" in settings.save else settings.save)
    shape, dtype = source.matrices.shape, source.matrices.dtype
    (rows, columns), rank = shape, settings.rank or min(shape)
    if rank > min(shape):
        raise WorkflowError(
            f"it is {rank}, but a {rows} x {columns} matrix has only {min(shape)} singular values",
            ("rank",),
        )
    values = Output(
        "singular_value", {"component": rank}, np.finfo(dtype).dtype.name, "singular value"
    )
    vectors = [
        Output("u", {"row": rows, "component": rank}, dtype.name, "left singular vectors"),
        Output(
            "vh",
            {"component": rank, "column": columns},
            dtype.name,
            "right singular vectors, conjugated",
        ),
    ]
    vectors = [x for x in vectors if x.name in sides]
    summary = f"the largest {rank} components" if rank < min(shape) else "all components"
    solver: Callable[[Backend], Any] = partial(SvdSolver, source.matrices, rank, sides)
    working_bytes = singular.working_bytes(shape, dtype, bool(sides))
    if isinstance(source, StackSource) and source.stack.cut is not None:
        entries = _saved_entries(vectors) + source.stack.cut.block_entries
        working_bytes = streaming.working_bytes(entries, min(shape), dtype)
        solver = partial(StreamingSolver, source.stack, dtype, rank, sides)
        summary += ", read in blocks"
    seconds = rows * columns * (5e-8 + 3e-10 * min(shape))
    seconds = 2e-6 + seconds * (3 if sides else 1) * (2 if dtype.kind == "c" else 1)
    decisive = {"rank": str(rank), "save": "vectors" if len(sides) == 2 else "".join(sides)}
    cost = Cost(seconds, working_bytes)
    mended = corrections.of_some_vectors(rank if sides else 0, min(shape))
    return source.workload(
        Computation(summary, (values, *vectors), solver, cost, decisive, corrections=mended)
    )


def _saved_entries(vectors: Sequence[Output]) -> int:
    """A streamed matrix may be of any length, but its vectors are held whole."""
    counts = {x.name: math.prod(x.sizes.values()) for x in vectors}
    for name, count in counts.items():
        if count > limits.ARRAY_ENTRIES:
            raise WorkflowError(
                f"{name} would have {count:,} entries, over the limit of {limits.ARRAY_ENTRIES:,}; "
                f"give a lower rank, or save only {'vh' if name == 'u' else 'u'}",
                ("save",),
            )
    return sum(counts.values())
