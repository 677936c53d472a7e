"""A Floquet sweep as the engine sees it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpuflow import limits
from gpuflow.backends.base import Backend
from gpuflow.dynamics.costs import EIGENPROBLEM_PRODUCTS, map_seconds, product_seconds
from gpuflow.dynamics.periodicity import Horizon
from gpuflow.dynamics.system import System
from gpuflow.engine.workload import Correction, Cost, Solver, Workload
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr import real
from gpuflow.expr.language.values import as_constant
from gpuflow.expr.operators import check_size
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet import sambe, window
from gpuflow.floquet.nearest import Nearest
from gpuflow.floquet.sidebands.bath import NU
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.measure.baths import Baths
from gpuflow.measure.measurement import Kind, Needs, Problem, WorkflowValues
from gpuflow.measure.measurements import Measurements
from gpuflow.measure.times import time_count
from gpuflow.measure.truncation import Truncation
from gpuflow.outputs import Output, error_output
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.factors import labelled_states
from gpuflow.workloads.common.levels import overlap_output, require_axis
from gpuflow.workloads.common.measuring import measurements_of, require_free_names, values_of
from gpuflow.workloads.driven.precheck import precheck
from gpuflow.workloads.driven.propagating import sweep_costs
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
from gpuflow.workloads.floquet.nearest import filter_seconds, nearest_of
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.solver import (
    FloquetSweep,
    HamiltonianSolver,
    LinearSolver,
    WindowSolver,
)

_MATRICES_PER_POINT = 10  # complex, alive at once
_COPIES_OF_AN_OUTPUT = 4
_COPIES_OF_AN_INTERPOLANT = 3
# At an interpolated point: the eigenproblem, which may have become complex, and making U unitary.
_PRODUCTS_LEFT = 25
_BYTES_OF_SMALL_THINGS = 1500  # the survey's samples, mostly


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = _namespace(settings, parts, document)
    tolerance, grid = as_constant(names.values[TOLERANCE], "it"), names.grid
    require_axis(settings.track, grid)
    time_count(names.values[swept.name_of(("times",))])
    kind: Kind = "hamiltonian" if settings.collapse is None else "collapse"
    kind = kind if settings.generator is None else "generator"
    is_followed = settings.save or settings.average or settings.harmonics or settings.baths
    horizon = None if settings.repeat else Horizon.of_spectrum(tolerance)
    system = system_of(names, parts, horizon, idle=bool(is_followed or settings.collapse))
    given = values_of(settings, names, [part.operator for part in parts], system.size)
    system, nearest = _integrated(settings, names, system, kind, horizon, parts[0].operator)
    steps = precheck(system, grid, tolerance, parts, names.definitions["T"].key)
    levels = {} if kind == "collapse" else {"level": system.size}
    measured_in = system.closed or system
    problem = Problem(
        kind, measured_in, grid, tolerance, levels, horizon, nearest, kind == "collapse"
    )
    # Some mode of a whole spectrum always fills a ladder's last level, so only chosen states count.
    is_chosen = settings.states is not None or kind == "collapse"
    last_levels = watched_levels(settings, names, measured_in) if is_chosen else []
    computation = _computation(measurements_of(problem, given, last_levels), given, system, steps)
    return swept.workload(settings, document, names, settings.deciding_keys(), computation)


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


def _integrated(
    settings: FloquetSettings,
    names: Namespace,
    system: System,
    kind: Kind,
    horizon: Horizon | None,
    key: Key,
) -> tuple[System, Nearest | None]:
    """The system whose one-period map is needed, and any window of its levels."""
    if kind != "hamiltonian":
        linear.refuse_unsupported(settings, kind)
        with blame(*key):
            check_size(system.size)
        if settings.collapse is None:
            return general(system), None
        if system.size > limits.SUPEROPERATOR_LEVELS:
            raise WorkflowError(
                f"an open system of {system.size:,} levels is over the limit of "
                f"{limits.SUPEROPERATOR_LEVELS}: its map has the square of that many rows; "
                "workflow: steady reaches further",
                ("collapse",),
            )
        with blame("collapse"):
            return damped(system, names, len(settings.collapse), horizon).superoperator, None
    most, hint = limits.MATRIX_SIZE, "; a sector or nearest reaches further"
    if settings.nearest is not None:
        most, hint = limits.VECTOR_SIZE, ""
    system = in_sector(system, names, settings.symmetry_count, most, key, hint)
    nearest = None if settings.nearest is None else nearest_of(settings, names, system.size)
    if settings.method == "sambe":
        _check_sambe(settings, system)
    return system, nearest


def _own_outputs(settings: FloquetSettings, problem: Problem, system: System) -> list[Output]:
    if problem.kind != "hamiltonian":
        return linear.own_outputs(system.size, problem)
    levels, omega = (
        problem.output("quasienergy", "float64", "quasienergy, in [-ω/2, ω/2)"),
        system.omega.constant,
    )
    outputs = [
        levels if omega is None else levels._replace(details=(("omega", omega),)),
        error_output("estimated error of the eigenphases"),
    ]
    has_overlap = settings.track is not None or settings.states is not None
    return outputs + [overlap_output(system.size, settings.track)] * has_overlap


def _seconds(
    settings: FloquetSettings, measurements: Measurements, system: System, steps: float
) -> tuple[float, float]:
    """A point's time on one core with a matrix, and the part of it that interpolation saves."""
    seconds, product = map_seconds(system, steps), product_seconds(system.size)
    saved = seconds
    if measurements.problem.kind == "hamiltonian":
        products = max((x.cost(steps) for x in measurements.members), default=0)
        seconds += product * (EIGENPROBLEM_PRODUCTS + products)
        saved = max(0, seconds - product * _PRODUCTS_LEFT)
    if settings.method == "sambe":
        return seconds + 1e-9 * (40 * system.size) ** 3, 0
    is_smooth = all(x.matrices is not None for x in measurements.readouts)
    return seconds, saved if settings.interpolate and is_smooth else 0


