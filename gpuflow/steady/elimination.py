"""Solving (z - L - γ tr/n) X = R by eliminating the blocks of `bands.py` from the outside in."""

from functools import partial

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger, solved_or_nan
from gpuflow.dynamics.density.flow import Flow
from gpuflow.steady.bands import Bands

# Of γ: the least damping of an entry outside the centre. There is no pivoting between blocks, and
# the coherence between two dark levels has none of its own. GMRES removes what this changes.
LEAST_DAMPING = 1e-6


class _Side:
    """The blocks above the centre. Those below it are the same for X† and conj(z)."""

    def __init__(self, bands: Bands, flow: Flow, rate: np.ndarray, exponent: np.ndarray) -> None:
        xp = self._xp = flow.backend.xp
        z, least = xp.asarray(exponent)[:, None, None], xp.asarray(LEAST_DAMPING * rate)[:, None]
        self.block = partial(bands.block, bands.values(flow), xp=xp)
        self._members = list(map(xp.asarray, np.split(bands.places, bands.firsts[1:-1])))
        self._factors: list[tuple[Array, Array, Array]] = []  # from the outermost block
        self.folded = xp.zeros((1, *[bands.sizes[-1]] * 2))  # what the outer blocks add to the next
        for k in range(len(bands.sizes) - 1, 0, -1):
            one = xp.eye(bands.sizes[k])
            own = self.block(k, k)
            lacking = xp.maximum(least + own.diagonal(0, 1, 2).real, 0)
            matrix = (z + lacking[:, None]) * one - own - self.folded
            inverse = solved_or_nan(matrix, xp.broadcast_to(one + 0j, matrix.shape), xp)
            outward, inward = inverse @ self.block(k, k - 1), self.block(k - 1, k)
            self._factors.append((inverse, outward, inward))
            self.folded = inward @ outward

    def inwards(self, flat: Array) -> tuple[Array, list[Array]]:
        """For R (points, n², columns): what it adds at the centre, and X if the centre were 0."""
        carried, parts = self._xp.zeros((1, len(self._members[-1]), 1)), []
        for (inverse, _, inward), own in zip(self._factors, self._members[:0:-1], strict=True):
            parts.append(inverse @ (flat[:, own] + carried))
            carried = inward @ parts[-1]
        return carried, parts

    def outwards(self, centre: Array, parts: list[Array], flat: Array) -> None:
        """Fill in its blocks of X (points, n², columns)."""
        for (_, outward, _), part, own in zip(
            self._factors[::-1], parts[::-1], self._members[1:], strict=True
        ):
            centre = flat[:, own] = part + outward @ centre


class Elimination:
    def __init__(self, bands: Bands, flow: Flow, rate: np.ndarray, exponent: np.ndarray) -> None:
        """`rate` is γ (points,), and `exponent` is z (points,)."""
        xp, size = flow.backend.xp, flow.size
        self._xp, self._upper = xp, _Side(bands, flow, rate, exponent)
        self._lower = (
            _Side(bands, flow, rate, exponent.conj()) if exponent.imag.any() else self._upper
        )
        centre = bands.places[: bands.sizes[0]]
        self._centre, self._mirror = xp.asarray(centre), xp.asarray(bands.mirrored_centre)
        one, is_population = xp.eye(bands.sizes[0]), xp.asarray(centre % (size + 1) == 0)
        matrix = xp.asarray(exponent)[:, None, None] * one - self._upper.block(0, 0)
        matrix -= xp.asarray(rate / size)[:, None, None] * (is_population[:, None] & is_population)
        matrix -= self._upper.folded + self._mirrored(self._lower.folded)[:, :, self._mirror]
        self._inverse = solved_or_nan(matrix, xp.broadcast_to(one + 0j, matrix.shape), xp)

    def _mirrored(self, central: Array) -> Array:
        return central[:, self._mirror].conj()

    def __call__(self, states: Array) -> Array:
        """X for R, each (points, columns, n, n)."""
        given, adjoint = (
            x.reshape(*states.shape[:2], -1).swapaxes(1, 2) for x in (states, dagger(states))
        )
        (above, upper), (below, lower) = self._upper.inwards(given), self._lower.inwards(adjoint)
        centre = self._inverse @ (given[:, self._centre] + above + self._mirrored(below))
        found, of_adjoint = self._xp.zeros((2, *given.shape), complex)
        found[:, self._centre] = centre
        self._upper.outwards(centre, upper, found)
        self._lower.outwards(self._mirrored(centre), lower, of_adjoint)
        found, of_adjoint = (x.swapaxes(1, 2).reshape(states.shape) for x in (found, of_adjoint))
        return found + dagger(of_adjoint)
