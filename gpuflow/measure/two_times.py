"""`correlation` and `emission`: what a steady state remembers over a delay, and its spectrum."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.observables import Observable
from gpuflow.keys import key_of_expressions
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Picture, Problem, WorkflowValues
from gpuflow.outputs import Coordinate, Output
from gpuflow.steady.correlation import Correlator, correlation
from gpuflow.steady.emission import emission
from gpuflow.steady.state import Settled


class _AlongAnAxis(Measurement[Settled]):
    """Named results over a dimension of its own, whose values are written as an axis is."""

    is_saved = False
    kinds = ("steady",)
    checks_itself = True
    axis_key: ClassVar[str]
    dimension: ClassVar[str]
    dtype: ClassVar[str]

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        with blame(self.axis_key):
            axis = given.axis(self.axis_key)
            limits.require_within(axis.size, limits.TIMES, f"{axis.size:,} values are")
        self.values = axis.at(np.arange(axis.size))
        self.named = list(getattr(given.settings, self.name))
        self.coordinates = [
            Coordinate(self.dimension, (self.dimension,), "float64", partial(np.take, self.values))
        ]

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        if (axis := getattr(settings, cls.axis_key)) is None:
            raise WorkflowError(f"it needs the key {cls.axis_key}", (cls.name,))
        return super().expressions(settings) | {(cls.axis_key,): axis}

    def outputs(self) -> list[Output]:
        sizes = {self.dimension: len(self.values)}
        return [Output(x, sizes, self.dtype, f"{x}, {self.name}") for x in self.named]

    @abstractmethod
    def _of(self, name: str, state: Settled) -> tuple[np.ndarray, np.ndarray]: ...

    def compute(self, states: Settled, flags: Flags) -> dict[str, Array]:
        xp, found = states.points.backend.xp, {}
        for name in self.named:
            found[name], is_good = map(xp.asarray, self._of(name, states))
            flags.require(is_good, f"the {self.name} did not converge")
        return found


class Correlation(_AlongAnAxis):
    """⟨⟨A(t) B(t + τ) C(t)⟩⟩."""

    name, axis_key, dimension, dtype = "correlation", "delays", "delay", "complex128"
    Keys = key_of_expressions(
        name, "Named lists [A, B, C], for the mean of A(t) B(t + delay) C(t)."
    )
    picture = Picture(rank=2, along=dimension)

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        if (self.values < 0).any():
            raise WorkflowError("a delay cannot be negative", (self.axis_key,))
        self._operators = {}
        for name in self.named:
            with blame(self.name, name):
                if not isinstance(value := given.value(self.name, name), tuple) or len(value) != 3:
                    raise WorkflowError(
                        "it must be three operators [A, B, C], of which any may be 1"
                    )
            first, *others = given.operators(self.name, name)
            self._operators[name] = Correlator(*map(Observable, (first.rearranged("dag"), *others)))
        self.drives = [
            f for own in self._operators.values() for x in own for f in x.drives.functions
        ]
        self.solves = len(self.named)

    def _of(self, name: str, state: Settled) -> tuple[np.ndarray, np.ndarray]:
        return correlation(state, self._operators[name], self.values)


class Emission(_AlongAnAxis):
    """∫ exp(-iντ) ⟨⟨δO†(t + τ) δO(t)⟩⟩ dτ."""

    name, axis_key, dimension, dtype = "emission", "frequencies", "frequency", "float64"
    Keys = key_of_expressions(name, "Named operators, for the spectra of their fluctuations.")
    picture = Picture(rank=1, along=dimension)

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        self._operators = {x: Observable(given.operator(self.name, x)) for x in self.named}
        self.drives = [f for x in self._operators.values() for f in x.drives.functions]
        self.solves = len(self.named) * len(self.values)

    def _of(self, name: str, state: Settled) -> tuple[np.ndarray, np.ndarray]:
        return emission(state, self._operators[name], self.values)
