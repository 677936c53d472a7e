"""An evolution as the engine sees it."""

import math
from functools import cache, partial

import numpy as np

from gpuflow import limits
from gpuflow.engine.workload import Correction, Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import Value, as_constant, as_count, as_list, is_list
from gpuflow.expr.observables import Observable
from gpuflow.expr.real import ZERO
from gpuflow.expr.sectors import restricted
from gpuflow.floquet.large.series import DRIVE_TERMS
from gpuflow.floquet.periodicity import Horizon, is_surely_periodic
from gpuflow.floquet.survey import is_hermitian
from gpuflow.floquet.system import Segment, System
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.linalg.entanglement import Bipartition
from gpuflow.outputs import Coordinate, Output
from gpuflow.workloads.common import corrections, swept
from gpuflow.workloads.common.factors import dims_of
from gpuflow.workloads.driven.costs import (
    action_seconds,
    carrying_seconds,
    map_seconds,
    product_seconds,
)
from gpuflow.workloads.driven.interpolating import Terrain
from gpuflow.workloads.driven.precheck import precheck, precheck_damped
from gpuflow.workloads.driven.system import (
    SegmentKeys,
    damped,
    in_sector,
    namespace,
    parts_of,
    system_of,
    watched_levels,
)
from gpuflow.workloads.evolve.by_carrying import CarryingSolver
from gpuflow.workloads.evolve.by_powers import PowerSolver
from gpuflow.workloads.evolve.course import STATE, Course
from gpuflow.workloads.evolve.initial import initial_of
from gpuflow.workloads.evolve.schedule import Schedule
from gpuflow.workloads.evolve.settings import SITES, EvolveSettings

_ERROR = Output("error", {}, "float64", "estimated norm of the state's error, at the worst time")
_ALWAYS_FORMED = limits.OPEN_SYSTEM_SIZE  # so few states run as whole batches
_USUAL_BYTES = 2**32
_MATRICES_PER_POINT, _COPIES_OF_A_STATE, _COPIES_OF_AN_OUTPUT = 10, 4, 4
_SECONDS_PER_ENTRY = 2e-8  # of a stored state


