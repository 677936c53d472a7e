"""A Floquet sweep as the engine sees it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_constant
from gpuflow.floquet import sambe
from gpuflow.floquet.results.base import Given, Needs, Problem, Result
from gpuflow.floquet.system import System
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.outputs import Output, per_level
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.factors import dims_of, labelled_states
from gpuflow.workloads.common.levels import overlap_output, require_axis
from gpuflow.workloads.floquet import linear
from gpuflow.workloads.floquet.linear_solver import LinearSolver
from gpuflow.workloads.floquet.precheck import Checked, precheck
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.solver import Solver
from gpuflow.workloads.floquet.sweep import Sweep
from gpuflow.workloads.floquet.system import (
    SegmentKeys,
    expressions,
    in_sector,
    namespace,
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


class _Draft(NamedTuple):
    """What the equation decides about a sweep."""

    problem: Problem
    system: System  # the one that is integrated
    outputs: list[Output]  # the solver's own
    checked: Checked
    # From the results: a point's seconds on one core, and the part that interpolation saves.
    seconds: Callable[[list[Result]], tuple[float, float]]
    solver: Callable[..., Any]


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = namespace(settings, parts, document)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    require_axis(settings.track, names.grid)
    needs_paths = any(Needs.PATHS in result.needs for result in settings.results())
    idle = needs_paths or bool(settings.save or settings.collapse)
    periodic = settings.steps is None and not settings.repeat
    system = system_of(names, parts, periodic, idle)
    problem = Problem("hamiltonian", system, names.grid, tolerance)
    given = Given(
        settings,
        lambda *key: names.values[swept.name_of(key)],
        partial(swept.operator_at, names, system.size),
        partial(dims_of, names, [swept.name_of(part.operator) for part in parts], system.size),
    )
    if settings.dims is not None:
        given.dims()  # wrong ones are refused even if nothing uses them
    is_unitary = settings.generator is None and settings.collapse is None
    draft = (_unitary if is_unitary else _linear)(settings, names, problem, parts)
    keys = [("T",), *(key for key in expressions(settings) if key != ("dims",))]
    return swept.workload(settings, document, names, keys, _computation(draft, given))


def _unitary(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> _Draft:
    system = in_sector(problem.system, names, len(settings.sector or []))
    if is_sambe := settings.method == "sambe":
        _check_sambe(settings, system)
    checked = precheck(system, names.grid, problem.tolerance, parts, names.definitions["T"].key)
    n, omega = system.size, system.omega.constant
    levels = per_level("quasienergy", {"level": n}, "float64", "quasienergy, in [-ω/2, ω/2)")
    outputs = [
        levels if omega is None else levels._replace(details=(("omega", omega),)),
        Output("error", {}, "float64", "estimated error of the eigenphases"),
    ]
    if settings.track is not None or settings.states is not None:
        outputs.append(overlap_output(n, settings.track))

    def seconds(results: list[Result]) -> tuple[float, float]:
        # A step is 20 products and 20 rows of phases; the eigenproblem is worth about 10 products.
        products = 20 * checked.steps + 10 + len(system.segments)
        products += max((result.cost(checked.steps) for result in results), default=0)
        if is_sambe:
            return _product_seconds(n) * products + 1e-9 * (40 * n) ** 3, 0
        return _product_seconds(n) * products, _product_seconds(n) * (products - _PRODUCTS_LEFT)

    solver = partial(Solver, is_sambe=is_sambe)
    return _Draft(problem._replace(system=system), system, outputs, checked, seconds, solver)


def _linear(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> _Draft:
    problem = problem._replace(equation="collapse" if settings.generator is None else "generator")
    linear.refuse_unsupported(settings, problem.equation)
    _, given, grid, tolerance = problem
    period_key = names.definitions["T"].key
    warnings: tuple[str, ...] = ()
    if settings.collapse is None:
        system = linear.general(given)
    else:
        system = linear.damped(given, names, len(settings.collapse))
        warnings = precheck(given, grid, tolerance, parts, period_key).warnings
        parts = [part._replace(operator=("collapse",)) for part in parts]
    checked = precheck(system, grid, tolerance, parts, period_key)
    checked = checked._replace(warnings=warnings or checked.warnings)
    steps = checked.steps + len(system.segments)
    seconds = _PRODUCTS_PER_ROUGH_STEP * steps * _product_seconds(system.size)
    outputs, solver = linear.own_outputs(system.size, problem), partial(LinearSolver, system=system)
    return _Draft(problem, system, outputs, checked, lambda _: (seconds, seconds), solver)


def _computation(draft: _Draft, given: Given) -> swept.Computation:
    settings, problem, system = given.settings, draft.problem, draft.system
    results = [result(problem, given) for result in settings.results()]
    coordinates = [x for result in results for x in result.coordinates]
    decisive = _plain_identity(settings, results)
    labels: list[int] = []
    if settings.states is not None:
        labels, state = labelled_states(given.value("states"), given.dims(), system.embedding)
        coordinates.append(state)
        decisive["the factors"] = str(list(given.dims()))
    taken = [*problem.grid.names, *(x.name for x in coordinates if x.dims != (x.name,))]
    outputs = _all_outputs(draft.outputs, results, taken)
    seconds, step_seconds = draft.seconds(results)
    matrices = [result.interpolated_matrices() for result in results]
    may_interpolate = settings.interpolate and step_seconds > 0 and None not in matrices
    working_bytes = 16 * _MATRICES_PER_POINT * system.entries_per_point + _BYTES_OF_SMALL_THINGS
    working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    if may_interpolate:
        working_bytes += (
            16 * _COPIES_OF_AN_INTERPOLANT * sum(filter(None, matrices)) * problem.system.size**2
        )
    if labels:
        outputs = [
            x._replace(sizes={**x.sizes, **dict.fromkeys(x.level_dims, len(labels))})
            for x in outputs
        ]
    sweep = Sweep(
        problem,
        results,
        tuple(outputs),
        settings.track,
        labels,
        may_interpolate,
        step_seconds,
        working_bytes,
    )
    return swept.Computation(
        f"{system.size} x {system.size} matrices, tolerance {problem.tolerance:g}",
        sweep.outputs,
        partial(draft.solver, sweep),
        Cost(seconds, working_bytes),
        decisive,
        line_axis=settings.track,
        coordinates=tuple(coordinates),
        revision=2,
        warnings=draft.checked.warnings,
    )


def _all_outputs(own: list[Output], results: list[Result], taken: list[str]) -> list[Output]:
    """The solver's, and then the results'. A name that the user has chosen must be free."""
    outputs = [*own, *(x for result in results for x in result.outputs())]
    for result in (x for x in reversed(results) if not x.is_saved):
        for output in result.outputs():
            others = list(outputs)
            others.remove(output)
            swept.require_free(result.name, output.name, [*others, output._replace(name="")], taken)
    return outputs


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
    if settings.repeat and settings.steps is None:
        decisive["repeat"] = "true"
    if settings.collapse == []:
        decisive["collapse"] = ""
    if settings.track is not None:
        decisive["track"] = settings.track
    for result in results:
        decisive |= result.identity
    return decisive
