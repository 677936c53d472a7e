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
    """Of the operators, by name, at some points of a batch."""

    rows: Array
    sampling: Sampling
    elements: dict[str, Array]  # (rows, a, time, b)
    phases: Array  # (rows, n)
    noise: dict[str, Array]  # (rows,): the tolerance times the operator's size

    def take(self, some: Array) -> "Samples":
        elements, noise = ({k: x[some] for k, x in y.items()} for y in (self.elements, self.noise))
        return Samples(
            self.rows[some], self.sampling.take(some), elements, self.phases[some], noise
        )


# It takes what follows from the samples, and returns where they resolve it. The other rows come
# again, with more times.
Measure = Callable[[Samples], Array]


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
        points, xp, tolerance = solution.points, solution.points.backend.xp, self.problem.tolerance
        noise = {k: tolerance * x for k, x in self.operator_sizes(points).items()}
        is_finite = xp.isfinite(sum(noise.values()))
        phases = solution.quasienergy * solution.period[:, None]
        solution.faults[f"an operator under {self.name} is NaN or Inf"] = ~is_finite
        if solution.interpolated:
            is_done = self._from_interpolants(solution, modes, phases, noise, measure)
            solution.require(is_done, self.failure)
            return
        rows = xp.flatnonzero((solution.error < 1) & is_finite)
        is_done, is_settled = xp.zeros((2, len(points)), bool)
        for doublings in range(_MOST_DOUBLINGS + 1):
            for some, sampling in self._blocks(solution, rows, 2**doublings):
                elements, is_settled[some] = self._stepped(
                    solution, modes, some, sampling, tolerance
                )
                own_noise = {name: x[some] for name, x in noise.items()}
                is_done[some] = measure(Samples(some, sampling, elements, phases[some], own_noise))
            rows = rows[(~is_done & is_settled & (solution.error <= tolerance))[rows]]
        solution.require(is_done & is_settled, self.failure)

    def _from_interpolants(
        self,
        solution: Solution,
        modes: Array,
        phases: Array,
        noise: dict[str, Array],
        measure: Measure,
    ) -> Array:
        """Measure, and say where (points,) that is accurate."""
        points, xp, shared, elements = solution.points, solution.points.backend.xp, self._shared, {}
        assert shared is not None
        is_done = xp.ones(len(points), bool)
        if shared.is_mirrored and modes.dtype.kind == "c":
            modes, is_done = modes.real, abs(modes.imag).max(axis=(1, 2)) <= self.problem.tolerance
        for name in self._operators:
            operators, error = solution.interpolated[name]
            elements[name] = _between(modes, operators, math.sqrt(shared.samples))
            is_done &= error <= noise[name]
        sampling = self._planner.sampling(shared, points)
        return is_done & measure(Samples(xp.arange(len(points)), sampling, elements, phases, noise))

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
