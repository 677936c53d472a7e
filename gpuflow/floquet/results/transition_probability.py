"""`save: transition_probability`: the long-time mean of |⟨final|U(t)|initial⟩|²."""

from functools import partial

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import any_of, squared_modulus
from gpuflow.expr.drives import Drives
from gpuflow.floquet.averages import Quantity
from gpuflow.floquet.degeneracy import Degeneracies
from gpuflow.floquet.results.base import Needs, Picture, Result, Solution
from gpuflow.floquet.system import Segment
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


class _Transitions:
    """|⟨final|U(t + kT)|initial⟩|², averaged over all k, from the modes propagated to t.

    The average over k removes the interference between modes, except between degenerate ones.
    """

    drives = Drives([])

    def __init__(self, solution: Solution) -> None:
        """Levels whose phases are closer than their error cannot be told from degenerate."""
        system, backend = solution.system, solution.points.backend
        xp = self._xp = backend.xp
        self._embedded = partial(system.embedded, backend=backend)
        self.even = system.embedding is None or system.embedding.entries.dtype.kind == "f"
        modes = self._embedded(solution.modes)
        phases = solution.quasienergy * solution.period[:, None]
        classes, _, self.mixes_modes = Degeneracies.among(phases, solution.error, xp)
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
        total = squared_modulus(states) @ self._alone[point]
        for shift, same in self._pairs.items():
            modes = self._modes[point]
            initial = modes.conj() * xp.roll(modes, shift, axis=1) * same[point]
            total += ((states * xp.roll(states, shift, axis=2).conj()) @ initial).real
        return total
