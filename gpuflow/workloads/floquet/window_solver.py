"""Computing points of a sweep with `nearest`, one at a time and with no matrix."""

import math
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.engine.tasks.batches import joined
from gpuflow.engine.workload import Batch
from gpuflow.expr.points import Points
from gpuflow.floquet.degeneracy import Degeneracies, aligned_modes, distinct_gaps
from gpuflow.floquet.large.averages import mean_hamiltonian_in, period_averages
from gpuflow.floquet.large.stretch import Dynamics, Motion
from gpuflow.floquet.large.symmetry import symmetric_after
from gpuflow.floquet.large.terms import Measurement, Terms
from gpuflow.floquet.large.window import Window, WindowSearch
from gpuflow.floquet.nearest import NO_TARGET
from gpuflow.floquet.results.base import AVERAGE_FAILED, Needs, Solution
from gpuflow.floquet.survey import Fault, SystemSurveyor
from gpuflow.linalg.mixing import UNRESOLVED, harmless_angle, mixing_angles
from gpuflow.outputs import Arrays
from gpuflow.workloads.driven.flags import flagged
from gpuflow.workloads.floquet.sweep import Sweep

_MODES_AT_ONCE = 32  # a stretch of time needs many copies of its states


class WindowSolver:
    def __init__(self, sweep: Sweep, backend: Backend) -> None:
        _, system, self._grid, self._tolerance, _, nearest = sweep.problem
        assert nearest is not None
        self._sweep, self._system, self._nearest, self._backend = sweep, system, nearest, backend
        self._surveyor = SystemSurveyor(system, (), self._tolerance)
        self._dynamics = Dynamics(system, backend)
        self._averaged = [
            {
                k: x.operator
                for result in sweep.results
                for k, x in result.observables_in(segment).items()
            }
            for segment in system.segments
        ]
        operators = {id(x): x for named in self._averaged for x in named.values()}
        self._terms = {key: Terms.by_drive(x, backend) for key, x in operators.items()}
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Arrays:
        found = joined([self._at(number[None]) for number in batch.points], 0)
        self.methods = {"block Lanczos with a polynomial filter", *self._dynamics.methods}
        return found

    def _at(self, number: np.ndarray) -> Arrays:
        backend, xp, system = self._backend, self._backend.xp, self._system
        point = Points(self._grid, number, CPU)
        fault, period = self._surveyor.faults(point), point.value(system.period)[0]
        phase = math.nan if fault[0] else point.value(self._nearest.to)[0] * period % math.tau
        on_device = Points(self._grid, number, backend)
        solution = Solution(system, on_device, xp.full(1, math.inf), xp.zeros(1, bool))
        arrays = {x.name: np.full((1, *x.shape), x.fill_value) for x in self._sweep.outputs}
        if math.isfinite(phase):
            motion, start = (
                Motion(self._dynamics, point),
                symmetric_after(system, point, self._tolerance),
            )
            # The next level out is the only one that could mix with a mode unseen.
            count = self._nearest.levels + self._sweep.needs(Needs.MODES)
            window = WindowSearch(motion, phase, start).solve(count, self._tolerance)
            if window is None:
                solution.error[:] = 2
                solution.failures[
                    "the window of levels could not be completed"
                ] = ~solution.converged
            else:
                solution = self._solution(window, phase, motion, on_device)
                del window
                arrays |= self._sweep.measure(solution) | {"quasienergy": solution.quasienergy}
        elif fault[0] == Fault.NONE:
            solution.error[:], solution.faults[NO_TARGET] = 0, xp.ones(1, bool)
        arrays["error"] = solution.error
        return flagged(arrays, solution, xp.asarray(fault), self._tolerance).on_host(backend)

    def _solution(self, window: Window, phase: float, motion: Motion, points: Points) -> Solution:
        xp, period = self._backend.xp, motion.points.value(self._system.period)[0]
        phases = (window.phases + phase + math.pi) % math.tau - math.pi
        order = phases.argsort()
        kept = xp.asarray(np.sort(abs(window.phases[order]).argsort()[: self._nearest.levels]))
        phases, error = xp.asarray(phases[None, order]), xp.full(1, window.error)

        def with_modes(modes: Array, levels: Array | slice = slice(None)) -> Solution:
            converged, energies = error <= self._tolerance, phases[:, levels] / period
            solution = Solution(self._system, points, error, converged, energies, modes)
            solution.resolution = xp.full(1, window.mixing_error)
            if any(self._averaged):
                rows = xp.ascontiguousarray(modes.swapaxes(1, 2))
                solution.averages = self._averages(solution, rows, motion)
            return solution

        if not self._sweep.needs(Needs.MODES):
            return with_modes(None)
        rows, mixing = window.modes[None, xp.asarray(order)], xp.full(1, window.mixing_error)
        classes, is_real = Degeneracies.among(phases, mixing, xp), xp.zeros(1, bool)
        if classes.is_present[0]:
            turn, mean = xp.eye(len(order), dtype=complex)[None], mean_hamiltonian_in(motion, rows)
            rows = aligned_modes(turn, classes, mean, is_real, self._backend).swapaxes(1, 2) @ rows
        solution = with_modes(rows[:, kept].swapaxes(1, 2), kept)
        angles = mixing_angles(distinct_gaps(phases, mixing, xp), mixing, xp)
        if angles[:, kept].max() > harmless_angle(self._tolerance):
            modes, solutions = rows.swapaxes(1, 2), partial(map, with_modes)
            doubts = self._sweep.unsteady_levels(solutions, modes, angles, is_real, points)
            solution.doubts[UNRESOLVED] = doubts[:, kept]
        return solution

    def _averages(self, solution: Solution, rows: Array, motion: Motion) -> dict[str, Array]:
        xp, count = self._backend.xp, rows.shape[1]
        measured = [
            {k: Measurement(x, self._terms[id(x)], motion.points) for k, x in named.items()}
            for named in self._averaged
        ]
        progress = Progress(0, 1, self._backend)
        parts = [
            period_averages(
                motion, rows[:, k : k + _MODES_AT_ONCE], measured, self._tolerance, progress
            )
            for k in range(0, count, _MODES_AT_ONCE)
        ]
        found = [part for part in parts if part is not None]
        solution.require(xp.full(1, len(found) == len(parts)), AVERAGE_FAILED)
        if len(found) < len(parts):
            return {name: xp.full((1, count), math.nan) for named in measured for name in named}
        return {name: xp.concatenate([part[name] for part in found], axis=1) for name in found[0]}
