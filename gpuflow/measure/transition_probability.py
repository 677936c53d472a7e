"""`save: transition_probability`: the long-time mean of |⟨final|U(t)|initial⟩|²."""

from collections.abc import Iterable
from functools import partial

from gpuflow.backends.base import Array, Rows
from gpuflow.backends.stacks import any_of, matmul, squared_modulus
from gpuflow.dynamics.propagation import AVERAGE_FAILED
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.splitting.averages import Quantity
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.drives import Drives
from gpuflow.expr.points import Points
from gpuflow.floquet.degeneracy import Degeneracies
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output


class TransitionProbability(Measurement[Spectrum]):
    name = "transition_probability"
    picture = Picture(rank=2, least_axes=2, default_entry=(("final", 1),))

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self.readout = _MeanProjectors(problem.system)

    def outputs(self) -> list[Output]:
        sizes = dict.fromkeys(("final", "initial"), self.problem.system.users_size)
        return [Output(self.name, sizes, "float64", "long-time transition probability")]

    def integrands(self, spectrum: Spectrum, segment: Segment) -> dict[str, Quantity]:
        is_needed = not (segment.is_kick or spectrum.propagation.interpolated)
        return {self.name: _Transitions(spectrum)} if is_needed else {}

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        if not spectrum.propagation.interpolated:
            return {self.name: spectrum.averages[self.name]}
        projectors, error = spectrum.propagation.interpolated[self.name]
        flags.require(error <= self.problem.tolerance, AVERAGE_FAILED)
        return {self.name: _Transitions(spectrum).from_projectors(projectors, spectrum.columns)}


class _MeanProjectors(Readout):
    def __init__(self, system: System) -> None:
        super().__init__(system)
        self.matrices = system.users_size

    def integrands(self, points: Points, segment: int) -> dict[str, Quantity]:
        if self.system.segments[segment].is_kick:
            return {}
        return {TransitionProbability.name: _Projectors(self.system, points)}


def _has_real_basis(system: System) -> bool:
    return system.embedding is None or system.embedding.entries.dtype.kind == "f"


class _Projectors:
    """U(t)† |final⟩⟨final| U(t) (count, final, n, n), from states that started as the identity."""

    drives = Drives([])
    is_periodic = False
    mixes_modes: Array | bool = True

    def __init__(self, system: System, points: Points) -> None:
        self._system, self._backend = system, points.backend
        self.even = _has_real_basis(system)

    def mean_size(self, start: Array, duration: Array) -> Array:
        return self._backend.xp.ones(len(start))

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        rows = self._system.embedded(states, self._backend)
        return rows.conj()[:, :, :, None] * rows[:, :, None, :]


class _Transitions:
    """|⟨final|U(t + kT)|initial⟩|², averaged over all k, from the modes propagated to t.

    The average over k removes the interference between modes, except between degenerate ones.
    """

    drives = Drives([])
    is_periodic = True
    mixes_modes: Array | bool

    def __init__(self, spectrum: Spectrum) -> None:
        system, backend = spectrum.system, spectrum.points.backend
        xp = self._xp = backend.xp
        self._embedded = partial(system.embedded, backend=backend)
        self.even = _has_real_basis(system)
        modes = self._embedded(spectrum.columns)
        phases = spectrum.phases
        classes, _, self.mixes_modes = Degeneracies.among(phases, spectrum.resolution, xp)
        self._alone = squared_modulus(modes).swapaxes(1, 2)
        self._pairs = {}
        for shift in range(1, phases.shape[1]):
            same = classes == xp.roll(classes, shift, axis=1)
            if any_of(same):
                self._pairs[shift] = same[:, :, None]
        self._modes = modes.swapaxes(1, 2)

    def mean_size(self, start: Array, duration: Array) -> Array:
        return self._xp.ones(len(start))

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        xp, states = self._xp, self._embedded(states)
        pairs = (states * xp.roll(states, shift, axis=2).conj() for shift in self._pairs)
        return self._summed(squared_modulus(states), pairs, point)

    def from_projectors(self, projectors: Array, modes: Array) -> Array:
        """The average (points, final, initial), from those of `_Projectors`."""
        xp, modes = self._xp, modes[:, None]
        images = matmul(projectors, modes, xp)
        pairs = (
            (xp.roll(modes, shift, axis=3).conj() * images).sum(axis=2) for shift in self._pairs
        )
        return self._summed((modes.conj() * images).sum(axis=2).real, pairs, slice(None))

    def _summed(self, populations: Array, pairs: Iterable[Array], point: Rows) -> Array:
        """From |⟨f|Φ_a⟩|², and ⟨f|Φ_a⟩⟨Φ_(a-shift)|f⟩ for each shift, all (count, f, a)."""
        total = populations @ self._alone[point]
        for (shift, same), products in zip(self._pairs.items(), pairs, strict=True):
            modes = self._modes[point]
            initial = modes.conj() * self._xp.roll(modes, shift, axis=1) * same[point]
            total += (products @ initial).real
        return total