def build(settings: EvolveSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = namespace(settings, parts, document)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    periods, stored = _stored_times(names)
    times = stored.get("time", 1)
    horizon = Horizon.of_evolution(int(periods[-1]) + (times > 1), tolerance)
    system, integrated, steps = _systems(settings, names, parts, tolerance, horizon)
    own = [swept.name_of(part.operator) for part in parts]
    dims = cache(partial(dims_of, names, own, system.users_size))
    decisive = {"save": ", ".join(set(settings.save)), **settings.plain_identity()}
    if settings.entanglement or SITES in settings.expressions():
        decisive["the factors"] = str(list(dims()))
    elif settings.dims is not None:
        dims()  # wrong ones are refused even if nothing uses them
    initial = initial_of(names, system, dims, settings.collapse is not None)

    observables, cuts, outputs = {}, {}, _saved(settings, system, stored)
    for key, name in ((k, x) for k in ("expect", "entanglement") for x in getattr(settings, k)):
        swept.require_free(key, name, [*outputs, _ERROR], [*names.grid.names, "period", "time"])
        if key == "expect":
            operator = swept.operator_at(names, system.users_size, key, name)
            observables[name] = Observable(restricted(operator, system.embedding))
            is_real = is_hermitian(Segment(operator, ZERO, system.period), names.grid, 0.0)
            outputs.append(Output(name, stored, "float64" if is_real else "complex128", name))
        else:
            with blame(key, name):
                system.require_whole_states()
                factors = names.values[swept.name_of((key, name))]
                cuts[name] = Bipartition.of(factors, dims(), system.subsystems)
            outputs.append(Output(name, stored, "float64", f"{name}, entanglement entropy"))
    if not outputs:
        raise WorkflowError(
            "nothing would be stored; give expect, entanglement or save: state", ("expect",)
        )

    schedule = Schedule.storing(periods, times)
    if last_levels := watched_levels(settings, names, system):
        schedule = schedule.watching()
    by_powers, by_carrying = _costs(integrated, names.grid, steps, schedule)
    # Memory that few workers have is worth much time.
    crowding = max(1, by_powers.working_bytes / _USUAL_BYTES) ** 2
    is_cheaper = crowding * by_powers.core_seconds < by_carrying.core_seconds
    is_formed = system.size <= _ALWAYS_FORMED or (system.size <= limits.MATRIX_SIZE and is_cheaper)
    cost = by_powers if is_formed else by_carrying
    for_outputs = _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    if cuts:
        for_outputs += (
            16 * _COPIES_OF_A_STATE * system.users_size * (len(periods) if is_formed else 1)
        )
    cost = cost._replace(working_bytes=cost.working_bytes + for_outputs)
    # Where a step's end can pass a stored time, the state there has a kink along the axes.
    durations = [x.duration for x in system.segments if not x.is_kick]
    is_smooth = schedule.times == 1 or len(durations) == 1 or not any(x.axes for x in durations)
    saved = (settings.interpolate and is_smooth) * min(times, 2) * map_seconds(integrated, steps)
    terrain = Terrain(names.grid, None, tolerance, saved, cost.working_bytes)
    course = Course(
        system,
        integrated,
        initial,
        schedule,
        observables,
        last_levels,
        cuts,
        tuple(outputs),
        terrain,
    )
    coordinates = [Coordinate("period", ("period",), "int64", partial(np.take, periods))]
    if "time" in stored:
        fractions = partial(np.take, np.arange(times) / times)
        coordinates.append(
            Coordinate("time", ("time",), "float64", fractions, {"long_name": "t / T"})
        )
    method = "by powers of the one-period map" if is_formed else "with no matrix"
    computation = swept.Computation(
        f"{system.size:,} states through {periods[-1]:,} periods {method}, tolerance {tolerance:g}",
        (*outputs, _ERROR),
        partial(PowerSolver if is_formed else CarryingSolver, course),
        cost,
        decisive,
        coordinates=tuple(coordinates),
        corrections=_corrections(course),
    )
    return swept.workload(settings, document, names, settings.deciding_keys(), computation)


def _corrections(course: Course) -> tuple[Correction, ...]:
    drives = (f for x in course.observables.values() for f in x.drives.functions)
    period, grid = course.system.period, course.terrain.grid
    conditions = {
        corrections.PERIODICITY: course.integrated.periodicity,
        corrections.CLOCK: not all(is_surely_periodic(f, period, grid) for f in drives),
        corrections.LAST_LEVEL: course.last_levels,
    }
    return corrections.applying(conditions) + corrections.of_entanglement(course.cuts.values())


def _stored_times(names: Namespace) -> tuple[np.ndarray, dict[str, int]]:
    """The periods, and the sizes of the dimensions."""
    with blame("periods"):
        periods = _periods(names.values[swept.name_of(("periods",))])
    sizes = {"period": len(periods)}
    if (times := names.values.get(swept.name_of(("times",)))) is not None:
        with blame("times"):
            sizes["time"] = as_count(times, "it", 1, limits.TIMES)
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


def _systems(
    settings: EvolveSettings,
    names: Namespace,
    parts: list[SegmentKeys],
    tolerance: float,
    horizon: Horizon,
) -> tuple[System, System, float]:
    """The Hamiltonian's system, the one that is integrated, and roughly a point's steps."""
    required = None if settings.repeat else horizon
    system = system_of(names, parts, required, idle=True)
    checks = names.grid, tolerance, parts, names.definitions["T"].key
    if settings.collapse is None:
        count = len(settings.sector or [])
        system = in_sector(system, names, count, limits.VECTOR_SIZE, parts[0].operator)
        return system, system, precheck(system, *checks)
    if settings.sector:
        cause = "this key cannot be used with collapse: only a Hamiltonian is checked to keep one"
        raise WorkflowError(cause, ("sector",))
    lindblad = damped(system, names, len(settings.collapse), required)
    return system, lindblad, precheck_damped(system, lindblad, *checks)


def _saved(settings: EvolveSettings, system: System, stored: dict[str, int]) -> list[Output]:
    if not settings.save:
        return []
    with blame("save"):
        system.require_whole_states()
    dims = ["basis"] if settings.collapse is None else ["row", "column"]
    return [Output(STATE, stored | dict.fromkeys(dims, system.users_size), "complex128", "state")]


def _costs(system: System, grid: Grid, steps: float, schedule: Schedule) -> tuple[Cost, Cost]:
    """By powers of the map, and by carrying the state."""
    periods, times, *_ = schedule
    size, last, stored = system.size, int(periods[-1]), len(periods) * times
    seconds = min(times, 2) * map_seconds(system, steps)
    seconds += product_seconds(size) * (last.bit_length() + times + stored / size)
    entries = _MATRICES_PER_POINT * system.entries_per_point * times
    entries += _COPIES_OF_A_STATE * size * len(periods)
    by_powers = Cost(seconds + _SECONDS_PER_ENTRY * stored * size, 16 * entries + 1500 * times)
    passes = last + (len(periods) if times > 1 else 0)
    period = carrying_seconds(system, grid, steps) if system.segments[0].is_hermitian else math.inf
    seconds = max(passes, 1) * period + stored * action_seconds(size)
    vectors = _COPIES_OF_A_STATE + 2 * len(system.segments) + (DRIVE_TERMS + 4) * (steps > 0)
    return by_powers, Cost(seconds, 16 * (vectors * size + system.varying_entries), must_fit=True)
