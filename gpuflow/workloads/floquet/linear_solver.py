"""Computing a batch of points of a sweep with `generator` or `collapse`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.tasks.batches import Arrays
from gpuflow.engine.workload import Output, statuses
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.floquet.linear.balancing import balanced_units, in_units, users_modes
from gpuflow.floquet.linear.integrator import Flow
from gpuflow.floquet.linear.lindblad import density_matrices
from gpuflow.floquet.linear.monodromy import (
    MoreDifference,
    difference_in_users_units,
    monodromy,
    multipliers,
)
from gpuflow.floquet.linear.steady_state import SteadyStates
from gpuflow.floquet.linear.steps import Scaled
from gpuflow.floquet.results.measurements import Wanted
from gpuflow.floquet.results.quantities import Expectation, Observable, doubtful_sizes
from gpuflow.floquet.survey import Fault, Surveyor, period_faults
from gpuflow.floquet.system import Segment, System
from gpuflow.linalg.dense.eig import eigen
from gpuflow.workloads.common import swept


@dataclass(frozen=True)
class LinearProblem:
    system: System  # each segment holds its generator
    closed: System | None  # with `collapse`: the Hamiltonians, which must be Hermitian
    grid: Grid
    tolerance: float
    wanted: Wanted
    outputs: tuple[Output, ...]


class LinearSolver:
    def __init__(self, problem: LinearProblem, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        segments = problem.system.segments + (problem.closed.segments if problem.closed else ())
        self._surveyors = [Surveyor(segment, problem.tolerance) for segment in segments]
        wanted = problem.wanted
        self._expect, self._average = (
            {name: Observable(operator, backend) for name, operator in named.items()}
            for named in (wanted.expect, wanted.average)
        )
        self._methods: set[str] = set()

    def methods(self) -> set[str]:
        return self._methods

    def compute(self, numbers: np.ndarray, trail: Any, inputs: Arrays) -> tuple[Arrays, None]:
        problem, backend, xp = self._problem, self._backend, self._backend.xp
        system, wanted = problem.system, problem.wanted
        points, size = Points(problem.grid, numbers, backend), system.size
        period, fault = points.value(system.period), period_faults(system, points)
        for surveyor in self._surveyors:
            fault = xp.maximum(fault, surveyor.survey(points).fault)
        steady, usable = None, fault == Fault.NONE.value
        invalid = fault > Fault.UNRESOLVED.value
        if problem.closed is not None:
            averaged = list(wanted.average.values())
            sizes = [x.mean_size(0 * period, period, points) for x in self._average.values()]
            levels = problem.closed.size
            steady = SteadyStates(levels, averaged, sizes, period, problem.tolerance, points)
            invalid |= ~xp.isfinite(steady.scales.sum(axis=1))
        # A density matrix has no units, and its map amplifies nothing.
        units = balanced_units(system, points) if steady is None else None
        flows, start = self._flows(steady, units, usable & ~invalid, points)
        for flow in flows:
            usable &= ~flow.unresolved
        more: MoreDifference | None = None if steady is None else steady.difference
        if "propagator" in wanted.save:
            more = difference_in_users_units(units, xp)
        maps, error = monodromy(flows, start, size, usable & ~invalid, problem.tolerance, more, xp)

        found = multipliers(maps, size, steady is None and wanted.needs_modes, backend)
        modes = None if found.modes is None else users_modes(found.modes, units, xp)
        arrays = {
            "multiplier": found.multiplier,
            "exponent": found.logarithm / period[:, None],
            "error": error,
            "modes": modes,
        }
        failed = found.failed | ~(error <= problem.tolerance) | ~xp.isfinite(found.multiplier[:, 0])
        if units is not None and "propagator" in wanted.save:
            arrays["propagator"] = in_units(maps.unscaled(xp), 1 / units).astype(complex)
        if steady is None:
            measured = {name: self._in_states(name, modes, points) for name in wanted.expect}
        else:
            arrays["steady_state"], measured, is_unique = self._in_steady_state(
                steady, maps, points
            )
            failed |= ~is_unique
        doubtful = doubtful_sizes(self._expect, self._average, period, points)
        invalid |= swept.make_real(measured, problem.outputs, doubtful, len(points), xp) & ~failed
        arrays |= measured
        method = eigen.method(len(points), size, "general", False, backend)
        self._methods = self._methods.union({method}, *(flow.methods() for flow in flows))
        on_host = {output.name: backend.to_host(arrays[output.name]) for output in problem.outputs}
        return on_host | {"status": statuses(invalid, failed, backend)}, None

    def _flows(
        self, steady: SteadyStates | None, units: Array | None, usable: Array, points: Points
    ) -> tuple[list[Flow], Scaled]:
        """One for each segment, and the map before the first."""
        xp, system = self._backend.xp, self._problem.system
        size, whole = system.size, system.size + 2 * len(self._problem.wanted.average)
        own = [
            {drive: points.matrix(matrix) for drive, matrix in segment.matrices.items()}
            for segment in system.segments
        ]
        dtype = np.result_type(float, *{x.dtype for terms in own for x in terms.values()})

        def flow(segment: Segment, matrices: dict[Real, Array]) -> Flow:
            rows = {} if steady is None or segment.is_kick else steady.rows
            drives = dict.fromkeys((ONE, *matrices, *rows))
            terms = {drive: xp.zeros((len(points), whole, whole), dtype) for drive in drives}
            for drive, matrix in matrices.items():
                terms[drive][:, :size, :size] = matrix if units is None else in_units(matrix, units)
            for drive, below in rows.items():
                terms[drive][:, size:, :size] = below
            return Flow(segment, terms, size, usable, steady is None, points)

        flows = [flow(*pair) for pair in zip(system.segments, own, strict=True)]
        return flows, Scaled.identity(len(points), whole, dtype, xp)

    def _in_states(self, name: str, states: Array, points: Points) -> Array:
        """An operator's value at t = 0 in each column."""
        xp = self._backend.xp
        measure = Expectation(self._expect[name], points)
        return measure(states, xp.zeros(len(points)), xp.arange(len(points)))

    def _in_steady_state(
        self, states: SteadyStates, maps: Scaled, points: Points
    ) -> tuple[Array, dict[str, Array], Array]:
        """ρ at t = 0, the named values in it, and where it is unique. Elsewhere they are NaN."""
        xp, wanted, steady = self._backend.xp, self._problem.wanted, states.of(maps)
        is_unique = states.is_unique(steady)
        mask = xp.where(is_unique, 1.0, math.nan)[:, None]
        rho, parts = density_matrices(steady.x * mask), steady.averages * mask
        averages = (parts[:, ::2] + 1j * parts[:, 1::2]) * states.scales
        measured = {name: averages[:, k] for k, name in enumerate(wanted.average)}
        for name, operator in wanted.expect.items():
            matrix = points.matrix(operator.at_time(ZERO).as_matrix("expect"))
            measured[name] = (matrix.swapaxes(-1, -2) * rho).sum(axis=(1, 2))
        return rho, measured, is_unique
