"""`save: average_energy`, and `save: unfolded`, which takes quasienergies out of their zone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.floquet.results.base import Needs, Picture, Result, Solution
from gpuflow.floquet.system import Segment
from gpuflow.outputs import Output, per_level

_ENERGY = "<energy>"  # both results ask for it, and get it from one pass


class AverageEnergy(Result):
    """(1/T) ∫ ⟨Φ(t)|H(t)|Φ(t)⟩ dt, in which a kick is a delta function."""

    name = "average_energy"
    needs = Needs.MODES | Needs.PATHS
    picture = Picture(rank=5)
    fits_a_window = True

    @cached_property
    def _energies(self) -> dict[Segment, Observable]:
        return {x: Observable(x.hamiltonian) for x in self.problem.system.segments}

    def outputs(self) -> list[Output]:
        sizes = {"level": self.problem.system.size}
        return [per_level(self.name, sizes, "float64", "period average of H")]

    def observables_in(self, segment: Segment) -> dict[str, Observable]:
        return {_ENERGY: self._energies[segment]}

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return {self.outputs()[0].name: self.operator_sizes(points)[_ENERGY]}

    def compute(self, solution: Solution) -> dict[str, Array]:
        return {self.name: solution.averages[_ENERGY]}


class Unfolded(AverageEnergy):
    """ε + kω, for the whole number k that brings it nearest to the average energy."""

    name, variable = "unfolded", "unfolded_quasienergy"
    picture = Picture()

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        return [cls.variable for _ in super().names(workflow)]

    def outputs(self) -> list[Output]:
        sizes = {"level": self.problem.system.size}
        return [per_level(self.variable, sizes, "float64", "unfolded quasienergy")]

    def compute(self, solution: Solution) -> dict[str, Array]:
        points, folded = solution.points, solution.quasienergy
        omega = points.value(solution.system.omega)[:, None]
        zones = points.backend.xp.rint((solution.averages[_ENERGY].real - folded) / omega)
        return {self.variable: folded + zones * omega}
