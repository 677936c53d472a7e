"""How far the coherences that a rate equation drops would move its populations.

The rates alone give a bound, which clears most points. At the others, the coherences that might
matter are put back. They obey the Floquet-Redfield equation, averaged over a period:

    ρ' = -i[ε, ρ] + Σ_k (Λ_k ρ X_k† - X_k† Λ_k ρ + adjoint),  Λ_k,ab = S(ε_b - ε_a - kω) X_k,ab / 2
"""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, solved_or_nan, squared_modulus
from gpuflow.floquet.sidebands.bath import Bath
from gpuflow.floquet.sidebands.populations import Populations
from gpuflow.floquet.sidebands.sampling import Sampling
from gpuflow.floquet.spectrum import zone_gaps

MOST_MOVEMENT = 0.01
_NEGLIGIBLE = MOST_MOVEMENT / 4  # for a bound on what is not put back
_MOST_PAIRS = 512
_SLOWEST_DECAY = 1e-3  # of a coherence that others feed, over its own rate


class ClosePairs(NamedTuple):
    """Points at which coherences may matter."""

    rows: Array
    pairs: Array  # (rows, pairs): a n + b for levels a < b, those that may matter most first
    left_out: Array  # (rows, pairs + 1): a bound on the effect of all but the first so many
    widths: Array  # (rows, n, n): the rate at which each coherence decays

    @classmethod
    def among(
        cls,
        rates: Array,
        dephasing: Array,
        populations: Populations,
        phases: Array,
        period: Array,
        xp: ArrayModule,
    ) -> "ClosePairs":
        """For rates (points, n, n) and eigenphases (points, n).

        The rates bound all the sums over harmonics, by the inequality of Cauchy and Schwarz.
        """
        p, response, size = populations.values, populations.response, phases.shape[1]
        leaving, roots = rates.sum(axis=2), xp.sqrt(rates)
        widths = _both(leaving) / 2 + dephasing
        gaps = abs((phases[:, :, None] - phases[:, None] + math.pi) % math.tau - math.pi)
        gaps = xp.hypot(gaps / period[:, None, None], _SLOWEST_DECAY * widths) + 1e-300
        back = roots.swapaxes(1, 2)
        links = roots @ back + xp.sqrt(2 * dephasing) * (roots + back)
        inflow = xp.sqrt(p * leaving)
        coherences = (inflow[:, :, None] * inflow[:, None] + _both(p) / 2 * links) / gaps
        coherences, closeness = xp.minimum(coherences, 1.0), xp.minimum(widths / gaps, 1.0)
        feedback = 2 * (roots * response[:, None]) @ back + links * _both(response)
        effects = xp.maximum(coherences, _both(p) * closeness) * closeness + coherences * feedback
        upper = xp.asarray(np.flatnonzero(np.triu(np.ones((size, size)), 1)))
        effects = effects.reshape(len(p), -1)[:, upper]
        rows = xp.flatnonzero((effects.sum(axis=1) > _NEGLIGIBLE) & (populations.error < 1))
        order = xp.argsort(effects[rows], axis=1)
        rest = xp.zeros((len(rows), len(upper) + 1))
        rest[:, 1:] = xp.cumsum(xp.take_along_axis(effects[rows], order, axis=1), axis=1)
        return cls(rows, upper[order[:, ::-1]], rest[:, ::-1], widths[rows])

    def needed(self, xp: ArrayModule) -> Array:
        """How many pairs (rows,) to put back. They are powers of 4, so that points share them."""
        counts = (self.left_out > _NEGLIGIBLE).sum(axis=1)
        return xp.minimum(4 ** xp.ceil(xp.log2(counts) / 2), min(self.pairs.shape[1], _MOST_PAIRS))

    def take(self, some: Array, pairs: int) -> "ClosePairs":
        rows, order, left_out, widths = (x[some] for x in self)
        return ClosePairs(rows, order[:, :pairs], left_out[:, : pairs + 1], widths)


def _both(values: Array) -> Array:
    return values[:, :, None] + values[:, None]


