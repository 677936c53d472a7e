"""Finding a batch of steady states, and measuring in them."""

import math
from dataclasses import dataclass

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.density.period_map import DensityMap, DensityPropagation
from gpuflow.dynamics.dissipative.linear_maps import LinearPropagation, SteadyStateMap
from gpuflow.dynamics.dissipative.steady_state import SLOW_DECAY
from gpuflow.dynamics.interpolation.costs import SweepCosts
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.propagation import AVERAGE_FAILED, Propagation
from gpuflow.dynamics.readouts import averaged_in_any_segment
from gpuflow.dynamics.states import States
from gpuflow.engine.workload import Batch
from gpuflow.measure.flags import Flags, Measured
from gpuflow.measure.measurements import NOT_MEASURABLE, Measurements
from gpuflow.solution import Solution
from gpuflow.steady.costs import Method
from gpuflow.steady.periodic import PeriodicEquation
from gpuflow.steady.state import averages, settled
from gpuflow.steady.static import StaticEquation
from gpuflow.workloads.driven.propagating import Propagating

_USUAL_ITERATIONS = 150
_NOT_UNIQUE = "the steady state is not unique, or it decays too slowly to be singled out"


@dataclass(frozen=True)
class Settling:
    """What a solver is built from."""

    measurements: Measurements
    system: OpenSystem
    method: Method | None  # None if the one-period map is formed
    costs: SweepCosts | None


class SteadySolver:
    def __init__(self, settling: Settling, backend: Backend) -> None:
        self._settling, self._backend, self._measurements = settling, backend, settling.measurements
        self._problem, system = settling.measurements.problem, settling.system
        readouts, tolerance = self._measurements.readouts, self._problem.tolerance
        self._averaged = averaged_in_any_segment(system.closed, readouts)
        period_map: PeriodMap
        if settling.method is None:
            period_map = SteadyStateMap(system.superoperator, tolerance, backend, readouts)
        else:
            period_map = DensityMap(system, tolerance, backend, self._measurements.drives)
            is_direct = settling.method.bands is not None
            period_map.methods.add("block elimination" if is_direct else "preconditioned GMRES")
        self._propagating = Propagating(period_map, settling.costs)
        self.methods = period_map.methods

    def compute(self, batch: Batch) -> Solution:
        found = self._propagating.measured(
            batch.on(self._problem.grid, self._backend), self._measured
        )
        return found.on_host(found.arrays, self._backend)

    def _measured(self, propagation: Propagation) -> Measured:
        xp, points, outputs = self._backend.xp, propagation.points, self._measurements.outputs
        states, flags = self._states(propagation)
        if states is None:
            arrays = {x.name: xp.full((len(points), *x.shape), x.fill_value) for x in outputs}
        else:
            found = self._measurements.of(states, flags)
            arrays = {x.name: found[x.name].reshape(len(points), *x.shape) for x in outputs}
        flags.invalid[NOT_MEASURABLE] = (
            self._measurements.make_real(arrays, points) & flags.converged
        )
        return flags.measured(arrays, propagation.fault)

    def _states(self, propagation: Propagation) -> tuple[States | None, Flags]:
        xp, tolerance, method = self._backend.xp, self._problem.tolerance, self._settling.method

        def flags_for(error: Array, is_unique: Array, is_magnified: Array) -> Flags:
            flags = Flags(xp.asarray(error), tolerance, self._backend)
            flags.explanations |= {
                _NOT_UNIQUE: xp.asarray(~is_unique),
                SLOW_DECAY: xp.asarray(is_magnified),
            }
            flags.require(xp.asarray(is_unique), _NOT_UNIQUE)
            return flags

        if isinstance(propagation, LinearPropagation):
            assert propagation.steady is not None
            error, is_unique = propagation.error, propagation.steady.is_unique
            is_magnified = (propagation.monodromy.of_maps <= tolerance) & (error > tolerance)
            return propagation.steady, flags_for(error, is_unique, is_magnified)
        assert isinstance(propagation, DensityPropagation)
        assert method is not None
        if (flow := propagation.flow) is None:
            return None, Flags(xp.full(len(propagation.points), math.inf), tolerance, self._backend)
        is_static = flow.lindbladian.is_static
        steps = 0 if is_static else 4 * sum(x.count for x in flow.passage().legs)
        flow.progress = Progress(len(flow), _USUAL_ITERATIONS * (1 + steps), self._backend)
        equation = StaticEquation(flow, method.bands) if is_static else PeriodicEquation(flow)
        at_once = max(1, self._backend.batch_bytes() // method.working_bytes)
        state = settled(equation, tolerance, at_once, is_a_start=bool(self._measurements.solves))
        flags = flags_for(state.error, state.is_unique, state.is_magnified)
        state.averages, is_good = averages(state, self._averaged)
        flags.require(xp.asarray(is_good), AVERAGE_FAILED)
        return state, flags
