"""The key `gate`: how well an evolution acts as a given unitary on a subspace."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger, frobenius, squared_modulus
from gpuflow.dynamics.dissipative.lindblad import trace_weights
from gpuflow.dynamics.initial_states import Faults, InitialState, ProductState
from gpuflow.dynamics.states import States
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_list, as_operator
from gpuflow.expr.points import Points
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Problem, WorkflowValues
from gpuflow.outputs import Output
from gpuflow.workloads.common.factors import labelled_states, levels_of
from gpuflow.workloads.evolve.settings import GATE_STATES, GATE_TARGET

_UNITARY_WITHIN = 1e-9
NOT_UNITARY = "the target is not unitary"
_BLOCK = "<block>"


class _Subspace(NamedTuple):
    states: list[ProductState]

    def basis(self, points: Points) -> Array:
        """(k, n), which is the same at every point."""
        first = points.take(slice(1))
        return points.backend.xp.concatenate([x.states(first) for x in self.states])


class _Probe(InitialState):
    """A state of the subspace, by its amplitudes there."""

    def __init__(self, subspace: _Subspace, amplitudes: np.ndarray) -> None:
        self._subspace, self._amplitudes = subspace, amplitudes

    def faults(self, points: Points) -> Faults:
        return {}

    def states(self, points: Points) -> Array:
        xp = points.backend.xp
        state = xp.asarray(self._amplitudes) @ self._subspace.basis(points)
        return state + xp.zeros((len(points), 1))


class TargetGate(Measurement[States]):
    """Each of the `probes` is evolved, and `compute` keeps its part in the subspace.

    The evolution is linear, so k kets determine it, or k² pure density matrices. The means over all
    pure states are those of Pedersen, Møller and Mølmer, Phys. Lett. A 367, 47 (2007).
    """

    name = "gate"
    is_saved = False

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        listed, dims = given.value(*GATE_STATES), given.dims()
        count = len(labelled_states(listed, dims, problem.system.embedding, GATE_STATES)[0])
        levels = [levels_of(x, dims) for x in as_list(listed, "it")]
        self.subspace = _Subspace([ProductState(x, dims, problem.system) for x in levels])
        with blame(*GATE_TARGET):
            target = as_operator(given.value(*GATE_TARGET), "it")
            if target.size != count:
                cause = f"it is {target.size} x {target.size}, but there are {count} states"
                raise WorkflowError(cause)
            self._target = target.as_matrix("a gate's target")
        runs = count ** (1 + problem.has_density_matrices)
        subject = f"a gate on {count:,} states takes {runs:,} evolutions, which is"
        limits.require_within(runs, limits.GATE_EVOLUTIONS, subject, GATE_STATES)
        amplitudes = np.eye(count, dtype=complex)
        if problem.has_density_matrices:
            pairs = combinations(amplitudes, 2)
            mixed = [(a + phase * b) / 2**0.5 for a, b in pairs for phase in (1, 1j)]
            amplitudes = np.array([*amplitudes, *mixed])
            inputs = amplitudes[:, :, None] * amplitudes[:, None].conj()
            self._to_matrix_units = np.linalg.inv(inputs.reshape(runs, runs))
        self.probes = [_Probe(self.subspace, x) for x in amplitudes]
        self.identity["the factors"] = str(list(dims))

    def outputs(self) -> list[Output]:
        meanings = {
            "infidelity": "infidelity of the gate",
            "leakage": "mean population outside the subspace",
        }
        return [self.problem.output(k, "float64", x)._replace(scale=1) for k, x in meanings.items()]

    def faults(self, points: Points) -> Faults:
        count = len(self.subspace.states)
        target = points.matrix(self._target).reshape(-1, count, count)
        distance = frobenius(dagger(target) @ target - np.eye(count), np)
        return {NOT_UNITARY: ~(distance <= _UNITARY_WITHIN) | np.zeros(len(points), bool)}

    def compute(self, states: States, flags: Flags) -> dict[str, Array]:
        basis = self.subspace.basis(states.points)
        if self.problem.has_density_matrices:
            return {_BLOCK: basis.conj() @ states.whole() @ basis.T}
        return {_BLOCK: (basis.conj() @ states.columns).swapaxes(1, 2)}

    def results(self, runs: list[dict[str, Array]], points: Points) -> dict[str, Array]:
        """From what each probe has left, as (points, times, ...)."""
        xp = points.backend.xp
        found = self._means(xp.stack([x[_BLOCK] for x in runs], axis=2), points)
        return {name: xp.maximum(x, 0.0) for name, x in found.items()}

    def gradient(self, name: str, states: Array, points: Points) -> Array:
        """Of a result, in the probes' kets or real vectors (points, n, probes)."""
        xp, basis, count = points.backend.xp, self.subspace.basis(points), len(self.subspace.states)
        is_open = self.problem.has_density_matrices
        shape = (len(self.probes), count, count) if is_open else (count, count)
        blocks = (
            xp.zeros((len(points), *shape)) if is_open else (basis.conj() @ states).swapaxes(1, 2)
        )
        # The means are at most quadratic in the blocks, so central differences are exact.
        units = xp.eye(math.prod(shape)).reshape(-1, *shape)
        ends = [self._means(blocks[:, None] + z * units, points)[name] for z in (1, -1, 1j, -1j)]
        slopes = ((ends[0] - ends[1]) / 2 + 0.5j * (ends[2] - ends[3])).reshape(-1, *shape)
        if is_open:
            return trace_weights(basis.T @ dagger(slopes) @ basis.conj()).real.swapaxes(1, 2)
        return (slopes @ basis).swapaxes(1, 2)

    def _means(self, blocks: Array, points: Points) -> dict[str, Array]:
        xp, count, target = (
            points.backend.xp,
            len(self.subspace.states),
            points.matrix(self._target),
        )
        # With |G⟩ = Σ |i⟩ G|i⟩, the overlap is that of |G⟩ with the evolution's Choi matrix.
        ideal = (target + xp.zeros((len(points), 1, 1))).swapaxes(1, 2)[:, None]
        if self.problem.has_density_matrices:
            images = xp.asarray(self._to_matrix_units) @ blocks.reshape(*blocks.shape[:3], -1)
            weights = ideal.conj()[:, :, :, None, :, None] * ideal[:, :, None, :, None, :]
            overlap = (weights.reshape(len(points), 1, count**2, -1) * images).sum(axis=(2, 3)).real
            kept = blocks[:, :, :count].trace(0, 3, 4).real.sum(axis=2)
        else:
            overlap = squared_modulus((ideal.conj() * blocks).sum(axis=(2, 3)))
            kept = squared_modulus(blocks).sum(axis=(2, 3))
        return {
            "infidelity": 1 - (overlap + kept) / (count * (count + 1)),
            "leakage": 1 - kept / count,
        }
