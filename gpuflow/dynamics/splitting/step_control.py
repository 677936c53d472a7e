"""Choosing each slice's step count so that its propagator meets its share of the tolerance.

The error of a propagator is measured against a run with half as many steps again. The norm of
the difference bounds the error of every eigenphase. Only a few random columns, the probes, need
the finer run; the same probes find the step count before any whole matrix is computed. Two runs
can agree by chance, so an estimate is never less than what the pair of runs before predicted.
Every decision uses one point's own numbers, so a result does not depend on its batch.
"""

import math
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, frobenius, matmul, reorthogonalised
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.splitting.schemes import Scheme, flows

PROBES = 8

_FINER = 1.5
# Eight probes see less than a third of an error that is all in one direction once in 250,000 draws.
_MISSED_BY_PROBES = 3
# With every column probed, the finer run is kept. The gap bounds its error if it is twice as
# accurate as the other, and sixth order makes it eleven times as accurate.
_FINER_ERROR = 1.0
# Steps that follow every oscillation leave less than this share of the couplings' action as error.
_RESOLVED_GAP = 2e-3
_NEGLIGIBLE_DRIFT = 0.02  # of the tolerance
_AIM = 0.7  # of the target, so that few slices miss it
# Fractions of a slice that no symmetry of a drive singles out, and no harmonic both.
_INNER_TIMES = (math.sqrt(5) - 2, math.sqrt(2) - 1)
_MOST_INNER_GROWTH = 128


class Stepper(Protocol):
    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        """Apply each slice's propagator, in so many steps, to columns (n, k) or (slices, n, k)."""


class StepRequirements(NamedTuple):
    """One entry for each slice."""

    first_steps: Array
    most_steps: Array
    tolerance: Array
    coupling: Array  # ∫‖H‖dt without the largest static part, which alone would need no steps
    phase_rounding: Array  # the error that rounding leaves whatever the steps


