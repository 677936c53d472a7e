"""The equation of a driven system, whose K is its one-period map."""

import math
from functools import cached_property, partial

import numpy as np

from gpuflow.backends.base import EPSILON, Array
from gpuflow.dynamics.density.flow import LEVEL_GAIN, LEVEL_RATIO, Flow
from gpuflow.dynamics.density.passage import Passage
from gpuflow.dynamics.density.stages import ORDER
from gpuflow.steady.equations import (
    MOST_LEVELS,
    PROBE_RESIDUAL,
    Equation,
    Superoperator,
    random_matrices,
)
from gpuflow.steady.no_jumps import PeriodWithoutJumps

_MOST_PILOTS = 6
_ROUNDINGS = 3  # in a step. Every period is rounded alike, so they do not average out


class PeriodicEquation(Equation):
    def __init__(
        self, flow: Flow, exponent: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> None:
        super().__init__(flow, exponent)
        self.scale = self._scale_for_any_matrix() if scale is None else scale

    def _scale_for_any_matrix(self) -> np.ndarray:
        """Steps that damp by themselves could hide a second steady state, however empty it is."""
        flow, scale = self.flow, np.ones(len(self.flow))
        states = self.at_each_point(random_matrices(1, flow.size))
        allowed = np.maximum(PROBE_RESIDUAL / 4 / flow.size * self.deflation, 1e-12)
        for _ in range(_MOST_PILOTS):
            coarse, fine = (flow.passage(scale=scale, level=level) for level in (0, 1))
            distance = self.norms(coarse.apply(states, True) - fine.apply(states, True))[:, 0]
            excess = np.where(np.isinf(fine.steps), 0, np.nan_to_num(distance / allowed, nan=1e300))
            scale *= np.where(excess > 1, np.clip((2 * excess) ** (1 / ORDER), 1.1, 3), 1)
            if not (excess > LEVEL_GAIN**2).any():
                break
        return scale

    @property
    def deflation(self) -> np.ndarray:
        return np.minimum(self.rate * self.flow.period, 1)

    @property
    def z(self) -> np.ndarray:
        return np.exp(self.exponent * self.flow.period)

    def exponents(self, eigenvalues: np.ndarray) -> np.ndarray:
        return np.log(eigenvalues + 0j) / self.flow.period[:, None]

    def at(self, rows: np.ndarray, exponent: np.ndarray) -> Equation:
        return PeriodicEquation(self.flow.take(rows), exponent, self.scale[rows])

    def period(self, level: np.ndarray | int, frequency: np.ndarray | float = 0.0) -> Passage:
        return self.flow.passage(scale=self.scale, level=level, kept=1.0, frequency=frequency)

    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Superoperator:
        return partial(self.period(level).apply, is_hermitian=is_hermitian)

    def _level_for(self, states: Array, target: np.ndarray, is_hermitian: bool) -> np.ndarray:
        images = [self.bare(level, is_hermitian)(states) for level in (0, 1)]
        allowed = np.maximum(target, self.rounding(states))
        excess = np.nan_to_num(self.norms(images[1] - images[0]) / (allowed + 1e-300)).max(axis=1)
        levels = np.log(np.maximum(excess, 1)) / (ORDER * math.log(LEVEL_RATIO))
        return np.clip(np.round(levels), 1, MOST_LEVELS - 2).astype(int)

    @cached_property
    def preconditioner(self) -> Superoperator:
        return PeriodWithoutJumps(self.flow, self.period(1), self.exponent.imag)

    def rounding(self, states: Array) -> np.ndarray:
        # The phases' errors are spread over many coherences, of which few decay slowly.
        angles = self.flow.radians[:, None] / math.sqrt(self.flow.size)
        of_phases = self.norms(states * (angles[..., :, None] + angles[..., None, :]))
        of_steps = (2 + np.sqrt(self.period(1).steps))[:, None] * self.norms(states)
        return _ROUNDINGS * EPSILON * (of_steps + of_phases)
