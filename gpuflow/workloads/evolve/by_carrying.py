"""Evolving large systems by carrying their states, with no matrix."""

import math
from itertools import islice

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch
from gpuflow.expr.points import Points
from gpuflow.floquet.evolution.carrying import Carrier
from gpuflow.floquet.large.stretch import Dynamics, Motion
from gpuflow.floquet.large.terms import Measurement, Terms
from gpuflow.floquet.survey import Fault, SystemSurveyor
from gpuflow.floquet.truncation import is_at_the_cut
from gpuflow.outputs import Arrays
from gpuflow.workloads.evolve.course import Course


class CarryingSolver:
    def __init__(self, course: Course, backend: Backend) -> None:
        self._course, self._backend, self._pieces = course, backend, course.pieces()
        self._tolerance = course.terrain.tolerance
        # What a survey lets pass as Hermitian must not matter after all the periods.
        self._surveyor = SystemSurveyor(
            course.system, (), self._tolerance / max(course.schedule.periods[-1], 1)
        )
        self._dynamics = Dynamics(course.system, backend)
        self._terms = {
            k: Terms.by_drive(x.operator, backend) for k, x in course.observables.items()
        }
        self._last_levels = [
            (x.operator, Terms.by_drive(x.operator, backend)) for x in course.last_levels
        ]
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Arrays:
        course, xp, grid, count = (
            self._course,
            self._backend.xp,
            self._course.terrain.grid,
            len(batch.points),
        )
        fault = self._surveyor.faults(Points(grid, batch.points, CPU))
        stored = len(course.schedule.stored) * course.schedule.stored_times
        error, is_cut = np.full(count, math.inf), xp.zeros(count, bool)
        arrays = {
            x.name: xp.full(
                (count, stored, math.prod(x.shape) // stored),
                math.nan,
                complex if x.name in self._terms else x.dtype,
            )
            for x in course.outputs
        }
        good = np.flatnonzero(fault == Fault.NONE)
        for rows in good[:, None] if self._dynamics.is_driven or not len(good) else [good]:
            error[rows] = self._carry(
                Points(grid, batch.points[rows], CPU), arrays, is_cut, xp.asarray(rows)
            )
        self.methods = set(self._dynamics.methods)
        points = Points(grid, batch.points, self._backend)
        return course.finished(
            arrays, xp.asarray(error), xp.asarray(fault), is_cut, points
        ).on_host(self._backend)

    def _carry(
        self, points: Points, arrays: dict[str, Array], is_cut: Array, rows: Array
    ) -> np.ndarray:
        """Fill those rows of the arrays and of the mask, and return their errors."""
        course, on_device = self._course, Points(points.grid, points.numbers, self._backend)
        xp, schedule, motion = self._backend.xp, course.schedule, Motion(self._dynamics, points)
        carrier = Carrier(motion, schedule.periods, self._pieces, self._tolerance)
        if not (carrier.error < 1).any():
            return carrier.error
        measurements = {
            k: (Measurement(x.operator, self._terms[k], points), course.clock(x, points))
            for k, x in course.observables.items()
        }
        last_levels = [Measurement(*x, points) for x in self._last_levels]
        spacing, stored = points.value(course.system.period) / schedule.times, set(schedule.stored)
        initial, place = xp.ascontiguousarray(course.initial.states(on_device)[:, None]), 0
        count = len(schedule.periods) * schedule.times - schedule.stride + 1
        for visit, states in enumerate(islice(carrier.follow(initial), count)):
            period, time = divmod(visit, schedule.times)
            if last_levels:
                is_cut[rows] |= is_at_the_cut((x(states, spacing)[:, 0] for x in last_levels), xp)
            if period not in stored or time % schedule.stride:
                continue
            found = {
                name: measure(states, time * spacing + schedule.periods[period] * clock)
                for name, (measure, clock) in measurements.items()
            }
            found |= course.of_whole_states(states.swapaxes(1, 2), on_device)
            for name, values in found.items():
                arrays[name][rows, place] = values.reshape(len(rows), -1)
            place += 1
        return carrier.error
