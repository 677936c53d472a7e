"""The solvers of a Floquet sweep. Each takes a period map to a spectrum, and measures in that."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.dissipative.balancing import in_units, users_modes
from gpuflow.dynamics.dissipative.linear_maps import GeneratorMap, LinearPropagation, SteadyStateMap
from gpuflow.dynamics.dissipative.steady_state import SLOW_DECAY
from gpuflow.dynamics.interpolation.costs import SweepCosts
from gpuflow.dynamics.matrix_free.period_map import MatrixFreeMap, MatrixFreePropagation
from gpuflow.dynamics.means import mean_hamiltonian
from gpuflow.dynamics.methods import matrix_map
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.system import System
from gpuflow.engine.workload import Batch
from gpuflow.expr.points import Points
from gpuflow.floquet.multipliers import NEAR_ROUNDING, multipliers
from gpuflow.floquet.nearest import NO_TARGET
from gpuflow.floquet.sambe import SambeMap
from gpuflow.floquet.spectrum import Spectrum, spectrum_of
from gpuflow.linalg.dense.eig import eigen, unitary
from gpuflow.measure.close_levels import CloseLevels, doubts_in_window
from gpuflow.measure.flags import Flags, Measured
from gpuflow.measure.measurement import Needs
from gpuflow.measure.measurements import NOT_MEASURABLE, Measurements
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import Solution, Status
from gpuflow.workloads.common.guides import QUASIENERGY, Levels
from gpuflow.workloads.common.levels import Bases, LevelSolver
from gpuflow.workloads.driven.propagating import Propagating

_UNKNOWN_GROWTH = "the map is so far from normal that its leading multiplier or mode is not known"


@dataclass(frozen=True)
class FloquetSweep:
    """What a solver is built from."""

    measurements: Measurements
    system: System  # the one that is integrated
    outputs: tuple[Output, ...]  # the solver's own, and then those of the measurements
    line_axis: str | None
    costs: SweepCosts | None


class HamiltonianSolver(LevelSolver):
    def __init__(self, sweep: FloquetSweep, backend: Backend, is_sambe: bool) -> None:
        measurements, system, axis = sweep.measurements, sweep.system, sweep.line_axis
        self._measurements, self._problem = measurements, (problem := measurements.problem)
        bases = Bases(problem.grid, system.subsystems, system.embedding)
        super().__init__(sweep.outputs, backend, bases, axis, measurements.labels)
        self._needs_modes = bool(axis) or measurements.needs(Needs.MODES)
        unitary.compile_ahead(system.size, self._needs_modes, backend)
        method = SambeMap if is_sambe else matrix_map
        period_map = method(system, problem.tolerance, backend, measurements.readouts)
        self._propagating = Propagating(period_map, sweep.costs)
        self._close_levels = CloseLevels(measurements, period_map, is_tracked=bool(axis))
        self.methods = period_map.methods
        self.methods.add(f"Hermitian eigenproblems by {backend.eigensolver(system.size)}")

    def solve(self, batch: Batch) -> Measured:
        measure = partial(self._measured, self._needs_modes or batch.guide is not None)
        return self._propagating.measured(batch.on(self._problem.grid, self.backend), measure)

    def levels(self, found: Measured, batch: Batch) -> Levels:
        omega = batch.value(self._problem.system.omega, self._problem.grid)
        values, error = (self.backend.to_host(found.arrays[x]) for x in (QUASIENERGY, "error"))
        return Levels(QUASIENERGY, values, np.fmax(error, 64 * EPSILON) * omega / math.tau, omega)

    def ordered(self, found: Measured, batch: Batch) -> Solution:
        problem, points = self._problem, batch.on(self._problem.grid, self.backend)
        if problem.nearest is None:
            return super().ordered(found, batch)
        offsets = problem.nearest.offsets(found.arrays["quasienergy"], problem.system, points)
        return self.in_order(found, batch, problem.nearest.among(offsets, self.backend.xp))

    def _measured(self, needs_modes: bool, propagation: Propagation) -> Measured:
        measurements, tolerance = self._measurements, self._problem.tolerance
        wanted = needs_modes, measurements.needs(Needs.PROPAGATOR)
        spectrum, doubts, stepped = self._close_levels.resolved(
            spectrum_of(propagation, tolerance, *wanted)
        )
        found = _in_spectrum(measurements, spectrum, doubts)
        found.vectors, found.stepped = spectrum.columns, stepped
        return found

    def first_vectors(self, batch: Batch, vectors: Array, rows: Array) -> Array:
        """The eigenstates of the period-averaged H, lowest first."""
        starts = batch.on(self._problem.grid, self.backend).take(rows)
        return self.backend.eigh(mean_hamiltonian(self._problem.system, starts))[1]

    def matches(self, points: np.ndarray, stored: Arrays, found: Measured) -> np.ndarray | None:
        period = Points(self._problem.grid, points, CPU).value(self._problem.system.period)
        tracked, energies = stored["quasienergy"], self.backend.to_host(found.arrays["quasienergy"])
        distances = abs(tracked[:, :, None] - energies[:, None, :]) * period[:, None, None]
        is_same, is_near = (distances <= x * self._problem.tolerance for x in (2, 4))
        if not (is_same.any(axis=2).all() and (is_near.sum(axis=2) == 1).all()):
            return None
        # The levels that `states` leaves out follow in any order.
        places = np.where(is_same.any(axis=1), is_same.argmax(axis=1), tracked.shape[1])
        return places.argsort(axis=1)


def _in_spectrum(
    measurements: Measurements, spectrum: Spectrum, doubts: dict[str, Array]
) -> Measured:
    points, problem = spectrum.points, measurements.problem
    flags = Flags(spectrum.error, problem.tolerance, points.backend)
    flags.doubts |= doubts
    arrays = measurements.of(spectrum, flags) | {"quasienergy": spectrum.quasienergy}
    if measurements.members:
        flags.invalid[NOT_MEASURABLE] = measurements.make_real(arrays, points)
    if problem.nearest is not None:
        flags.invalid[NO_TARGET] = ~points.backend.xp.isfinite(points.value(problem.nearest.to))
    return flags.measured(arrays, spectrum.fault)


class WindowSolver:
    """With `nearest`, for a system that is too large for a matrix."""

    def __init__(self, sweep: FloquetSweep, backend: Backend) -> None:
        self._sweep, self._problem, self._backend = sweep, sweep.measurements.problem, backend
        period_map = MatrixFreeMap(sweep.system, self._problem.tolerance, backend, alone=True)
        self._propagating, self.methods = Propagating(period_map, None), period_map.methods
        self.methods.add("block Lanczos with a polynomial filter")

    def compute(self, batch: Batch) -> Solution:
        found = self._propagating.measured(
            batch.on(self._problem.grid, self._backend), self._measured
        )
        return found.on_host([x.name for x in self._sweep.outputs], self._backend)

    def _measured(self, action: Propagation) -> Measured:
        measurements, nearest, tolerance = (
            self._sweep.measurements,
            self._problem.nearest,
            self._problem.tolerance,
        )
        assert nearest is not None
        assert isinstance(action, MatrixFreePropagation)
        xp, points = self._backend.xp, action.points
        flags = Flags(action.error, tolerance, self._backend)
        is_usable = action.hamiltonian is not None
        if is_usable and not xp.isfinite(points.value(nearest.to))[0]:
            flags.error[:], flags.invalid[NO_TARGET] = 0, xp.ones(1, bool)
        elif is_usable and (
            found := nearest.spectrum(action, tolerance, measurements.needs(Needs.MODES))
        ):
            spectrum, kept = found
            doubts = doubts_in_window(measurements, spectrum, kept)
            spectrum.quasienergy = spectrum.quasienergy[:, kept]
            if spectrum.columns is not None:
                spectrum.columns = spectrum.columns.swapaxes(1, 2)[:, kept].swapaxes(1, 2)
            return _in_spectrum(measurements, spectrum, doubts)
        elif is_usable:
            flags.error[:] = 2
            flags.require(xp.zeros(1, bool), "the window of levels could not be completed")
        arrays = {
            x.name: xp.full((len(points), *x.shape), x.fill_value) for x in self._sweep.outputs
        }
        return flags.measured(arrays, action.fault)


class LinearSolver:
    """With `generator` or `collapse`."""

    def __init__(self, sweep: FloquetSweep, backend: Backend) -> None:
        measurements, system = sweep.measurements, sweep.system
        self._sweep, self._problem, self._backend = (
            sweep,
            (problem := measurements.problem),
            backend,
        )
        needs_modes = system.closed is None and measurements.needs(Needs.MODES)
        eigen.compile_ahead(system.size, needs_modes, backend)
        self._map: PeriodMap
        if system.closed is None:
            is_saved = measurements.needs(Needs.PROPAGATOR)
            self._map = GeneratorMap(system, problem.tolerance, backend, problem.grid, is_saved)
        else:
            self._map = SteadyStateMap(system, problem.tolerance, backend, measurements.readouts)
        self._propagating, self.methods = Propagating(self._map, sweep.costs), self._map.methods

    def compute(self, batch: Batch) -> Solution:
        found = self._propagating.measured(
            batch.on(self._problem.grid, self._backend), self._refined
        )
        return found.on_host([x.name for x in self._sweep.outputs], self._backend)

    def _refined(self, propagation: Propagation) -> Measured:
        """Where the map meets the tolerance and its multipliers need more, it is stepped again."""
        assert isinstance(propagation, LinearPropagation)
        backend, (found, shortfall) = self._backend, self._measured(propagation)
        if propagation.interpolated:
            found.status[backend.to_host(shortfall > 1)] = Status.NOT_CONVERGED
            return found
        error, rounding = propagation.monodromy.of_maps, propagation.monodromy.rounding
        can_improve = (error <= self._problem.tolerance) & (error > NEAR_ROUNDING * rounding)
        if len(rows := backend.xp.flatnonzero((shortfall > 1) & can_improve)):
            # Where two multipliers meet, their error goes with the root of the map's.
            again = self._map.at(
                propagation.points.take(rows), (error / (2 * shortfall) ** 2)[rows]
            )
            assert isinstance(again, LinearPropagation)
            found.put(backend.to_host(rows), self._measured(again)[0], backend)
        return found

    def _measured(self, found: LinearPropagation) -> tuple[Measured, Array]:
        """Also by what factor (points,) the multipliers of the living modes miss their accuracy."""
        measurements, backend, tolerance = (
            self._sweep.measurements,
            self._backend,
            self._problem.tolerance,
        )
        xp, points, size, steady = backend.xp, found.points, found.system.size, found.steady
        needs_modes = steady is None and measurements.needs(Needs.MODES)
        solved = multipliers(found.monodromy, size, tolerance, needs_modes, backend)
        self.methods.add(eigen.method(len(points), size, "general", False, backend))
        flags = Flags(found.error, tolerance, backend)
        flags.require(~solved.failed, "the eigensolver did not converge")
        flags.require(solved.is_leading_known, _UNKNOWN_GROWTH)
        flags.require(xp.isfinite(solved.multiplier[:, 0]), "a multiplier overflows")
        if steady is None:
            modes = users_modes(solved.modes, found.units, xp) if needs_modes else None
            spectrum = Spectrum(
                found.system, points, modes, propagation=found, error=found.error, fault=found.fault
            )
            if measurements.needs(Needs.PROPAGATOR):
                spectrum.propagator = (
                    in_units(found.monodromy.maps.unscaled(xp), 1 / found.units) + 0j
                )
            arrays = measurements.of(spectrum, flags)
        else:
            flags.require(steady.is_unique, "the steady state is not unique")
            is_magnified = (found.monodromy.of_maps <= tolerance) & (found.error > tolerance)
            flags.explanations[SLOW_DECAY] = steady.is_unique & is_magnified
            arrays = measurements.of(steady, flags) | {"steady_state": steady.whole()[:, 0]}
        flags.invalid[NOT_MEASURABLE] = measurements.make_real(arrays, points) & flags.converged
        for output in (x for x in measurements.outputs if x.level_dims):
            shape = [size if dim == "level" else 1 for dim in output.sizes]
            has_mode = solved.has_mode.reshape(-1, *shape)
            arrays[output.name] = xp.where(has_mode, arrays[output.name], output.fill_value)
        exponent = solved.logarithm / points.value(found.system.period)[:, None]
        arrays |= {"multiplier": solved.multiplier, "exponent": exponent}
        return flags.measured(arrays, found.fault), solved.shortfall
