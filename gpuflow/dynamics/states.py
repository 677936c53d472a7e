"""States of a system, in whatever form they are held, and what can be asked of all of them."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from gpuflow.backends.base import Array, MaybeArray
from gpuflow.dynamics.dissipative.lindblad import density_matrices, trace_weights
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Expectation, Observable
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points
from gpuflow.expr.tones import Tones
from gpuflow.linalg.entanglement import Bipartition


@dataclass
class States(ABC):
    """So many states k at each point of a batch: modes, eigenvectors, or a state at k times."""

    system: System  # with `collapse`, that of the Hamiltonian alone
    points: Points
    columns: MaybeArray  # (points, n, k), in the basis that is solved in
    _: KW_ONLY
    # In an evolution, column j is the state at t = (periods[j] + fraction) T. Otherwise t = 0.
    periods: np.ndarray | None = None
    fraction: float = 0.0
    averages: dict[str, Array] = field(default_factory=dict)  # over a period, by name

    @abstractmethod
    def expectation(self, observable: Observable) -> Array:
        """⟨O(t)⟩ (points, k), as complex numbers."""

    @abstractmethod
    def entropies(self, cut: Bipartition) -> Array:
        """-tr(ρ_A ln ρ_A) (points, k), for the factors A on one side of the cut."""

    @abstractmethod
    def whole(self) -> Array:
        """(points, k, n) or (points, k, n, n), in the user's basis."""

    def times(self, observable: Observable, points: Points) -> Array:
        """The t (points,) or (k, points) at which to take an operator.

        One that repeats with the period is spared the rounding of a large t.
        """
        period = points.value(self.system.period)
        if self.periods is None or not len(observable.drives):
            return self.fraction * period
        repeats = Tones(observable.drives, self.system.period).repeat(points)
        periods = points.backend.xp.asarray(self.periods)
        return self.fraction * period + periods[:, None] * (period * ~repeats)


class Kets(States):
    """Unit vectors."""

    def expectation(self, observable: Observable) -> Array:
        points, everyone = self.points, self.points.backend.xp.arange(len(self.points))
        return Expectation(observable, points)(
            self.columns, self.times(observable, points), everyone
        )

    def entropies(self, cut: Bipartition) -> Array:
        return cut.entropies(self.whole().swapaxes(1, 2), self.points.backend)

    def whole(self) -> Array:
        return self.system.embedded(self.columns, self.points.backend).swapaxes(1, 2)


class DensityMatrices(States):
    """Each column is the n² real numbers that `dissipative/lindblad.py` holds of a ρ."""

    def expectation(self, observable: Observable) -> Array:
        points, xp, drives = self.points, self.points.backend.xp, observable.drives
        f = drives.values(drives.inputs(points), self.times(observable, points), xp)
        total = xp.zeros(self.columns.shape[::2], complex)
        for drive, amplitude, matrix in observable.terms:
            weights = points.value(amplitude)[:, None] * trace_weights(points.matrix(matrix))
            values = (weights[:, None] @ self.columns)[:, 0]
            total += values if drive == STATIC else values * f[drive].reshape(-1, len(points)).T
        return total

    def entropies(self, cut: Bipartition) -> Array:
        matrices = self.whole().reshape(-1, self.system.size, self.system.size)
        return cut.mixed_entropies(matrices, self.points.backend).reshape(len(self.points), -1)

    def whole(self) -> Array:
        matrices = density_matrices(self.columns.swapaxes(1, 2).reshape(-1, self.system.size**2))
        return matrices.reshape(len(self.points), -1, *matrices.shape[1:])


class WholeDensityMatrices(DensityMatrices):
    """The single column is a complex ρ, row by row."""

    def expectation(self, observable: Observable) -> Array:
        time = self.times(observable, self.points).ravel()
        return observable.trace_with(self.whole()[:, 0], time, self.points)[:, None]

    def whole(self) -> Array:
        return self.columns.reshape(len(self.points), 1, self.system.size, self.system.size)
