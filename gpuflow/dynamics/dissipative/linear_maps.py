"""The one-period maps of x' = A(t) x: of any generator, and of a Lindblad equation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend, MaybeArray
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.exponential import norms
from gpuflow.dynamics.dissipative.balancing import balanced_units, in_units
from gpuflow.dynamics.dissipative.integrator import integrators_of
from gpuflow.dynamics.dissipative.monodromy import (
    Monodromy,
    MoreDifference,
    difference_in_users_units,
    difference_with_rows,
    monodromy,
)
from gpuflow.dynamics.dissipative.runge_kutta import Sparsity
from gpuflow.dynamics.dissipative.steady_state import SteadyState, SteadyStates
from gpuflow.dynamics.period_map import MAP, Dependencies, NodeValues, PeriodMap, typical_allowance
from gpuflow.dynamics.propagation import Estimate, Propagation
from gpuflow.dynamics.readouts import Readout, averaged_in_any_segment
from gpuflow.dynamics.survey import Fault, SystemSurveyor, period_faults
from gpuflow.dynamics.system import System
from gpuflow.expr.grid import Grid
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real

_SAMPLED_POINTS = 16
_ROUGH_TOLERANCE = 1e-5


@dataclass(kw_only=True)
class LinearPropagation(Propagation):
    """Its `error` is relative to the map's norm, and with a steady state covers that too."""

    monodromy: Monodromy
    units: MaybeArray = None  # (points, n), for a generator: those in which the map is
    steady: SteadyState | None = None


class LinearMap(PeriodMap):
    def __init__(
        self, system: System, tolerance: float, backend: Backend, readouts: Sequence[Readout] = ()
    ) -> None:
        super().__init__(system, tolerance, backend, readouts)
        self._surveyor = SystemSurveyor(system, tolerance)
        self._rounds_by_series = backend.launcher is None  # a GPU has its kernel for that
        self._sparsities = {
            x: Sparsity.for_kernel(x, backend) for x in system.segments if system.closed
        }

    def _monodromy(
        self,
        points: Points,
        fault: Array,
        tolerance: Array | float,
        rows: Mapping[Real, Array] | None = None,
        units: Array | None = None,
        more: MoreDifference | None = None,
        to_rounding: bool = False,
    ) -> Monodromy:
        """`to_rounding` is for a tolerance near that, which then does not count in the error."""
        usable = fault == Fault.NONE.value
        integrators, start = integrators_of(
            self.system, rows, units, self._sparsities, usable, points
        )
        for integrator in integrators:
            usable = usable & ~integrator.unresolved
            if to_rounding and self._rounds_by_series:
                integrator.use_series()
        size, xp = self.system.size, self.backend.xp
        found = monodromy(integrators, start, size, usable, tolerance, more, xp, to_rounding)
        self.methods.update(*(x.methods() for x in integrators))
        return found


class LindbladMap(LinearMap):
    """Of real vectors, as `liouvillian` gives their generator. Its error is absolute."""

    @classmethod
    def takes(cls, system: System, readouts: Sequence[Readout]) -> bool:
        return system.closed is not None and not readouts

    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        xp, fault = self.backend.xp, self._surveyor.faults(points)
        # The map's norm is at most the root of its size.
        relative = (self.tolerance if tolerance is None else tolerance) / self.system.size**0.5
        maps, error, *_ = self._monodromy(points, fault, relative, rows={})
        matrix = maps.unscaled(xp).real
        error = xp.where(xp.isfinite(error), error * norms(matrix), math.inf)
        return Propagation(self.system, points, error, fault, matrix)


