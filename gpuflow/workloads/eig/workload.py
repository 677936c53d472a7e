"""A batched eigenproblem as the engine sees it."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import check_size
from gpuflow.expr.sketches import is_hermitian
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import NamedExpressions
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.scaling import rescaled
from gpuflow.outputs import Output, per_level
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.levels import overlap_output, require_axis
from gpuflow.workloads.common.matrices import MatrixSettings, StackSource, SweptSource, source_of
from gpuflow.workloads.eig.solver import Problem, Solver

Saved = Literal["vectors", "left_vectors"]


class EigSettings(MatrixSettings):
    """Eigenvalues and eigenvectors of many matrices. Give matrix or input."""

    workflow: Literal["eig"]
    structure: eigen.Structure = "general"
    """It is checked against the matrices."""
    track: str | None = None
    """An axis along which levels follow their vectors. For hermitian or unitary."""
    expect: NamedExpressions
    """Named operators, to be measured in each vector. For hermitian or unitary."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""


def build(settings: EigSettings, document: Document) -> Workload:
    structure, save = settings.structure, frozenset(settings.save)
    for key in ("track", "expect"):
        if getattr(settings, key) and (structure == "general" or settings.input is not None):
            cause = "it needs a matrix over a sweep, with structure: hermitian or unitary"
            raise WorkflowError(cause, (key,))
    source = source_of(settings, document, {("expect", k): x for k, x in settings.expect.items()})
    with blame(*source.key):
        size, columns = source.matrices.shape
        if size != columns:
            raise WorkflowError(f"the matrices must be square, but are {size} x {columns}")
        check_size(size)
    if structure != "general":
        _check_structure(source, structure)
    outputs = _outputs(settings, size, source.matrices.dtype)
    expect: dict[str, Observable] = {}
    if isinstance(source, SweptSource):
        require_axis(settings.track, source.names.grid)
        for name in settings.expect:
            expect[name], output = _observable(name, source, outputs)
            outputs.append(output)
    left, right = "left_vectors" in save, bool("vectors" in save or expect or settings.track)
    decisive = {"structure": structure, "save": ", ".join(sorted(save))}
    seconds = 5e-6 + (4e-7 * size**2 + 6e-9 * size**3) * (1 + left + right) / 2
    computation = swept.Computation(
        structure,
        tuple(outputs),
        partial(Solver, Problem(source.matrices, structure, left, right, expect, outputs)),
        Cost(seconds, eigen.working_bytes(size, structure, left + right)),
        decisive | ({"track": settings.track} if settings.track else {}),
        line_axis=settings.track,
    )
    return source.workload(computation)


def _check_structure(source: SweptSource | StackSource, structure: eigen.Structure) -> None:
    sample, where = source.sample()
    with np.errstate(all="ignore"):
        stack = rescaled(sample, np)
        distance, allowed = eigen.departure(stack.matrices, structure, np)
    if len(rows := np.flatnonzero(~stack.invalid & ~(distance <= allowed))):
        difference = "A - A†" if structure == "hermitian" else "A†A - 1"
        raise WorkflowError(
            f"the matrix is not {structure}{where(rows[0])}: {difference} has a relative size of "
            f"{distance[rows[0]]:.1e}, over {allowed:.0e}; use structure: general",
            ("structure",),
        )


def _outputs(settings: EigSettings, size: int, dtype: np.dtype) -> list[Output]:
    values, vectors = (found.name for found in eigen.result_types(dtype, settings.structure))
    levels, columns = {"level": size}, {"basis": size, "level": size}
    outputs = [per_level("eigenvalue", levels, values, "eigenvalue")]
    if settings.track is not None:
        outputs.append(overlap_output(size, settings.track))
    if "vectors" in settings.save:
        outputs.append(per_level("eigenvector", columns, vectors, "right eigenvectors"))
    if "left_vectors" in settings.save:
        outputs.append(per_level("left_eigenvector", columns, vectors, "left eigenvectors"))
    return outputs


def _observable(name: str, source: SweptSource, others: list[Output]) -> tuple[Observable, Output]:
    names, size = source.names, source.matrices.shape[0]
    swept.require_free("expect", name, others, names.grid.names)
    operator = swept.operator_at(names, size, "expect", name)
    if operator.timed:
        raise WorkflowError("it cannot depend on the time t", ("expect", name))
    dtype = "float64" if is_hermitian(operator, names.grid) else "complex128"
    return Observable(operator), per_level(name, {"level": size}, dtype, name)
