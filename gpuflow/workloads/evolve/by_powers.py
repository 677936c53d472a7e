"""Evolving a batch of small systems by powers of their one-period maps."""

import math
from collections.abc import Callable

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.stacks import matmul
from gpuflow.engine.workload import Batch
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points
from gpuflow.floquet.evolution.maps import LindbladMapper, Mapper, Maps, UnitaryMapper
from gpuflow.floquet.evolution.powers import damped_periods, states_after
from gpuflow.floquet.interpolation.coefficients import Watched
from gpuflow.floquet.interpolation.interpolator import Interpolated
from gpuflow.floquet.interpolation.source import MAP, Stepped
from gpuflow.floquet.linear.lindblad import density_matrices, trace_weights
from gpuflow.floquet.survey import Fault, SystemSurveyor, period_faults
from gpuflow.floquet.system import System
from gpuflow.floquet.truncation import is_at_the_cut
from gpuflow.outputs import Arrays
from gpuflow.workloads.common.levels import Levels
from gpuflow.workloads.driven.interpolating import InterpolatingSolver
from gpuflow.workloads.evolve.course import STATE, Course

_INNER = "<pieces>"
_OF_PERIODS, _OF_PIECES = 0.7, 0.2  # their shares of the tolerance
_LEAST_TOLERANCE = 1e-14  # of a map; rounding allows no less
_SURVEY_TOLERANCE = 1e-8
_WATCHING_TOLERANCE = 1e-3  # of pieces that lead to no stored time