class GeneratorMap(LinearMap):
    """Of any A(t), in balanced units, and accurate relative to its own norm."""

    def __init__(
        self, system: System, tolerance: float, backend: Backend, grid: Grid, is_saved: bool
    ) -> None:
        """A map that `is_saved` must be accurate in the user's units too."""
        super().__init__(system, tolerance, backend)
        self._grid, self._is_saved = grid, is_saved

    def at(self, points: Points, tolerance: Array | float | None = None) -> LinearPropagation:
        fault, units = self._surveyor.faults(points), balanced_units(self.system, points)
        more = difference_in_users_units(units, self.backend.xp) if self._is_saved else None
        tolerance = self.tolerance if tolerance is None else tolerance
        found = self._monodromy(points, fault, tolerance, units=units, more=more)
        return LinearPropagation(
            self.system, points, found.error, fault, monodromy=found, units=units
        )

    @cached_property
    def _node_units(self) -> np.ndarray:
        """A point's own units are not smooth in the parameters, so the nodes all share one set."""
        sample = Points(self._grid, self._grid.sample(_SAMPLED_POINTS), CPU)
        return np.exp2(np.rint(np.median(np.log2(balanced_units(self.system, sample)), axis=0)))

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(self.system.segments, [], self._node_units / self._node_units[:, None])

    def node_tolerance(self, typical: Points) -> float:
        """Maps of very different sizes ask more of the nodes."""
        _, size, allowed = self._in_node_units(self.at(typical, _ROUGH_TOLERANCE))
        return min(_least_share(allowed, size), self.tolerance / math.sqrt(self.system.size))

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        found, to_host = self.at(points, tolerance), self.backend.to_host
        matrix, size, allowed = self._in_node_units(found)
        # What became of the rounding tells how an error grows.
        growth = size * to_host(found.monodromy.rounding) / (8 * EPSILON)
        return {MAP: NodeValues(matrix, to_host(found.error) * size, allowed, growth)}

    def interpolated(
        self, points: Points, arrays: dict[str, Estimate], is_symmetric: Array
    ) -> LinearPropagation:
        (matrix, error), units = arrays[MAP], balanced_units(self.system, points)
        ratios = units / self.backend.xp.asarray(self._node_units)
        error = error / self._scale(matrix, ratios)
        found, fault = (
            Monodromy.given(in_units(matrix, ratios), error),
            period_faults(self.system, points),
        )
        return LinearPropagation(
            self.system, points, error, fault, monodromy=found, units=units, interpolated=arrays
        )

    def _in_node_units(self, found: LinearPropagation) -> tuple[Array, np.ndarray, np.ndarray]:
        """The maps, their absolute error for a relative one of 1, and the error that is allowed."""
        xp, to_host = self.backend.xp, self.backend.to_host
        own, ratios = found.monodromy.maps.unscaled(xp), found.units / xp.asarray(self._node_units)
        matrix = in_units(own, 1 / ratios)
        allowed = self.tolerance * self._scale(matrix, ratios)
        return matrix, to_host(norms(own) * _spread(ratios)), to_host(allowed)

    def _scale(self, matrix: Array, ratios: Array) -> Array:
        """The absolute error in the nodes' units that is at most a relative one of 1 in any other.

        Those are the point's own, `ratios` times the nodes', and the user's if the map is saved.
        """
        xp = self.backend.xp
        others = [ratios, xp.asarray(1 / self._node_units[None])] if self._is_saved else [ratios]
        return reduce(xp.minimum, (norms(in_units(matrix, x)) / _spread(x) for x in others))


