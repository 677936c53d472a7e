"""A measurement with no output: it flags a state that has reached the last level of a ladder."""

from gpuflow.backends.base import Array
from gpuflow.dynamics.readouts import MeanOperators, outside_kicks
from gpuflow.dynamics.states import States
from gpuflow.dynamics.truncation import AT_THE_CUT, MOST_POPULATION, LastLevel
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues
from gpuflow.outputs import Output

_SHARE_OF_THE_ERROR = 0.01  # of a state, that may be in a last level which is really empty


class Truncation(Measurement[States]):
    name = "truncation"

    def __init__(self, problem: Problem, given: WorkflowValues, levels: list[LastLevel]) -> None:
        super().__init__(problem, given)
        self._last_levels = {f"<last level {k}>": x for k, x in enumerate(levels)}
        if problem.kind in ("collapse", "steady"):
            projectors = {name: x.projector for name, x in self._last_levels.items()}
            self.readout = MeanOperators(problem.system, outside_kicks(problem.system, projectors))

    def outputs(self) -> list[Output]:
        return []

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        xp, problem = states.points.backend.xp, self.problem
        error = _SHARE_OF_THE_ERROR * xp.fmin(flags.error, problem.tolerance)[:, None]
        unresolved = xp.fmin(error if problem.has_density_matrices else error**2, MOST_POPULATION)
        for name, (projector, allowed) in self._last_levels.items():
            population = states.expectation(projector).real
            if self.readout:
                population = xp.fmax(population, states.averages[name][:, None].real)
            if states.periods is not None:  # the columns are one state, at several times
                population = population.max(axis=1, keepdims=True)
            is_full = population > xp.fmax(unresolved, allowed)
            flags.doubts[AT_THE_CUT] = is_full | flags.doubts.get(AT_THE_CUT, False)
        return {}
