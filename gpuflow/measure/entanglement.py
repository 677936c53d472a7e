"""`entanglement`: the von Neumann entropy of some tensor factors, in each state."""

from gpuflow.backends.base import Array
from gpuflow.dynamics.states import States
from gpuflow.errors import blame
from gpuflow.keys import key_of_expressions
from gpuflow.linalg.entanglement import Bipartition
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output


class Entanglement(Measurement[States]):
    name = "entanglement"
    is_saved = False
    Keys = key_of_expressions(
        name, "Named lists of tensor factors, whose entropy is to be measured."
    )
    kinds = ("hamiltonian", "evolve", "eig", "steady")
    picture = Picture(rank=6)
    fits_a_window = True

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        dims, subsystems, self.cuts = given.dims(), problem.system.subsystems, {}
        self.identity["the factors"] = str(list(dims))
        for name in given.settings.entanglement:
            with blame(self.name, name):
                problem.system.require_whole_states()
                self.cuts[name] = Bipartition.of(given.value(self.name, name), dims, subsystems)

    def outputs(self) -> list[Output]:
        return [self.problem.output(x, "float64", f"{x}, entanglement entropy") for x in self.cuts]

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        return {name: states.entropies(cut) for name, cut in self.cuts.items()}