class StepControl:
    def __init__(self, scheme: Scheme, size: int, parts: int, backend: Backend) -> None:
        self._xp, self._flows = backend.xp, len(flows(scheme, parts).parts)
        self._order = scheme.order
        self._flow_rounding = EPSILON * (0.6 + 0.3 * math.sqrt(size))
        self._size = size
        self._probes_all = size <= PROBES
        probed_error = _MISSED_BY_PROBES / (1 - _FINER**-scheme.order)
        self._error_per_gap = _FINER_ERROR if self._probes_all else probed_error

    @cached_property
    def _probes(self) -> Array:
        if self._probes_all:
            return self._xp.eye(self._size, dtype=complex)
        phases = np.exp(1j * np.random.default_rng(0).uniform(0, math.tau, (self._size, PROBES)))
        return self._xp.asarray(np.linalg.qr(phases)[0] * math.sqrt(self._size / PROBES))

    def drift(self, steps: Array) -> Array:
        """A bound on the loss of unitarity. Links and phases are rounded alike in every step."""
        return self._flow_rounding * self._flows * steps

    def is_drifting(self, steps: Array, tolerance: Array | float) -> Array:
        return self.drift(steps) > _NEGLIGIBLE_DRIFT * tolerance

    def settle(
        self, stepper: Stepper, slices: Slices, required: StepRequirements
    ) -> tuple[Array, Array, Array]:
        """Find step counts with ‖U_steps - U‖ within each slice's tolerance.

        Returns the propagators (slices, n, n), and their errors and counts (slices,).
        """
        xp = self._xp
        first_steps, first_error = self._pilot(stepper, slices, required)
        # At least doubling makes the check an independent witness.
        steps = self._enough_steps(first_steps, first_error, required, least_growth=2)
        result, error = self._checked(stepper, slices, steps, required.tolerance)
        error = xp.maximum(error, first_error * (first_steps / steps) ** self._order)
        least_growth = 1.1
        while True:
            missed = error > self._target(required, steps)
            todo = xp.flatnonzero(missed & (steps < required.most_steps))
            if not len(todo):
                error += self._rounding(steps, required.tolerance)
                return result, error, self._kept_steps(steps)
            more = self._enough_steps(steps, error, required, least_growth)[todo]
            predicted = error[todo] * (steps[todo] / more) ** self._order
            tolerance = required.tolerance[todo]
            result[todo], measured = self._checked(stepper, slices.take(todo), more, tolerance)
            steps[todo], error[todo] = more, xp.maximum(measured, predicted)
            least_growth = 2

    def rough(
        self, stepper: Stepper, slices: Slices, required: StepRequirements
    ) -> tuple[Array, Array, Array]:
        """As `settle`, in one pass with fewer steps than that ever keeps, and with no estimate."""
        xp, steps = self._xp, _ceil(_FINER * required.first_steps, self._xp)
        matrices = stepper.advance(slices, steps, xp.eye(self._size, dtype=complex))
        return matrices, xp.zeros(len(steps)), steps

    def steps_for_inner_times(
        self, stepper: Stepper, slices: Slices, steps: Array, tolerance: Array
    ) -> Array:
        """The step counts with which the states inside each slice meet the tolerance too.

        The errors of a periodic drive can cancel at the end of a slice and nowhere else.
        """
        xp, needed = self._xp, self._xp.zeros(len(steps))
        for fraction in _INNER_TIMES:
            coarse = _ceil(fraction * steps, xp)
            gap = self._gap(stepper, slices._replace(width=fraction * slices.width), coarse)
            excess = gap / xp.maximum(tolerance, self.drift(steps))
            needed = xp.fmax(needed, coarse / fraction * (3 * excess) ** (1 / self._order))
        return _ceil(xp.clip(needed, steps, _MOST_INNER_GROWTH * steps), xp)

    def _pilot(
        self, stepper: Stepper, slices: Slices, required: StepRequirements
    ) -> tuple[Array, Array]:
        """The first step counts at which the error falls as the order says, and that error."""
        xp = self._xp
        steps = required.first_steps.copy()
        resolved = _RESOLVED_GAP * xp.minimum(required.coupling, 1.0)
        negligible = 0.01 * required.tolerance + required.phase_rounding
        gap = xp.empty(len(steps))
        todo = xp.arange(len(steps))
        while len(todo):
            gap[todo] = self._gap(stepper, slices.take(todo), steps[todo])
            is_coarse = gap > xp.maximum(resolved, negligible + self.drift(steps))
            todo = xp.flatnonzero(is_coarse & (4 * steps <= required.most_steps))
            steps[todo] *= 2
        return steps, gap * self._error_per_gap

    def _gap(self, stepper: Stepper, slices: Slices, steps: Array) -> Array:
        difference = stepper.advance(slices, steps, self._probes)
        difference -= stepper.advance(slices, _ceil(steps * _FINER, self._xp), self._probes)
        return self._norm(difference)

    def _checked(
        self, stepper: Stepper, slices: Slices, steps: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        xp = self._xp
        coarse = stepper.advance(slices, steps, xp.eye(self._size, dtype=complex))
        finer = stepper.advance(slices, _ceil(steps * _FINER, xp), self._probes)
        drifting = xp.flatnonzero(self.is_drifting(self._kept_steps(steps), tolerance))

        def made_unitary(matrices: Array) -> Array:
            if len(drifting):
                matrices[drifting] = reorthogonalised(matrices[drifting], xp)
            return matrices

        if self._probes_all:
            gap = self._norm(made_unitary(coarse) - made_unitary(finer))
            return finer, self._error_per_gap * gap
        # The probes keep their drift, so they are compared with a matrix that still has its own.
        finer -= matmul(coarse, self._probes, xp)
        return made_unitary(coarse), self._error_per_gap * self._norm(finer)

    def _rounding(self, steps: Array, tolerance: Array) -> Array:
        """What the steps' rounding leaves. Once the drift is taken out, that is a random walk."""
        kept_steps = self._kept_steps(steps)
        walk = self._flow_rounding * self._xp.sqrt(self._flows * kept_steps)
        return self._xp.where(self.is_drifting(kept_steps, tolerance), walk, self.drift(kept_steps))

    def _norm(self, difference: Array) -> Array:
        """An upper bound on the largest singular value: for probes, the tighter Schatten 8-norm."""
        if self._probes_all:
            return frobenius(difference, self._xp)
        gram = dagger(difference) @ difference
        return frobenius(gram @ gram, self._xp) ** 0.25

    def _kept_steps(self, steps: Array) -> Array:
        return _ceil(steps * _FINER, self._xp) if self._probes_all else steps

    def _target(self, required: StepRequirements, steps: Array) -> Array:
        """What rounding leaves of the tolerance, or the noise if more steps cannot get below it."""
        rounding, drift = self._rounding(steps, required.tolerance), self.drift(steps)
        # Where the drift alone misses the tolerance, more steps would only add to it.
        share = self._xp.where(drift > 2 * required.tolerance, 1.0, 1 / 4)
        seen = rounding if self._probes_all else share * drift
        noise = self._error_per_gap * (required.phase_rounding / 4 + seen)
        return self._xp.maximum(required.tolerance - rounding, noise)

    def _enough_steps(
        self, steps: Array, error: Array, required: StepRequirements, least_growth: float
    ) -> Array:
        growth = (error / (_AIM * self._target(required, steps))) ** (1 / self._order)
        wanted = steps * self._xp.fmax(growth, least_growth)
        return _ceil(self._xp.minimum(wanted, required.most_steps), self._xp)


def _ceil(x: Array, xp: ArrayModule) -> Array:
    return xp.ceil(x).astype(np.int64)
