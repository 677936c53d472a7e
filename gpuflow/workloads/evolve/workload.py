"""An evolution as the engine sees it."""

import math
from functools import partial

import numpy as np

from gpuflow import limits
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.periodicity import Horizon, is_surely_periodic
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.system import System
from gpuflow.engine.workload import Correction, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import Value, as_constant, as_count, as_list, is_list
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.measure.measurement import Problem
from gpuflow.measure.measurements import Measurements
from gpuflow.measure.observables import Expect
from gpuflow.measure.times import time_coordinate, time_count
from gpuflow.measure.truncation import Truncation
from gpuflow.outputs import Coordinate, Output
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
    system_of,
    watched_levels,
)
from gpuflow.workloads.evolve.initial import initial_of
from gpuflow.workloads.evolve.routes import COPIES_OF_A_STATE, Journey, routes
from gpuflow.workloads.evolve.settings import SITES, EvolveSettings
from gpuflow.workloads.evolve.solver import Evolution, EvolutionSolver

_ERROR = Output("error", {}, "float64", "estimated norm of the state's error, at the worst time")
_COPIES_OF_AN_OUTPUT = 4


def build(settings: EvolveSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = namespace(settings, parts, document)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    periods, stored = _stored_times(names)
    times = stored.get("time", 1)
    horizon = Horizon.of_evolution(int(periods[-1]) + (times > 1), tolerance)
    system, opened = _systems(settings, names, parts, None if settings.repeat else horizon)
    integrated, is_open = opened.without_jumps if opened else system, opened is not None
    steps = precheck(integrated, names.grid, tolerance, parts, names.definitions["T"].key)
    given = values_of(settings, names, [part.operator for part in parts], system.users_size)
    initial = initial_of(names, system, given.dims, is_open)
    problem = Problem("evolve", system, names.grid, tolerance, stored, has_density_matrices=is_open)
    last_levels = watched_levels(settings, names, system)
    measurements = measurements_of(problem, given, last_levels)
    require_free_names(measurements, [_ERROR], [*names.grid.names, "period", "time"])
    if not (outputs := measurements.outputs):
        raise WorkflowError(
            "nothing would be stored; give expect, entanglement or save: state", ("expect",)
        )
    decisive = {"save": ", ".join(sorted(set(settings.save))), **settings.plain_identity()}
    decisive |= measurements.identity
    if SITES in settings.expressions():
        decisive["the factors"] = str(list(given.dims()))
    schedule = Schedule.storing(periods, times)
    schedule = schedule.watching() if last_levels else schedule
    chosen = routes(opened or system, Journey(names.grid, schedule, tolerance, steps))
    is_formed = chosen.of_a_cpu.has_matrix
    working_bytes = max(x.cost.working_bytes for x in chosen)
    working_bytes += _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    if settings.entanglement:
        states = COPIES_OF_A_STATE * (len(periods) if is_formed else 1)
        working_bytes += 16 * states * system.users_size ** (2 if opened else 1)
    cost = chosen.of_a_cpu.cost._replace(working_bytes=working_bytes)
    # Where a step's end can pass a stored time, the state there has a kink along the axes.
    durations = [x.duration for x in system.segments if not x.is_kick]
    is_smooth = schedule.times == 1 or len(durations) == 1 or not any(x.axes for x in durations)
    may_interpolate = settings.interpolate and is_smooth
    evolution = Evolution(measurements, initial, schedule, chosen, may_interpolate, working_bytes)
    coordinates = [Coordinate("period", ("period",), "int64", partial(np.take, periods))]
    coordinates += [time_coordinate(times)] if "time" in stored else []
    method = " by powers of the one-period map" if is_formed else " with no matrix"
    method *= all(x.has_matrix == is_formed for x in chosen)
    computation = swept.Computation(
        f"{system.size:,} states through {periods[-1]:,} periods{method}, tolerance {tolerance:g}",
        (*outputs, _ERROR),
        partial(EvolutionSolver, evolution),
        cost,
        decisive,
        coordinates=tuple(coordinates),
        corrections=_corrections(measurements, integrated),
    )
    return swept.workload(settings, document, names, settings.deciding_keys(), computation)


def _systems(
    settings: EvolveSettings, names: Namespace, parts: list[SegmentKeys], horizon: Horizon | None
) -> tuple[System, OpenSystem | None]:
    """That of the Hamiltonian, and that with `collapse`."""
    system = system_of(names, parts, horizon, idle=True)
    if settings.collapse is None:
        count = len(settings.sector or [])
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


def _stored_times(names: Namespace) -> tuple[np.ndarray, dict[str, int]]:
    """The periods, and the sizes of the dimensions."""
    with blame("periods"):
        periods = _periods(names.values[swept.name_of(("periods",))])
    sizes = {"period": len(periods)}
    if (times := names.values.get(swept.name_of(("times",)))) is not None:
        sizes["time"] = time_count(times)
        with blame("times"):
            count = math.prod(sizes.values())
            limits.require_within(count, limits.STORED_TIMES, f"{count:,} stored times are")
    return periods, sizes


def _periods(value: Value) -> np.ndarray:
    if not is_list(value):
        last = as_count(value, "it", 0, limits.PERIODS)
        if last >= limits.STORED_TIMES:
            raise WorkflowError(
                f"{last + 1:,} stored periods are over the limit of {limits.STORED_TIMES:,}; "
                f"list those to store, as in [0, 10, {last}]"
            )
        return np.arange(last + 1)
    periods = np.array([as_count(x, "a period", 0, limits.PERIODS) for x in as_list(value, "it")])
    if not len(periods) or (np.diff(periods) <= 0).any():
        raise WorkflowError("the list must have at least one period, and must rise")
    return periods
