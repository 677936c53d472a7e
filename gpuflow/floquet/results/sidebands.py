"""What `harmonics` and `baths` share: operators between the modes, at times through the period."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator
from gpuflow.expr.sectors import restricted
from gpuflow.floquet.averages import MovingOperator
from gpuflow.floquet.inner_times import states_at
from gpuflow.floquet.results.base import Given, Needs, Problem, Result, Solution
from gpuflow.floquet.sidebands.planning import Planner
from gpuflow.floquet.sidebands.sampling import Sampling
from gpuflow.floquet.system import Segment

_MOST_DOUBLINGS = 4
_COPIES = 8  # of a point's samples that exist at once
_USUAL_TIMES = 200  # for planning, if no times serve all points


class Samples(NamedTuple):
    """One operator's, at some points of a batch."""

    rows: Array
    sampling: Sampling
    elements: Array  # (rows, a, time, b): ⟨φ_a|U(t)† O(t) U(t)|φ_b⟩
    phases: Array  # (rows, n): εT
    noise: Array  # (rows,): the tolerance times the operator's size


# It takes what follows from one operator's samples, by that operator's name, and returns where the
# samples resolve it. The other rows come again, with more times.
Measure = Callable[[str, Samples], Array]


class Sidebands(Result):
    is_saved = False
    needs = Needs.MODES | Needs.PATHS
    checks_itself = True
    failure: ClassVar[str]

    def __init__(
        self, problem: Problem, given: Given, operators: Mapping[str, Operator], most: int | None
    ) -> None:
        """`most` is the last harmonic that must be accurate by itself, if any."""
        super().__init__(problem, given)
        embedding = problem.system.embedding
        self._operators = {k: Observable(restricted(x, embedding)) for k, x in operators.items()}
        self._planner = Planner(problem.system, self._operators.values(), most, problem.tolerance)
        self._shared = self._planner.shared(problem.grid)

    def cost(self, steps: float) -> float:
        times = self._shared.times if self._shared else _USUAL_TIMES
        return 60 * (steps + times) + 10 * times * len(self._operators)

    def watched_in(self, segment: Segment) -> dict[str, Observable]:
        return {} if segment.is_kick else self._operators

    def interpolated_matrices(self) -> int | None:
        return self._shared and self._shared.samples * len(self._operators)

    def node_arrays(self, node: Solution, tolerance: float) -> dict[str, Array]:
        """They are divided by √times, so that their norm bounds that of every harmonic."""
        assert self._shared is not None
        rows = node.points.backend.xp.arange(len(node.points))
        sampling = self._planner.sampling(self._shared, node.points)
        arrays, settled = self._stepped(node, node.modes, rows, sampling, tolerance)
        node.require(settled & self._planner.is_served_by(self._shared, node.points), self.failure)
        return {name: x / math.sqrt(self._shared.samples) for name, x in arrays.items()}

    def average_interpolated(self, solution: Solution) -> None:
        """There is nothing to average."""

    def _sample(self, solution: Solution, modes: Array, measure: Measure) -> None:
        """Measure every operator at every point, and flag the points that stay unresolved."""
        xp, sizes = solution.points.backend.xp, self.operator_sizes(solution.points)
        is_finite = xp.isfinite(sum(sizes.values()))
        solution.faults[f"an operator under {self.name} is NaN or Inf"] = ~is_finite
        rows = None if solution.interpolated else xp.flatnonzero((solution.error < 1) & is_finite)
        phases = solution.quasienergy * solution.period[:, None]
        solution.require(self._visit(solution, modes, phases, rows, measure), self.failure)

    def _visit(
        self, solution: Solution, modes: Array, phases: Array, rows: Array | None, measure: Measure
    ) -> Array:
        """Where (points,) the samples have resolved everything. None stands for all the rows."""
        points, xp, tolerance = solution.points, solution.points.backend.xp, self.problem.tolerance
        noise = {k: tolerance * x for k, x in self.operator_sizes(points).items()}
        is_done, chosen = xp.zeros(len(points), bool), slice(None) if rows is None else rows
        rows = xp.arange(len(points))[chosen]

        def measured(rows: Array, sampling: Sampling, name: str, elements: Array) -> Array:
            return measure(name, Samples(rows, sampling, elements, phases[rows], noise[name][rows]))

        if solution.interpolated:
            assert self._shared is not None
            some = points.take(chosen)
            sampling, modes, is_done[chosen] = (
                self._planner.sampling(self._shared, some),
                modes[chosen],
                True,
            )
            if self._shared.is_mirrored and modes.dtype.kind == "c":
                modes, is_done[chosen] = modes.real, abs(modes.imag).max(axis=(1, 2)) <= tolerance
            for name in self._operators:
                operators, error = solution.interpolated[name]
                elements = _between(modes, operators[chosen], math.sqrt(self._shared.samples))
                is_done[chosen] &= measured(rows, sampling, name, elements)
                is_done &= error <= noise[name]
            return is_done
        is_settled = ~is_done
        for doublings in range(_MOST_DOUBLINGS + 1):
            for some, sampling in self._blocks(solution, rows, 2**doublings):
                arrays, is_settled[some] = self._stepped(solution, modes, some, sampling, tolerance)
                is_done[some] = True
                for name, elements in arrays.items():
                    is_done[some] &= measured(some, sampling, name, elements)
            rows = rows[(~is_done & is_settled & (solution.error <= tolerance))[rows]]
        return is_done & is_settled

    def _blocks(
        self, solution: Solution, rows: Array, refinement: int
    ) -> Iterator[tuple[Array, Sampling]]:
        points, matrix_bytes = solution.points, 16 * solution.system.size**2
        for members, group in self._planner.groups(points, rows, refinement) if len(rows) else ():
            point_bytes = (_COPIES + len(self._operators)) * group.times * matrix_bytes
            length = max(1, points.backend.batch_bytes() // point_bytes)
            for some in (slice(k, k + length) for k in range(0, len(members), length)):
                yield members[some], group.sampling(some, points)

    def _stepped(
        self, solution: Solution, modes: Array, rows: Array, sampling: Sampling, tolerance: float
    ) -> tuple[dict[str, Array], Array]:
        """Each operator's elements, and where the states that they come from are converged."""
        points, xp = solution.points, solution.points.backend.xp
        times, is_wanted = (
            sampling.fractions * solution.period[rows, None],
            solution.error[rows] <= tolerance,
        )
        states, settled = states_at(
            solution.paths, modes, rows, times, is_wanted, tolerance, points
        )
        flat, owners = states.reshape(-1, *modes.shape[1:]), xp.repeat(rows, times.shape[1])
        found = {}
        for name, operator in self._operators.items():
            elements = MovingOperator(operator, points)(flat, times.ravel(), owners)
            found[name] = sampling.packed(
                xp.ascontiguousarray(elements.reshape(states.shape).swapaxes(1, 2))
            )
        return found, settled


def _between(modes: Array, operators: Array, scale: float) -> Array:
    """scale φ† M φ for M (points, n, times, n), as two wide products at each point."""
    count, size = operators.shape[:2]
    images = operators.reshape(count, -1, size) @ modes
    return (scale * dagger(modes) @ images.reshape(count, size, -1)).reshape(operators.shape)
