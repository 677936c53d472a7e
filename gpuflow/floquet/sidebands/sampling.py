"""What a way of sampling the period must provide."""

from abc import ABC, abstractmethod

from gpuflow.backends.base import Array, Backend
from gpuflow.floquet.sidebands.bath import Bath, Rates


class Sampling(ABC):
    """Times for some points, and what follows from E_ab(t) = ⟨φ_a|U(t)† O(t) U(t)|φ_b⟩ at them.

    `elements` are those samples (points, a, time, b), and `phases` the modes' εT (points, n).
    """

    reach: int  # the harmonics up to it hold nearly all the power

    def __init__(self, fractions: Array, backend: Backend) -> None:
        self.fractions = fractions  # (points or 1, times): t/T
        self.backend, self.xp = backend, backend.xp

    def take(self, rows: Array) -> "Sampling":
        """For some of its points. By default they all share their times."""
        return self

    def packed(self, elements: Array) -> Array:
        """Samples in the form that the other methods take. It is linear, and keeps their norm."""
        return elements

    def periodic(self, elements: Array, phases: Array) -> Array:
        """P_ab(t) = exp(-i(ε_a - ε_b)t) E_ab(t)."""
        turns = self.xp.exp(1j * self.fractions[:, :, None] * phases[:, None, :])
        return elements * turns[:, None] * turns.conj().swapaxes(1, 2)[..., None]

    @abstractmethod
    def harmonics(
        self, elements: Array, phases: Array, most: int, noise: Array
    ) -> tuple[Array, Array]:
        """X (points, a, k, b) for |k| up to `most`, and where it is within `noise` (points,)."""

    @abstractmethod
    def rates(self, elements: Array, phases: Array, bath: Bath) -> tuple[Rates, Array]:
        """For a Hermitian O. Also where the samples resolve them; if not, more times will."""
