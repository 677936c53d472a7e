"""What the solvers of a Floquet sweep share: the problem with its results, and computing those."""

from collections import defaultdict
from collections.abc import Sequence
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
    labels: Sequence[int]  # with `states`: their numbers in the basis that is solved in
    may_interpolate: bool
    step_seconds: float  # the part of a point's cost on one core that interpolation saves
    working_bytes: int  # of one point in a batch

    def observables(self) -> list[list[Segment]]:
        """Each watched operator, in place of H in the segments in which it is measured."""
        named = defaultdict(list)
        for segment in self.problem.system.segments:
            watched = {
                k: x for result in self.results for k, x in result.watched_in(segment).items()
            }
            for name, observable in watched.items():
                named[name].append(replace(segment, hamiltonian=observable.operator))
        return list(named.values())

    def needs(self, need: Needs) -> bool:
        return any(need in result.needs for result in self.results)

    def measure(self, solution: Solution) -> dict[str, Array]:
        """The results by name. It is a fault if one is not finite, or not real as promised."""
        arrays: dict[str, Array] = {}
        doubtful: dict[str, Array] = {}
        for result in self.results:
            arrays |= result.compute(solution)
            doubtful |= result.doubtful_sizes(solution)
        checked = [
            x for result in self.results if not result.checks_itself for x in result.outputs()
        ]
        if checked:
            wrong = make_real(arrays, checked, doubtful, solution.points)
            solution.faults["a measured operator is NaN or Inf, or is not Hermitian"] = wrong
        return arrays
