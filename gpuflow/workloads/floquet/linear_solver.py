"""Computing a batch of points of a sweep with `generator` or `collapse`."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch, Status
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.coefficients import Watched
from gpuflow.floquet.interpolation.interpolator import Interpolated
from gpuflow.floquet.interpolation.source import MAP, Stepped, typical_allowance
from gpuflow.floquet.linear.balancing import balanced_units, in_units, users_modes
from gpuflow.floquet.linear.integrator import integrators_of
from gpuflow.floquet.linear.monodromy import (
    difference_in_users_units,
    difference_with_rows,
    monodromy,
)
from gpuflow.floquet.linear.multipliers import multipliers
from gpuflow.floquet.linear.runge_kutta import Sparsity
from gpuflow.floquet.linear.steady_state import Steady, SteadyStates
from gpuflow.floquet.linear.steps import Scaled, norms
from gpuflow.floquet.results.base import Needs, Solution
from gpuflow.floquet.survey import Fault, SystemSurveyor, period_faults
from gpuflow.floquet.system import System
from gpuflow.linalg.dense.eig import eigen
from gpuflow.linalg.dense.eig.perturbation import Rougher
from gpuflow.outputs import Arrays
from gpuflow.workloads.common.levels import Levels
from gpuflow.workloads.driven.flags import flagged
from gpuflow.workloads.driven.interpolating import InterpolatingSolver
from gpuflow.workloads.floquet.sweep import Sweep

_SAMPLED_POINTS = 16
_ROUGH_TOLERANCE = 1e-5
_NEAR_ROUNDING = 4  # more steps are of no use for an error within this factor of the rounding
_SLOW_DECAY = "the decay is so slow that it magnifies rounding beyond the tolerance"
_UNKNOWN_GROWTH = "the map is so far from normal that its leading multiplier or mode is not known"


class _Maps(NamedTuple):
    """One-period maps, with any rows of averages below them."""

    maps: Scaled
    error: Array  # (points,): relative, and with `collapse` that of the steady state too
    of_maps: Array  # (points,): the maps' own part of it
    rounding: Array  # (points,): the part of that which more steps would not remove
    fault: Array  # (points,)
    steady: SteadyStates | None  # with `collapse`
    units: Array | None  # (points, n), with `generator`: those in which the maps are
    coarser: Scaled | None = None  # the run before the last, if they were stepped


class LinearSolver(InterpolatingSolver):
    def __init__(self, sweep: Sweep, backend: Backend, system: System) -> None:
        """Each segment of `system` holds its generator."""
        super().__init__(sweep.terrain, backend)
        self.sweep = sweep
        self._system, (equation, given, *_) = system, sweep.problem
        # With `collapse`, the Hamiltonians must be Hermitian too.
        self._is_open = equation == "collapse"
        self._surveyor = SystemSurveyor(
            system, given.segments if self._is_open else (), self.tolerance
        )
        self._averaged = {k: x for result in sweep.results for k, x in result.averaged.items()}
        self._sparsities = {
            x: Sparsity.for_kernel(x, backend) for x in system.segments if self._is_open
        }
        self.methods: set[str] = set()
        self.entries = system.size * (
            system.size + 2 * len(self._averaged) if self._is_open else 2 * system.size
        )
        self.node_cost, self.least_batch = 2.0, min(500, 10**6 // self.entries)
        # A point's own units are not smooth in the parameters, so the nodes all share one set.
        self._node_units, weights = np.ones(system.size), None
        if self.step_seconds and not self._is_open:
            units = balanced_units(
                system, Points(self.grid, self.grid.sample(_SAMPLED_POINTS), CPU)
            )
            self._node_units = np.exp2(np.rint(np.median(np.log2(units), axis=0)))
            weights = self._node_units / self._node_units[:, None]
        self.watched = Watched(system.segments, sweep.observables(), weights)

    def compute(self, batch: Batch) -> Arrays:
        return self.solve_points(batch.points).on_host(self.backend)

    def by_stepping(self, points: Points) -> Levels:
        """Where the map meets the tolerance and its multipliers need more, it is stepped again."""
        backend, found = self.backend, self._stepped(points, self.tolerance, is_node=False)
        levels, shortfall = self._measured(*found, points)
        error, rounding = found[0].of_maps, found[0].rounding
        can_improve = (error <= self.tolerance) & (error > _NEAR_ROUNDING * rounding)
        if not len(rows := backend.xp.flatnonzero((shortfall > 1) & can_improve)):
            return levels
        some = points.take(rows)
        # Where two multipliers meet, their error goes with the root of the map's.
        found = self._stepped(some, (error / (2 * shortfall) ** 2)[rows], is_node=False)
        return levels.with_rows(backend.to_host(rows), self._measured(*found, some)[0], backend)

    def by_interpolation(self, points: Points, found: Interpolated) -> Levels:
        xp, (matrix, error) = self.backend.xp, found.arrays[MAP]
        steady, units = self._frame(points)
        fault, states = period_faults(self._system, points), None
        maps = Scaled(matrix, xp.zeros(len(points)))
        if steady is None:
            ratios = units / xp.asarray(self._node_units)
            maps.matrix = in_units(matrix, ratios)
            error = of_maps = error / self._scale(matrix, ratios)
        else:
            of_rows = xp.zeros(len(points))
            for k, name in enumerate(self._averaged):
                (rows, own_error), scale = found.arrays[name], steady.scales[:, k]
                maps.matrix = xp.concatenate([maps.matrix, rows / scale[:, None, None]], axis=1)
                of_rows = xp.maximum(of_rows, own_error / scale)
            states, of_maps = steady.of(maps), error / norms(matrix)
            error = xp.maximum(of_maps, steady.error(states, error, of_rows))
        interpolated = _Maps(maps, error, of_maps, 0 * error, fault, steady, units)
        levels, shortfall = self._measured(interpolated, states, points)
        levels.status[self.backend.to_host(shortfall > 1)] = Status.NOT_CONVERGED
        return levels

    def tolerance_for(self, typical: Points) -> float:
        """Slow relaxation, or maps of very different sizes, ask more of the nodes."""
        found, _ = self._stepped(typical, _ROUGH_TOLERANCE, is_node=True)
        _, size, allowed = self._in_node_units(found)
        size, allowed = map(self.backend.to_host, (size, allowed))
        for_maps = typical_allowance(allowed) / float(np.nanmax(size, initial=1e-300))
        return min(for_maps, self.sweep.node_tolerance(typical) / self._system.size**0.5)

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, Stepped]:
        xp, to_host, count = self.backend.xp, self.backend.to_host, self._system.size
        found, _ = self._stepped(points, tolerance, is_node=True)
        whole, size, allowed = self._in_node_units(found)
        # No error grows under a Lindblad map. Otherwise, what became of the rounding tells.
        growth = (
            xp.full(len(points), count**0.5)
            if self._is_open
            else size * found.rounding / (8 * EPSILON)
        )
        error, never = to_host(found.error), np.zeros(len(points), bool)
        arrays = {
            MAP: Stepped(
                whole[:, :count], error * to_host(size), to_host(allowed), to_host(growth), never
            )
        }
        for k, name in enumerate(self._averaged):
            assert found.steady is not None
            rows, scale = whole[:, count + 2 * k :][:, :2], found.steady.scales[:, k]
            rows, largest = rows * scale[:, None, None], to_host(scale * (1 + norms(rows)))
            arrays[name] = Stepped(
                rows,
                error * largest,
                to_host(scale) * self.tolerance / 2,
                count**0.5 * largest,
                never,
            )
        return arrays

    def _in_node_units(self, found: _Maps) -> tuple[Array, Array, Array]:
        """The maps, their absolute error for a relative one of 1, and the error that is allowed."""
        xp, size = self.backend.xp, self._system.size
        whole = found.maps.unscaled(xp)[:, :, :size]
        length = norms(whole[:, :size])
        if found.steady is not None:
            effect = found.steady.error(found.steady.of(found.maps), xp.ones(len(whole)), 0)
            return whole, length, 0.9 * self.tolerance / effect
        ratios = found.units / xp.asarray(self._node_units)
        whole = in_units(whole, 1 / ratios)
        return whole, length * _spread(ratios), self.tolerance * self._scale(whole, ratios)

    def _scale(self, matrix: Array, ratios: Array) -> Array:
        """The absolute error in the nodes' units that is at most a relative one of 1 in any other.

        Those are the point's own, `ratios` times the nodes', and the user's if the map is saved.
        """
        xp = self.backend.xp
        others = [ratios]
        if self.sweep.needs(Needs.PROPAGATOR):
            others.append(xp.asarray(1 / self._node_units[None]))
        return reduce(xp.minimum, (norms(in_units(matrix, x)) / _spread(x) for x in others))

    def _frame(self, points: Points) -> tuple[SteadyStates | None, Array | None]:
        if not self._is_open:
            return None, balanced_units(self._system, points)
        # A density matrix has no units, and its map amplifies nothing.
        levels, period = self.sweep.problem.system.size, points.value(self._system.period)
        return SteadyStates(levels, self._averaged, period, self.tolerance, points), None

    def _stepped(
        self, points: Points, tolerance: Array | float, is_node: bool
    ) -> tuple[_Maps, Steady | None]:
        """Also any steady states, except at the nodes."""
        system, xp = self._system, self.backend.xp
        fault = self._surveyor.faults(points)
        (steady, units), more = self._frame(points), None
        if steady is not None:
            fault = xp.where(
                xp.isfinite(steady.scales.sum(axis=1)),
                fault,
                xp.maximum(fault, Fault.NOT_FINITE.value),
            )
            more = difference_with_rows(xp) if is_node else steady.difference
        elif self.sweep.needs(Needs.PROPAGATOR):
            more = difference_in_users_units(units, xp)
        usable = fault == Fault.NONE.value
        rows = None if steady is None else steady.rows
        integrators, start = integrators_of(system, rows, units, self._sparsities, usable, points)
        for integrator in integrators:
            usable = usable & ~integrator.unresolved
            if is_node and self._is_open and self.backend.launcher is None:
                integrator.use_series()
        maps, error, rounding, of_maps, walk, coarser = monodromy(
            integrators, start, system.size, usable, tolerance, more, xp
        )
        self.methods = self.methods.union(*(x.methods() for x in integrators))
        states = None
        if steady is not None and not is_node:
            states = steady.of(maps)
            error = xp.maximum(error, steady.rounding_error(states, walk))
        return _Maps(maps, error, of_maps, rounding, fault, steady, units, coarser), states

    def _measured(
        self, found: _Maps, states: Steady | None, points: Points
    ) -> tuple[Levels, Array]:
        """Also by what factor (points,) the multipliers of the living modes miss their accuracy."""
        sweep, backend, xp, size = self.sweep, self.backend, self.backend.xp, self._system.size
        maps, error, of_maps, rounding, fault, steady, units, coarser = found
        rougher = None
        if coarser is not None:
            scale = xp.exp(coarser.log - maps.log)[:, None, None]
            rougher = Rougher(xp.nan_to_num(coarser.matrix[:, :size, :size] * scale), rounding)
        solved = multipliers(
            Scaled(maps.matrix[:, :size, :size], maps.log),
            of_maps,
            of_maps <= _NEAR_ROUNDING * rounding,
            rougher,
            self.tolerance,
            steady is None and sweep.needs(Needs.MODES),
            backend,
        )
        solution = Solution(sweep.problem.system, points, error, error <= self.tolerance)
        solution.require(~solved.failed, "the eigensolver did not converge")
        solution.require(solved.is_leading_known, _UNKNOWN_GROWTH)
        solution.require(xp.isfinite(solved.multiplier[:, 0]), "a multiplier overflows")
        if solved.modes is not None:
            solution.modes = users_modes(solved.modes, units, xp)
        if units is not None and sweep.needs(Needs.PROPAGATOR):
            solution.propagator = in_units(maps.unscaled(xp), 1 / units).astype(complex)
        if steady is not None and states is not None:
            solution.steady_state, solution.averages, is_unique = steady.results(states)
            solution.require(is_unique, "the steady state is not unique")
            solution.explanations[_SLOW_DECAY] = (
                is_unique & (of_maps <= self.tolerance) & (error > self.tolerance)
            )
        arrays = sweep.measure(solution)
        for output in (x for x in sweep.outputs if x.level_dims and x.name in arrays):
            has_mode = solved.has_mode[:, None] if "basis" in output.sizes else solved.has_mode
            arrays[output.name] = xp.where(has_mode, arrays[output.name], output.fill_value)
        arrays |= {
            "multiplier": solved.multiplier,
            "exponent": solved.logarithm / solution.period[:, None],
        }
        arrays = {"error": error, "steady_state": solution.steady_state} | arrays
        self.methods = self.methods | {eigen.method(len(points), size, "general", False, backend)}
        solution.faults = {cause: x & solution.converged for cause, x in solution.faults.items()}
        arrays = {x.name: arrays[x.name] for x in sweep.outputs}
        return flagged(arrays, solution, fault, self.tolerance), solved.shortfall


def _spread(units: Array) -> Array:
    """The most (points,) by which a change to these units (points, n) magnifies an entry."""
    return units.max(axis=1) / units.min(axis=1)
