"""`save: propagator`: the one-period map U(T). With a sector E, it is E U E†."""

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Needs
from gpuflow.outputs import Output


class Propagator(Measurement[Spectrum]):
    name = "propagator"
    kinds = ("hamiltonian", "generator")
    needs = Needs.PROPAGATOR

    def outputs(self) -> list[Output]:
        n, is_unitary = self.problem.system.users_size, self.problem.kind == "hamiltonian"
        description = "propagator over one period" if is_unitary else "one-period map"
        return [Output(self.name, {"row": n, "column": n}, "complex128", description)]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        system, backend, matrix = spectrum.system, spectrum.points.backend, spectrum.propagator
        if system.embedding is not None:
            matrix = system.embedded(dagger(system.embedded(dagger(matrix), backend)), backend)
        return {self.name: matrix}
