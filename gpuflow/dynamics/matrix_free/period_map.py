"""The one-period map of a large system, as its action on states."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.action_map import ActionMap
from gpuflow.dynamics.matrix_free.averages import period_averages
from gpuflow.dynamics.matrix_free.layers import (
    LayeredPropagator,
    MatrixFreeHamiltonian,
    SystemTerms,
)
from gpuflow.dynamics.matrix_free.terms import LocalExpectation, Terms
from gpuflow.dynamics.pieces import Pieces
from gpuflow.dynamics.propagation import BySegment, Propagation, Snapshot
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.splitting.averages import Quantity
from gpuflow.dynamics.states import Kets
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points

_KEPT_ENTRIES = 2**24  # of the pieces' diagonals; more are made anew in each period
_STATES_AT_ONCE = 32  # a propagator needs many copies of its states


class MatrixFreeMap(ActionMap["MatrixFreePropagation"]):
    """U x without U."""

    def __init__(
        self,
        system: System,
        tolerance: float,
        backend: Backend,
        periods: int = 1,
        alone: bool = False,
    ) -> None:
        """The tolerance holds after so many periods. With `alone`, each point is its own batch."""
        super().__init__(system, tolerance, backend, periods)
        self._terms = SystemTerms(system, backend)
        self._is_alone, self.methods = alone or self._terms.is_driven, self._terms.methods
        self._terms_of = cache(lambda observable: Terms.by_drive(observable.operator, backend))

    def _stepped_together(self, rows: np.ndarray) -> Iterable[np.ndarray]:
        return rows[:, None] if self._is_alone else [rows]

    def _action(self, points: Points, fault: np.ndarray) -> "MatrixFreePropagation":
        xp, on_host = self.backend.xp, points.to(CPU)

        @cache
        def expectation(observable: Observable) -> LocalExpectation:
            return LocalExpectation(observable.operator, self._terms_of(observable), on_host)

        return MatrixFreePropagation(
            self.system,
            points,
            xp.full(len(points), math.inf),
            xp.asarray(fault),
            hamiltonian=None if fault.any() else MatrixFreeHamiltonian(self._terms, on_host),
            expectation=expectation,
            tolerance=self.tolerance,
        )


@dataclass(kw_only=True)
class MatrixFreePropagation(Propagation):
    """Its `error` is infinite, since only the use that is made of it decides that."""

    hamiltonian: MatrixFreeHamiltonian | None  # None for points with a fault
    expectation: Callable[[Observable], LocalExpectation]
    tolerance: float

    def evolve(self, initial: Array, schedule: Schedule) -> Iterator[Snapshot]:
        """The state is carried from period to period, so each snapshot has a single column."""
        if (hamiltonian := self.hamiltonian) is None:
            return
        backend, last = self.points.backend, int(schedule.periods[-1])
        period = hamiltonian.propagator(hamiltonian.period, self.tolerance / 2 / max(last, 1))
        error = last * period.error if last else np.zeros(len(self.points))
        if not (error < 1).any():
            return
        rows, now = backend.xp.ascontiguousarray(initial[:, None]), 0
        piece = self._pieces(hamiltonian, schedule.fractions, rows.size)
        work = period.work * (last + len(schedule.periods) * (schedule.times > 1))
        progress = Progress(len(rows), work, backend)
        for place, number in enumerate(schedule.periods.tolist()):
            for _ in range(number - now):
                rows = period.apply(rows, progress)
            inner, now = rows, number
            for time in (x for x in range(schedule.times) if place < schedule.periods_with(x)):
                if time:
                    propagator = piece(time - 1)
                    error = error + propagator.error * (place == 0)
                    inner = propagator.apply(inner, progress)
                states = _LargeKets(
                    self.system,
                    self.points,
                    inner.swapaxes(1, 2),
                    periods=schedule.periods[place : place + 1],
                    fraction=float(schedule.fractions[time]),
                    action=self,
                )
                yield Snapshot(time, states, error)

    def _pieces(
        self, hamiltonian: MatrixFreeHamiltonian, fractions: np.ndarray, entries: int
    ) -> Callable[[int], LayeredPropagator]:
        """From each of these fractions of the period to the next, for states of so many entries."""
        spans, times = [], len(fractions)
        if times > 1:
            pieces = Pieces(self.system, fractions)
            value, shape = pieces.of(hamiltonian.points).value, (len(self.points), pieces.count)
            segments = enumerate(pieces.system.segments)
            spans = [
                (k, value(x.start).reshape(shape), value(x.duration).reshape(shape))
                for k, x in segments
            ]

        def piece(number: int) -> LayeredPropagator:
            own = [(k, start[:, number], duration[:, number]) for k, start, duration in spans]
            return hamiltonian.propagator(own, self.tolerance / 4 / (times - 1))

        return cache(piece) if (times - 1) * entries <= _KEPT_ENTRIES else piece

    def averages(
        self,
        states: Array,
        operators: BySegment,
        tolerance: float,
        others: Sequence[Mapping[str, Quantity]],
    ) -> tuple[dict[str, Array], Array]:
        """At a single point."""
        assert self.hamiltonian is not None
        xp, count, found = self.points.backend.xp, states.shape[2], defaultdict(list)
        measured = [{k: self.expectation(x) for k, x in named.items()} for named in operators]
        rows, progress = (
            xp.ascontiguousarray(states.swapaxes(1, 2)),
            Progress(0, 1, self.points.backend),
        )
        for first in range(0, count, _STATES_AT_ONCE):
            some = rows[:, first : first + _STATES_AT_ONCE]
            part = period_averages(self.hamiltonian, some, measured, tolerance, progress)
            if part is None:
                unknown = {name: xp.full((1, count), math.nan) for name in set().union(*operators)}
                return unknown, xp.zeros(1, bool)
            for name, values in part.items():
                found[name].append(values)
        return {name: xp.concatenate(x, axis=1) for name, x in found.items()}, xp.ones(1, bool)


@dataclass(kw_only=True)
class _LargeKets(Kets):
    action: MatrixFreePropagation

    def expectation(self, observable: Observable) -> Array:
        assert self.action.hamiltonian is not None
        time = self.times(observable, self.action.hamiltonian.points).ravel()
        return self.action.expectation(observable)(self.columns.swapaxes(1, 2), time)
