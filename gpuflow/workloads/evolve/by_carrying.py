"""Evolving large systems by carrying their states, with no matrix."""

import math

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch
from gpuflow.expr.points import Points
from gpuflow.floquet.evolution.carrying import Carrier
from gpuflow.floquet.large.stretch import Dynamics, Motion
from gpuflow.floquet.large.terms import Measurement, Terms
from gpuflow.floquet.survey import Fault, SystemSurveyor
from gpuflow.outputs import Arrays
from gpuflow.workloads.evolve.course import Course


class CarryingSolver:
    def __init__(self, course: Course, backend: Backend) -> None:
        self._course, self._backend, self._pieces = course, backend, course.pieces()
        self._tolerance = course.terrain.tolerance
        # What a survey lets pass as Hermitian must not matter after all the periods.
        self._surveyor = SystemSurveyor(
            course.system, (), self._tolerance / max(course.periods[-1], 1)
        )
        self._dynamics = Dynamics(course.system, backend)
        self._terms = {
            k: Terms.by_drive(x.operator, backend) for k, x in course.observables.items()
        }
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Arrays:
        course, xp, grid, count = (
            self._course,
            self._backend.xp,
            self._course.terrain.grid,
            len(batch.points),
        )
        fault = self._surveyor.faults(Points(grid, batch.points, CPU))
        stored, error = len(course.periods) * course.times, np.full(count, math.inf)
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
                Points(grid, batch.points[rows], CPU), arrays, xp.asarray(rows)
            )
        self.methods = set(self._dynamics.methods)
        points = Points(grid, batch.points, self._backend)
        return course.finished(arrays, xp.asarray(error), xp.asarray(fault), points).on_host(
            self._backend
        )

    def _carry(self, points: Points, arrays: dict[str, Array], rows: Array) -> np.ndarray:
        """Fill those rows of the arrays, and return their errors."""
        course, on_device = self._course, Points(points.grid, points.numbers, self._backend)
        carrier = Carrier(
            Motion(self._dynamics, points), course.periods, self._pieces, self._tolerance
        )
        if not (carrier.error < 1).any():
            return carrier.error
        measurements = {
            k: Measurement(x.operator, self._terms[k], points)
            for k, x in course.observables.items()
        }
        spacing = points.value(course.system.period) / course.times
        initial = self._backend.xp.ascontiguousarray(course.initial.states(on_device)[:, None])
        for place, states in enumerate(carrier.follow(initial)):
            found = {k: x(states, place % course.times * spacing) for k, x in measurements.items()}
            for name, values in (
                found | course.of_whole_states(states.swapaxes(1, 2), on_device)
            ).items():
                arrays[name][rows, place] = values.reshape(len(rows), -1)
        return carrier.error