def _computation(
    measurements: Measurements, given: WorkflowValues, system: System, steps: float
) -> swept.Computation:
    settings, problem, coordinates = given.settings, measurements.problem, measurements.coordinates
    decisive = settings.plain_identity() | measurements.identity
    if settings.states is not None:
        labels, state = labelled_states(given.value("states"), given.dims(), system.embedding)
        measurements = replace(measurements, labels=labels)
        coordinates.append(state)
        decisive["the factors"] = str(list(given.dims()))
    own = _own_outputs(settings, problem, system)
    taken = [*problem.grid.names, *(x.name for x in coordinates if x.dims != (x.name,))]
    require_free_names(measurements, own, taken)
    outputs = all_levels = [*own, *measurements.outputs]
    if kept := problem.nearest.levels if problem.nearest else len(measurements.labels):
        outputs = [
            x._replace(sizes={**x.sizes, **dict.fromkeys(x.level_dims, kept)}) for x in outputs
        ]
    if any("basis" in x.sizes for x in outputs):
        with blame("save"):
            system.require_whole_states()
    solver: Callable[[FloquetSweep, Backend], Solver] = WindowSolver
    if (seconds := filter_seconds(problem, steps)) is not None:
        summary, saved = f"{kept:,} of {system.size:,} levels, with no matrix", 0.0
        working_bytes = window.working_bytes(kept, system.size, steps > 0)
        working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    else:
        summary, (seconds, saved) = (
            f"{system.size} x {system.size} matrices",
            _seconds(settings, measurements, system, steps),
        )
        solver = partial(HamiltonianSolver, is_sambe=settings.method == "sambe")
        solver = solver if problem.kind == "hamiltonian" else LinearSolver
        working_bytes = 16 * _MATRICES_PER_POINT * system.entries_per_point + _BYTES_OF_SMALL_THINGS
        working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in all_levels)
        interpolants = sum(x.matrices or 0 for x in measurements.readouts) if saved else 0
        working_bytes += 16 * _COPIES_OF_AN_INTERPOLANT * interpolants * problem.system.size**2
    costs = sweep_costs(problem.grid, settings.track, saved, working_bytes)
    sweep = FloquetSweep(measurements, system, tuple(outputs), settings.track, costs)
    return swept.Computation(
        f"{summary}, tolerance {problem.tolerance:g}",
        sweep.outputs,
        partial(solver, sweep),
        Cost(seconds, working_bytes, must_fit=solver is WindowSolver),
        decisive,
        line_axis=settings.track,
        coordinates=tuple(coordinates),
        corrections=_corrections(sweep),
    )


def _corrections(sweep: FloquetSweep) -> tuple[Correction, ...]:
    kind, types = sweep.measurements.problem.kind, set(map(type, sweep.measurements.members))
    has_modes = sweep.line_axis or sweep.measurements.needs(Needs.MODES | Needs.GAPS)
    conditions = {
        corrections.FLOQUET_ERROR: True,
        corrections.PERIODICITY: sweep.system.periodicity,
        corrections.NON_NORMAL: kind != "hamiltonian",
        corrections.SLOW_DECAY: kind == "collapse",
        corrections.CLOSE_LEVELS: kind == "hamiltonian" and has_modes,
        corrections.BATHS: Baths in types,
        corrections.LAST_LEVEL: Truncation in types,
    }
    return corrections.applying(conditions)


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
