"""`save: transition_probability`: the long-time mean of |⟨final|U(t)|initial⟩|²."""

from collections.abc import Iterable
from functools import partial

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import any_of, matmul, squared_modulus
from gpuflow.expr.drives import Drives
from gpuflow.expr.points import Points
from gpuflow.floquet.averages import Quantity
from gpuflow.floquet.degeneracy import Degeneracies
from gpuflow.floquet.results.base import AVERAGE_FAILED, Needs, Picture, Result, Solution
from gpuflow.floquet.system import Segment, System
from gpuflow.outputs import Output


class TransitionProbability(Result):
    name = "transition_probability"
    needs = Needs.MODES | Needs.PATHS
    picture = Picture(rank=2, least_axes=2, default_entry=(("final", 1),))

    def outputs(self) -> list[Output]:
        sizes = dict.fromkeys(("final", "initial"), self.problem.system.users_size)
        return [Output(self.name, sizes, "float64", "long-time transition probability")]

    def integrands(self, solution: Solution, segment: Segment) -> dict[str, Quantity]:
        return {} if segment.is_kick else {self.name: _Transitions(solution)}

    def interpolated_matrices(self) -> int:
        return self.problem.system.users_size

    def node_integrands(self, points: Points, segment: Segment) -> dict[str, Quantity]:
        return {} if segment.is_kick else {self.name: _Projectors(self.problem.system, points)}

    def average_interpolated(self, solution: Solution) -> None:
        projectors, error = solution.interpolated[self.name]
        solution.averages[self.name] = _Transitions(solution).from_projectors(
            projectors, solution.modes
        )
        solution.require(error <= self.problem.tolerance, AVERAGE_FAILED)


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

    def __init__(self, solution: Solution) -> None:
        system, backend = solution.system, solution.points.backend
        xp = self._xp = backend.xp
        self._embedded = partial(system.embedded, backend=backend)
        self.even = _has_real_basis(system)
        modes = self._embedded(solution.modes)
        phases = solution.quasienergy * solution.period[:, None]
        classes, _, self.mixes_modes = Degeneracies.among(phases, solution.resolution, xp)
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

    def _summed(self, populations: Array, pairs: Iterable[Array], point: Array) -> Array:
        """From |⟨f|Φ_a⟩|², and ⟨f|Φ_a⟩⟨Φ_(a-shift)|f⟩ for each shift, all (count, f, a)."""
        total = populations @ self._alone[point]
        for (shift, same), products in zip(self._pairs.items(), pairs, strict=True):
            modes = self._modes[point]
            initial = modes.conj() * self._xp.roll(modes, shift, axis=1) * same[point]
            total += (products @ initial).real
        return total
