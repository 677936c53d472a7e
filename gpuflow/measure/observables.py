"""`expect` and `average`: a user's named operators, in each state."""

from collections.abc import Mapping
from typing import ClassVar, get_args

from gpuflow.backends.base import Array
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.readouts import MeanOperators, outside_kicks
from gpuflow.dynamics.states import States
from gpuflow.dynamics.survey import is_hermitian
from gpuflow.dynamics.system import Segment
from gpuflow.errors import WorkflowError
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.sectors import restricted
from gpuflow.keys import key_of_expressions
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Kind, Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output


class _NamedOperators(Measurement[States]):
    is_saved = False
    fits_a_window = True
    when: ClassVar[str]  # in a Floquet mode

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        system, self._outputs, self.observables = problem.system, [], {}
        for name in getattr(given.settings, self.name):
            operator = given.operator(self.name, name)
            if operator.timed and problem.kind == "eig":
                raise WorkflowError("it cannot depend on the time t", (self.name, name))
            is_real = is_hermitian(Segment(operator, ZERO, system.period), problem.grid, 0.0)
            description = name if problem.kind in ("eig", "evolve") else f"{name}, {self.when}"
            self._outputs.append(
                problem.output(name, "float64" if is_real else "complex128", description)
            )
            self.observables[name] = observable = Observable(restricted(operator, system.embedding))
            self.unproven |= {name} if is_real and not observable.is_surely_hermitian else set()

    def outputs(self) -> list[Output]:
        return self._outputs

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        period = points.value(self.problem.system.period)
        return {k: mean_size(x, 0 * period, period, points) for k, x in self.observables.items()}


class Expect(_NamedOperators):
    """⟨x|O(t)|x⟩, or tr(O(t) ρ). A mode and a steady state are those at t = 0."""

    name, when = "expect", "at t = 0"
    Keys = key_of_expressions(name, "Named operators, to be measured in each state.")
    kinds = get_args(Kind)
    picture = Picture(rank=4)

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        found = {name: states.expectation(x) for name, x in self.observables.items()}
        return found if self.problem.per_state else {name: x[:, 0] for name, x in found.items()}

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        if self.problem.kind == "evolve":
            return super().sizes(points, found)
        return {name: x.initial_size(points) for name, x in self.observables.items()}


class Average(_NamedOperators):
    """(1/T) ∫ ⟨Φ(t)|O(t)|Φ(t)⟩ dt for each mode, or (1/T) ∫ tr(O(t) ρ(t)) dt."""

    name, when = "average", "averaged over a period"
    Keys = key_of_expressions(name, "Named operators, to be averaged over a period in each state.")
    kinds = ("hamiltonian", "collapse")
    picture = Picture(rank=3)

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self.readout = MeanOperators(
            problem.system, outside_kicks(problem.system, self.observables)
        )

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        return {name: states.averages[name] for name in self.observables}
