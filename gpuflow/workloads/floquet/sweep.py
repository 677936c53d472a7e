"""What the solvers of a Floquet sweep share: the problem with its results, and computing those."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.source import typical_allowance
from gpuflow.floquet.results.base import Needs, Problem, Result, Solution
from gpuflow.floquet.system import Segment
from gpuflow.outputs import Output
from gpuflow.workloads.common.levels import NOT_MEASURABLE, make_real
from gpuflow.workloads.driven.interpolating import Terrain


@dataclass(frozen=True)
class Sweep:
    problem: Problem
    results: list[Result]
    outputs: tuple[Output, ...]  # the solver's own, and then the results'
    labels: Sequence[int]  # with `states`: their numbers in the basis that is solved in
    terrain: Terrain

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

    def node_tolerance(self, typical: Points) -> float:
        """An operator's error follows its largest size, and is judged against its smallest."""
        share = 1.0
        for result in self.results:
            for size in map(typical.backend.to_host, result.operator_sizes(typical).values()):
                largest = size.max(initial=1e-300, where=np.isfinite(size))  # beside any pole
                share = min(share, typical_allowance(size, may_vanish=True) / largest)
        # Each distinct tolerance needs a propagator of its own, so there are only a few.
        return 2.0 ** round(math.log2(share)) * self.problem.tolerance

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
            solution.faults[NOT_MEASURABLE] = wrong
        return arrays
