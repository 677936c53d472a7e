"""Evenly spaced times, for drives that are sums of sines and repeat with the period.

P(t) is then an entire function, so beyond the harmonics that H can reach, its own fall faster than
geometrically. Those at the edge of the sampled band bound all that the samples confuse them with.
"""

import math
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel, Struct
from gpuflow.backends.stacks import dagger, squared_modulus
from gpuflow.expr.drives import Drives
from gpuflow.floquet.sidebands.bath import Bath, Rates, Sums
from gpuflow.floquet.sidebands.sampling import Sampling

_TILE = 9  # pairs of harmonics that one thread sums
_MOST_TIMES_IN_THE_KERNEL = 256  # its transform takes their square
_BEYOND = np.array([1, 1.25, 1.5, 2, 3, 5, 9])  # the ends of bands, over the sampled one's
_ARGUMENTS = Struct(
    elements="const Number*",  # (points, size, times, size), or as Mirrored packs them
    phases="const double*",  # (points, size)
    omegas="const double*",  # (points,)
    noises="const double*",
    inputs="const double*",  # (points, INPUTS)
    twiddles="const Complex*",  # (times / 2 + 1, tiles x TILE)
    sums="double*",  # (4, tiles, points, size, size): those of Sums, and the power at the edge
    size="int",
    times="int",
    tiles="int",
    edge="int",  # the first harmonic at the edge
)


def kernel_for(spectrum: Drives, is_complex: bool) -> Kernel:
    macros = {
        "ARGUMENTS": _ARGUMENTS,
        "TILE": _TILE,
        "COMPLEX": is_complex,
        **spectrum.cuda_macros(),
    }
    return Kernel(Path(__file__).with_name("golden_rule.cu"), macros)


