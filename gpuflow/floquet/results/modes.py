"""`save: modes`: the eigenvectors of the one-period map."""

from gpuflow.backends.base import Array
from gpuflow.floquet.results.base import Needs, Result, Solution
from gpuflow.outputs import Output, per_level


class Modes(Result):
    name = "modes"
    equations = ("hamiltonian", "generator")
    needs = Needs.MODES
    fits_a_window = True

    def outputs(self) -> list[Output]:
        system, is_unitary = self.problem.system, self.problem.equation == "hamiltonian"
        sizes = {"basis": system.users_size, "level": system.size}
        description = "Floquet modes at t = 0" if is_unitary else "modes at t = 0"
        return [per_level(self.name, sizes, "complex128", description)]

    def compute(self, solution: Solution) -> dict[str, Array]:
        return {self.name: solution.users_modes}
