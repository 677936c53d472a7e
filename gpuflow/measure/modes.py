"""`save: modes`: the eigenvectors of the one-period map."""

from gpuflow.backends.base import Array
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement
from gpuflow.outputs import Output, per_level


class Modes(Measurement[Spectrum]):
    name = "modes"
    kinds = ("hamiltonian", "generator")
    fits_a_window = True

    def outputs(self) -> list[Output]:
        system, is_unitary = self.problem.system, self.problem.kind == "hamiltonian"
        sizes = {"basis": system.users_size, "level": system.size}
        description = "Floquet modes at t = 0" if is_unitary else "modes at t = 0"
        return [per_level(self.name, sizes, "complex128", description)]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        return {self.name: spectrum.users_modes}
