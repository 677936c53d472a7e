"""An evolution as the engine sees it."""

import math
from dataclasses import replace
from functools import partial

from gpuflow import limits
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.initial_states import InitialState
from gpuflow.dynamics.periodicity import Horizon, is_surely_periodic
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.system import System
from gpuflow.dynamics.truncation import LastLevel
from gpuflow.engine.workload import Correction, Workload
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import as_constant
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.measure.measurement import Problem, WorkflowValues
from gpuflow.measure.measurements import Measurements
from gpuflow.measure.observables import Expect
from gpuflow.measure.truncation import Truncation
from gpuflow.outputs import error_output
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.measuring import (
    entropy_corrections,
    measurements_of,
    require_free_names,
    values_of,
)
from gpuflow.workloads.driven.precheck import precheck
from gpuflow.workloads.driven.system import (
    SegmentKeys,
    damped,
    in_sector,
    namespace,
    parts_of,
    period_of,
    system_of,
    watched_levels,
)
from gpuflow.workloads.evolve.adjoint import EvolutionAdjoint
from gpuflow.workloads.evolve.gate import TargetGate
from gpuflow.workloads.evolve.initial import gate_of, initial_of
from gpuflow.workloads.evolve.routes import COPIES_OF_A_STATE, Journey, Routes, routes
from gpuflow.workloads.evolve.settings import SITES, EvolveSettings
from gpuflow.workloads.evolve.solver import Evolution, EvolutionSolver
from gpuflow.workloads.evolve.times import in_a_duration, in_periods

_ERROR = error_output("estimated norm of the state's error, at the worst time")
_COPIES_OF_AN_OUTPUT = 4


def build(settings: EvolveSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = namespace(settings, parts, document)
    tolerance, is_once = as_constant(names.values[TOLERANCE], "it"), settings.periods is None
    stored = in_a_duration(names, period_of(names)[0]) if is_once else in_periods(names)
    horizon = Horizon.of_evolution(math.ceil(stored.schedule.length), tolerance)
    system, opened = _systems(
        settings, names, parts, None if settings.repeat or is_once else horizon
    )
    integrated, is_open = opened.without_jumps if opened else system, opened is not None
    period_key = names.definitions[swept.name_of(settings.period_key)].key
    steps = precheck(integrated, names.grid, tolerance, parts, period_key)
    given = values_of(settings, names, [part.operator for part in parts], system.users_size)
    problem = Problem(
        "evolve", system, names.grid, tolerance, stored.sizes, has_density_matrices=is_open
    )
    last_levels = watched_levels(settings, names, system)
    start, measurements = _measured(problem, given, names, last_levels)
    decisive = {"save": ", ".join(sorted(set(settings.save))), **settings.plain_identity()}
    decisive |= measurements.identity
    if SITES in settings.expressions():
        decisive["the factors"] = str(list(given.dims()))
    schedule = stored.schedule.watching(steps) if last_levels else stored.schedule
    states = len(start.probes) if isinstance(start, TargetGate) else 1
    chosen = routes(opened or system, Journey(names.grid, schedule, tolerance, steps, states))
    working_bytes = _working_bytes(settings, measurements, chosen, schedule, states)
    # Where a step's end can pass a stored time, the state there has a kink along the axes.
    durations = [x.duration for x in system.segments if not x.is_kick]
    is_smooth = schedule.times == 1 or len(durations) == 1 or not any(x.axes for x in durations)
    may_interpolate = settings.interpolate and is_smooth
    evolution = Evolution(measurements, start, schedule, chosen, may_interpolate, working_bytes)
    computation = swept.Computation(
        f"{system.size:,} states{_course(chosen, schedule, is_once)}, tolerance {tolerance:g}",
        (*measurements.outputs, _ERROR),
        partial(EvolutionSolver, evolution),
        chosen.of_a_cpu.cost._replace(working_bytes=working_bytes),
        decisive,
        coordinates=tuple(stored.coordinates.values()),
        corrections=_corrections(measurements, integrated),
    )
    workload = swept.workload(settings, document, names, settings.deciding_keys(), computation)
    if not names.free:
        return workload
    keys = [key for key in settings.expressions() if key[0] in ("initial", "gate", "expect")]
    outside = frozenset(names.needed_for(*map(swept.name_of, keys)))
    adjoint = EvolutionAdjoint(opened or system, start, measurements, schedule, steps, outside)
    return replace(workload, adjoint=adjoint)


def _measured(
    problem: Problem, given: WorkflowValues, names: Namespace, last_levels: list[LastLevel]
) -> tuple[InitialState | TargetGate, Measurements]:
    """What is evolved, and what is measured on the way."""
    if given.settings.gate is not None:
        gate, watching = gate_of(problem, given), measurements_of(problem, given, last_levels)
        return gate, replace(watching, members=[gate, *watching.members])
    initial = initial_of(names, problem.system, given.dims, problem.has_density_matrices)
    measurements = measurements_of(problem, given, last_levels)
    require_free_names(measurements, [_ERROR], [*names.grid.names, "period", "time"])
    if not measurements.outputs:
        cause = "nothing would be stored; give expect, entanglement or save: state"
        raise WorkflowError(cause, ("expect",))
    return initial, measurements


def _working_bytes(
    settings: EvolveSettings,
    measurements: Measurements,
    chosen: Routes,
    schedule: Schedule,
    states: int,
) -> int:
    problem = measurements.problem
    # A gate keeps as many complex numbers for each of its states as it has states.
    outputs = states**2 * sum(x.bytes_per_point for x in measurements.outputs)
    total = max(x.cost.working_bytes for x in chosen) + _COPIES_OF_AN_OUTPUT * outputs
    if settings.entanglement:
        held = COPIES_OF_A_STATE * (len(schedule.periods) if chosen.of_a_cpu.has_matrix else 1)
        total += 16 * held * problem.system.users_size ** (1 + problem.has_density_matrices)
    return total


def _course(chosen: Routes, schedule: Schedule, is_once: bool) -> str:
    words = "" if is_once else f" through {schedule.periods[-1]:,} periods"
    if chosen.of_a_cpu.has_matrix != chosen.of_a_gpu.has_matrix:
        return words
    formed = " by the propagator" if is_once else " by powers of the one-period map"
    return words + (formed if chosen.of_a_cpu.has_matrix else " with no matrix")


def _systems(
    settings: EvolveSettings, names: Namespace, parts: list[SegmentKeys], horizon: Horizon | None
) -> tuple[System, OpenSystem | None]:
    """That of the Hamiltonian, and that with `collapse`."""
    system = system_of(names, parts, horizon, idle=True)
    if settings.collapse is None:
        count = settings.symmetry_count
        return in_sector(system, names, count, limits.VECTOR_SIZE, parts[0].operator), None
    if settings.sector:
        cause = "this key cannot be used with collapse: only a Hamiltonian is checked to keep one"
        raise WorkflowError(cause, ("sector",))
    return system, damped(system, names, len(settings.collapse), horizon)


def _corrections(measurements: Measurements, system: System) -> tuple[Correction, ...]:
    members, grid = measurements.members, measurements.problem.grid
    operators = (x for own in members if isinstance(own, Expect) for x in own.observables.values())
    drives, period = (f for x in operators for f in x.drives.functions), system.period
    conditions = {
        corrections.PERIODICITY: system.periodicity,
        corrections.CLOCK: not all(is_surely_periodic(f, period, grid) for f in drives),
        corrections.LAST_LEVEL: any(isinstance(x, Truncation) for x in members),
    }
    return corrections.applying(conditions) + entropy_corrections(measurements)
