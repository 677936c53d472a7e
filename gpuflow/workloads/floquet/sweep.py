"""What the solvers of a Floquet sweep share: the problem with its results, and computing those."""

from dataclasses import dataclass

from gpuflow.backends.base import Array
from gpuflow.floquet.results.base import Needs, Problem, Result, Solution
from gpuflow.outputs import Output
from gpuflow.workloads.common.levels import make_real


@dataclass(frozen=True)
class Sweep:
    problem: Problem
    results: list[Result]
    outputs: tuple[Output, ...]  # the solver's own, and then the results'

    def needs(self, need: Needs) -> bool:
        return any(need in result.needs for result in self.results)

    def measure(self, solution: Solution) -> tuple[dict[str, Array], Array]:
        """The results by name, and the points where one is not finite, or not real as promised."""
        arrays: dict[str, Array] = {}
        doubtful: dict[str, Array] = {}
        for result in self.results:
            arrays |= result.compute(solution)
            doubtful |= result.doubtful_sizes(solution)
        return arrays, make_real(arrays, self.outputs, doubtful, solution.points)
