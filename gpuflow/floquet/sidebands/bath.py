"""A bath's spectrum S(ν), and the sums Σ_k S(gap + kω) |X_k|² that are its rates."""

import math
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, MaybeArray
from gpuflow.errors import WorkflowError
from gpuflow.expr import real
from gpuflow.expr.drives import Drives
from gpuflow.expr.grid import Axis
from gpuflow.expr.real import TIME, ZERO, Real

# While a spectrum is read, ν passes for an axis, so that conditions may depend on it.
NU = Axis("nu", 2, -math.inf, math.inf, step=0.5)
_SMOOTH_RISE = 4  # by which a bound on a smooth S may exceed its values at the ends of a band


def spectral_density(value: Real) -> Drives:
    """With ν in the place of the time, S is evaluated as a drive is, on arrays or in a kernel."""
    spectrum = real.substituted(value, {real.along(NU): TIME})
    if NU in spectrum.axes:
        raise WorkflowError("a spectrum cannot use nu in a matrix or a seed")
    if not spectrum.timed:
        spectrum = real.apply("where", real.apply("equal", TIME, TIME), spectrum, ZERO)
    return Drives([spectrum])


class Bath(NamedTuple):
    """A bath at some points."""

    spectrum: Drives
    inputs: Array  # (inputs, points), of the spectrum
    omega: Array  # (points,)
    noise: Array  # (points,): a harmonic below this cannot be told from 0
    tolerance: float  # of a sum, relative to the largest

    def take(self, rows: Array) -> "Bath":
        return self._replace(
            inputs=self.inputs[:, rows], omega=self.omega[rows], noise=self.noise[rows]
        )

    def weights(self, gaps: Array, harmonics: Array, powers: Array, xp: ArrayModule) -> Array:
        """S(gap + kω) (points, a, k, b), for gaps (points, a, b) and harmonics k (k,).

        Where S is negative or not finite, this is NaN, or 0 if the power |X_k|² there is noise.
        """
        frequencies = gaps[:, :, None] + self.omega[:, None, None, None] * harmonics[:, None]
        (values,) = self.spectrum.values(self.inputs[:, :, None, None, None], frequencies, xp)
        is_wrong = ~((values >= 0) & (values < math.inf))
        if not len(xp.flatnonzero(is_wrong)):
            return values
        matters = powers > self.noise[:, None, None, None] ** 2
        return xp.where(is_wrong, xp.where(matters, math.nan, 0.0), values)

    def most_between(self, ends: np.ndarray, xp: ArrayModule) -> Array:
        """Bounds (points, bands) on S(gap ± kω), for any gap and k between neighbouring `ends`."""
        low, high = (xp.asarray(x)[:, None] * self.omega for x in (ends[:-1] - 1, ends[1:] + 1))
        frequencies = xp.stack([low, -high]), xp.stack([high, -low])
        bounds = self.spectrum.bounds(self.inputs, frequencies, xp)[self.spectrum.functions[0]]
        return xp.maximum(bounds[1].max(axis=0).T, 0.0)

    def hidden_between(self, ends: np.ndarray, xp: ArrayModule) -> Array:
        """How far (points, bands) S may rise inside each band, beyond what its ends suggest."""
        frequencies = xp.asarray(np.stack([ends, -ends]))[:, :, None] * self.omega
        at_ends = xp.fmax(*self.spectrum.values(self.inputs, frequencies, xp)[0]).T
        seen = xp.fmax(at_ends[:, :-1], at_ends[:, 1:])
        return xp.fmax(self.most_between(ends, xp) - _SMOOTH_RISE * seen, 0.0)

    def allows(self, truncation: Array, sums: "Sums", xp: ArrayModule) -> Array:
        """Whether errors (points, a, b) are within the tolerance, or below what noise leaves."""
        largest = sums.value.max(axis=(1, 2), keepdims=True)
        allowed = self.tolerance * largest + 4 * self.noise[:, None, None] ** 2 * sums.weight
        return (truncation - allowed).max(axis=(1, 2)) <= 0


class Sums(NamedTuple):
    """Over the sidebands k, each (points, a, b)."""

    value: Array  # Σ S |X|²; NaN where S is wrong
    linear: MaybeArray  # Σ S |X|
    weight: Array  # Σ S

    @classmethod
    def of(cls, weights: Array, powers: Array, xp: ArrayModule) -> "Sums":
        terms = weights * powers, weights * xp.sqrt(powers), weights
        return cls(*(x.sum(axis=2) for x in terms))

    def error(self, noise: Array) -> Array:
        """What an error of this size (points,) in each harmonic can do to the value."""
        noise = noise[:, None, None]
        return noise * (2 * self.linear + noise * self.weight)


class Rates(NamedTuple):
    rate: Array  # (points, a, b)
    rate_error: Array  # (points, a, b)
    dephasing: Array  # (points, a, b)
    converged: Array  # (points,)
