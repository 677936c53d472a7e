"""What `harmonics` and `baths` share: operators between the modes, at times through the period."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.readouts import Readout, outside_kicks
from gpuflow.dynamics.splitting.averages import MovingOperator
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator
from gpuflow.expr.sectors import restricted
from gpuflow.floquet.sidebands.planning import SamplePlanner, SharedTimes
from gpuflow.floquet.sidebands.sampling import Sampling
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues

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


class Sidebands(Measurement[Spectrum]):
    is_saved = False
    checks_itself = True
    failure: ClassVar[str]

    def __init__(
        self,
        problem: Problem,
        given: WorkflowValues,
        operators: Mapping[str, Operator],
        most: int | None,
    ) -> None:
        """`most` is the last harmonic that must be accurate by itself, if any."""
        super().__init__(problem, given)
        embedding = problem.system.embedding
        self._operators = {k: Observable(restricted(x, embedding)) for k, x in operators.items()}
        self._planner = SamplePlanner(
            problem.system, self._operators.values(), most, problem.tolerance
        )
        self._shared = self._planner.shared(problem.grid)
        self.readout: _OperatorSamples = _OperatorSamples(
            problem.system, self._operators, self._planner, self._shared
        )

    def cost(self, steps: float) -> float:
        times = self._shared.times if self._shared else _USUAL_TIMES
        return 60 * (steps + times) + 10 * times * len(self._operators)

    def _sample(self, spectrum: Spectrum, flags: Flags, modes: Array, measure: Measure) -> None:
        """Measure every operator at every point, and flag the points that stay unresolved."""
        points, xp, tolerance = spectrum.points, spectrum.points.backend.xp, self.problem.tolerance
        noise = {k: tolerance * x for k, x in self.readout.sizes(points).items()}
        is_finite = xp.isfinite(sum(noise.values()))
        phases = spectrum.phases
        flags.invalid[f"an operator under {self.name} is NaN or Inf"] = ~is_finite
        if spectrum.propagation.interpolated:
            is_done = self._from_interpolants(spectrum, modes, phases, noise, measure)
            flags.require(is_done, self.failure)
            return
        rows = xp.flatnonzero((spectrum.error < 1) & is_finite)
        is_done, is_settled = xp.zeros((2, len(points)), bool)
        for doublings in range(_MOST_DOUBLINGS + 1):
            for some, sampling in self._blocks(spectrum, rows, 2**doublings):
                elements, is_settled[some] = self.readout.elements(
                    spectrum.propagation, modes, some, sampling, tolerance
                )
                own_noise = {name: x[some] for name, x in noise.items()}
                is_done[some] = measure(Samples(some, sampling, elements, phases[some], own_noise))
            rows = rows[(~is_done & is_settled & (spectrum.error <= tolerance))[rows]]
        flags.require(is_done & is_settled, self.failure)

    def _from_interpolants(
        self,
        spectrum: Spectrum,
        modes: Array,
        phases: Array,
        noise: dict[str, Array],
        measure: Measure,
    ) -> Array:
        """Measure, and say where (points,) that is accurate."""
        points, xp, shared, elements = spectrum.points, spectrum.points.backend.xp, self._shared, {}
        assert shared is not None
        is_done = xp.ones(len(points), bool)
        if shared.is_mirrored and modes.dtype.kind == "c":
            modes, is_done = modes.real, abs(modes.imag).max(axis=(1, 2)) <= self.problem.tolerance
        for name in self._operators:
            operators, error = spectrum.propagation.interpolated[name]
            elements[name] = _between(modes, operators, math.sqrt(shared.samples))
            is_done &= error <= noise[name]
        sampling = self._planner.sampling(shared, points)
        return is_done & measure(Samples(xp.arange(len(points)), sampling, elements, phases, noise))

    def _blocks(
        self, spectrum: Spectrum, rows: Array, refinement: int
    ) -> Iterator[tuple[Array, Sampling]]:
        points, matrix_bytes = spectrum.points, 16 * spectrum.system.size**2
        for members, group in self._planner.groups(points, rows, refinement) if len(rows) else ():
            point_bytes = (_COPIES + len(self._operators)) * group.times * matrix_bytes
            length = max(1, points.backend.batch_bytes() // point_bytes)
            for some in (slice(k, k + length) for k in range(0, len(members), length)):
                yield members[some], group.sampling(some, points)


class _OperatorSamples(Readout):
    """U†(t) O(t) U(t) at times that serve all the points of a grid, if there are such."""

    def __init__(
        self,
        system: System,
        operators: Mapping[str, Observable],
        planner: SamplePlanner,
        shared: SharedTimes | None,
    ) -> None:
        super().__init__(system, outside_kicks(system, operators))
        self._named, self._planner, self._shared = operators, planner, shared
        self.matrices = shared and shared.samples * len(operators)

    def samples(
        self, propagation: Propagation, states: Array, tolerance: float
    ) -> tuple[dict[str, Array], Array]:
        """They are divided by √times, so that their norm bounds that of every harmonic."""
        points, shared = propagation.points, self._shared
        assert shared is not None
        rows, sampling = (
            points.backend.xp.arange(len(points)),
            self._planner.sampling(shared, points),
        )
        arrays, settled = self.elements(propagation, states, rows, sampling, tolerance)
        scaled = {name: x / math.sqrt(shared.samples) for name, x in arrays.items()}
        return scaled, settled & self._planner.is_served_by(shared, points)

    def elements(
        self,
        propagation: Propagation,
        modes: Array,
        rows: Array,
        sampling: Sampling,
        tolerance: float,
    ) -> tuple[dict[str, Array], Array]:
        """Each operator's (rows, a, time, b), and where the states behind them converged."""
        points, xp, found = propagation.points, propagation.points.backend.xp, {}
        times = sampling.fractions * points.value(self.system.period)[rows, None]
        states, settled = propagation.states_at(modes, rows, times, tolerance)
        flat, owners = states.reshape(-1, *modes.shape[1:]), xp.repeat(rows, times.shape[1])
        for name, operator in self._named.items():
            elements = MovingOperator(operator, points)(flat, times.ravel(), owners).reshape(
                states.shape
            )
            found[name] = sampling.packed(xp.ascontiguousarray(elements.swapaxes(1, 2)))
        return found, settled


def _between(modes: Array, operators: Array, scale: float) -> Array:
    """scale φ† M φ for M (points, n, times, n), as two wide products at each point."""
    count, size = operators.shape[:2]
    images = operators.reshape(count, -1, size) @ modes
    return (scale * dagger(modes) @ images.reshape(count, size, -1)).reshape(operators.shape)