class SteadyStateMap(LinearMap):
    """Of a Lindblad equation, refined until its steady state and the averages in that converge."""

    @cached_property
    def _averaged(self) -> dict[str, Observable]:
        return averaged_in_any_segment(self.system, self.readouts)

    def _steady_states(self, points: Points) -> SteadyStates:
        assert self.system.closed is not None
        return SteadyStates(self.system.closed, self._averaged, self.tolerance, points)

    def _faults(self, steady: SteadyStates, points: Points) -> Array:
        xp, fault = self.backend.xp, self._surveyor.faults(points)
        is_finite = xp.isfinite(steady.scales.sum(axis=1))
        return xp.where(is_finite, fault, xp.maximum(fault, Fault.NOT_FINITE.value))

    def at(self, points: Points, tolerance: Array | float | None = None) -> LinearPropagation:
        steady, tolerance = (
            self._steady_states(points),
            self.tolerance if tolerance is None else tolerance,
        )
        fault = self._faults(steady, points)
        found = self._monodromy(points, fault, tolerance, steady.rows, more=steady.difference)
        solved = steady.of(found.maps)
        error = self.backend.xp.maximum(found.error, steady.rounding_error(solved, found.walk))
        return LinearPropagation(
            self.system, points, error, fault, monodromy=found, steady=steady.states(solved)
        )

    @property
    def entries(self) -> int:
        return self.system.size * (self.system.size + 2 * len(self._averaged))

    def node_cost(self, tolerance: float) -> float:
        """Taylor steps reach rounding in the time that Magnus steps take for a usual tolerance."""
        return 1.0 if self._rounds_by_series else super().node_cost(tolerance)

    def node_tolerance(self, typical: Points) -> float:
        """Slow relaxation asks more of the nodes."""
        nodes = self.at_nodes(typical, _ROUGH_TOLERANCE)[MAP]
        for_maps = _least_share(nodes.allowed, self.backend.to_host(norms(nodes.values)))
        return min(for_maps, super().node_tolerance(typical) / math.sqrt(self.system.size))

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        xp, to_host, size = self.backend.xp, self.backend.to_host, self.system.size
        steady, more = self._steady_states(points), difference_with_rows(xp)
        fault = self._faults(steady, points)
        found = self._monodromy(points, fault, tolerance, steady.rows, more=more, to_rounding=True)
        whole, error = found.maps.unscaled(xp)[:, :, :size], to_host(found.error)
        effect = to_host(steady.error(steady.of(found.maps), xp.ones(len(whole)), 0))
        # No error grows under a Lindblad map.
        matrix, growth = whole[:, :size], np.full(len(points), size**0.5)
        allowed = 0.9 * self.tolerance / effect
        # As at a stepped point, what counts is the rounding of one state, not of all the map.
        absolute, rounding = error * to_host(norms(matrix)), float(found.walk.max())
        arrays = {MAP: NodeValues(matrix, absolute, allowed, growth, rounding=rounding)}
        error = error + to_host(found.rounding)
        for k, name in enumerate(self._averaged):
            rows, scale = whole[:, size + 2 * k :][:, :2], steady.scales[:, k]
            largest, allowed = (
                to_host(scale * (1 + norms(rows))),
                to_host(scale) * self.tolerance / 2,
            )
            rows = rows * scale[:, None, None]
            arrays[name] = NodeValues(rows, error * largest, allowed, growth * largest)
        return arrays

    def interpolated(
        self, points: Points, arrays: dict[str, Estimate], is_symmetric: Array
    ) -> LinearPropagation:
        xp, (matrix, absolute), steady = self.backend.xp, arrays[MAP], self._steady_states(points)
        relative, of_rows = absolute / norms(matrix), xp.zeros(len(points))
        for k, name in enumerate(self._averaged):
            (rows, own_error), scale = arrays[name], steady.scales[:, k]
            matrix = xp.concatenate([matrix, rows / scale[:, None, None]], axis=1)
            of_rows = xp.maximum(of_rows, own_error / scale)
        found, fault = Monodromy.given(matrix, relative), period_faults(self.system, points)
        solved = steady.of(found.maps)
        error, states = (
            xp.maximum(relative, steady.error(solved, absolute, of_rows)),
            steady.states(solved),
        )
        return LinearPropagation(
            self.system, points, error, fault, monodromy=found, steady=states, interpolated=arrays
        )


def _least_share(allowed: np.ndarray, sizes: np.ndarray) -> float:
    return typical_allowance(allowed) / float(np.nanmax(sizes, initial=1e-300))


def _spread(units: Array) -> Array:
    """The most (points,) by which a change to these units (points, n) magnifies an entry."""
    return units.max(axis=1) / units.min(axis=1)
