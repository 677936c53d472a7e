"""Computing a batch of points of a sweep with a Hamiltonian."""

import math

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import reorthogonalised
from gpuflow.engine.workload import Batch, Effort
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.coefficients import Watched
from gpuflow.floquet.interpolation.interpolator import Interpolated
from gpuflow.floquet.interpolation.source import MAP, Stepped
from gpuflow.floquet.interpolation.tables import as_rows, row_norms
from gpuflow.floquet.means import mean_hamiltonian
from gpuflow.floquet.nearest import NO_TARGET
from gpuflow.floquet.propagator import Propagated
from gpuflow.floquet.results.base import AVERAGE_FAILED, Needs, Solution
from gpuflow.floquet.spectrum import FloquetSolver, Spectrum
from gpuflow.floquet.survey import Fault, period_faults
from gpuflow.linalg.dense.eig import unitary
from gpuflow.linalg.ordering import reordered
from gpuflow.outputs import Arrays
from gpuflow.workloads.common.levels import Bases, Levels, LevelSolver
from gpuflow.workloads.driven.flags import flagged
from gpuflow.workloads.driven.interpolating import InterpolatingSolver
from gpuflow.workloads.floquet.resolving import Resolver
from gpuflow.workloads.floquet.sweep import Estimates, Sweep


