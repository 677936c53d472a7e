"""A Floquet sweep as the engine sees it."""

from functools import partial
from typing import Any

from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_constant
from gpuflow.floquet import sambe
from gpuflow.floquet.results.base import Needs, Problem, Result
from gpuflow.floquet.system import System
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.outputs import Output, per_level
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.levels import overlap_output, require_axis
from gpuflow.workloads.floquet import linear
from gpuflow.workloads.floquet.linear_solver import LinearSolver
from gpuflow.workloads.floquet.precheck import precheck
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.solver import Solver
from gpuflow.workloads.floquet.sweep import Sweep
from gpuflow.workloads.floquet.system import (
    SegmentKeys,
    definitions,
    expressions,
    in_sector,
    parts_of,
    system_of,
)

_MATRICES_PER_POINT = 10  # complex, alive at once
_COPIES_OF_AN_OUTPUT = 4
_COPIES_OF_AN_INTERPOLANT = 3
# At an interpolated point: the eigenproblem, which may have become complex, and making U unitary.
_PRODUCTS_LEFT = 25
_PRODUCTS_PER_ROUGH_STEP = 150  # with generator or collapse: several runs, each with more steps
_BYTES_OF_SMALL_THINGS = 1500  # the survey's samples, mostly
_ALWAYS_USED = {(section, name) for section in ("parameters", "sweep") for name in ("T", "omega")}


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = Namespace(settings, definitions(settings, parts), Files(document.folder))
    names.refuse_unused(document.added - _ALWAYS_USED)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    require_axis(settings.track, names.grid)
    needs_paths = any(Needs.PATHS in result.needs for result in settings.results())
    idle = needs_paths or bool(settings.save or settings.collapse)
    system = system_of(
        names, parts, periodic=settings.steps is None and not settings.repeat, idle=idle
    )
    problem = Problem("hamiltonian", system, names.grid, tolerance)
    is_unitary = settings.generator is None and settings.collapse is None
    computation = (_unitary if is_unitary else _linear)(settings, names, problem, parts)
    return swept.workload(settings, document, names, [("T",), *expressions(settings)], computation)


def _unitary(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> swept.Computation:
    system = in_sector(problem.system, names, len(settings.sector or []))
    if is_sambe := settings.method == "sambe":
        _check_sambe(settings, system)
    steps = precheck(system, names.grid, problem.tolerance, parts, names.definitions["T"].key).steps
    n, omega = system.size, system.omega.constant
    levels = per_level("quasienergy", {"level": n}, "float64", "quasienergy, in [-ω/2, ω/2)")
    outputs = [
        levels if omega is None else levels._replace(details=(("omega", omega),)),
        Output("error", {}, "float64", "estimated error of the eigenphases"),
        *([] if settings.track is None else [overlap_output(n, settings.track)]),
    ]
    problem = problem._replace(system=system)
    results = _results(settings, names, problem, outputs)
    # A step is 20 products and 20 rows of phases; the eigenproblem is worth about 10 products.
    products = 20 * steps + 10 + len(system.segments)
    products += max((result.cost(steps) for result in results), default=0)
    seconds = _product_seconds(n) * products + (1e-9 * (40 * n) ** 3 if is_sambe else 0)
    saved = 0 if is_sambe else _product_seconds(n) * (products - _PRODUCTS_LEFT)
    sweep = _sweep(settings, problem, system, results, outputs, saved)
    return _computation(settings, sweep, system, partial(Solver, sweep, is_sambe), seconds)


def _linear(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> swept.Computation:
    problem = problem._replace(equation="collapse" if settings.generator is None else "generator")
    linear.refuse_unsupported(settings, problem.equation)
    _, given, grid, tolerance = problem
    period_key = names.definitions["T"].key
    if settings.collapse is None:
        system = linear.general(given)
    else:
        system = linear.damped(given, names, len(settings.collapse))
        precheck(given, grid, tolerance, parts, period_key)
        parts = [part._replace(operator=("collapse",)) for part in parts]
    steps = precheck(system, grid, tolerance, parts, period_key).steps + len(system.segments)
    outputs = linear.own_outputs(system.size, problem)
    results = _results(settings, names, problem, outputs)
    seconds = _PRODUCTS_PER_ROUGH_STEP * steps * _product_seconds(system.size)
    sweep = _sweep(settings, problem, system, results, outputs, seconds)
    return _computation(settings, sweep, system, partial(LinearSolver, sweep, system), seconds)


def _results(
    settings: FloquetSettings, names: Namespace, problem: Problem, outputs: list[Output]
) -> list[Result]:
    """Those that are asked for. Their outputs are put after the solver's own."""
    operator = partial(swept.operator_at, names, problem.system.users_size)
    results = [result(problem, settings, operator) for result in settings.results()]
    for result in results:
        for output in result.outputs():
            if not result.is_saved:  # then the user has chosen its name
                swept.require_free(result.name, output.name, outputs, names.grid.names)
            outputs.append(output)
    return results


def _sweep(
    settings: FloquetSettings,
    problem: Problem,
    system: System,
    results: list[Result],
    outputs: list[Output],
    step_seconds: float,
) -> Sweep:
    working_bytes = 16 * _MATRICES_PER_POINT * system.entries_per_point + _BYTES_OF_SMALL_THINGS
    working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    matrices = [result.interpolated_matrices() for result in results]
    may_interpolate = settings.interpolate and step_seconds > 0 and None not in matrices
    if may_interpolate:
        working_bytes += (
            16 * _COPIES_OF_AN_INTERPOLANT * sum(filter(None, matrices)) * problem.system.size**2
        )
    return Sweep(
        problem,
        results,
        tuple(outputs),
        settings.track,
        may_interpolate,
        step_seconds,
        working_bytes,
    )


def _computation(
    settings: FloquetSettings, sweep: Sweep, system: System, solver: partial[Any], seconds: float
) -> swept.Computation:
    return swept.Computation(
        f"{system.size} x {system.size} matrices, tolerance {sweep.problem.tolerance:g}",
        sweep.outputs,
        solver,
        Cost(seconds, sweep.working_bytes),
        _plain_identity(settings, sweep.results),
        line_axis=settings.track,
        coordinates=tuple(x for result in sweep.results for x in result.coordinates),
        revision=2,
    )


def _check_sambe(settings: FloquetSettings, system: System) -> None:
    with blame("method"):
        if settings.steps is not None:
            raise WorkflowError(
                "sambe cannot take steps: the harmonics of a jump or a kick fall off too slowly "
                "for any cutoff; use method: propagator"
            )
        if system.size > (most := sambe.LARGEST_MATRIX // (8 * sambe.FIRST_CUTOFF)):
            raise WorkflowError(
                f"sambe takes up to {most} levels, not {system.size}; use method: propagator"
            )


def _product_seconds(size: int) -> float:
    return 1.3e-10 * size**3 + 1e-7 * size


def _plain_identity(settings: FloquetSettings, results: list[Result]) -> dict[str, str]:
    """A key at its default is left out, so that adding one strands no store."""
    decisive = {"save": ", ".join(sorted(set(settings.save)))}
    if settings.method != "propagator":
        decisive["method"] = settings.method
    if settings.collapse == []:
        decisive["collapse"] = ""
    if settings.track is not None:
        decisive["track"] = settings.track
    for result in results:
        decisive |= result.identity
    return decisive
