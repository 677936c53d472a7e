"""A sweep of steady states as the engine sees it."""

from functools import partial

from gpuflow.dynamics.costs import map_seconds
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.periodicity import Horizon
from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_constant
from gpuflow.inputs.document import Document
from gpuflow.inputs.names import TOLERANCE
from gpuflow.measure.measurement import Problem
from gpuflow.measure.measurements import Measurements
from gpuflow.outputs import error_output
from gpuflow.steady.costs import method_for
from gpuflow.workloads.common import swept
from gpuflow.workloads.common.measuring import measurements_of, require_free_names, values_of
from gpuflow.workloads.driven.precheck import precheck
from gpuflow.workloads.driven.propagating import sweep_costs
from gpuflow.workloads.driven.system import (
    damped,
    namespace,
    parts_of,
    static_system,
    system_of,
    uses_time,
    watched_levels,
)
from gpuflow.workloads.steady.settings import SteadySettings
from gpuflow.workloads.steady.solver import Settling, SteadySolver

_ERROR = error_output("estimated norm of the state's error")
_LARGEST_FORMED = 6  # levels: the map of so few is cheap, is interpolated, and may be stiff
_MATRICES_PER_POINT, _COPIES_OF_AN_OUTPUT = 10, 4


def build(settings: SteadySettings, document: Document) -> Workload:
    parts = parts_of(settings)
    is_static = not uses_time(settings)
    names = namespace(settings, parts, document, has_period=not is_static)
    tolerance, grid = as_constant(names.values[TOLERANCE], "it"), names.grid
    horizon = None if settings.repeat or is_static else Horizon.of_spectrum(tolerance)
    closed = (
        static_system(names, parts) if is_static else system_of(names, parts, horizon, idle=True)
    )
    system = damped(closed, names, len(settings.collapse), horizon)
    period_key = parts[0].operator if is_static else names.definitions["T"].key
    steps = precheck(system.without_jumps, grid, tolerance, parts, period_key)
    given = values_of(settings, names, [part.operator for part in parts], closed.size)
    problem = Problem("steady", closed, grid, tolerance, {}, horizon, has_density_matrices=True)
    measurements = measurements_of(problem, given, watched_levels(settings, names, closed))
    require_free_names(measurements, [_ERROR], grid.names)
    if not (outputs := measurements.outputs):
        cause = "nothing would be stored; give expect, average, slowest or save: state, for example"
        raise WorkflowError(cause, ("expect",))
    settling, cost, words = _settling(measurements, system, steps)
    for_outputs = _COPIES_OF_AN_OUTPUT * sum(x.bytes_per_point for x in outputs)
    decisive = {"save": ", ".join(sorted(set(settings.save))), **settings.plain_identity()}
    computation = swept.Computation(
        f"{closed.size:,} levels by {words}, tolerance {tolerance:g}",
        (*outputs, _ERROR),
        partial(SteadySolver, settling),
        cost._replace(working_bytes=cost.working_bytes + for_outputs),
        decisive | measurements.identity,
        coordinates=tuple(measurements.coordinates),
    )
    keys = [key for key in settings.deciding_keys() if key != ("T",) or not is_static]
    return swept.workload(settings, document, names, keys, computation)


def _settling(
    measurements: Measurements, system: OpenSystem, steps: float
) -> tuple[Settling, Cost, str]:
    grid, is_static = measurements.problem.grid, system.is_static and not measurements.drives
    # Each delay, frequency or rate needs the equation itself, and not only its solution.
    solves = measurements.solves
    if not is_static and not solves and system.size <= _LARGEST_FORMED:
        with blame("collapse"):
            formed = system.superoperator
        cost = Cost(
            map_seconds(formed, steps), 16 * _MATRICES_PER_POINT * formed.entries_per_point + 1500
        )
        costs = sweep_costs(grid, None, *cost[:2])
        return Settling(measurements, system, None, costs), cost, "the one-period map"
    method = method_for(system, is_static, grid)
    cost = Cost(method.seconds * (1 + solves), method.working_bytes, must_fit=True)
    words = "GMRES" if method.bands is None else "block elimination"
    return Settling(measurements, system, method, None), cost, words
