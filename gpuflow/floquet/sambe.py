"""U(T) from the Floquet matrix in frequency space, whose cutoff rises until the tolerance holds.

That matrix F has the blocks H_(m - m') + mω. Each level appears in it once for every m, and copies
of different levels mix wherever they are degenerate. So no copies are picked. Instead, Shirley's
U(T) = Σ_m ⟨m|exp(-iFT)|0⟩ is formed, which has each level exactly once.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.stacks import dagger, frobenius, hermitian_part
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.splitting.unitary_map import UnitaryMap, segment_tolerance
from gpuflow.dynamics.survey import Fault, Survey, Surveyor
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE

LARGEST_MATRIX = 4096
FIRST_CUTOFF = 3
_CHEAP_CUTOFF = 20
_GROWTH = 1.5
_MOST_SAMPLES = 2**16
_SAMPLES_PER_SLICE = 32
_COPIES = 6


class SambeMap(UnitaryMap):
    """For one periodic segment. Paths, and any other tolerance, still come from splitting."""

    def __init__(
        self, system: System, tolerance: float, backend: Backend, readouts: Sequence[Readout] = ()
    ) -> None:
        super().__init__(system, tolerance, backend, readouts)
        self.methods.add("Sambe matrix")
        self._segment = segment = system.segments[0]
        self._tolerance = tolerance = segment_tolerance(system, tolerance)
        self._surveyor = Surveyor(segment, tolerance)
        self._matrices = segment.matrices
        self._size = segment.hamiltonian.size
        self._cutoffs = [FIRST_CUTOFF]
        most_blocks = LARGEST_MATRIX // self._size
        while 2 * (more := math.ceil(self._cutoffs[-1] * _GROWTH)) + 1 <= most_blocks:
            self._cutoffs.append(more)

    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        if tolerance is not None:
            return super().at(points, tolerance)
        found, xp = self._from_harmonics(points), self.backend.xp
        if self.readouts:
            stepped = self._product(points, 1.0).unmirrored()  # since these modes are not real
            found.paths, found.error = stepped.paths, xp.maximum(found.error, stepped.error)
            found.fault = xp.maximum(found.fault, stepped.fault)
        return self._guarded(found)

    def _from_harmonics(self, points: Points) -> Propagation:
        """U(T) = Σ_m ⟨m|exp(-iFT)|0⟩, as (points, n, n)."""
        xp, size = self.backend.xp, self._size
        survey, period = self._surveyor.survey(points), points.value(self._segment.duration)
        static, driven = self._terms(points)
        offset = static.diagonal(0, 1, 2).real.mean(axis=1)
        static = static - offset[:, None, None] * xp.eye(size)
        strengths = frobenius(driven, xp) * period
        harmonics, unseen = self._harmonics(survey, period, strengths, points)
        floor = survey.neglected + unseen + 2 * EPSILON * abs(offset) * period

        def dropped(cutoff: int) -> Array:
            """A bound on the effect of the harmonics above it."""
            power = 2 * (abs(harmonics[:, :, cutoff + 1 :]) ** 2).sum(axis=2)
            return (strengths * xp.sqrt(power)).sum(axis=0)

        # A point that no cutoff can satisfy gets a cheap answer, and its large error.
        hopeless = dropped(self._cutoffs[-1] - self._cutoffs[-2]) + floor > self._tolerance
        room = self._tolerance - floor
        matrix = xp.full((len(points), size, size), math.nan, complex)
        error = xp.full(len(points), math.inf)
        todo = xp.flatnonzero(survey.fault == Fault.NONE.value)
        for number, cutoff in enumerate(self._cutoffs):
            if not len(todo):
                break
            new = self._evolve(
                static[todo], driven[:, todo], harmonics[:, todo], period[todo], cutoff
            )
            change = frobenius(new - matrix[todo], xp) if number else xp.full(len(todo), math.inf)
            radians = math.tau * cutoff + frobenius(static[todo], xp) * period[todo]
            noise = 8 * EPSILON * size**0.5 * radians
            # Two cutoffs agree in vain if a harmonic can jump over the blocks between them.
            beyond = dropped(cutoff - self._cutoffs[number - 1] if number else 0)[todo]
            matrix[todo], error[todo] = new, change + beyond + floor[todo] + noise
            unsettled = change + beyond > xp.maximum(room[todo] - noise, noise)
            todo = todo[unsettled & ~(hopeless[todo] & (cutoff >= _CHEAP_CUTOFF))]
        matrix *= xp.exp(-1j * offset * period)[:, None, None]
        return Propagation(self.system, points, error, survey.fault, matrix)

    def _terms(self, points: Points) -> tuple[Array, Array]:
        """The static matrix (points, n, n), and each drive's (drives, points, n, n)."""
        drives = (ONE, *self._segment.drives.functions)
        stack = self.backend.xp.zeros((len(drives), len(points), self._size, self._size), complex)
        for j, drive in enumerate(drives):
            if drive in self._matrices:
                stack[j] = points.matrix(self._matrices[drive])
        stack = hermitian_part(stack)
        return stack[0], stack[1:]

    def _harmonics(
        self, survey: Survey, period: Array, strengths: Array, points: Points
    ) -> tuple[Array, Array]:
        """(drives, points, harmonics), and a bound on what lies between the samples."""
        xp, drives, slices = self.backend.xp, self._segment.drives, survey.slices
        wanted = _SAMPLES_PER_SLICE * period[slices.point] / slices.width
        if drives.bandwidth is not None:
            wanted = (points.value(drives.bandwidth) * period)[slices.point]
        most_wanted = float(wanted.max()) if len(wanted) else 0
        samples = 2 ** math.ceil(math.log2(min(max(most_wanted, 256), _MOST_SAMPLES)))
        needed_bytes = 64 * samples * len(drives) * len(points)
        if len(points) > 1 and needed_bytes > self.backend.batch_bytes():
            raise MemoryError("these points have too many harmonics to share a batch")
        times = (xp.arange(samples)[:, None] + 0.5) / samples * period
        harmonics = xp.zeros((len(drives), len(points), samples // 2 + 1), complex)
        centring = xp.exp(-1j * math.pi * xp.arange(samples // 2 + 1) / samples) / samples
        for j, values in enumerate(drives.values(survey.inputs, times, xp)):
            harmonics[j] = xp.fft.rfft(values.T) * centring
        missed = (survey.peaks * strengths[:, slices.point]).sum(axis=0) * (wanted > _MOST_SAMPLES)
        unseen = missed * slices.width / period[slices.point]
        return harmonics, 4 * slices.total(unseen, len(points), xp)

    def _evolve(
        self, static: Array, driven: Array, harmonics: Array, period: Array, cutoff: int
    ) -> Array:
        xp, n, blocks = self.backend.xp, self._size, 2 * cutoff + 1
        m = np.arange(-cutoff, cutoff + 1)
        apart, known = xp.asarray(m[:, None] - m), harmonics.shape[2]
        result = xp.empty_like(static)
        length = max(1, self.backend.batch_bytes() // (_COPIES * 16 * (n * blocks) ** 2))
        for first in range(0, len(period), length):
            some = slice(first, first + length)
            big = static[some, None, :, None, :] * xp.eye(blocks)[:, None, :, None]
            for matrix, series in zip(driven[:, some], harmonics[:, some], strict=True):
                weights = series[:, xp.minimum(abs(apart), known - 1)] * (abs(apart) < known)
                weights = xp.where(apart < 0, weights.conj(), weights)
                big += weights[:, :, None, :, None] * matrix[:, None, :, None, :]
            big = big.reshape(-1, n * blocks, n * blocks) * period[some, None, None]
            photons = xp.diag(xp.asarray(math.tau * np.repeat(m, n)))
            phases, vectors = self.backend.eigh(big + photons)
            vectors = vectors.reshape(-1, blocks, n, n * blocks)
            evolved = vectors.sum(axis=1) * xp.exp(-1j * phases)[:, None]
            result[some] = evolved @ dagger(vectors[:, cutoff])
        return result