class Solver(InterpolatingSolver, LevelSolver):
    def __init__(self, sweep: Sweep, backend: Backend, is_sambe: bool) -> None:
        InterpolatingSolver.__init__(self, sweep.terrain, backend)
        system = self._system = sweep.problem.system
        bases = Bases.of(self.grid, sweep.terrain.line_axis, system.subsystems, system.embedding)
        LevelSolver.__init__(self, sweep.outputs, backend, bases, sweep.labels)
        self.sweep, self._nearest = sweep, sweep.problem.nearest
        self._for_nodes: dict[float, FloquetSolver] = {}  # by their tolerance
        self._needs_modes = bool(sweep.terrain.line_axis or sweep.labels) or sweep.needs(
            Needs.MODES
        )
        unitary.compile_ahead(system.size, self._needs_modes, backend)
        self._solver = FloquetSolver(system, self.tolerance, is_sambe, backend)
        self._resolver = Resolver(sweep, self._solver)
        guards = (guard for guard in system.guards if guard is not None)
        self.watched = Watched([*system.segments, *guards], sweep.observables())
        matrices = 1 + sum(result.interpolated_matrices() or 0 for result in sweep.results)
        self.entries = 2 * system.size**2 * matrices
        self.node_cost, self.least_batch = (1.7, 500) if matrices == 1 else (2.0, 200)

    def solve(self, batch: Batch) -> Levels:
        levels = self.solve_points(batch.points)
        self.methods = self._solver.methods().union(
            *(x.methods() for x in [*self._for_nodes.values()])
        )
        return levels

    def compute(self, batch: Batch) -> Arrays:
        if self._nearest is None:
            return super().compute(batch)
        found, points = self.solve(batch), Points(self.grid, batch.points, self.backend)
        offsets = self._nearest.offsets(found.arrays["quasienergy"], self._system, points)
        return self.in_order(found, self._nearest.among(offsets, self.backend.xp))

    def tolerance_for(self, typical: Points) -> float:
        return self.sweep.node_tolerance(typical)

    def by_stepping(self, points: Points) -> Levels:
        needs = self.sweep.needs
        spectrum = self._solver.solve(
            points,
            modes=self._needs_modes,
            propagator=needs(Needs.PROPAGATOR),
            paths=needs(Needs.PATHS),
        )
        return self._measured(spectrum, points, {})

    def by_interpolation(self, points: Points, found: Interpolated) -> Levels:
        (matrix, error), saves_u = found.arrays[MAP], self.sweep.needs(Needs.PROPAGATOR)
        if self._needs_modes or saves_u:
            # Its departure from unitarity, though within the error, would pass for mixed modes.
            matrix = reorthogonalised(matrix, self.backend.xp)
        period = Propagated(
            matrix, error, period_faults(self._system, points), found.is_symmetric, ()
        )
        spectrum = self._solver.spectrum(period, None, points, self._needs_modes, saves_u)
        return self._measured(spectrum, points, found.arrays)

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, Stepped]:
        system, xp, to_host = self._system, self.backend.xp, self.backend.to_host
        if tolerance not in self._for_nodes:
            self._for_nodes[tolerance] = FloquetSolver(system, tolerance, False, self.backend)
        period = self._for_nodes[tolerance].propagate(points, self.sweep.needs(Needs.PATHS))
        error = xp.where(period.fault == Fault.NONE.value, period.error, math.inf)
        node = Solution(system, points, error, xp.isfinite(error), paths=period.paths)
        node.modes = xp.zeros((len(points), 1, 1), complex) + xp.eye(system.size)
        arrays: dict[str, Array] = {}
        sizes: dict[str, Array] = {}
        if average := self.sweep.average(
            node, tolerance, lambda x, s: x.node_integrands(points, s)
        ):
            arrays, converged, sizes = average.operators(period.columns)
            node.require(converged, AVERAGE_FAILED)
        for result in self.sweep.results:
            if own := result.node_arrays(node, tolerance):
                arrays, sizes = arrays | own, result.operator_sizes(points) | sizes
        ones = np.ones(len(points))
        found = {
            MAP: Stepped(
                period.columns,
                to_host(error),
                self.tolerance * ones,
                ones,
                to_host(period.symmetric),
            )
        }
        relative = to_host(xp.where(node.converged, xp.maximum(error, tolerance), math.inf))
        for name, values in arrays.items():
            size = largest = ones
            if name in sizes:
                size = np.maximum(
                    to_host(sizes[name]), to_host(abs(values).reshape(len(values), -1).max(axis=1))
                )
                largest = np.maximum(size, to_host(row_norms(as_rows(values, xp), xp)))
            # U comes twice into an averaged operator, and the operator itself once.
            found[name] = Stepped(
                values, relative * size, self.tolerance * size, 3 * largest, ones < 0
            )
        return found

    def _measured(self, spectrum: Spectrum, points: Points, interpolated: Estimates) -> Levels:
        spectrum, doubts, stepped = self._resolver.resolved(spectrum, points, interpolated)
        if interpolated and stepped:
            self._efforts.append(Effort(stepped=stepped))
        solution = self.sweep.solution(spectrum, points, interpolated)
        solution.doubts |= doubts
        arrays = self.sweep.measure(solution)
        arrays |= {"quasienergy": solution.quasienergy, "error": solution.error}
        if self._nearest is not None:
            solution.faults[NO_TARGET] = ~self.backend.xp.isfinite(
                solution.points.value(self._nearest.to)
            )
        return flagged(arrays, solution, spectrum.fault, self.tolerance)

    def first_vectors(self, points: np.ndarray, vectors: Array, rows: Array) -> Array:
        """The eigenstates of the period-averaged H, lowest first."""
        starts = Points(self.grid, self.backend.xp.asarray(points)[rows], self.backend)
        return self.backend.eigh(mean_hamiltonian(self._system, starts))[1]

    def vectors_in_order(self, points: np.ndarray, stored: Arrays) -> Array | None:
        to_host, xp, tracked = self.backend.to_host, self.backend.xp, stored["quasienergy"]
        again = self.solve_points(points)
        period = to_host(Points(self.grid, points, self.backend).value(self._system.period))
        energies = to_host(again.arrays["quasienergy"])
        distances = abs(tracked[:, :, None] - energies[:, None, :]) * period[:, None, None]
        is_same = distances <= 2 * self.tolerance
        if not (
            is_same.any(axis=2).all() and ((distances <= 4 * self.tolerance).sum(axis=2) == 1).all()
        ):
            return None
        # The levels that `states` leaves out follow in any order.
        places = np.where(is_same.any(axis=1), is_same.argmax(axis=1), tracked.shape[1])
        return reordered(again.vectors, xp.asarray(places.argsort(axis=1)), xp)
