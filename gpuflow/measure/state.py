"""`save: state`: the evolving or steady state itself."""

from gpuflow.backends.base import Array
from gpuflow.dynamics.states import States
from gpuflow.errors import blame
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues
from gpuflow.outputs import Output


class State(Measurement[States]):
    name = "state"
    kinds = ("evolve", "steady")

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        with blame("save"):
            problem.system.require_whole_states()

    def outputs(self) -> list[Output]:
        dims = ["row", "column"] if self.problem.has_density_matrices else ["basis"]
        sizes = {**self.problem.per_state, **dict.fromkeys(dims, self.problem.system.users_size)}
        return [Output(self.name, sizes, "complex128", "state")]

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        return {self.name: states.whole()}
