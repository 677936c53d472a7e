"""`entanglement`: the von Neumann entropy of some tensor factors, in each mode at t = 0."""

from typing import Any

from gpuflow.backends.base import Array
from gpuflow.errors import Key, blame
from gpuflow.floquet.results.base import Given, Needs, Picture, Problem, Result, Solution
from gpuflow.keys import Model, NamedExpressions
from gpuflow.linalg.entanglement import Bipartition
from gpuflow.outputs import Output, per_level


class EntanglementKeys(Model):
    entanglement: NamedExpressions
    """Named lists of tensor factors, whose entropy is to be measured in each mode at t = 0."""


class Entanglement(Result):
    name = "entanglement"
    is_saved = False
    Keys = EntanglementKeys
    needs = Needs.MODES
    picture = Picture(rank=6)
    fits_a_window = True

    def __init__(self, problem: Problem, given: Given) -> None:
        super().__init__(problem, given)
        dims, subsystems, self._cuts = given.dims(), problem.system.subsystems, {}
        self.identity["the factors"] = str(list(dims))
        for name in given.settings.entanglement:
            with blame(self.name, name):
                problem.system.require_whole_states()
                self._cuts[name] = Bipartition.of(given.value(self.name, name), dims, subsystems)

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        return {(cls.name, name): x for name, x in settings.entanglement.items()}

    def outputs(self) -> list[Output]:
        sizes = {"level": self.problem.system.size}
        return [per_level(x, sizes, "float64", f"{x}, entanglement entropy") for x in self._cuts]

    def compute(self, solution: Solution) -> dict[str, Array]:
        backend = solution.points.backend
        modes = solution.system.embedded(solution.modes, backend)
        return {name: cut.entropies(modes, backend) for name, cut in self._cuts.items()}
