"""The one-period map at a batch of points, with its error: what every way of propagating gives."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

from gpuflow.backends.base import EPSILON, Array, MaybeArray
from gpuflow.backends.stacks import dagger, matmul
from gpuflow.dynamics.dissipative.lindblad import as_real_vectors
from gpuflow.dynamics.means import operator_sizes
from gpuflow.dynamics.powers import damped_periods, states_after
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.splitting.averages import MovingExpectation, PeriodAverage, Quantity
from gpuflow.dynamics.splitting.inner_times import states_at
from gpuflow.dynamics.splitting.paths import Path
from gpuflow.dynamics.states import DensityMatrices, Kets, States
from gpuflow.dynamics.survey import Fault
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points

Frame = Callable[[Array], Array]
BySegment = Sequence[Mapping[str, Observable]]  # named operators, in each segment of a system
AVERAGE_FAILED = "a period average did not converge"


class Estimate(NamedTuple):
    values: Array  # (points, ...)
    error: Array  # (points,): absolute


class Snapshot(NamedTuple):
    """An evolving state at one of a schedule's times in the period, in some of its periods."""

    time: int
    states: States
    error: Array  # (points,), on the device or the host: of all the stored states so far


@dataclass
class Propagation:
    """M, with x(T) = M x(0). A subclass without a matrix has its own `evolve` and `averages`."""

    system: System
    points: Points
    error: Array  # (points,): a bound on ‖δM‖; infinite where the point was given up
    fault: Array  # (points,): a `Fault`
    matrix: MaybeArray = None  # (points, n, n)
    _: KW_ONLY
    is_symmetric: MaybeArray = None  # (points,): the matrix is known to equal its transpose
    frame: Frame | None = None  # then the matrix is F M F†, and this is the action of F†
    paths: tuple[Path, ...] = ()  # the steps through each segment, along which states can follow
    pieces: Estimate | None = None  # (points, times - 1, n, n): from each time to the next
    interpolated: dict[str, Estimate] = field(default_factory=dict)  # empty if it was stepped

    def unframed(self) -> "Propagation":
        """With M itself."""
        if self.frame is None:
            return self
        matrix = self.frame(dagger(self.frame(dagger(self.matrix))))
        return replace(self, matrix=matrix, is_symmetric=self.is_symmetric & False, frame=None)

    def unmirrored(self, where: Array | bool = True) -> "Propagation":
        """With paths that serve complex states. Half of a mirrored period serves only real ones."""
        xp = self.points.backend.xp
        return replace(self, paths=tuple(x.joined(x.mirrored & where, xp) for x in self.paths))

    def take(self, rows: Array) -> "Propagation":
        """At some of the points, with what was interpolated, but with no matrix and no paths."""
        arrays = {k: Estimate(x.values[rows], x.error[rows]) for k, x in self.interpolated.items()}
        points, error, fault = self.points.take(rows), self.error[rows], self.fault[rows]
        return Propagation(self.system, points, error, fault, interpolated=arrays)

    def states_at(
        self, states: Array, rows: Array, times: Array, tolerance: float
    ) -> tuple[Array, Array]:
        """U(t) x (rows, times, n, k) for states x (points, n, k), and where that has converged.

        `rows` are some of the points, and `times` (rows, times) lie within the period.
        """
        is_wanted = (self.error[rows] <= tolerance) & (self.fault[rows] == Fault.NONE.value)
        return states_at(self.paths, states, rows, times, is_wanted, tolerance, self.points)

    def averages(
        self,
        states: Array,
        operators: BySegment,
        tolerance: float,
        others: Sequence[Mapping[str, Quantity]],
    ) -> tuple[dict[str, Array], Array]:
        """(1/T) ∫ ⟨x(t)|O(t)|x(t)⟩ dt (points, k) for states x (points, n, k), and where it holds.

        A pass along the paths also integrates each segment's `others`.
        """
        points, xp = self.points, self.points.backend.xp
        if not self.interpolated:
            average = PeriodAverage(states, points.value(self.system.period), tolerance, points)
            for path, named, more in zip(self.paths, operators, others, strict=True):
                own = {name: MovingExpectation(x, points) for name, x in named.items()}
                average.add(path, {**more, **own}, len(self.paths))
            return average.results()
        found, converged = {}, xp.ones(len(points), bool)
        for name, size in operator_sizes(self.system, operators, points).items():
            mean, error = self.interpolated[name]
            found[name] = (states.conj() * matmul(mean, states, xp)).sum(axis=1)
            converged &= error <= tolerance * xp.maximum(size, abs(found[name]).max(axis=1))
        return found, converged

    def evolve(self, initial: Array, schedule: Schedule) -> Iterator[Snapshot]:
        """x(t) at the schedule's times, from kets (points, n) or density matrices (points, n, n).

        The periods are crossed by powers of M, so all of them come in one snapshot for each time.
        """
        xp, closed, last = self.points.backend.xp, self.system.closed, int(schedule.periods[-1])
        periods: Array | int = last
        if closed is not None:
            initial, periods = as_real_vectors(initial), damped_periods(self.matrix, last, xp)
        rounding = 2 * EPSILON * self.system.size**0.5  # of one product
        error = periods * (self.error + rounding) if last else xp.zeros(len(self.points))
        if self.pieces is not None and schedule.stores_inside:
            error = error + self.pieces.error + schedule.times * rounding
        error = error_growth(self.system) * (error + rounding)
        columns = states_after(self.matrix, initial, schedule.periods, xp)
        for time, fraction in enumerate(schedule.fractions.tolist()):
            if self.pieces is not None and time:
                columns = matmul(self.pieces.values[:, time - 1], columns, xp)
            count = schedule.periods_with(time)
            kind, own = Kets if closed is None else DensityMatrices, columns[:, :, :count]
            if closed is not None:  # only the trace's error is not damped, so it is divided out
                own = own / own[:, :: closed.size + 1].sum(axis=1, keepdims=True)
            if count:
                system, numbers = closed or self.system, schedule.periods[:count]
                states = kind(system, self.points, own, periods=numbers, fraction=fraction)
                yield Snapshot(time, states, error)


def error_growth(system: System) -> float:
    """Under a Lindblad map errors add up in the trace norm, which can be so much larger."""
    return 1.0 if system.closed is None else math.sqrt(system.closed.size)
