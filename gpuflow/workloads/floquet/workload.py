"""A Floquet sweep as the engine sees it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpuflow import limits
from gpuflow.engine.workload import Correction, Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr import real
from gpuflow.expr.language.values import as_constant
from gpuflow.expr.operators import check_size
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet import sambe
from gpuflow.floquet.large import window
from gpuflow.floquet.periodicity import Horizon
from gpuflow.floquet.results.base import Given, Needs, Problem, Result
from gpuflow.floquet.results.baths import Baths
from gpuflow.floquet.results.truncation import Truncation
from gpuflow.floquet.sidebands.bath import NU
from gpuflow.floquet.system import System
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.outputs import Output, per_level
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.factors import dims_of, labelled_states
from gpuflow.workloads.common.levels import overlap_output, require_axis
from gpuflow.workloads.driven.costs import EIGENPROBLEM_PRODUCTS, map_seconds, product_seconds
from gpuflow.workloads.driven.interpolating import Terrain
from gpuflow.workloads.driven.precheck import precheck, precheck_damped
from gpuflow.workloads.driven.system import (
    SegmentKeys,
    damped,
    general,
    in_sector,
    namespace,
    parts_of,
    system_of,
    watched_levels,
)
from gpuflow.workloads.floquet import linear
from gpuflow.workloads.floquet.linear_solver import LinearSolver
from gpuflow.workloads.floquet.nearest import filter_seconds, nearest_of
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.solver import Solver
from gpuflow.workloads.floquet.sweep import Sweep
from gpuflow.workloads.floquet.window_solver import WindowSolver

_MATRICES_PER_POINT = 10  # complex, alive at once
_COPIES_OF_AN_OUTPUT = 4
_COPIES_OF_AN_INTERPOLANT = 3
# At an interpolated point: the eigenproblem, which may have become complex, and making U unitary.
_PRODUCTS_LEFT = 25
_BYTES_OF_SMALL_THINGS = 1500  # the survey's samples, mostly


class _Draft(NamedTuple):
    """What the equation decides about a sweep."""

    problem: Problem
    system: System  # the one that is integrated
    outputs: list[Output]  # the solver's own
    steps: float  # roughly, for a point
    # From the results: a point's seconds on one core, and the part that interpolation saves.
    seconds: Callable[[list[Result]], tuple[float, float]]
    solver: Callable[..., Any]


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = _namespace(settings, parts, document)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    require_axis(settings.track, names.grid)
    needs_paths = any(Needs.PATHS in result.needs for result in settings.results())
    idle = needs_paths or bool(settings.save or settings.collapse)
    horizon = None if settings.repeat else Horizon.of_spectrum(tolerance)
    system = system_of(names, parts, horizon, idle)
    problem = Problem("hamiltonian", system, names.grid, tolerance, horizon)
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
    keys = settings.deciding_keys()
    results = [result(draft.problem, given) for result in settings.results()]
    # Some mode of a whole spectrum always fills a ladder's last level, so only chosen states count.
    is_chosen = settings.states is not None or settings.collapse is not None
    if is_chosen and (last_levels := watched_levels(settings, names, draft.problem.system)):
        results.append(Truncation(draft.problem, given, last_levels))
    return swept.workload(settings, document, names, keys, _computation(draft, given, results))


def _namespace(
    settings: FloquetSettings, parts: list[SegmentKeys], document: Document
) -> Namespace:
    """With `baths`, any definition may use nu, on the way to a spectrum."""
    if not settings.baths:
        return namespace(settings, parts, document)
    variable = Scalar(real.along(NU)), "with baths, nu is the frequency in a spectrum"
    names = namespace(settings, parts, document, {NU.name: variable})
    for name, (key, _) in names.definitions.items():
        is_free = key[0] in ("parameters", "operators") and name not in ("T", "omega")
        if not is_free and key[::2] != ("baths", "spectrum") and names.uses(name, NU.name):
            raise WorkflowError("only a bath's spectrum can depend on nu", key)
    return names


def _unitary(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> _Draft:
    most, hint = limits.MATRIX_SIZE, "; a sector or nearest reaches further"
    if settings.nearest is not None:
        most, hint = limits.VECTOR_SIZE, ""
    system = in_sector(
        problem.system, names, len(settings.sector or []), most, parts[0].operator, hint
    )
    if settings.nearest is not None:
        problem = problem._replace(nearest=nearest_of(settings, names, system.size))
    if is_sambe := settings.method == "sambe":
        _check_sambe(settings, system)
    steps = precheck(system, names.grid, problem.tolerance, parts, names.definitions["T"].key)
    problem = problem._replace(system=system)
    filtering = filter_seconds(problem, steps)
    n, omega = system.size, system.omega.constant
    levels = per_level("quasienergy", {"level": n}, "float64", "quasienergy, in [-ω/2, ω/2)")
    outputs = [
        levels if omega is None else levels._replace(details=(("omega", omega),)),
        Output("error", {}, "float64", "estimated error of the eigenphases"),
    ]
    if settings.track is not None or settings.states is not None:
        outputs.append(overlap_output(n, settings.track))

    def seconds(results: list[Result]) -> tuple[float, float]:
        if filtering is not None:
            return filtering, 0
        products = EIGENPROBLEM_PRODUCTS + max(
            (result.cost(steps) for result in results), default=0
        )
        total = map_seconds(system, steps) + product_seconds(n) * products
        if is_sambe:
            return total + 1e-9 * (40 * n) ** 3, 0
        return total, max(0, total - product_seconds(n) * _PRODUCTS_LEFT)

    solver: Callable[..., Any] = WindowSolver if filtering else partial(Solver, is_sambe=is_sambe)
    return _Draft(problem, system, outputs, steps, seconds, solver)


def _linear(
    settings: FloquetSettings, names: Namespace, problem: Problem, parts: list[SegmentKeys]
) -> _Draft:
    problem = problem._replace(equation="collapse" if settings.generator is None else "generator")
    linear.refuse_unsupported(settings, problem.equation)
    _, given, grid, tolerance, horizon, _ = problem
    with blame(*parts[0].operator):
        check_size(given.size)
    period_key = names.definitions["T"].key
    if settings.collapse is None:
        system = general(given)
        steps = precheck(system, grid, tolerance, parts, period_key)
    else:
        system = damped(given, names, len(settings.collapse), horizon)
        steps = precheck_damped(given, system, grid, tolerance, parts, period_key)
    seconds = map_seconds(system, steps)
    outputs, solver = linear.own_outputs(system.size, problem), partial(LinearSolver, system=system)
    return _Draft(problem, system, outputs, steps, lambda _: (seconds, seconds), solver)


def _computation(draft: _Draft, given: Given, results: list[Result]) -> swept.Computation:
    settings, problem, system = given.settings, draft.problem, draft.system
    coordinates = [x for result in results for x in result.coordinates]
    decisive = settings.plain_identity()
    for result in results:
        decisive |= result.identity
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
    if kept := problem.nearest.levels if problem.nearest else len(labels):
        all_levels, outputs = (
            outputs,
            [x._replace(sizes={**x.sizes, **dict.fromkeys(x.level_dims, kept)}) for x in outputs],
        )
    else:
        all_levels = outputs
    if any("basis" in x.sizes for x in outputs):
        with blame("save"):
            system.require_whole_states()
    if has_filter := draft.solver is WindowSolver:
        summary = f"{kept:,} of {system.size:,} levels, with no matrix"
        working_bytes = window.working_bytes(kept, system.size, draft.steps > 0)
        working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    else:
        summary = f"{system.size} x {system.size} matrices"
        working_bytes = 16 * _MATRICES_PER_POINT * system.entries_per_point + _BYTES_OF_SMALL_THINGS
        working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in all_levels)
    if may_interpolate:
        working_bytes += (
            16 * _COPIES_OF_AN_INTERPOLANT * sum(filter(None, matrices)) * problem.system.size**2
        )
    saved = step_seconds if may_interpolate else 0
    terrain = Terrain(problem.grid, settings.track, problem.tolerance, saved, working_bytes)
    sweep = Sweep(problem, results, tuple(outputs), labels, terrain)
    return swept.Computation(
        f"{summary}, tolerance {problem.tolerance:g}",
        sweep.outputs,
        partial(draft.solver, sweep),
        Cost(seconds, working_bytes, must_fit=has_filter),
        decisive,
        line_axis=settings.track,
        coordinates=tuple(coordinates),
        corrections=_corrections(sweep, system),
    )


def _corrections(sweep: Sweep, system: System) -> tuple[Correction, ...]:
    equation, kinds = sweep.problem.equation, {type(result) for result in sweep.results}
    has_modes = sweep.labels or sweep.terrain.line_axis or sweep.needs(Needs.MODES | Needs.GAPS)
    conditions = {
        corrections.FLOQUET_ERROR: True,
        corrections.PERIODICITY: system.periodicity,
        corrections.NON_NORMAL: equation != "hamiltonian",
        corrections.SLOW_DECAY: equation == "collapse",
        corrections.CLOSE_LEVELS: equation == "hamiltonian" and has_modes,
        corrections.BATHS: Baths in kinds,
        corrections.LAST_LEVEL: Truncation in kinds,
    }
    return corrections.applying(conditions)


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
