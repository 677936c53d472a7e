"""`slowest`: the rates at which an open system's longest-lived modes decay."""

from collections.abc import Mapping
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.errors import Key, blame
from gpuflow.expr.language.values import as_count
from gpuflow.keys import Expression, Model
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output
from gpuflow.steady.decay_rates import ALL_AT_ONCE, MOST_RATES, decay_rates
from gpuflow.steady.state import Settled

_RESULT, _SOLVES_FOR_A_RATE = "decay_rate", 20


class SlowestKey(Model):
    slowest: Expression = None
    """Store so many of the slowest decay rates. A conjugate pair counts twice."""


class DecayRates(Measurement[Settled]):
    name = "slowest"
    is_saved = False
    Keys = SlowestKey
    kinds = ("steady",)
    picture = Picture(rank=7)
    checks_itself = True

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        size = problem.system.size
        with blame(self.name):
            most = size**2 - 1 if size <= ALL_AT_ONCE else MOST_RATES
            self._count = as_count(given.value(self.name), "it", 1, most)
        self.solves = _SOLVES_FOR_A_RATE * self._count

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        return [] if workflow.get(cls.name) is None else [_RESULT]

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        return {(cls.name,): settings.slowest}

    def outputs(self) -> list[Output]:
        return [Output(_RESULT, {"level": self._count}, "float64", "decay rate, -Re λ")]

    def compute(self, states: Settled, flags: Flags) -> dict[str, Array]:
        (rates, is_good), xp = decay_rates(states, self._count), states.points.backend.xp
        flags.require(xp.asarray(is_good), "the decay rates did not converge")
        return {_RESULT: xp.asarray(rates)}
