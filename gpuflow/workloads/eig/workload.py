"""A batched eigenproblem as the engine sees it."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpuflow.engine.workload import Output, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.operators import Operator, check_size
from gpuflow.expr.real import ONE, ZERO
from gpuflow.floquet.system import Segment
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import EmptyIfNull, Expression, one_or_list
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.scaling import tamed
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.matrices import (
    MatrixSettings,
    Needs,
    StackSource,
    SweptSource,
    source_of,
)
from gpuflow.workloads.eig.solver import Problem, Solver
from gpuflow.workloads.floquet.precheck import is_hermitian

Saved = Literal["vectors", "left_vectors"]


class EigSettings(MatrixSettings):
    """Eigenvalues and eigenvectors of many matrices. Give matrix or input."""

    workflow: Literal["eig"]
    structure: eigen.Structure = "general"
    """It is checked against the matrices."""
    track: str | None = None
    """An axis along which levels follow their vectors. For hermitian or unitary."""
    expect: Annotated[dict[str, Expression], EmptyIfNull] = Field(default_factory=dict)
    """Named operators, to be measured in each vector. For hermitian or unitary."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""


def build(settings: EigSettings, document: Document) -> Workload:
    structure, save = settings.structure, frozenset(settings.save)
    for key in ("track", "expect"):
        if getattr(settings, key) and (structure == "general" or settings.input is not None):
            raise WorkflowError(
                "it needs a matrix over a sweep, with structure: hermitian or unitary", (key,)
            )
    source = source_of(settings, document, {("expect", k): x for k, x in settings.expect.items()})
    with blame(*source.key):
        size, columns = source.matrices.shape
        if size != columns:
            raise WorkflowError(f"the matrices must be square, but are {size} x {columns}")
        check_size(size)
    if structure != "general":
        _check_structure(source, structure)
    outputs = _outputs(settings, size, source.matrices.dtype)
    expect: dict[str, Operator] = {}
    if isinstance(source, SweptSource):
        swept.require_axis(settings.track, source.names.grid)
        for name in settings.expect:
            expect[name], output = _observable(name, source, outputs)
            outputs.append(output)
    sides = ("left_vectors" in save) + bool("vectors" in save or expect or settings.track)
    problem = Problem(source.matrices, structure, save, expect, settings.track is not None, outputs)
    decisive = {"structure": structure, "save": ", ".join(sorted(save))}
    return source.workload(
        Needs(
            structure,
            tuple(outputs),
            partial(Solver, problem),
            core_seconds=5e-6 + (4e-7 * size**2 + 6e-9 * size**3) * (1 + sides) / 2,
            working_bytes=eigen.working_bytes(size, structure, sides),
            decisive=decisive | ({"track": settings.track} if settings.track else {}),
            whole_axis=settings.track,
        )
    )


def _check_structure(source: SweptSource | StackSource, structure: eigen.Structure) -> None:
    sample, where = source.sample()
    with np.errstate(all="ignore"):
        stack = tamed(sample, np)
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
    outputs = [Output("eigenvalue", levels, values, "eigenvalue")]
    if settings.track is not None:
        outputs.append(swept.overlap_output(size, settings.track))
    if "vectors" in settings.save:
        outputs.append(Output("eigenvector", columns, vectors, "right eigenvectors"))
    if "left_vectors" in settings.save:
        outputs.append(Output("left_eigenvector", columns, vectors, "left eigenvectors"))
    return outputs


def _observable(name: str, source: SweptSource, others: list[Output]) -> tuple[Operator, Output]:
    names, size = source.names, source.matrices.shape[0]
    swept.require_free("expect", name, others, names.grid.names)
    operator = swept.operator_at(names, size, "expect", name)
    if operator.timed:
        raise WorkflowError("it cannot depend on the time t", ("expect", name))
    is_real = is_hermitian(Segment(operator, ZERO, ONE), names.grid, 0.0)
    return operator, Output(name, {"level": size}, "float64" if is_real else "complex128", name)
