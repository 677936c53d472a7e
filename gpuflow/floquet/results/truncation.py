"""A result with no output: it flags a level of `states`, or a steady state, at a ladder's cut."""

from gpuflow.backends.base import Array
from gpuflow.expr.observables import Observable
from gpuflow.floquet.results.base import Given, Needs, Problem, Result, Solution
from gpuflow.floquet.results.observables import at_start
from gpuflow.floquet.truncation import AT_THE_CUT, is_at_the_cut
from gpuflow.outputs import Output


class Truncation(Result):
    name = "truncation"
    needs = Needs.MODES

    def __init__(self, problem: Problem, given: Given, last_levels: list[Observable]) -> None:
        super().__init__(problem, given)
        self._last_levels = last_levels
        if problem.equation == "collapse":
            self.averaged = {f"<last level {k}>": x for k, x in enumerate(last_levels)}

    def outputs(self) -> list[Output]:
        return []

    def compute(self, solution: Solution) -> dict[str, Array]:
        populations = [at_start(x, solution) for x in self._last_levels]
        populations += [solution.averages[name] for name in self.averaged]
        is_cut = is_at_the_cut(populations, solution.points.backend.xp)
        solution.doubts[AT_THE_CUT] = is_cut.reshape(len(solution.points), -1)
        return {}
