"""Which slices of x' = A(t) x can take implicit steps, and how many radians their steps follow.

An implicit method damps every mode that its steps do not follow, the same at any two resolutions.
So it may take a slice only if those modes are damped throughout. The eigenvalues of A tell, at
times so close that neither a drive nor a rate of damping changes much between them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.exponential import norms
from gpuflow.backends.stacks import any_of
from gpuflow.dynamics.slices import Slices
from gpuflow.linalg.dense.eig import eigen

FEWEST_STEPS = 4
MOST_FIRST_STEPS = 2**18  # for one point in one segment
# Fractions of a slice. The first are in step with no harmonic; the others cover a short slice.
_SCATTERED: Sequence[float] = (np.sqrt([2, 3, 5, 15]) % 1).tolist()
_EVEN = (1e-9, 0.25, 0.5, 0.75, 1 - 1e-9)
_DRIVE_RADIANS_PER_PIECE = 2
_PIECES_WITHOUT_BANDWIDTH = 8  # an argument turns by at most 16 radians in such a slice
_MOST_HALVINGS = 40
_DAMPED = 40  # a mode that falls behind by this many e-folds in a slice leaves no trace
_RADAU_COST = 25  # in Magnus steps, which also need finer steps for the same error


class Stiffness(NamedTuple):
    """One entry for each slice."""

    radians: Array  # of the modes that the steps must follow
    for_drives: Array  # the steps that the drives' frequencies need
    is_stiff: Array
    shift: Array  # of a stiff slice: the mean growth of its leading mode


class StiffnessSurvey:
    """`generator(point, time)` gives A. `bandwidth` is for each point, if the drives have one."""

    def __init__(
        self,
        generator: Callable[[Array, Array], Array],
        is_driven: bool,
        bandwidth: Array | None,
        block: int,
        backend: Backend,
    ) -> None:
        self._generator, self._is_driven, self._bandwidth = generator, is_driven, bandwidth
        self._block, self._backend = block, backend

    def rates(self, slices: Slices, count: int) -> tuple[Slices, Stiffness]:
        """The slices of `count` points, cut further where they may be stiff, and their rates."""
        xp = self._backend.xp
        rates = self._explicit_rates(slices)
        may_be_stiff = _is_worth_radau(rates, 0.0) & (rates.for_drives <= MOST_FIRST_STEPS)
        if not len(may_be_stiff) or not any_of(may_be_stiff):
            return slices, rates
        pieces = xp.ceil(rates.for_drives / (2 * _DRIVE_RADIANS_PER_PIECE))
        pieces = xp.maximum(pieces, _PIECES_WITHOUT_BANDWIDTH if self._bandwidth is None else 1)
        settled, is_open = [], may_be_stiff
        for halvings in range(_MOST_HALVINGS + 1):
            settled.append([column[~is_open] for column in (*slices, *rates)])
            if not any_of(is_open):
                break
            counts = pieces[is_open].astype(np.int64)
            slices, _ = slices.take(is_open).subdivided(counts, self._backend)
            rates, is_open = self._implicit_rates(slices)
            is_crowded = slices.counts(count, xp) > MOST_FIRST_STEPS / FEWEST_STEPS
            is_open &= ~is_crowded[slices.point] & (halvings < _MOST_HALVINGS - 1)
            pieces = xp.full(len(is_open), 2)
        columns = [xp.concatenate(column) for column in zip(*settled, strict=True)]
        order = xp.lexsort(xp.stack([columns[1], columns[0].astype(float)]))
        columns = [column[order] for column in columns]
        return Slices(*columns[:3]), Stiffness(*columns[3:])

    def _over(self, slices: Slices, fraction: float) -> Array:
        """A at that fraction of the slices, times their widths."""
        point, start, width = slices
        return self._generator(point, start + fraction * width) * width[:, None, None]

    def _explicit_rates(self, slices: Slices) -> Stiffness:
        xp, count = self._backend.xp, len(slices.point)
        radians, for_drives = xp.zeros((2, count))
        for first in range(0, count, self._block):
            rows = slice(first, first + self._block)
            for fraction in _SCATTERED if self._is_driven else _SCATTERED[:1]:
                a = self._over(slices.take(rows), fraction)
                a -= a.trace(0, 1, 2)[:, None, None] * (xp.eye(a.shape[1]) / a.shape[1])
                a = a @ a
                radians[rows] = xp.maximum(radians[rows], norms(a @ a) ** 0.25)
        if self._bandwidth is not None:
            for_drives = 2 * self._bandwidth[slices.point] * slices.width
        return Stiffness(radians, for_drives, xp.zeros(count, bool), xp.zeros(count))

    def _implicit_rates(self, slices: Slices) -> tuple[Stiffness, Array]:
        """The rates, and the slices that are too long to tell whether they are stiff."""
        xp, rates = self._backend.xp, self._explicit_rates(slices)
        is_unsure = xp.zeros(len(slices.point), bool)
        candidates = xp.flatnonzero(_is_worth_radau(rates, 0.0))
        for first in range(0, len(candidates), self._block):
            rows = candidates[first : first + self._block]
            lasting, shift, is_steady = self._lasting_modes(slices.take(rows))
            seems_stiff = _is_worth_radau(Stiffness(*(column[rows] for column in rates)), lasting)
            is_unsure[rows], rates.is_stiff[rows] = ~is_steady, seems_stiff & is_steady
            rates.radians[rows] = xp.where(rates.is_stiff[rows], lasting, rates.radians[rows])
            rates.shift[rows] = shift
        return rates, is_unsure

    def _lasting_modes(self, slices: Slices) -> tuple[Array, Array, Array]:
        """The radians of the modes that last, the mean growth of the first, and if all is steady.

        It is steady if no damped mode's lag behind the first changes by a factor of two.
        """
        xp = self._backend.xp
        stacks = (self._over(slices, x) for x in (_EVEN if self._is_driven else _EVEN[:1]))
        spectra = [eigen.solve(a, self._backend, "general", False, False).values for a in stacks]
        values = xp.stack(spectra)
        leading = values.real.max(axis=2, keepdims=True)
        shift, lags = leading.mean(axis=0), leading - values.real
        lasting = xp.where(lags > _DAMPED, 0, abs(values - shift)).max(axis=(0, 2))
        lags = xp.sort(lags, axis=2)
        excess = lags.max(axis=0) - 2 * xp.maximum(lags.min(axis=0), _DAMPED)
        return lasting, shift[:, 0], ~(excess.max(axis=1) > 0)


def _is_worth_radau(rates: Stiffness, lasting_radians: Array | float) -> Array:
    return rates.radians > _RADAU_COST * (lasting_radians + rates.for_drives + FEWEST_STEPS)
