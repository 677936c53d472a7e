"""What the solvers of a Floquet sweep share: the problem with its results, and computing those."""

from collections import defaultdict
from dataclasses import dataclass, replace

from gpuflow.backends.base import Array
from gpuflow.floquet.results.base import Needs, Problem, Result, Solution
from gpuflow.floquet.system import Segment
from gpuflow.outputs import Output
from gpuflow.workloads.common.levels import make_real


@dataclass(frozen=True)
class Sweep:
    problem: Problem
    results: list[Result]
    outputs: tuple[Output, ...]  # the solver's own, and then the results'
    line_axis: str | None
    may_interpolate: bool
    step_seconds: float  # the part of a point's cost on one core that interpolation saves
    working_bytes: int  # of one point in a batch

    def observables(self) -> list[list[Segment]]:
        """Each averaged operator, in place of H in the segments in which it is averaged."""
        named = defaultdict(list)
        for segment in self.problem.system.segments:
            for result in self.results:
                for name, observable in result.observables_in(segment).items():
                    named[name].append(replace(segment, hamiltonian=observable.operator))
        return list(named.values())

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
