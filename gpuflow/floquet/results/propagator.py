"""`save: propagator`: the one-period map U(T). With a sector E, it is E U E†."""

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger
from gpuflow.floquet.results.base import Needs, Result, Solution
from gpuflow.outputs import Output


class Propagator(Result):
    name = "propagator"
    equations = ("hamiltonian", "generator")
    needs = Needs.PROPAGATOR

    def outputs(self) -> list[Output]:
        n, is_unitary = self.problem.system.users_size, self.problem.equation == "hamiltonian"
        description = "propagator over one period" if is_unitary else "one-period map"
        return [Output(self.name, {"row": n, "column": n}, "complex128", description)]

    def compute(self, solution: Solution) -> dict[str, Array]:
        system, backend, matrix = solution.system, solution.points.backend, solution.propagator
        if system.embedding is not None:
            matrix = system.embedded(dagger(system.embedded(dagger(matrix), backend)), backend)
        return {self.name: matrix}
