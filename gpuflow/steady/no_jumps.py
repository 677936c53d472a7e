"""The steady state's equation without its jumps, which is a preconditioner for the whole.

Weak damping puts the multipliers all round the unit circle, where GMRES alone gains nothing. What
is left after this is the map from one jump to the next, whose spectrum lies well inside.
"""

import math

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import dagger, frobenius, solved_or_nan
from gpuflow.dynamics.density.flow import Flow
from gpuflow.dynamics.density.passage import Passage

_SHIFT = 1e-4  # of the typical rate: it is added to all, since a dark state has none of its own
_NEGLIGIBLE = 0.03  # a power of this size adds only its square to the series
_MOST_DOUBLINGS = 40


class Stein:
    """Solves X - A X B† = R as Σ Aᵏ R B†ᵏ, doubling the number of terms each time.

    Eigenvectors would not do, since those of a damped oscillator are nearly parallel.
    """

    def __init__(self, left: Array, right: Array, backend: Backend) -> None:
        """A and B (points, n, n), which may be the same array."""
        xp, self._powers = backend.xp, []
        is_same = left is right
        for _ in range(_MOST_DOUBLINGS):
            is_open = backend.to_host(frobenius(right, xp)) > _NEGLIGIBLE
            if not is_open.any():
                break
            # A point whose series has ended gets no more terms, whatever else is in its batch.
            left = left * xp.asarray(is_open)[:, None, None] if not is_open.all() else left
            self._powers.append((left[:, None], xp.ascontiguousarray(dagger(right))[:, None]))
            right = right @ right
            left = right if is_same else left @ left

    def __call__(self, states: Array) -> Array:
        for left, right in self._powers:
            states = states + left @ states @ right
        return states


class PeriodWithoutJumps:
    """About (z - V · V†)⁻¹, for multipliers z = exp(iνT)."""

    def __init__(self, flow: Flow, period: Passage, frequency: np.ndarray) -> None:
        backend, time, rate = flow.backend, flow.period, flow.typical_rate
        shrinking = backend.xp.asarray(np.exp(-_SHIFT * np.minimum(rate * time, 1)))
        right = period.without_jumps() * shrinking[:, None, None]
        self._phase = backend.xp.asarray(np.exp(-1j * frequency * time))[:, None, None]
        self._stein = Stein(right * self._phase if frequency.any() else right, right, backend)

    def __call__(self, states: Array) -> Array:
        return self._stein(states * self._phase[:, None])


class GeneratorWithoutJumps:
    """About (iν - G · - · G†)⁻¹. Cayley's transform makes a Stein equation of it."""

    def __init__(self, flow: Flow, frequency: np.ndarray) -> None:
        backend, xp, (own,) = flow.backend, flow.backend.xp, flow.segments
        one, drift = xp.eye(flow.size), own.entries.drift(own.static_values(), xp)
        shift = 1j * own.energies.mean(axis=1) + xp.asarray(-_SHIFT * flow.typical_rate)
        drift += shift[:, None, None] * one
        self._radius = (frobenius(drift, xp) / math.sqrt(flow.size))[:, None, None]

        def transformed(matrix: Array) -> tuple[Array, Array]:
            inverse = solved_or_nan(self._radius * one - matrix, one + 0 * matrix, xp)
            return inverse, 2 * self._radius * inverse - one

        right = left = transformed(drift)
        if frequency.any():
            left = transformed(drift - xp.asarray(1j * frequency)[:, None, None] * one)
        self._left, self._right = (2 * self._radius * left[0])[:, None], dagger(right[0])[:, None]
        self._stein = Stein(left[1], right[1], backend)

    def __call__(self, states: Array) -> Array:
        return self._stein(self._left @ states @ self._right)