class Even(Sampling):
    def __init__(self, times: int, edge: int, backend: Backend) -> None:
        """The outermost `edge` harmonics on each side judge the others. `times` is even."""
        super().__init__(backend.xp.arange(times)[None] / times, backend)
        self._times, self._edge, self.reach = times, edge, times // 2 - 1
        self._inner = backend.xp.asarray(np.r_[: times // 2, 1 - times // 2 : 0])

    def _fft(self, periodic: Array) -> Array:
        return self.xp.fft.fft(periodic, axis=2, norm="forward")

    def _diagonal(self, elements: Array) -> Array:
        """E_aa (points, time, a), for a Hermitian O."""
        return elements.diagonal(0, 1, 3).real

    def _transform(self, periodic: Array) -> tuple[Array, Array]:
        """X (points, a, k, b), with k in the FFT's order, and its largest power at the edge."""
        x, middle = self._fft(periodic), self._times // 2
        return x, squared_modulus(x[:, :, middle - self._edge + 1 : middle + self._edge]).max(
            axis=2
        )

    def harmonics(
        self, elements: Array, phases: Array, most: int, noise: Array
    ) -> tuple[Array, Array]:
        x, at_edge = self._transform(self.periodic(elements, phases))
        return x[:, :, self.xp.arange(-most, most + 1)], at_edge.max(axis=(1, 2)) <= noise**2

    def rates(self, elements: Array, phases: Array, bath: Bath) -> tuple[Rates, Array]:
        is_fused = self.backend.launcher and bath.spectrum.has_cuda
        summed = (
            self._by_kernel
            if is_fused and self._times <= _MOST_TIMES_IN_THE_KERNEL
            else self._by_arrays
        )
        sums, at_edge = summed(elements, phases, bath)
        dephasing, is_resolved = self._dephasing(elements, bath)
        # Harmonics k and k - times are confused, and their product is below the edge's power.
        truncation, is_within = self._truncation(2 * sums.weight * at_edge, at_edge, sums, bath)
        is_resolved &= is_within
        error = sums.error(bath.noise) + truncation
        return Rates(sums.value, error, dephasing, is_resolved), is_resolved

    def _truncation(
        self, confusion: Array, at_edge: Array, sums: Sums, bath: Bath
    ) -> tuple[Array, Array]:
        """With what S can make of the harmonics beyond the band; and where that is allowed.

        Their powers go on falling at least as fast as they have on the way to the edge.
        """
        xp, half, highest = self.xp, self._times // 2, at_edge.max(axis=(1, 2))
        fall = xp.fmin(highest * (bath.tolerance / bath.noise) ** 2, 1.0)[:, None]
        counts = xp.asarray(2 * half * np.diff(_BEYOND)) * fall ** xp.asarray(_BEYOND[:-1] - 1)
        weight = (bath.most_between(half * _BEYOND, xp) * counts).sum(axis=1)[:, None, None]
        total = confusion + xp.where(weight < math.inf, weight * at_edge, 0.0)
        is_within = bath.allows(total, sums, xp) & (weight[:, 0, 0] < math.inf)
        # No more times can find a harmonic that is below the noise.
        return total, is_within | (bath.allows(confusion, sums, xp) & (highest <= bath.noise**2))

    def _by_arrays(self, elements: Array, phases: Array, bath: Bath) -> tuple[Sums, Array]:
        xp = self.xp
        x, at_edge = self._transform(self.periodic(elements, phases))
        is_between = 1 - xp.eye(x.shape[1])
        powers = squared_modulus(x)[:, :, self._inner] * is_between[:, None]
        gaps = (phases[:, :, None] - phases[:, None]) * (bath.omega / math.tau)[:, None, None]
        return Sums.of(
            bath.weights(gaps, self._inner, powers, xp), powers, xp
        ), at_edge * is_between

    def _by_kernel(self, elements: Array, phases: Array, bath: Bath) -> tuple[Sums, Array]:
        xp, launcher, (count, size) = self.xp, self.backend.launcher, phases.shape
        assert launcher is not None
        half = self._times // 2
        tiles = math.ceil((half + 1) / _TILE)
        angles = np.outer(np.arange(half + 1), np.arange(tiles * _TILE)) % self._times
        sums = xp.empty((4, tiles, count, size, size))
        arrays = {
            "elements": xp.ascontiguousarray(elements),
            "phases": xp.ascontiguousarray(phases),
            "omegas": xp.ascontiguousarray(bath.omega),
            "noises": xp.ascontiguousarray(bath.noise),
            "inputs": bath.spectrum.cuda_inputs(bath.inputs, xp),
            "twiddles": xp.asarray(np.exp(1j * math.tau / self._times * angles) / self._times),
        }
        sizes = {"size": size, "times": self._times, "tiles": tiles, "edge": half - self._edge + 1}
        launcher.run(
            kernel_for(bath.spectrum, elements.dtype.kind == "c"),
            sums[0].size,
            sums=sums,
            **arrays,
            **sizes,
        )
        return Sums(*sums[:3].sum(axis=1)), sums[3].max(axis=0)

    def _dephasing(self, elements: Array, bath: Bath) -> tuple[Array, Array]:
        """All pairs share their frequencies, so the squared differences come from one product."""
        xp, diagonal = self.xp, self._diagonal(elements)
        x, at_edge = self._transform((diagonal - diagonal.mean(axis=2, keepdims=True))[:, None])
        x = x[:, :, self._inner]
        powers = squared_modulus(x).max(axis=3, keepdims=True)
        weights = bath.weights(xp.zeros((len(x), 1, 1)), self._inner, powers, xp)
        gram = (dagger(x[:, 0]) @ (weights * x)[:, 0]).real
        own = gram.diagonal(0, 1, 2)
        value = xp.maximum((own[:, :, None] + own[:, None]) / 2 - gram, 0.0)
        sums = Sums(value, None, weights.sum(axis=2))
        return value, self._truncation(4 * sums.weight * at_edge, 2 * at_edge, sums, bath)[1]


class Mirrored(Even):
    """Half of the times, for a real O, real modes and H(T - t) = H(t)ᵀ. Then P(T - t) = conj(P(t)).

    Each time's real and imaginary parts are packed as two, so that all products are real.
    """

    def __init__(self, times: int, edge: int, backend: Backend) -> None:
        super().__init__(times, edge, backend)
        self.fractions = self.fractions[:, : times // 2 + 1]

    def packed(self, elements: Array) -> Array:
        count, size, _, _ = elements.shape
        return self.xp.stack([elements.real, elements.imag], axis=3).reshape(count, size, -1, size)

    def periodic(self, elements: Array, phases: Array) -> Array:
        return super().periodic(elements[:, :, ::2] + 1j * elements[:, :, 1::2], phases)

    def _fft(self, periodic: Array) -> Array:
        return self.xp.fft.hfft(periodic, self._times, axis=2, norm="forward")

    def _diagonal(self, elements: Array) -> Array:
        return super()._diagonal(elements[:, :, ::2])
