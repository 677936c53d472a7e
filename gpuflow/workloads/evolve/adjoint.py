"""The gradients of an evolution's results in its coefficients, however many those are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.batches import Batcher
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.adjoint import AdjointLeg, coefficients_of
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.dissipative.lindblad import as_real_vectors, trace_weights
from gpuflow.dynamics.initial_states import InitialState
from gpuflow.dynamics.schedule import Schedule
from gpuflow.dynamics.system import Segment, System
from gpuflow.engine.workload import Batch, ResultEntry, Sensitivity
from gpuflow.expr.free import free_names
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points
from gpuflow.measure.measurements import Measurements
from gpuflow.measure.observables import Expect
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.workloads.evolve.gate import TargetGate

_MOST_DOUBLINGS = 6
_MOST_LEGS = 1000
_MOST_HELD_ENTRIES = 2**27  # of one point's states at all its steps
_LEAST_WORK_FOR_A_GPU = 2**19
_GAIN_OF_A_DOUBLING = 16  # at least; steps of eighth order promise 256

Time = tuple[int, float]  # a period, and a fraction of it


@dataclass(frozen=True)
class EvolutionAdjoint:
    system: System | OpenSystem
    start: InitialState | TargetGate
    measurements: Measurements
    schedule: Schedule
    steps: float  # roughly, in a period
    outside: frozenset[str]  # the free names in the start, the target or an observable

    @cached_property
    def _segments(self) -> list[Segment]:
        system = self.system.superoperator if isinstance(self.system, OpenSystem) else self.system
        return list(system.segments)

    def _probes(self) -> Sequence[InitialState]:
        return self.start.probes if isinstance(self.start, TargetGate) else [self.start]

    def serves(self, entries: Sequence[ResultEntry], name: str) -> bool:
        is_open = isinstance(self.system, OpenSystem)
        if is_open and self.system.size > limits.SUPEROPERATOR_LEVELS:
            return False
        segments, periods = self._segments, max(1, int(self.schedule.periods[-1]))
        held = self.system.size ** (1 + is_open) * len(self._probes()) * self.steps * periods
        if held > _MOST_HELD_ENTRIES or periods * len(segments) > _MOST_LEGS:
            return False
        for entry in entries:
            is_of_a_gate = isinstance(self.start, TargetGate) and entry.name in (
                "infidelity",
                "leakage",
            )
            if not (is_of_a_gate or self._observable(entry)):
                return False
            if len(segments) > 1 and self._time(entry)[1]:
                return False
        # A name that moves a matrix or a jump in time is not only in the coefficients.
        fixed = [y for x in segments for y in (x.start, x.duration, *x.hamiltonian.terms.values())]
        fixed += [y.args[0] for x in segments for y in x.drives.waveforms]
        return name not in self.outside | free_names(fixed)

    def coefficients(self, batch: Batch) -> np.ndarray:
        points = batch.on(self.measurements.problem.grid, CPU)
        return np.concatenate([coefficients_of(x, points) for x in self._segments]).T

    def _place(self, entry: ResultEntry) -> tuple[int, int]:
        """The number of its stored time, and its place in a list of operators."""
        output = next(x for x in self.measurements.outputs if x.name == entry.name)
        times = len(self.schedule.stored_periods) * len(self.schedule.stored_times)
        return divmod(entry.place, int(np.prod(output.shape)) // times)

    def _time(self, entry: ResultEntry) -> Time:
        period, time = divmod(self._place(entry)[0], len(self.schedule.stored_times))
        whole, fraction = divmod(
            float(self.schedule.fractions[self.schedule.stored_times[time]]), 1
        )
        return int(self.schedule.stored_periods[period] + whole), fraction

    def _observable(self, entry: ResultEntry) -> Observable | None:
        for member in (x for x in self.measurements.members if isinstance(x, Expect)):
            for name in (entry.name, f"{entry.name}[{self._place(entry)[1]}]"):
                if name in member.observables and not member.observables[name].operator.timed:
                    return member.observables[name]
        return None

    def sensitivity(
        self, batch: Batch, entries: Sequence[ResultEntry], accuracy: float, backend: Backend
    ) -> Sensitivity:
        size = self._segments[0].hamiltonian.size
        work = size * max(len(self._probes()), min(size, 24)) * self.steps
        backend = backend if work * len(batch.points) > _LEAST_WORK_FOR_A_GPU else CPU

        def refined(part: Batch) -> Sensitivity:
            points = part.on(self.measurements.problem.grid, CPU)
            course, change = self._course(points, entries, backend), np.inf
            found = self._weights(course, 1, points, entries, backend)
            for doublings in range(1, _MOST_DOUBLINGS + 1):
                coarse, found = found, self._weights(course, 2**doublings, points, entries, backend)
                error = (found - coarse) / _GAIN_OF_A_DOUBLING
                before, change = change, abs(error).max(axis=2)
                is_rounding = change > before / 2
                if (is_rounding | (change <= accuracy * abs(found).max(axis=2))).all():
                    break
            return Sensitivity(found, error)

        batcher = Batcher(max(1, int(backend.batch_bytes() / (200 * max(work, 1)))), backend)
        parts = batcher.run(refined, batch.take, len(batch.points))
        return Sensitivity(*map(np.concatenate, zip(*parts, strict=True)))

    def _course(
        self, points: Points, entries: Sequence[ResultEntry], backend: Backend
    ) -> list[tuple[int, AdjointLeg, Time | None]]:
        """Up to the last entry's time: each leg with its segment's number, and where it ends."""
        times = set(map(self._time, entries))
        cuts, last = sorted({0.0, 1.0, *(x for _, x in times)}), len(self._segments) - 1
        legs = [
            (k, AdjointLeg(segment, ends, points, backend), ends[1])
            for k, segment in enumerate(self._segments)
            for ends in pairwise(cuts)
            if segment.terms or k == last
        ]
        return [
            (k, leg, (period + int(end), end % 1) if k == last else None)
            for period in range(max(times)[0] + 1)
            for k, leg, end in legs
            if (period, end * (k == last)) <= max(times) and (period, 0.0) < max(times)
        ]

    def _weights(
        self,
        course: list[tuple[int, AdjointLeg, Time | None]],
        refinement: int,
        points: Points,
        entries: Sequence[ResultEntry],
        backend: Backend,
    ) -> np.ndarray:
        xp, on_device = backend.xp, points.to(backend)
        starts = [x.states(on_device) for x in self._probes()]
        is_open = isinstance(self.system, OpenSystem)
        state, passes = xp.stack(list(map(as_real_vectors, starts)) if is_open else starts, 2), []
        for leg in {leg for _, leg, _ in course}:
            leg.refine(refinement)
        for _, leg, _ in course:
            passes.append(leg.forward(state))
            state = passes[-1][-1]
        sizes = [len(coefficients_of(x, points)) for x in self._segments]
        found = [np.zeros((len(points), len(entries), size)) for size in sizes]
        gradients = xp.zeros((*state.shape[:2], len(entries), state.shape[2]), complex)
        for (k, leg, time), states in zip(course[::-1], passes[::-1], strict=True):
            for number, entry in enumerate(entries):
                if self._time(entry) == time:
                    gradients[:, :, number] = self._gradient(entry, states[-1], on_device)
            earlier, weights = leg.backward(states, gradients.reshape(*state.shape[:2], -1))
            gradients, found[k] = earlier.reshape(gradients.shape), found[k] + weights
        return np.concatenate(found, axis=2)

    def _gradient(self, entry: ResultEntry, states: Array, points: Points) -> Array:
        """The g (points, n, probes) for which the entry changes by Re ⟨g|δx⟩."""
        xp, is_open = points.backend.xp, isinstance(self.system, OpenSystem)
        if isinstance(self.start, TargetGate):
            return self.start.gradient(entry.name, states, points)
        observable, phase = self._observable(entry), 1 if entry.part == "real" else -1j
        assert observable is not None
        if is_open:
            matrix = points.matrix(observable.operator.as_matrix("an observable"))
            return (phase * trace_weights(matrix)).real[..., None]
        total = xp.zeros_like(states)
        for _, amplitude, term in observable.terms:
            if isinstance(term, FixedMatrix):
                image, other = (x.apply(states, points.backend) for x in (term, term.adjoint()))
            else:
                image, other = points.value(term) @ states, dagger(points.value(term)) @ states
            total += points.value(amplitude)[:, None, None] * (
                phase * image + np.conj(phase) * other
            )
        return total
