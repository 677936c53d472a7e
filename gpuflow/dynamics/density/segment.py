"""One segment's operators at a batch of points, and how many steps they need.

The steps are taken in the frame that turns with the drift's static diagonal energies E. There each
entry of an operator gains the phase exp(i (E_row - E_column) t), so steps follow only the gaps that
some operator bridges, and not the width of the spectrum.
"""

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import squared_modulus, sum_of
from gpuflow.dynamics.density.actions import Action
from gpuflow.dynamics.means import drive_peaks
from gpuflow.dynamics.slices import cut
from gpuflow.dynamics.system import Segment
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points

# The most in one of the first steps. The method is stable up to six radians of the norm.
_RADIANS_OF_THE_NORM, RADIANS_OF_A_PHASE = 4.5, 2.0
_STEPS_WITHOUT_BANDWIDTH = 4  # in a slice


class SegmentFlow:
    """One segment at a batch of points. What decides the steps is on the host."""

    def __init__(
        self, segment: Segment, action: Action, followed: Drives, points: Points, host: Points
    ) -> None:
        self.segment, self.action, self.entries = segment, action, action.entries
        backend, entries = action.backend, action.entries
        xp, self._inputs = backend.xp, entries.drives.inputs(host)
        self._row, self._column = xp.asarray(entries.row), xp.asarray(entries.column)
        self._diagonal = xp.asarray(entries.diagonal)
        self._coefficients = entries.coefficients(points)
        static = self._coefficients[STATIC]
        self.energies = -static[:, self._diagonal].imag
        static[:, self._diagonal] = static[:, self._diagonal].real
        self.start, self.duration = host.value(segment.start), host.value(segment.duration)

        inputs, first = followed.inputs(host), self.start * (not segment.is_kick)
        self.slices, self.is_unresolved = cut(followed, inputs, first, self.duration, CPU)
        self.steps_per_time = self._first_steps_per_time(followed, host)

    def _first_steps_per_time(self, followed: Drives, host: Points) -> np.ndarray:
        """In each slice: so many are stable, and follow every phase."""
        backend, point, static = self.action.backend, self.slices.point, self._coefficients[STATIC]
        norm = self._at_peaks(backend.to_host(self.action.drift_norms(self._coefficients)))
        turning = self._fastest_phase()[point]
        # The jumps can add as much again as the losses in the drift.
        norm = 2 * (norm + backend.to_host((-static[:, self._diagonal].real).max(axis=1))[point])
        if followed.bandwidth is None:
            turning += _STEPS_WITHOUT_BANDWIDTH * RADIANS_OF_A_PHASE / self.slices.width
        else:
            turning += host.value(followed.bandwidth)[point]
        return np.maximum(norm / _RADIANS_OF_THE_NORM, turning / RADIANS_OF_A_PHASE)

    def _fastest_phase(self) -> np.ndarray:
        """A jump's phases come as C ⊗ conj(C), so only their spread counts."""
        gaps = self.energies[:, self._row] - self.energies[:, self._column]
        fastest = abs(gaps[:, self.entries.of_operator(0)]).max(axis=1)
        for own in (gaps[:, self.entries.of_operator(k + 1)] for k in range(self.entries.jumps)):
            if own.size:
                fastest = self.action.xp.maximum(fastest, own.max(axis=1) - own.min(axis=1))
        return self.action.backend.to_host(fastest)

    def values(self, times: np.ndarray) -> Array:
        """The entries (times, points, entries) at times (times, points), without the energies."""
        xp = self.action.xp
        total = xp.empty((len(times), *self._coefficients.shape[1:]), complex)
        total[...] = self._coefficients[STATIC]
        for f, own in zip(
            self.entries.drives.values(self._inputs, times, np), self._coefficients, strict=False
        ):
            total += xp.asarray(f)[:, :, None] * own
        return total

    def total_loss(self) -> np.ndarray:
        """About ∫ tr(Σ C†C) / n dt (points,), or more."""
        jumps = self._coefficients[..., self.entries.of_operator(0).stop :]
        sizes = self.action.backend.to_host(squared_modulus(jumps).sum(axis=-1)) / self.entries.size
        rates = self._at_peaks(np.sqrt(sizes)) ** 2
        return self.slices.total(rates * self.slices.width, len(self.start), np)

    def _at_peaks(self, sizes: np.ndarray) -> np.ndarray:
        """A sum's size in each slice, from those (drives + 1, points) of the coefficients."""
        peaks = [*drive_peaks(self.entries.drives, self._inputs, self.slices, np), np.ones(1)]
        return sum_of(peak * x[self.slices.point] for peak, x in zip(peaks, sizes, strict=True))

    def static_values(self) -> Array:
        """The entries (points, entries) as they are, for a segment without t."""
        values = self._coefficients[STATIC].copy()
        values[:, self._diagonal] -= 1j * self.energies
        return values

    def phases(self, elapsed: np.ndarray) -> Array:
        """exp(-iEt) (..., points, n) after times (..., points)."""
        xp = self.action.xp
        return xp.exp(-1j * (xp.asarray(elapsed)[..., None] * self.energies))

    def turned_values(self, times: np.ndarray, origin: np.ndarray, lengths: np.ndarray) -> Array:
        """`values` in the frame that starts at `origin`, in units of steps of these lengths."""
        xp, values, phases = self.action.xp, self.values(times), self.phases(times - origin)
        values *= phases[..., self._column]
        values *= phases.conj()[..., self._row]
        drift = self.entries.of_operator(0).stop
        values[..., :drift] *= xp.asarray(lengths[..., None])
        values[..., drift:] *= xp.asarray(np.sqrt(lengths)[..., None])
        return values
