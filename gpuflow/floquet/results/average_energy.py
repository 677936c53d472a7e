"""`save: average_energy`: (1/T) ∫ ⟨Φ(t)|H(t)|Φ(t)⟩ dt, in which a kick is a delta function."""

from functools import cached_property

from gpuflow.expr.observables import Observable
from gpuflow.floquet.results.base import Needs, Picture, Result
from gpuflow.floquet.system import Segment
from gpuflow.outputs import Output, per_level


class AverageEnergy(Result):
    name = "average_energy"
    needs = Needs.MODES | Needs.PATHS
    picture = Picture(rank=5)

    @cached_property
    def _energies(self) -> dict[Segment, Observable]:
        return {x: Observable(x.hamiltonian) for x in self.problem.system.segments}

    def outputs(self) -> list[Output]:
        sizes = {"level": self.problem.system.size}
        return [per_level(self.name, sizes, "float64", "period average of H")]

    def observables_in(self, segment: Segment) -> dict[str, Observable]:
        return {self.name: self._energies[segment]}
