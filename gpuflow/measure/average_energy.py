"""`save: average_energy`, and `save: unfolded`, which takes quasienergies out of their zone."""

from collections.abc import Mapping
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.dynamics.readouts import MeanOperators, Readout
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output

_ENERGY = "<energy>"  # both results ask for it, and get it from one pass


class AverageEnergy(Measurement[Spectrum]):
    """(1/T) ∫ ⟨Φ(t)|H(t)|Φ(t)⟩ dt, in which a kick is a delta function."""

    name = "average_energy"
    picture = Picture(rank=5)
    fits_a_window = True

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        energies = [{_ENERGY: Observable(x.hamiltonian)} for x in problem.system.segments]
        self.readout: Readout = MeanOperators(problem.system, energies)

    def outputs(self) -> list[Output]:
        return [self.problem.output(self.name, "float64", "period average of H")]

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return {self.outputs()[0].name: self.readout.sizes(points)[_ENERGY]}

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        return {self.name: spectrum.averages[_ENERGY]}


class Unfolded(AverageEnergy):
    """ε + kω, for the whole number k that brings it nearest to the average energy."""

    name, variable = "unfolded", "unfolded_quasienergy"
    picture = Picture()

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        return [cls.variable for _ in super().names(workflow)]

    def outputs(self) -> list[Output]:
        return [self.problem.output(self.variable, "float64", "unfolded quasienergy")]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        points, folded = spectrum.points, spectrum.quasienergy
        omega = points.value(spectrum.system.omega)[:, None]
        zones = points.backend.xp.rint((spectrum.averages[_ENERGY].real - folded) / omega)
        return {self.variable: folded + zones * omega}
