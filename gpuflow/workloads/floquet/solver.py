"""Computing a batch of points of a sweep with a Hamiltonian."""

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.workload import Batch, statuses
from gpuflow.expr.points import Points
from gpuflow.floquet.averages import PeriodAverage, Quantity
from gpuflow.floquet.means import mean_hamiltonian
from gpuflow.floquet.results.base import Needs, Solution
from gpuflow.floquet.spectrum import FloquetSolver
from gpuflow.linalg.ordering import reordered
from gpuflow.outputs import Arrays
from gpuflow.workloads.common.levels import Levels, LevelSolver
from gpuflow.workloads.floquet.sweep import Sweep


class Solver(LevelSolver):
    def __init__(self, sweep: Sweep, is_sambe: bool, is_tracked: bool, backend: Backend) -> None:
        super().__init__(sweep.outputs, backend)
        self._sweep, self._is_tracked = sweep, is_tracked
        _, self._system, self._grid, self._tolerance = sweep.problem
        self._solver = FloquetSolver(self._system, self._tolerance, is_sambe, backend)

    def solve(self, batch: Batch) -> Levels:
        sweep, points = self._sweep, Points(self._grid, batch.points, self.backend)
        quasienergy, error, invalid, modes, propagator, paths = self._solver.solve(
            points,
            modes=self._is_tracked or sweep.needs(Needs.MODES),
            propagator=sweep.needs(Needs.PROPAGATOR),
            paths=sweep.needs(Needs.PATHS),
        )
        self.methods = self._solver.methods()
        converged = error <= self._tolerance
        solution = Solution(
            self._system, points, error, converged, quasienergy, modes, propagator, paths
        )
        self._average(solution)
        arrays, wrong = sweep.measure(solution)
        status = statuses(invalid | (wrong & (error < 1)), ~solution.converged, self.backend)
        return Levels(arrays | {"quasienergy": quasienergy, "error": error}, status, modes)

    def _average(self, solution: Solution) -> None:
        """One pass through the period integrates what all the results ask for."""
        integrands: list[dict[str, Quantity]] = [{} for _ in solution.paths]
        for result in self._sweep.results:
            for path, quantities in zip(solution.paths, integrands, strict=True):
                quantities |= result.integrands(solution, path.segment)
        if any(integrands):
            average = PeriodAverage(
                solution.modes, solution.period, self._tolerance, solution.points
            )
            for path, quantities in zip(solution.paths, integrands, strict=True):
                average.add(path, quantities, len(integrands))
            solution.averages, converged = average.results()
            solution.converged &= converged

    def first_vectors(self, points: np.ndarray, vectors: Array, rows: Array) -> Array:
        """The eigenstates of the period-averaged H, lowest first."""
        starts = Points(self._grid, self.backend.xp.asarray(points)[rows], self.backend)
        return self.backend.eigh(mean_hamiltonian(self._system, starts))[1]

    def vectors_in_order(self, points: np.ndarray, stored: Arrays) -> Array | None:
        to_host, xp, tracked = self.backend.to_host, self.backend.xp, stored["quasienergy"]
        again = Points(self._grid, points, self.backend)
        spectrum = self._solver.solve(again, modes=True, propagator=False, paths=False)
        period = to_host(again.value(self._system.period))[:, None]
        phases, ranks = to_host(spectrum.quasienergy) * period, tracked.argsort(1).argsort(1)
        as_stored = np.take_along_axis(phases, ranks, 1)
        is_same = abs(as_stored - tracked * period) <= 2 * self._tolerance
        if not (is_same.all() and (np.diff(phases, axis=1) > 4 * self._tolerance).all()):
            return None
        return reordered(spectrum.modes, xp.asarray(ranks), xp)
