"""`save: micromotion`: Φ(t) = exp(iεt) U(t) φ at evenly spaced times in the period."""

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import matmul
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues
from gpuflow.measure.times import time_coordinate, time_count
from gpuflow.outputs import Output, per_level

_FAILED = "the micromotion did not converge"


class Micromotion(Measurement[Spectrum]):
    name = "micromotion"

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self._times = time_count(given.value("times"))
        self.identity["times"] = str(self._times)
        self.coordinates.append(time_coordinate(self._times))
        self.readout: _InnerPropagators = _InnerPropagators(problem.system, self._times)

    def outputs(self) -> list[Output]:
        system = self.problem.system
        sizes = {"time": self._times, "basis": system.users_size, "level": system.size}
        return [per_level(self.name, sizes, "complex128", "Floquet modes in time")]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        propagation, backend, tolerance = (
            spectrum.propagation,
            spectrum.points.backend,
            self.problem.tolerance,
        )
        if propagation.interpolated:
            propagators, error = propagation.interpolated[self.name]
            states, settled = (
                matmul(propagators, spectrum.phased_modes[:, None], backend.xp),
                error <= tolerance,
            )
        else:
            found, settled = self.readout.samples(propagation, spectrum.phased_modes, tolerance)
            states = found[self.name]
        flags.require(settled, _FAILED)
        times = self.readout.times(spectrum.points)[:, :, None, None]
        states *= backend.xp.exp(1j * times * spectrum.quasienergy[:, None, None, :])
        return {self.name: spectrum.system.embedded(states, backend)}


class _InnerPropagators(Readout):
    """U(t) at evenly spaced times."""

    def __init__(self, system: System, count: int) -> None:
        super().__init__(system)
        # U(t) has a kink in the parameters wherever the end of a step passes one of the times.
        is_smooth = len(system.segments) == 1 or not any(x.duration.axes for x in system.segments)
        self._count, self.matrices = count, count if is_smooth else None

    def times(self, points: Points) -> Array:
        fractions = points.backend.xp.arange(self._count) / self._count
        return points.value(self.system.period)[:, None] * fractions

    def samples(
        self, propagation: Propagation, states: Array, tolerance: float
    ) -> tuple[dict[str, Array], Array]:
        rows, times = (
            propagation.points.backend.xp.arange(len(states)),
            self.times(propagation.points),
        )
        found, settled = propagation.states_at(states, rows, times, tolerance)
        return {Micromotion.name: found}, settled
