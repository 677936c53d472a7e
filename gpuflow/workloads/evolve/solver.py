"""Evolving a batch of points, and measuring at the stored times."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.initial_states import InitialState
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.schedule import Schedule
from gpuflow.engine.workload import Batch
from gpuflow.measure.flags import Flags, Measured
from gpuflow.measure.measurements import NOT_MEASURABLE, Measurements
from gpuflow.solution import Solution
from gpuflow.workloads.driven.propagating import Propagating, sweep_costs
from gpuflow.workloads.evolve.gate import TargetGate
from gpuflow.workloads.evolve.routes import Routes


@dataclass(frozen=True)
class Evolution:
    """What a solver is built from."""

    measurements: Measurements
    start: InitialState | TargetGate
    schedule: Schedule
    routes: Routes
    may_interpolate: bool
    point_bytes: int


class EvolutionSolver:
    def __init__(self, evolution: Evolution, backend: Backend) -> None:
        self._evolution, self._backend, measurements = evolution, backend, evolution.measurements
        self._problem, route = measurements.problem, evolution.routes.on(backend)
        period_map = route.period_map(backend)
        saved = evolution.may_interpolate * route.stepping_seconds
        costs = sweep_costs(self._problem.grid, None, saved, evolution.point_bytes)
        self._propagating, self.methods = Propagating(period_map, costs), period_map.methods
        # A measurement without outputs only watches, and does so between the stored times too.
        self._storing, self._watching = (
            replace(
                measurements, members=[x for x in measurements.members if bool(x.outputs()) == has]
            )
            for has in (True, False)
        )

    def compute(self, batch: Batch) -> Solution:
        found = self._propagating.measured(
            batch.on(self._problem.grid, self._backend), self._measured
        )
        return found.on_host(found.arrays, self._backend)

    def _measured(self, propagation: Propagation) -> Measured:
        backend, xp, points = self._backend, self._backend.xp, propagation.points
        start, count, tolerance = self._evolution.start, len(points), self._problem.tolerance
        watched = Flags(xp.full(count, math.inf), tolerance, backend)
        initial_states = start.probes if isinstance(start, TargetGate) else [start]
        runs, errors = zip(
            *(self._evolved(propagation, x.states(points), watched) for x in initial_states),
            strict=True,
        )
        error = reduce(xp.maximum, map(xp.asarray, errors))
        if not all(runs):
            found = {
                x.name: xp.full((count, *x.shape), x.fill_value) for x in self._storing.outputs
            }
        else:
            found = start.results(list(runs), points) if isinstance(start, TargetGate) else runs[0]
        arrays = {x.name: found[x.name].reshape(count, *x.shape) for x in self._storing.outputs}
        flags = Flags(xp.where(xp.isnan(error), math.inf, error), tolerance, backend)
        flags.doubts = watched.doubts
        flags.invalid = {cause: xp.asarray(x) for cause, x in start.faults(points.to(CPU)).items()}
        flags.invalid[NOT_MEASURABLE] = self._storing.make_real(arrays, points)
        return flags.measured(arrays, propagation.fault)

    def _evolved(
        self, propagation: Propagation, initial: Array, watched: Flags
    ) -> tuple[dict[str, Array], Array]:
        """The measurements (points, stored times, ...) and the error. Empty if it cannot start."""
        xp, schedule, error = self._backend.xp, self._evolution.schedule, watched.error
        stored, ranks = schedule.stored_periods, {x: k for k, x in enumerate(schedule.stored_times)}
        arrays: dict[str, Array] = {}
        for snapshot in propagation.evolve(initial, schedule):
            (time, states, error), periods = snapshot, snapshot.states.periods
            assert periods is not None
            self._watching.of(states, watched)
            places = np.searchsorted(stored, periods)
            is_stored = stored[np.minimum(places, len(stored) - 1)] == periods
            if time not in ranks or not is_stored.any():
                continue
            if not is_stored.all():
                columns = states.columns[:, :, xp.asarray(np.flatnonzero(is_stored))]
                states = replace(states, columns=columns, periods=periods[is_stored])
            own = slice(places[is_stored][0], places[is_stored][-1] + 1)
            for name, values in self._storing.of(states, watched).items():
                if name not in arrays:
                    shape = len(initial), len(stored), len(ranks), *values.shape[2:]
                    arrays[name] = xp.empty(shape, values.dtype)
                arrays[name][:, own, ranks[time]] = values
        return {k: x.reshape(len(x), -1, *x.shape[3:]) for k, x in arrays.items()}, error
