"""`expect` and `average`: a user's named operators, in each mode or in the steady state."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gpuflow.backends.base import Array
from gpuflow.errors import Key
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.sectors import restricted
from gpuflow.floquet.means import mean_size
from gpuflow.floquet.results.base import Given, Needs, Picture, Problem, Result, Solution
from gpuflow.floquet.survey import is_hermitian
from gpuflow.floquet.system import Segment
from gpuflow.keys import Model, NamedExpressions
from gpuflow.outputs import Output, per_level


class ExpectKeys(Model):
    expect: NamedExpressions
    """Named operators, to be measured in each mode at t = 0."""


class AverageKeys(Model):
    average: NamedExpressions
    """Named operators, to be averaged over a period in each mode. They may use t."""


def at_start(observable: Observable, solution: Solution) -> Array:
    """⟨φ|O(0)|φ⟩ (points, levels) for each mode φ, or tr(O(0) ρ) (points,) for a steady state ρ."""
    if solution.steady_state is None:
        return Expectation(observable, solution.points).initial(solution.modes)
    matrix = solution.points.matrix(observable.operator.at_time(ZERO).as_matrix("expect"))
    return (matrix.swapaxes(-1, -2) * solution.steady_state).sum(axis=(1, 2))


class _NamedOperators(Result):
    is_saved = False
    fits_a_window = True
    when: ClassVar[str]

    def __init__(self, problem: Problem, given: Given) -> None:
        super().__init__(problem, given)
        system, self._outputs, self.observables = problem.system, [], {}
        sizes = {} if problem.equation == "collapse" else {"level": system.size}
        for name in getattr(given.settings, self.name):
            operator = given.operator(self.name, name)
            is_real = is_hermitian(Segment(operator, ZERO, system.period), problem.grid, 0.0)
            dtype = "float64" if is_real else "complex128"
            self._outputs.append(per_level(name, sizes, dtype, f"{name}, {self.when}"))
            self.observables[name] = Observable(restricted(operator, system.embedding))
        self._doubtful = {k: x for k, x in self.observables.items() if not x.is_surely_hermitian}

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        return {(cls.name, name): x for name, x in getattr(settings, cls.name).items()}

    def outputs(self) -> list[Output]:
        return self._outputs


class Expect(_NamedOperators):
    name, when = "expect", "at t = 0"
    Keys = ExpectKeys
    equations = ("hamiltonian", "generator", "collapse")
    needs = Needs.MODES
    picture = Picture(rank=4)

    def compute(self, solution: Solution) -> dict[str, Array]:
        return {name: at_start(x, solution) for name, x in self.observables.items()}

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return {name: x.initial_size(points) for name, x in self.observables.items()}

    def doubtful_sizes(self, solution: Solution) -> dict[str, Array]:
        return {name: x.initial_size(solution.points) for name, x in self._doubtful.items()}


class Average(_NamedOperators):
    """(1/T) ∫ ⟨Φ(t)|O(t)|Φ(t)⟩ dt for each mode, or (1/T) ∫ tr(O(t) ρ(t)) dt."""

    name, when = "average", "averaged over a period"
    Keys = AverageKeys
    equations = ("hamiltonian", "collapse")
    needs = Needs.MODES | Needs.PATHS
    picture = Picture(rank=3)

    def __init__(self, problem: Problem, given: Given) -> None:
        super().__init__(problem, given)
        self.averaged = self.observables

    def doubtful_sizes(self, solution: Solution) -> dict[str, Array]:
        period, points = solution.period, solution.points
        return {
            name: mean_size(x, 0 * period, period, points) for name, x in self._doubtful.items()
        }
