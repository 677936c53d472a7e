"""A measurement with no output: it flags a state that has reached the last level of a ladder."""

from functools import reduce

from gpuflow.backends.base import Array
from gpuflow.dynamics.readouts import MeanOperators, outside_kicks
from gpuflow.dynamics.states import States
from gpuflow.dynamics.truncation import AT_THE_CUT, MOST_POPULATION
from gpuflow.expr.observables import Observable
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues
from gpuflow.outputs import Output


class Truncation(Measurement[States]):
    name = "truncation"

    def __init__(
        self, problem: Problem, given: WorkflowValues, last_levels: list[Observable]
    ) -> None:
        super().__init__(problem, given)
        self._last_levels = {f"<last level {k}>": x for k, x in enumerate(last_levels)}
        if problem.kind in ("collapse", "steady"):
            self.readout = MeanOperators(
                problem.system, outside_kicks(problem.system, self._last_levels)
            )

    def outputs(self) -> list[Output]:
        return []

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        xp, populations = (
            states.points.backend.xp,
            map(states.expectation, self._last_levels.values()),
        )
        means = [states.averages[name][:, None] for name in self._last_levels if self.readout]
        fullest = reduce(xp.fmax, (x.real for x in (*populations, *means)))
        if states.periods is not None:  # the columns are one state, at several times
            fullest = fullest.max(axis=1, keepdims=True)
        flags.doubts[AT_THE_CUT] = (fullest > MOST_POPULATION) | flags.doubts.get(AT_THE_CUT, False)
        return {}
