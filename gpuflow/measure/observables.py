"""`expect` and `average`: a user's named operators, in each state."""

from collections.abc import Mapping
from functools import reduce
from typing import ClassVar, get_args

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.readouts import MeanOperators, outside_kicks
from gpuflow.dynamics.states import States
from gpuflow.dynamics.survey import is_hermitian
from gpuflow.dynamics.system import Segment
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import lists_operators
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.sectors import restricted
from gpuflow.keys import key_of_expressions
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Kind, Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output, index_of


class _NamedOperators(Measurement[States]):
    is_saved = False
    fits_a_window = True
    when: ClassVar[str]  # in a Floquet mode

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self._outputs: list[Output] = []
        self.observables: dict[str, Observable] = {}  # an entry of a list goes by NAME[INDEX]
        self._entries: dict[str, list[str]] = {}  # of each output
        for name in getattr(given.settings, self.name):
            is_list = lists_operators(given.value(self.name, name))
            self._add(name, given.operators(self.name, name), is_list)

    def _add(self, name: str, operators: list[Operator], is_list: bool) -> None:
        problem, system = self.problem, self.problem.system
        if not operators:
            raise WorkflowError("the list is empty", (self.name, name))
        if problem.kind == "eig" and any(x.timed for x in operators):
            raise WorkflowError("it cannot depend on the time t", (self.name, name))
        segments = (Segment(x, ZERO, system.period) for x in operators)
        is_real = all(is_hermitian(x, problem.grid, 0.0) for x in segments)
        description = name if problem.kind in ("eig", "evolve") else f"{name}, {self.when}"
        output = problem.output(name, "float64" if is_real else "complex128", description)
        index = {index_of(name): len(operators)} if is_list else {}
        self._outputs.append(output._replace(sizes={**output.sizes, **index}))
        self._entries[name] = [f"{name}[{k}]" for k in range(len(operators))] if is_list else [name]
        own = [Observable(restricted(x, system.embedding)) for x in operators]
        self.observables |= zip(self._entries[name], own, strict=True)
        if is_real and not all(x.is_surely_hermitian for x in own):
            self.unproven.add(name)

    def outputs(self) -> list[Output]:
        return self._outputs

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        """A list has the size of its largest entry."""
        return {
            name: reduce(
                points.backend.xp.maximum,
                (self._size(self.observables[x], points) for x in entries),
            )
            for name, entries in self._entries.items()
        }

    def _size(self, observable: Observable, points: Points) -> Array:
        period = points.value(self.problem.system.period)
        return mean_size(observable, 0 * period, period, points)

    def _gathered(self, values: Mapping[str, Array], xp: ArrayModule) -> dict[str, Array]:
        """The outputs, from the values of the observables."""
        return {
            name: values[name] if entries == [name] else xp.stack([values[x] for x in entries], -1)
            for name, entries in self._entries.items()
        }


class Expect(_NamedOperators):
    """⟨x|O(t)|x⟩, or tr(O(t) ρ). A mode and a steady state are those at t = 0."""

    name, when = "expect", "at t = 0"
    Keys = key_of_expressions(name, "Named operators or lists of them, measured in each state.")
    kinds = get_args(Kind)
    picture = Picture(rank=4)

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        values = {name: states.expectation(x) for name, x in self.observables.items()}
        found = self._gathered(values, states.points.backend.xp)
        is_single = not self.problem.per_state and states.periods is None
        return {name: x[:, 0] for name, x in found.items()} if is_single else found

    def _size(self, observable: Observable, points: Points) -> Array:
        if self.problem.kind == "evolve":
            return super()._size(observable, points)
        return observable.initial_size(points)


class Average(_NamedOperators):
    """(1/T) ∫ ⟨Φ(t)|O(t)|Φ(t)⟩ dt for each mode, or (1/T) ∫ tr(O(t) ρ(t)) dt."""

    name, when = "average", "averaged over a period"
    Keys = key_of_expressions(name, "Named operators or lists of them, averaged over a period.")
    kinds = ("hamiltonian", "collapse", "steady")
    picture = Picture(rank=3)

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self.readout = MeanOperators(
            problem.system, outside_kicks(problem.system, self.observables)
        )
        self.drives = [f for x in self.observables.values() for f in x.drives.functions]

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        return self._gathered(states.averages, states.points.backend.xp)
