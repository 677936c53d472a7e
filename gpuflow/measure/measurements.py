"""All the measurements of one sweep, made together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.dynamics.propagation import AVERAGE_FAILED
from gpuflow.dynamics.readouts import Readout, averaged
from gpuflow.dynamics.states import States
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.linalg.mixing import unsteady_levels
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Needs, Problem
from gpuflow.outputs import Coordinate, Output, index_of, per_level

NOT_MEASURABLE = "a measured operator is NaN or Inf, or is not Hermitian"
_IMAGINARY_WITHIN = 1e-9
# The overlaps from which `states` are matched.
_WEIGHTS = per_level("<weights>", {"state": 0, "level": 0}, "float64", "")


@dataclass(frozen=True)
class Measurements:
    problem: Problem
    members: Sequence[Measurement[Any]]
    labels: Sequence[int] = ()  # with `states`: their numbers in the basis that is solved in

    @property
    def outputs(self) -> list[Output]:
        return [output for x in self.members for output in x.outputs()]

    @property
    def readouts(self) -> list[Readout]:
        return [x.readout for x in self.members if x.readout is not None]

    @property
    def solves(self) -> int:
        return sum(x.solves for x in self.members)

    @property
    def drives(self) -> list[Real]:
        return [f for x in self.members for f in x.drives]

    @property
    def identity(self) -> dict[str, str]:
        return {key: text for x in self.members for key, text in x.identity.items()}

    @property
    def coordinates(self) -> list[Coordinate]:
        return [coordinate for x in self.members for coordinate in x.coordinates]

    def needs(self, need: Needs) -> bool:
        """Whether any of them has one of these needs. Labels need the modes."""
        has_labels = bool(self.labels) and Needs.MODES in need
        return has_labels or any(need & x.needs for x in self.members)

    def of(self, states: States, flags: Flags) -> dict[str, Array]:
        """Their outputs by name. Those that are to be real may not be so yet: see `make_real`."""
        if isinstance(states, Spectrum) and (readouts := self.readouts):
            operators, segments = averaged(states.system, readouts), states.system.segments
            others = [
                {name: q for x in self.members for name, q in x.integrands(states, segment).items()}
                for segment in segments
            ]
            if any(operators) or any(others):
                asked = states.columns, operators, self.problem.tolerance, others
                states.averages, converged = states.propagation.averages(*asked)
                flags.require(converged, AVERAGE_FAILED)
        return {
            name: array for x in self.members for name, array in x.compute(states, flags).items()
        }

    def make_real(self, arrays: dict[str, Array], points: Points) -> Array:
        """Drop real outputs' imaginary parts. Returns where one was large, or a value NaN."""
        xp, per_state = points.backend.xp, self.problem.per_state
        wrong = xp.zeros(len(points), bool)
        for member in (x for x in self.members if not x.checks_itself):
            sizes = member.sizes(points, arrays) if member.unproven else {}
            for output in (
                x for x in member.outputs() if set(x.sizes) <= {*per_state, index_of(x.name)}
            ):
                values = arrays[output.name].reshape(len(points), -1)
                total = abs(values).sum(axis=1)
                wrong |= ~xp.isfinite(total)
                if output.name in member.unproven:
                    allowed = _IMAGINARY_WITHIN * (sizes[output.name] + abs(values).max(axis=1))
                    wrong |= abs(values.imag).max(axis=1) > allowed
                if output.dtype == "float64":
                    arrays[output.name] = arrays[output.name].real
        return wrong

    def unsteady_levels(
        self,
        states_with: Callable[[list[Array]], Iterable[States]],
        vectors: Array,
        angles: Array,
        is_real: Array,
        points: Points,
    ) -> Array:
        """The levels (points, k) at which a result changes too much if the vectors mix so far.

        `states_with` takes several versions of the vectors, and may give them as one batch.
        """
        members = [x for x in self.members if Needs.MODES in x.needs]
        outputs = [output for x in members for output in x.outputs()] + [_WEIGHTS] * bool(
            self.labels
        )
        members = [x for x in members if any("basis" not in y.sizes for y in x.outputs())]
        backend, tolerance, some = (
            points.backend,
            self.problem.tolerance,
            replace(self, members=members),
        )

        def measure(versions: list[Array]) -> Iterator[dict[str, Array]]:
            for states in states_with(versions):
                error = (
                    states.error if isinstance(states, Spectrum) else backend.xp.zeros(len(points))
                )
                found = some.of(states, Flags(error, tolerance, backend))
                found |= {_WEIGHTS.name: squared_modulus(states.columns)} if self.labels else {}
                for first in range(0, len(states.points), len(points)):
                    yield {name: x[first : first + len(points)] for name, x in found.items()}

        def sizes(found: Mapping[str, Array]) -> dict[str, Array]:
            return {name: size for x in members for name, size in x.sizes(points, found).items()}

        return unsteady_levels(
            measure, vectors, angles, is_real, outputs, sizes, tolerance, backend.xp
        )
