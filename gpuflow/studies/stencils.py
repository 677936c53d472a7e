"""Derivatives from values at nine points, with an error that the values themselves show.

A polynomial of degree six is fitted, and what it leaves over is taken for noise. While that is more
than the solver's error, a feature is not resolved, and the points are drawn closer together.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyvander

# They are uneven, so that no oscillation can be in step with them. The first is the point itself.
OFFSETS = np.array([0, -1, -0.79, -0.52, -0.23, 0.27, 0.55, 0.77, 0.98])
FIRST_REACH, SHRINKING, MOST_ROUNDS = 1 / 128, 8, 7  # the reach is a share of the scale

_POWERS = polyvander(OFFSETS, 6)
_FIT = np.linalg.pinv(_POWERS)
_LEFT_OVER = np.linalg.svd(_POWERS)[0][:, _POWERS.shape[1] :].T
_NOISE_OVER_RESIDUAL = 4
_ALIKE = 10  # residuals within this factor of each other may be the same noise


class Round(NamedTuple):
    """Each is (items, entries), and NaN where a point was flagged or the round was not needed."""

    derivative: np.ndarray
    gain: np.ndarray  # from an error in the values to that in the derivative
    residual: np.ndarray
    noise: np.ndarray  # as the solver states it
    usual_noise: np.ndarray
    largest: np.ndarray  # of the values

    @classmethod
    def of(cls, values: np.ndarray, noise: np.ndarray, reach: np.ndarray, order: int) -> "Round":
        """From values and their errors (offsets x items, entries), and the reach (items,)."""
        values, noise = (x.reshape(len(OFFSETS), len(reach), -1) for x in (values, noise))
        rises, weights = values - values[0], math.factorial(order) * _FIT[order]
        unit = reach[:, None] ** order + np.zeros(values.shape[1:])
        residual = np.linalg.norm(np.tensordot(_LEFT_OVER, rises, 1), axis=0)
        usual = np.sort(noise, axis=0)[1]
        derivative = np.tensordot(weights, rises, 1) / unit
        return cls(
            derivative,
            abs(weights).sum() / unit,
            residual,
            noise.max(axis=0),
            usual,
            abs(values).max(axis=0),
        )

    @property
    def is_resolved(self) -> np.ndarray:
        """A crossing between the points shows as noise that only some of them have."""
        return (self.residual <= self.noise) & (self.noise <= _ALIKE**2 * self.usual_noise)

    def spread(self, rows: np.ndarray, count: int) -> "Round":
        """As these rows of so many items."""
        whole = [np.full((count, x.shape[1]), math.nan, x.dtype) for x in self]
        for array, own in zip(whole, self, strict=True):
            array[rows] = own
        return Round(*whole)


def best_of(rounds: list[Round]) -> tuple[np.ndarray, np.ndarray]:
    """The derivative and its error (items, entries), from rounds of ever smaller reach.

    A wider round is better if what it left over was only noise. Then the narrower ones leave as
    much, and agree with it.
    """
    shape = rounds[0].residual.shape
    best, least = np.full(shape, math.nan, rounds[0].derivative.dtype), np.full(shape, math.inf)
    narrower: list[tuple[np.ndarray, np.ndarray]] = []
    seen = np.full(shape, math.nan)
    for derivative, gain, residual, noise, *_ in reversed(rounds):
        is_usable = ~(residual > _ALIKE * np.maximum(seen, noise))
        seen = np.fmax(seen, np.where(is_usable, residual, math.nan))
        error = gain * np.maximum(noise, _NOISE_OVER_RESIDUAL * np.maximum(seen, residual))
        for other, its_error in narrower:
            is_usable &= ~(abs(derivative - other) > error + its_error)
        narrower.append((derivative, error))
        is_better = is_usable & (error < least)
        best, least = np.where(is_better, derivative, best), np.where(is_better, error, least)
    return best, least
