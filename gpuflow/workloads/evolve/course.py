"""What both solvers of an evolution are given, and how they end a batch."""

from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.tones import Tones
from gpuflow.floquet.evolution.pieces import Pieces
from gpuflow.floquet.means import mean_size
from gpuflow.floquet.results.base import Solution
from gpuflow.floquet.system import System
from gpuflow.floquet.truncation import AT_THE_CUT
from gpuflow.linalg.entanglement import Bipartition
from gpuflow.outputs import Output
from gpuflow.workloads.common.levels import IMAGINARY_WITHIN, NOT_MEASURABLE, Levels
from gpuflow.workloads.driven.flags import flagged
from gpuflow.workloads.driven.interpolating import Terrain
from gpuflow.workloads.evolve.initial import Initial
from gpuflow.workloads.evolve.schedule import Schedule

STATE = "state"


@dataclass(frozen=True)
class Course:
    system: System  # with `collapse`, that of the Hamiltonian alone
    integrated: System
    initial: Initial
    schedule: Schedule
    observables: dict[str, Observable]  # in the sector
    last_levels: list[Observable]  # likewise: projectors on those of the ladders that are watched
    cuts: dict[str, Bipartition]
    outputs: tuple[Output, ...]  # all but `error`
    terrain: Terrain

    @property
    def is_open(self) -> bool:
        return self.integrated is not self.system

    @property
    def saves_state(self) -> bool:
        return any(x.name == STATE for x in self.outputs)

    def pieces(self) -> Pieces | None:
        times = self.schedule.times
        return Pieces(self.integrated, times) if times > 1 else None

    def clock(self, observable: Observable, points: Points) -> Array:
        """How far (points,) each period advances the t of an operator.

        That is 0 for one that repeats, which is so spared the rounding of a large t.
        """
        repeats = Tones(observable.drives, self.system.period).repeat(points)
        return points.value(self.system.period) * ~repeats

    def of_whole_states(self, states: Array, points: Points) -> dict[str, Array]:
        """The entropies (count, k) and any `state` (count, k, n) of columns (count, n, k)."""
        if not self.cuts and not self.saves_state:
            return {}
        backend = points.backend
        whole = self.system.embedded(states, backend)
        finite = backend.xp.nan_to_num(whole) if self.cuts else None
        found = {name: cut.entropies(finite, backend) for name, cut in self.cuts.items()}
        return found | ({STATE: whole.swapaxes(1, 2)} if self.saves_state else {})

    def finished(
        self, arrays: dict[str, Array], error: Array, fault: Array, is_cut: Array, points: Points
    ) -> Levels:
        """The outputs with their flags, from arrays (points, periods, times, ...).

        `is_cut` (points,) says where the state has reached the last level of a ladder.
        """
        xp, count, tolerance = points.backend.xp, len(points), self.terrain.tolerance
        error = xp.where(xp.isnan(error), np.inf, error)
        solution, wrong = (
            Solution(self.system, points, error, error <= tolerance),
            xp.zeros(count, bool),
        )
        found = {x.name: arrays[x.name].reshape(count, *x.shape) for x in self.outputs}
        for output in (x for x in self.outputs if x.name in self.observables):
            values, observable = (
                found[output.name].reshape(count, -1),
                self.observables[output.name],
            )
            wrong |= ~xp.isfinite(values.sum(axis=1))
            if output.dtype == "float64":
                if not observable.is_surely_hermitian:
                    size = mean_size(observable, 0 * solution.period, solution.period, points)
                    wrong |= abs(values.imag).max(axis=1) > IMAGINARY_WITHIN * (
                        size + abs(values).max(axis=1)
                    )
                found[output.name] = xp.ascontiguousarray(found[output.name].real)
        on_host = Points(points.grid, points.backend.to_host(points.numbers), CPU)
        solution.faults = {k: xp.asarray(x) for k, x in self.initial.faults(on_host).items()}
        solution.faults[NOT_MEASURABLE] = wrong
        solution.doubts = {AT_THE_CUT: is_cut[:, None]} if self.last_levels else {}
        return flagged(found | {"error": error}, solution, fault, tolerance)
