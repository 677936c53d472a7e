"""A batched eigenproblem as the engine sees it."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpuflow import limits
from gpuflow.dynamics.system import System
from gpuflow.engine.workload import Correction, Cost, Workload
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.values import as_constant
from gpuflow.expr.moving_bases import moving_along
from gpuflow.expr.operators import check_size
from gpuflow.expr.real import ONE
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import TOLERANCE, checked_tolerance, to_syntax
from gpuflow.inputs.settings import Convergence, MappingOr, one_or_list
from gpuflow.inputs.stacks import StackSettings
from gpuflow.keys import Expression, Positive
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.structure import Structure, departure
from gpuflow.linalg.scaling import rescaled
from gpuflow.measure import requested
from gpuflow.measure.measurement import Problem
from gpuflow.outputs import Output, error_output, per_level
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.levels import Bases, overlap_output, require_axis
from gpuflow.workloads.common.matrices import (
    Matrices,
    MatrixSettings,
    StackSource,
    SweptSource,
    source_of,
)
from gpuflow.workloads.common.measuring import (
    entropy_corrections,
    expressions_of,
    keys_for,
    measurements_of,
    require_free_names,
    saved_in,
    values_of,
)
from gpuflow.workloads.common.sectors import Symmetry, symmetry_expressions
from gpuflow.workloads.eig.sector import Sector
from gpuflow.workloads.eig.solver import Eigenproblem, EigSolver

Saved: Any = Literal["vectors", "left_vectors", *saved_in("eig")]
_MeasurementKeys: Any = keys_for("eig")
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}
_ERROR = error_output("estimated error of the eigenvalues, over the matrix's norm")


class EigSettings(_MeasurementKeys, MatrixSettings):  # type: ignore[misc]
    """Eigenvalues and eigenvectors of many matrices. Give matrix or input."""

    workflow: Literal["eig"]
    structure: Structure = "general"
    """It is checked against the matrices."""
    metric: MappingOr[StackSettings, Expression] = None
    """Positive definite M in A v = w M v, given as A is. For hermitian."""
    lowest: Positive | None = None
    """Compute only so many levels. For hermitian."""
    sector: list[Symmetry] | None = None
    """Solve only in this joint eigenspace of symmetries. For hermitian."""
    dims: Expression = None
    """The sizes of the tensor factors. Default: those of the matrix's lattice terms or Qobjs."""
    track: str | None = None
    """An axis along which levels follow their vectors. For hermitian or unitary."""
    tolerance: Expression = None
    """Bound on the eigenvalues' error over the matrix's norm. Default: 1e-6, or 1e-3 if single."""
    converge: Convergence | None = None
    """{up_to, within} raises truncations until the lowest levels stay."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""

    def expressions(self) -> dict[Key, Any]:
        """Those besides `matrix`."""
        found = expressions_of(self, "eig")
        found |= {} if self.dims is None else {("dims",): self.dims}
        found |= {} if self.metric is None or self.input is not None else {("metric",): self.metric}
        if self.tolerance is not None and self.input is None:
            found["tolerance",] = self.tolerance
        return found | symmetry_expressions(self.sector)


def build(settings: EigSettings, document: Document) -> Workload:
    _refuse_unsupported(settings)
    structure, save = settings.structure, frozenset(settings.save)
    source = source_of(settings, document, settings.expressions(), len(settings.sector or []))
    with blame(*source.key):
        size, columns = source.matrices.shape
        if size != columns:
            raise WorkflowError(f"the matrices must be square, but are {size} x {columns}")
        check_size(size)
    if structure != "general":
        _check_structure(source, structure)
    if (levels := settings.lowest or size) > size:
        raise WorkflowError(f"it is {levels:,}, but there are only {size:,} levels", ("lowest",))
    left = "left_vectors" in save
    right = bool("vectors" in save or requested(dict(settings), "eig") or settings.track)
    matrices, metrics = _in_one_type(source, settings.metric is not None)
    tolerance = _tolerance(settings, source, document)
    usual = _TOLERANCES[np.finfo(matrices.dtype).dtype.name]
    problem = Eigenproblem(matrices, metrics, structure, levels, left, right, tolerance or usual)
    if isinstance(source, SweptSource):
        problem = _with_measurements(problem, settings, source)
    else:
        problem = replace(problem, outputs=_outputs(settings, problem))
    decisive = {"structure": structure, "save": ", ".join(sorted(save))}
    decisive |= {"track": settings.track} if settings.track else {}
    decisive |= {"lowest": str(levels)} if levels < size else {}
    decisive |= problem.measurements.identity if problem.measurements else {}
    decisive |= {} if tolerance is None else {"tolerance": f"{tolerance:.14g}"}
    computation = swept.Computation(
        structure + (f", the lowest {levels:,} levels" if levels < size else ""),
        tuple(problem.outputs),
        partial(EigSolver, problem),
        _cost(problem, bool(settings.entanglement)),
        decisive,
        line_axis=settings.track,
        corrections=_corrections(problem),
    )
    return source.workload(computation)


def _corrections(problem: Eigenproblem) -> tuple[Correction, ...]:
    vectors = problem.levels if problem.left or problem.right else 0
    conditions = {
        corrections.NON_NORMAL: problem.structure == "general",
        corrections.CLOSE_LEVELS: problem.measurements,
        corrections.MOVING_BASIS: moving_along(problem.line_axis or "", problem.bases.subsystems),
    }
    return (
        corrections.applying(conditions)
        + (entropy_corrections(problem.measurements) if problem.measurements else ())
        + corrections.of_some_vectors(vectors, problem.matrices.shape[0])
    )


def _tolerance(
    settings: EigSettings, source: SweptSource | StackSource, document: Document
) -> float | None:
    if settings.tolerance is None:
        return None
    if isinstance(source, SweptSource):
        return as_constant(source.names.values[TOLERANCE], "it")
    tree = to_syntax(settings.tolerance, "tolerance")
    with blame("tolerance"):
        return checked_tolerance(interpret(tree, {}, Files(document.folder).load))


def _refuse_unsupported(settings: EigSettings) -> None:
    keys = ["save" if x.is_saved else x.name for x in requested(dict(settings), "eig")]
    keys = ["track"] * bool(settings.track) + [key for key in keys if key != "entanglement"]
    if keys and (settings.structure == "general" or settings.input is not None):
        cause = "it needs a matrix over a sweep, with structure: hermitian or unitary"
        raise WorkflowError(cause, (keys[0],))
    given = {key: getattr(settings, key) is not None for key in ("metric", "lowest", "dims")}
    given |= {"sector": bool(settings.sector), "entanglement": bool(settings.entanglement)}
    if settings.structure != "hermitian" and (keys := [k for k, x in given.items() if x]):
        raise WorkflowError("it needs structure: hermitian", (keys[0],))
    if given["metric"] and given["entanglement"]:
        cause = "with a metric the basis is not orthonormal, so factors of it have no entropy"
        raise WorkflowError(cause, ("entanglement",))
    if isinstance(settings.metric, StackSettings) and settings.input is None:
        raise WorkflowError("with matrix it must be an expression, such as load(...)", ("metric",))


def _check_structure(source: SweptSource | StackSource, structure: Structure) -> None:
    sample, where = source.sample()
    with np.errstate(all="ignore"):
        stack = rescaled(sample, np)
        distance, allowed = departure(stack.matrices, structure, np)
    if len(rows := np.flatnonzero(~stack.invalid & ~(distance <= allowed))):
        difference = "A - A†" if structure == "hermitian" else "A†A - 1"
        raise WorkflowError(
            f"the matrix is not {structure}{where(rows[0])}: {difference} has a relative size of "
            f"{distance[rows[0]]:.1e}, over {allowed:.0e}; use structure: general",
            ("structure",),
        )


def _in_one_type(
    source: SweptSource | StackSource, has_metric: bool
) -> tuple[Matrices, Matrices | None]:
    if not has_metric:
        return source.matrices, None
    metrics = source.paired("metric")
    dtype = np.result_type(source.matrices.dtype, metrics.dtype)
    return replace(source.matrices, dtype=dtype), replace(metrics, dtype=dtype)


def _outputs(settings: EigSettings, problem: Eigenproblem) -> list[Output]:
    values, vectors = eigen.result_types(problem.matrices.dtype, problem.structure)
    if problem.sector is not None and (settings.save or settings.entanglement):
        key = "save" if settings.save else "entanglement"
        limits.require_whole_states(problem.users_size, (key,))
        vectors = vectors if problem.sector.is_real else np.dtype(complex)
    levels = {"level": problem.levels}
    columns = {"basis": problem.users_size, **levels}
    outputs = [per_level("eigenvalue", levels, values.name, "eigenvalue"), _ERROR]
    if settings.track is not None:
        outputs.append(overlap_output(problem.levels, settings.track))
    if "vectors" in settings.save:
        outputs.append(per_level("eigenvector", columns, vectors.name, "right eigenvectors"))
    if "left_vectors" in settings.save:
        outputs.append(per_level("left_eigenvector", columns, vectors.name, "left eigenvectors"))
    return outputs


def _with_measurements(
    problem: Eigenproblem, settings: EigSettings, source: SweptSource
) -> Eigenproblem:
    """With its sector, its observables and all its outputs."""
    names, size, subsystems = source.names, source.operator.size, source.operator.subsystems
    require_axis(settings.track, names.grid)
    if source.embedding is not None:
        operators = {"matrix": source.operator}
        if problem.metrics is not None:
            operators["metric"] = swept.operator_at(names, size, "metric")
        problem = replace(problem, sector=Sector(source.embedding, operators, names.grid))
    outputs, given = _outputs(settings, problem), values_of(settings, names, [source.key], size)
    # To a measurement, a matrix is a system that has no time.
    system = System(
        problem.matrices.shape[0], (), ONE, ONE, embedding=source.embedding, subsystems=subsystems
    )
    levels = {"level": problem.levels}
    measurements = measurements_of(
        Problem("eig", system, names.grid, problem.tolerance, levels), given
    )
    require_free_names(measurements, outputs, names.grid.names)
    return replace(
        problem,
        measurements=measurements if measurements.members else None,
        outputs=outputs + measurements.outputs,
        bases=Bases(names.grid, subsystems, source.embedding),
        line_axis=settings.track,
    )


def _cost(problem: Eigenproblem, has_entropies: bool) -> Cost:
    # The condition numbers take as much as the vectors of one side.
    size, sides = problem.matrices.shape[0], problem.left + problem.right
    sides += problem.structure == "general"
    problems = 1 if problem.metrics is None else 2
    seconds = 5e-6 + (4e-7 * size**2 + 6e-9 * size**3) * (1 + sides) / 2 * problems
    working_bytes = eigen.working_bytes(size, problem.structure, sides) * problems
    is_embedded = problem.sector is not None and any("basis" in x.sizes for x in problem.outputs)
    if is_embedded or has_entropies:
        working_bytes += 64 * problem.users_size * problem.levels
    return Cost(seconds, working_bytes)
