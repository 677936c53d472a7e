"""Choosing each slice's step count so that its propagator meets its share of the tolerance.

The error of a propagator is measured against a run with half as many steps again. The norm of
the difference bounds the error of every eigenphase. Only a few random columns, the probes, need
the finer run; the same probes find the step count before any whole matrix is computed.
Every decision uses one point's own numbers, so a result does not depend on its batch.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.floquet.scheme import ORDER, STAGES
from gpuflow.floquet.slices import Slices
from gpuflow.linalg.stacks import dagger, frobenius, matmul

EPSILON = float(np.finfo(float).eps)
PROBES = 8

_FINER = 1.5
# Eight probes see less than half of an error that is all in one direction once in 1000 draws.
_PROBED_ERROR = 2 / (1 - _FINER**-ORDER)
# With every column probed, the finer run is kept. Sixth order would make its error 1/10 of the gap.
_FINER_ERROR = 1 / 3
_ASYMPTOTIC_GAP = 1e-3  # below this, the error falls with the sixth power of the step
_AIM = 0.6  # of the target, so that few slices miss it


class Stepper(Protocol):
    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        """Apply each slice's propagator, in so many steps, to columns (n, k) or (slices, n, k)."""


class Demands(NamedTuple):
    """One entry for each slice."""

    first_steps: Array
    most_steps: Array
    tolerance: Array
    action: Array  # ∫‖H‖dt, which sets the rounding error of the phases


class StepControl:
    def __init__(self, size: int, backend: Backend) -> None:
        self._xp = backend.xp
        self._identity = backend.xp.eye(size, dtype=complex)
        self._probes = self._identity
        if size > PROBES:
            phases = np.exp(1j * np.random.default_rng(0).uniform(0, math.tau, (size, PROBES)))
            self._probes = backend.xp.asarray(np.linalg.qr(phases)[0] * math.sqrt(size / PROBES))
        self._probes_all = size <= PROBES
        self._error_per_gap = _FINER_ERROR if self._probes_all else _PROBED_ERROR

    def propagators(
        self, stepper: Stepper, slices: Slices, demands: Demands
    ) -> tuple[Array, Array, Array]:
        """Each slice's propagator, its estimated error, and its step count."""
        xp = self._xp
        steps = self._pilot(stepper, slices, demands)
        result, error = self._checked(stepper, slices, steps)
        least_growth = 1.1
        while True:
            target = self._target(demands, steps)
            todo = xp.flatnonzero((error > target) & (steps < demands.most_steps))
            if not len(todo):
                return result, error, _ceil(steps * _FINER, xp) if self._probes_all else steps
            steps[todo] = _predicted(steps, error, target, least_growth, demands.most_steps, xp)[
                todo
            ]
            result[todo], error[todo] = self._checked(stepper, slices.take(todo), steps[todo])
            least_growth = 2

    def _pilot(self, stepper: Stepper, slices: Slices, demands: Demands) -> Array:
        xp = self._xp
        steps = demands.first_steps.copy()
        gap = xp.empty(len(steps))
        todo = xp.arange(len(steps))
        while len(todo):
            some, coarse = slices.take(todo), steps[todo]
            difference = stepper.advance(some, coarse, self._probes)
            difference -= stepper.advance(some, _ceil(coarse * _FINER, xp), self._probes)
            gap[todo] = self._norm(difference)
            todo = xp.flatnonzero((gap > _ASYMPTOTIC_GAP) & (4 * steps <= demands.most_steps))
            steps[todo] *= 2
        # Two runs can agree by chance. At least doubling makes the check an independent witness.
        target = self._target(demands, steps)
        return _predicted(steps, gap * self._error_per_gap, target, 2, demands.most_steps, xp)

    def _checked(self, stepper: Stepper, slices: Slices, steps: Array) -> tuple[Array, Array]:
        xp = self._xp
        whole = stepper.advance(slices, steps, self._identity)
        finer = stepper.advance(slices, _ceil(steps * _FINER, xp), self._probes)
        probed = whole if self._probes_all else matmul(whole, self._probes, xp)
        probed -= finer
        return finer if self._probes_all else whole, self._error_per_gap * self._norm(probed)

    def _norm(self, difference: Array) -> Array:
        """An upper bound on the largest singular value: for probes, the tighter Schatten 8-norm."""
        if self._probes_all:
            return frobenius(difference, self._xp)
        gram = dagger(difference) @ difference
        return frobenius(gram @ gram, self._xp) ** 0.25

    def _target(self, demands: Demands, steps: Array) -> Array:
        """The tolerance, or the rounding noise if more steps cannot get below that."""
        noise = EPSILON * math.sqrt(len(self._identity)) * (demands.action + 2 * STAGES * steps)
        return self._xp.maximum(demands.tolerance, noise * self._error_per_gap)


def _ceil(x: Array, xp: ArrayModule) -> Array:
    return xp.ceil(x).astype(np.int64)


def _predicted(
    steps: Array, error: Array, target: Array, least_growth: float, most: Array, xp: ArrayModule
) -> Array:
    growth = xp.fmax((error / (_AIM * target)) ** (1 / ORDER), least_growth)
    return _ceil(xp.minimum(steps * growth, most), xp)
