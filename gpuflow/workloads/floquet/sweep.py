"""What the solvers of a Floquet sweep share: the problem with its results, and computing those."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.expr.points import Points
from gpuflow.floquet.averages import PeriodAverage, Quantity
from gpuflow.floquet.interpolation.source import Estimate, typical_allowance
from gpuflow.floquet.results.base import AVERAGE_FAILED, Needs, Problem, Result, Solution
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.floquet.system import Segment
from gpuflow.linalg.mixing import unsteady_levels
from gpuflow.outputs import Output, per_level
from gpuflow.workloads.common.levels import NOT_MEASURABLE, make_real
from gpuflow.workloads.driven.interpolating import Terrain

Estimates = dict[str, Estimate]  # the interpolated arrays; empty for points that were stepped
# The overlaps from which `states` are matched.
_WEIGHTS = per_level("<weights>", {"state": 0, "level": 0}, "float64", "")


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
        """Whether any result has one of these needs."""
        return any(need & result.needs for result in self.results)

    def node_tolerance(self, typical: Points) -> float:
        """An operator's error follows its largest size, and is judged against its smallest."""
        share = 1.0
        for result in self.results:
            for size in map(typical.backend.to_host, result.operator_sizes(typical).values()):
                largest = size.max(initial=1e-300, where=np.isfinite(size))  # beside any pole
                share = min(share, typical_allowance(size, may_vanish=True) / largest)
        # Each distinct tolerance needs a propagator of its own, so there are only a few.
        return 2.0 ** round(math.log2(share)) * self.problem.tolerance

    def solution(self, spectrum: Spectrum, points: Points, interpolated: Estimates) -> Solution:
        """For a Hamiltonian, with the period averages that the results ask for."""
        quasienergy, error, _, modes, propagator, paths, *_ = spectrum
        _, system, _, tolerance, *_ = self.problem
        solution = Solution(
            system, points, error, error <= tolerance, quasienergy, modes, propagator, paths
        )
        solution.interpolated, solution.resolution = interpolated, spectrum.resolution
        if interpolated:
            for result in self.results:
                result.average_interpolated(solution)
        elif average := self.average(solution, tolerance, lambda x, s: x.integrands(solution, s)):
            solution.averages, converged = average.results()
            solution.require(converged, AVERAGE_FAILED)
        return solution

    def average(
        self,
        solution: Solution,
        tolerance: float,
        asked_by: Callable[[Result, Segment], dict[str, Quantity]],
    ) -> PeriodAverage | None:
        """One pass through the period integrates what all the results ask for."""
        integrands: list[dict[str, Quantity]] = [{} for _ in solution.paths]
        for result in self.results:
            for path, quantities in zip(solution.paths, integrands, strict=True):
                quantities |= asked_by(result, path.segment)
        if not any(integrands):
            return None
        is_strict = tolerance < self.problem.tolerance
        average = PeriodAverage(
            solution.modes, solution.period, tolerance, solution.points, is_strict
        )
        for path, quantities in zip(solution.paths, integrands, strict=True):
            average.add(path, quantities, len(integrands))
        return average

    def unsteady_levels(
        self,
        solutions_with: Callable[[list[Array]], Iterable[Solution]],
        modes: Array,
        angles: Array,
        is_real: Array,
        points: Points,
    ) -> Array:
        """The levels (points, n) at which a result changes too much if the modes mix so far.

        `solutions_with` takes several versions of the modes, and may solve them as one batch.
        """
        results = [x for x in self.results if Needs.MODES in x.needs]
        outputs = [x for result in results for x in result.outputs()]
        results = [x for x in results if any("basis" not in y.sizes for y in x.outputs())]
        outputs += [_WEIGHTS] if self.labels else []

        def measure(versions: list[Array]) -> Iterator[dict[str, Array]]:
            for solution in solutions_with(versions):
                found = {k: x for result in results for k, x in result.compute(solution).items()}
                found |= {_WEIGHTS.name: squared_modulus(solution.modes)} if self.labels else {}
                for first in range(0, len(solution.points), len(points)):
                    yield {name: x[first : first + len(points)] for name, x in found.items()}

        def sizes(found: Mapping[str, Array]) -> dict[str, Array]:
            return {k: x for result in results for k, x in result.sizes(points, found).items()}

        tolerance, xp = self.problem.tolerance, points.backend.xp
        return unsteady_levels(measure, modes, angles, is_real, outputs, sizes, tolerance, xp)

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
