"""The equation of a system without t, whose K is its Liouvillian."""

import math
from functools import cached_property

import numpy as np

from gpuflow.backends.base import EPSILON, Array
from gpuflow.dynamics.density.flow import Flow
from gpuflow.steady.bands import Bands
from gpuflow.steady.elimination import Elimination
from gpuflow.steady.equations import (
    Equation,
    Superoperator,
)
from gpuflow.steady.fused_elimination import LARGEST_BLOCK, FusedElimination
from gpuflow.steady.no_jumps import GeneratorWithoutJumps


class StaticEquation(Equation):
    def __init__(self, flow: Flow, bands: Bands | None, exponent: np.ndarray | None = None) -> None:
        """With `bands`, it is solved by elimination."""
        super().__init__(flow, exponent)
        self._bands, self.is_direct = bands, bands is not None

    @property
    def deflation(self) -> np.ndarray:
        return self.rate

    @property
    def z(self) -> np.ndarray:
        return self.exponent

    def exponents(self, eigenvalues: np.ndarray) -> np.ndarray:
        return eigenvalues

    def at(self, rows: np.ndarray, exponent: np.ndarray) -> Equation:
        return StaticEquation(self.flow.take(rows), self._bands, exponent)

    def bare(self, level: np.ndarray | int, is_hermitian: bool) -> Superoperator:
        (own,) = self.flow.segments
        (table,) = own.action.tables(own.static_values()[None])
        return lambda states: own.action.apply(table, states, is_hermitian)

    @cached_property
    def preconditioner(self) -> Superoperator:
        if self._bands is None:
            return GeneratorWithoutJumps(self.flow, self.exponent.imag)
        is_fused = self.backend.launcher is not None and self._bands.sizes.max() <= LARGEST_BLOCK
        method = FusedElimination if is_fused else Elimination
        return method(self._bands, self.flow, self.rate, self.exponent)

    def rounding(self, states: Array) -> np.ndarray:
        (own,) = self.flow.segments
        sums = own.entries.row_sums(own.values(np.zeros((1, len(self.flow))))[0], self.xp)
        of_terms = self.norms(states * (sums[:, None, :, None] + sums[:, None, None, :]))
        return EPSILON * (of_terms + self.deflation[:, None] / math.sqrt(self.flow.size))
