"""The choice between forming the one-period map and carrying the state, for each kind of device."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpuflow import limits
from gpuflow.backends.base import Backend
from gpuflow.backends.tuning import OF_A_CPU, OF_A_GPU, Tuning
from gpuflow.dynamics.costs import action_seconds, carrying_seconds, map_seconds, product_seconds
from gpuflow.dynamics.density import costs as density
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.density.period_map import DensityMap
from gpuflow.dynamics.evolution_map import EvolutionMap
from gpuflow.dynamics.matrix_free.period_map import MatrixFreeMap
from gpuflow.dynamics.matrix_free.series import DRIVE_TERMS
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.system import System
from gpuflow.engine.workload import Cost
from gpuflow.expr.grid import Grid

_ALWAYS_FORMED = 64  # so few kets run as whole batches
_USUAL_BYTES = 2**32
_MATRICES_PER_POINT, COPIES_OF_A_STATE = 10, 4
_SECONDS_PER_ENTRY = 2e-8  # of a stored state
_NODES_ON_AN_AXIS = 30  # that interpolation usually steps


class Route(NamedTuple):
    period_map: Callable[[Backend], PeriodMap]
    cost: Cost  # on one core
    has_matrix: bool
    stepping_seconds: float = 0.0  # what interpolation would save of that


class Routes(NamedTuple):
    of_a_cpu: Route
    of_a_gpu: Route

    def on(self, backend: Backend) -> Route:
        return self.of_a_cpu if backend.tuning.computes_on_the_host else self.of_a_gpu


class Journey(NamedTuple):
    """What is asked of any route."""

    grid: Grid
    schedule: Schedule
    tolerance: float
    steps: float  # roughly, for a period's map
    states: int  # that are evolved at each point

    @property
    def passes(self) -> int:
        """Through a period, for the states that are carried."""
        return self.states * max(1, int(self.schedule.periods[-1]))


def routes(system: System | OpenSystem, journey: Journey) -> Routes:
    if isinstance(system, OpenSystem):
        return _of_an_open_system(system, journey)
    powers, carrying = _by_powers(system, system, journey), _by_carrying(system, journey)
    # Memory that few workers have is worth much time.
    crowding = max(1, powers.cost.working_bytes / _USUAL_BYTES) ** 2
    is_cheaper = crowding * powers.cost.core_seconds < carrying.cost.core_seconds
    is_formed = system.size <= _ALWAYS_FORMED or (system.size <= limits.MATRIX_SIZE and is_cheaper)
    return Routes(*[powers if is_formed else carrying] * 2)


def _of_an_open_system(system: OpenSystem, journey: Journey) -> Routes:
    grid, actions = journey.grid, density.period_actions(system, journey.grid)
    carried = journey.passes * actions
    cost = Cost(
        carried * density.action_seconds(system, OF_A_CPU, 1),
        16 * (density.stepping_entries(system) + COPIES_OF_A_STATE * system.size**2),
        must_fit=True,
    )
    carrying = Route(partial(DensityMap, system, journey.tolerance), cost, has_matrix=False)
    if system.size > limits.SUPEROPERATOR_LEVELS:
        return Routes(carrying, carrying)
    # The superoperator is built only where it is used, and its costs follow from its size.
    alike = replace(system.without_jumps, size=system.size**2)
    powers = _by_powers(system, alike, journey)
    nodes = math.prod(min(x, _NODES_ON_AN_AXIS) for x in grid.shape)
    stepped, rest = powers.stepping_seconds, powers.cost.core_seconds - powers.stepping_seconds

    def cheaper(tuning: Tuning) -> Route:
        each = density.superoperator_seconds(system, actions, tuning) or stepped
        formed = rest + (each * nodes + tuning.launch_seconds) / grid.size
        is_formed = formed < carried * density.action_seconds(system, tuning, grid.size)
        return powers if is_formed else carrying

    return Routes(cheaper(OF_A_CPU), cheaper(OF_A_GPU))


def _matrix_map(system: System | OpenSystem, journey: Journey, backend: Backend) -> PeriodMap:
    integrated = system.superoperator if isinstance(system, OpenSystem) else system
    return EvolutionMap(integrated, journey.tolerance, backend, journey.schedule)


def _by_powers(system: System | OpenSystem, alike: System, journey: Journey) -> Route:
    periods, times = journey.schedule.periods, journey.schedule.times
    size, last, stored = alike.size, int(periods[-1]), len(periods) * times * journey.states
    stepping = min(times, 2) * map_seconds(alike, journey.steps)
    seconds = stepping + product_seconds(size) * (last.bit_length() + times + stored / size)
    entries = _MATRICES_PER_POINT * alike.entries_per_point * times
    entries += COPIES_OF_A_STATE * size * len(periods)
    cost = Cost(seconds + _SECONDS_PER_ENTRY * stored * size, 16 * entries + 1500 * times)
    return Route(partial(_matrix_map, system, journey), cost, True, stepping)


def _by_carrying(system: System, journey: Journey) -> Route:
    periods, times = journey.schedule.periods, journey.schedule.times
    size, steps = system.size, journey.steps
    passes = int(periods[-1]) + (len(periods) if times > 1 else 0)
    seconds = max(passes, 1) * carrying_seconds(system, journey.grid, steps)
    seconds += len(periods) * times * action_seconds(size)
    vectors = COPIES_OF_A_STATE + 2 * len(system.segments) + (DRIVE_TERMS + 4) * (steps > 0)
    entries = (vectors + journey.states - 1) * size + system.varying_entries
    cost = Cost(journey.states * seconds, 16 * entries, must_fit=True)
    period_map = partial(MatrixFreeMap, system, journey.tolerance, periods=int(periods[-1]))
    return Route(period_map, cost, has_matrix=False)