class Redfield:
    """The equation for the populations and some coherences, at the points of some suspects."""

    def __init__(
        self, suspects: ClosePairs, phases: Array, period: Array, backend: Backend
    ) -> None:
        xp, size = backend.xp, phases.shape[1]
        self._suspects, self._backend, self._size = suspects, backend, size
        # The zone is cut in its widest gap, so that close levels beat with no multiple of ω.
        widest = zone_gaps(phases, xp.full(len(phases), math.tau), xp).argmax(axis=1)
        self._phases = phases - math.tau * (xp.arange(size) > widest[:, None])
        self._gaps = (self._phases[:, :, None] - self._phases[:, None]) / period[:, None, None]
        levels, (a, b) = 0 * widest[:, None] + xp.arange(size), xp.divmod(suspects.pairs, size)
        self._a, self._b = xp.hstack([levels, a, b]), xp.hstack([levels, b, a])  # of each unknown
        self._dissipator = xp.zeros((*self._a.shape, self._a.shape[1]), complex)

    def add(self, sampling: Sampling, elements: Array, bath: Bath) -> None:
        """One bath's part, from the samples of its operator."""
        xp, count, size = self._backend.xp, len(elements), self._size
        a, b, reach, total = self._a, self._b, sampling.reach, self._dissipator
        harmonics, _ = sampling.harmonics(elements, self._phases, reach, bath.noise)
        # A multiple of the identity in the operator does nothing to the system.
        x = harmonics - harmonics.trace(0, 1, 3)[:, None, :, None] * xp.eye(size)[:, None] / size
        spectrum = bath.weights(
            -self._gaps, reach - xp.arange(2.0 * reach + 1), squared_modulus(x), xp
        )
        weighted, point = x * spectrum / 2, xp.arange(count)[:, None, None]
        left, right = (point, a[:, :, None], a[:, None]), (point, b[:, :, None], b[:, None])
        losses = dagger(x.reshape(count, -1, size)) @ weighted.reshape(count, -1, size)
        total -= losses[left] * (right[1] == right[2]) + losses[right].conj() * (left[1] == left[2])
        length = max(1, self._backend.batch_bytes() // (8 * total.nbytes))
        for first in range(0, 2 * reach + 1, length):
            own, by_bath = (y[:, :, first : first + length].swapaxes(2, 3) for y in (x, weighted))
            gains = by_bath[left] * own[right].conj() + own[left] * by_bath[right].conj()
            total += gains.sum(axis=3)

    def movement(self, rates: Array, populations: Array) -> Array:
        """How far (points, n) the coherences move the population of each level, or of its mixtures.

        A coherence that turns much faster than it decays lags its source by a quarter of a cycle.
        Only its part that is in phase shows in a population.
        """
        xp, size, unknowns = self._backend.xp, self._size, self._a.shape[1]
        point, one = xp.arange(len(rates))[:, None], xp.eye(size)
        gaps, widths = (x[point, self._a, self._b] for x in (self._gaps, self._suspects.widths))
        generator = self._dissipator - 1j * gaps[:, :, None] * xp.eye(unknowns)
        generator[:, :size, :size] = rates.swapaxes(1, 2) - rates.sum(axis=2)[:, None] * one
        generator /= rates.max(axis=(1, 2), keepdims=True)
        # Adding 1/n among the populations makes it invertible, and says that they sum to 1.
        generator[:, :size, :size] += 1 / size
        source = xp.zeros((len(rates), unknowns, 1), complex)
        source[:, :size] = 1 / size
        state = solved_or_nan(generator, source, xp)[:, :, 0]
        in_phase = xp.zeros(rates.shape)
        in_phase[point, self._a, self._b] = abs(state) * widths / (xp.hypot(gaps, widths) + 1e-300)
        of_mixtures = (in_phase * (1 - one)).sum(axis=2)
        of_levels = abs(state[:, :size] - populations)
        return xp.maximum(of_levels, of_mixtures) + self._suspects.left_out[:, -1:]