class PowerSolver(InterpolatingSolver):
    def __init__(self, course: Course, backend: Backend) -> None:
        super().__init__(course.terrain, backend)
        self._course, self._pieces, system = course, course.pieces(), course.integrated
        self._last = int(course.schedule.periods[-1])
        # Under a Lindblad map errors add up in the trace norm, which can be so much larger.
        self._growth = course.system.size**0.5 if course.is_open else 1.0
        self._allowed = max(
            _OF_PERIODS * self.tolerance / self._growth / max(self._last, 1), _LEAST_TOLERANCE
        )
        self._closed = (
            SystemSurveyor(course.system, (), _SURVEY_TOLERANCE) if course.is_open else None
        )
        self._mappers: dict[tuple[System, float], Mapper] = {}
        guards = filter(None, system.guards)
        self.watched = Watched([*system.segments, *guards], [])
        self.entries = (1 if course.is_open else 2) * system.size**2 * course.schedule.times
        self.node_cost, self.least_batch = 1.7, max(1, min(500, 10**6 // self.entries))
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Arrays:
        found = self.solve_points(batch.points).on_host(self.backend)
        self.methods = {"powers of the one-period map"}.union(
            *(x.methods() for x in [*self._mappers.values()])
        )
        return found

    def _mapper(self, system: System, tolerance: float) -> Callable[[Points], Maps]:
        if (system, tolerance) not in self._mappers:
            kind = LindbladMapper if self._course.is_open else UnitaryMapper
            self._mappers[system, tolerance] = kind(system, tolerance, self.backend)
        return self._mappers[system, tolerance]

    def _maps(self, points: Points, share: float) -> tuple[Maps, Maps | None]:
        """The period's, and its pieces' (points, pieces, n, n) with their total error."""
        xp, pieces, count = self.backend.xp, self._pieces, len(points)
        whole = self._mapper(self._course.integrated, share * self._allowed)(points)
        if self._closed is not None:
            whole = whole._replace(fault=xp.maximum(whole.fault, self._closed.faults(points)))
        if pieces is None:
            return whole, None
        tolerance = max(share * self._allowed_inner / pieces.count, _LEAST_TOLERANCE)
        matrix, error, _ = self._mapper(pieces.system, tolerance)(pieces.of(points))
        return whole, Maps(
            matrix.reshape(count, -1, *matrix.shape[1:]),
            error.reshape(count, -1).sum(axis=1),
            whole.fault,
        )

    @property
    def _allowed_inner(self) -> float:
        is_stored = self._course.schedule.stored_times > 1
        return (_OF_PIECES * self.tolerance if is_stored else _WATCHING_TOLERANCE) / self._growth

    def by_stepping(self, points: Points) -> Levels:
        return self._evolved(*self._maps(points, 1.0), points)

    def by_interpolation(self, points: Points, found: Interpolated) -> Levels:
        fault, inner = period_faults(self._course.system, points), None
        if self._pieces is not None:
            # The error is that of all the pieces as one vector, and here their sum counts.
            matrix, error = found.arrays[_INNER]
            inner = Maps(matrix, error * self._pieces.count**0.5, fault)
        return self._evolved(Maps(*found.arrays[MAP], fault), inner, points)

    def tolerance_for(self, typical: Points) -> float:
        return self._allowed

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, Stepped]:
        to_host, ones, system = self.backend.to_host, np.ones(len(points)), self._course.integrated
        whole, inner = self._maps(points, tolerance / self._allowed)
        growth, is_good = (
            system.size**0.5 if self._course.is_open else 1.0,
            to_host(whole.fault) == Fault.NONE,
        )
        error = np.where(is_good, to_host(whole.error), math.inf)
        found = {MAP: Stepped(whole.matrix, error, self._allowed * ones, growth * ones, ones < 0)}
        if inner is not None:
            root = inner.matrix.shape[1] ** 0.5
            found[_INNER] = Stepped(
                inner.matrix,
                to_host(inner.error),
                self._allowed_inner / root * ones,
                growth * ones,
                ones < 0,
            )
        return found

    def _evolved(self, whole: Maps, inner: Maps | None, points: Points) -> Levels:
        course, xp, size = self._course, self.backend.xp, whole.matrix.shape[-1]
        initial, periods, schedule = course.initial.states(points), self._last, course.schedule
        if course.is_open:
            if initial.ndim == 2:
                initial = initial[:, :, None] * initial[:, None].conj()
            initial = (initial.real + initial.imag).reshape(len(points), size)
            periods = damped_periods(whole.matrix, periods, xp)
        rounding = 2 * EPSILON * size**0.5  # of one product
        error = periods * (whole.error + rounding) if self._last else xp.zeros(len(points))
        if inner is not None and schedule.stored_times > 1:
            error = error + inner.error + schedule.times * rounding
        states = states_after(whole.matrix, initial, schedule.periods, xp)
        stored = (
            xp.asarray(schedule.stored) if len(schedule.stored) < states.shape[2] else slice(None)
        )
        found, is_cut = [], xp.zeros(len(points), bool)
        for time in range(schedule.times):
            if inner is not None and time:
                states = matmul(inner.matrix[:, time - 1], states, xp)
            if time % schedule.stride == 0:
                found.append(self._measured(states[:, :, stored], time / schedule.times, points))
            if course.last_levels and (watched := states[:, :, : schedule.periods_with(time)]).size:
                populations = (
                    self._expected(x, watched, 0 * error, points) for x in course.last_levels
                )
                is_cut |= is_at_the_cut((x.real.max(axis=1) for x in populations), xp)
        arrays = {
            name: xp.stack([one[name] for one in found], axis=2) if len(found) > 1 else x
            for name, x in found[0].items()
        }
        error = self._growth * (error + rounding)
        return course.finished(arrays, error, whole.fault, is_cut, points)

    def _measured(self, states: Array, fraction: float, points: Points) -> dict[str, Array]:
        """The outputs (points, periods, ...) of states (points, n, periods) at this t/T."""
        course, xp, found = self._course, self.backend.xp, {}
        if course.is_open:  # only the trace's error is not damped, so it is divided out
            states = states / states[:, :: course.system.size + 1].sum(axis=1, keepdims=True)
        for name, observable in course.observables.items():
            time = fraction * points.value(course.system.period)
            if len(observable.drives):
                periods = xp.asarray(course.schedule.periods[course.schedule.stored])
                time = time + periods[:, None] * course.clock(observable, points)
            found[name] = self._expected(observable, states, time, points)
        if not course.is_open:
            return found | course.of_whole_states(states, points)
        if course.cuts or course.saves_state:
            found[STATE] = density_matrices(states.swapaxes(1, 2).reshape(-1, states.shape[1]))
            finite = xp.nan_to_num(found[STATE])
            found |= {
                k: cut.mixed_entropies(finite, self.backend) for k, cut in course.cuts.items()
            }
        return {k: x.reshape(len(points), states.shape[2], -1) for k, x in found.items()}

    def _expected(
        self, observable: Observable, states: Array, time: Array, points: Points
    ) -> Array:
        """⟨O⟩ (points, periods), at times (points,) or (periods, points)."""
        xp, count = self.backend.xp, len(points)
        if not self._course.is_open:
            return Expectation(observable, points)(states, time, xp.arange(count))
        f = observable.drives.values(observable.drives.inputs(points), time, xp)
        total = xp.zeros((count, states.shape[2]), complex)
        for drive, amplitude, matrix in observable.terms:
            weights = points.value(amplitude)[:, None] * trace_weights(points.matrix(matrix))
            values = (weights[:, None] @ states)[:, 0]
            total += values if drive == STATIC else values * f[drive].reshape(-1, count).T
        return total
