"""Computing a batch of points of a sweep with `generator` or `collapse`."""

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.workload import Batch, statuses
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Real
from gpuflow.floquet.linear.balancing import balanced_units, in_units, users_modes
from gpuflow.floquet.linear.integrator import SegmentIntegrator
from gpuflow.floquet.linear.monodromy import difference_in_users_units, monodromy, multipliers
from gpuflow.floquet.linear.steady_state import SteadyStates
from gpuflow.floquet.linear.steps import Scaled
from gpuflow.floquet.results.base import Needs, Solution
from gpuflow.floquet.survey import Fault, Surveyor, period_faults
from gpuflow.floquet.system import Segment, System
from gpuflow.linalg.dense.eig import eigen
from gpuflow.outputs import Arrays
from gpuflow.workloads.floquet.sweep import Sweep


class LinearSolver:
    def __init__(self, sweep: Sweep, system: System, backend: Backend) -> None:
        """Each segment of `system` holds its generator."""
        self._sweep, self._system, self._backend = sweep, system, backend
        equation, given, self._grid, self._tolerance = sweep.problem
        # With `collapse`, the Hamiltonians must be Hermitian too.
        self._is_open = equation == "collapse"
        segments = system.segments + (given.segments if self._is_open else ())
        self._surveyors = [Surveyor(segment, self._tolerance) for segment in segments]
        self._averaged = {k: x for result in sweep.results for k, x in result.averaged.items()}
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Arrays:
        sweep, system, backend, xp = self._sweep, self._system, self._backend, self._backend.xp
        points = Points(self._grid, batch.points, backend)
        size, tolerance = system.size, self._tolerance
        period, fault = points.value(system.period), period_faults(system, points)
        for surveyor in self._surveyors:
            fault = xp.maximum(fault, surveyor.survey(points).fault)
        usable, invalid = fault == Fault.NONE.value, fault > Fault.UNRESOLVED.value
        steady, units, more = None, None, None
        if self._is_open:  # a density matrix has no units, and its map amplifies nothing
            levels = sweep.problem.system.size
            steady = SteadyStates(levels, self._averaged, period, tolerance, points)
            invalid |= ~xp.isfinite(steady.scales.sum(axis=1))
        else:
            units = balanced_units(system, points)
        integrators, start = self._integrators(steady, units, usable & ~invalid, points)
        for integrator in integrators:
            usable &= ~integrator.unresolved
        if sweep.needs(Needs.PROPAGATOR):
            more = difference_in_users_units(units, xp)
        more = more if steady is None else steady.difference
        maps, error = monodromy(integrators, start, size, usable & ~invalid, tolerance, more, xp)

        found = multipliers(maps, size, steady is None and sweep.needs(Needs.MODES), backend)
        converged = ~found.failed & (error <= tolerance) & xp.isfinite(found.multiplier[:, 0])
        solution = Solution(sweep.problem.system, points, error, converged)
        if found.modes is not None:
            solution.modes = users_modes(found.modes, units, xp)
        if units is not None and sweep.needs(Needs.PROPAGATOR):
            solution.propagator = in_units(maps.unscaled(xp), 1 / units).astype(complex)
        if steady is not None:
            solution.steady_state, solution.averages, is_unique = steady.results(maps)
            solution.converged &= is_unique
        arrays, wrong = sweep.measure(solution)
        arrays |= {"multiplier": found.multiplier, "exponent": found.logarithm / period[:, None]}
        arrays = {"error": error, "steady_state": solution.steady_state} | arrays
        method = eigen.method(len(points), size, "general", False, backend)
        self.methods = self.methods.union({method}, *(x.methods() for x in integrators))
        status = statuses(invalid | (wrong & solution.converged), ~solution.converged, backend)
        return {x.name: backend.to_host(arrays[x.name]) for x in sweep.outputs} | {"status": status}

    def _integrators(
        self, steady: SteadyStates | None, units: Array | None, usable: Array, points: Points
    ) -> tuple[list[SegmentIntegrator], Scaled]:
        """One for each segment, and the map before the first."""
        xp, system = self._backend.xp, self._system
        size, whole = system.size, system.size + 2 * len(self._averaged)
        own = [
            {drive: points.matrix(matrix) for drive, matrix in segment.matrices.items()}
            for segment in system.segments
        ]
        dtype = np.result_type(float, *{x.dtype for terms in own for x in terms.values()})

        def integrator(segment: Segment, matrices: dict[Real, Array]) -> SegmentIntegrator:
            rows = {} if steady is None or segment.is_kick else steady.rows
            drives = dict.fromkeys((ONE, *matrices, *rows))
            terms = {drive: xp.zeros((len(points), whole, whole), dtype) for drive in drives}
            for drive, matrix in matrices.items():
                terms[drive][:, :size, :size] = matrix if units is None else in_units(matrix, units)
            for drive, below in rows.items():
                terms[drive][:, size:, :size] = below
            return SegmentIntegrator(segment, terms, size, usable, steady is None, points)

        integrators = [integrator(*pair) for pair in zip(system.segments, own, strict=True)]
        return integrators, Scaled.identity(len(points), whole, dtype, xp)
