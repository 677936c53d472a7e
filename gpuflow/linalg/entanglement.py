"""The entanglement between tensor factors."""

import math
from bisect import bisect
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import dagger
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_count, as_list
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.subsystems import Subsystem, Subsystems, of_kind


class Bipartition(NamedTuple):
    """Some tensor factors of a space, against the others."""

    dims: tuple[int, ...]
    factors: tuple[int, ...]
    fermions: tuple[Subsystem, ...]

    @classmethod
    def of(cls, value: Value, dims: tuple[int, ...], subsystems: Subsystems) -> "Bipartition":
        """With the factors that an expression lists. As in Python, -1 is the last."""
        if (count := len(dims)) == 1:
            raise WorkflowError("the system has a single factor; give its factors' sizes as dims")
        listed = (value,) if isinstance(value, Scalar) else as_list(value, "the factors")
        factors = [as_count(x, "a factor", -count, count - 1) % count for x in listed]
        if len(set(factors)) < len(factors):
            raise WorkflowError(f"a factor is listed twice in {factors}")
        return cls(dims, tuple(factors), tuple(of_kind("fermions", subsystems)))

    @property
    def needs_signs(self) -> bool:
        """Whether fermions pass each other, as they do unless the cut is at a single place."""
        sides = [i in self.factors for i in range(len(self.dims))]
        return bool(self.fermions) and sum(a != b for a, b in pairwise(sides)) > 1

    def entropies(self, states: Array, backend: Backend) -> Array:
        """-tr(ρ ln ρ) (count, k) of unit columns (count, n, k), with ρ their reduced state."""
        (count, size, columns), dims = states.shape, self.dims
        inside = math.prod(dims[i] for i in self.factors)
        # The other factors have the same entropy, and the smaller side is the cheaper.
        is_kept = [(i in self.factors) == (inside**2 <= size) for i in range(len(dims))]
        # Neighbours on one side are merged, since an array can have only so many dimensions.
        runs: list[tuple[bool, int]] = []
        for side, length in zip(is_kept, dims, strict=True):
            runs.append((side, length * (runs.pop()[1] if runs and runs[-1][0] == side else 1)))
        order = sorted(range(len(runs)), key=lambda run: not runs[run][0])
        tensor = self._signed(states, backend).reshape(count, *(n for _, n in runs), columns)
        matrices = tensor.transpose(0, len(runs) + 1, *(1 + run for run in order))
        matrices = matrices.reshape(count * columns, min(inside, size // inside), -1)
        return _von_neumann(matrices @ dagger(matrices), backend).reshape(count, columns)

    def mixed_entropies(self, states: Array, backend: Backend) -> Array:
        """The same (count,) for density matrices (count, n, n)."""
        dims, factors = self.dims, self.factors
        order = [*factors, *(i for i in range(len(dims)) if i not in factors)]
        inside = math.prod(dims[i] for i in factors)
        places = backend.xp.asarray(
            np.arange(states.shape[1]).reshape(dims).transpose(order).reshape(inside, -1)
        )
        states = self._signed(dagger(self._signed(states, backend)), backend)
        return _von_neumann(states[:, places[:, None], places].sum(axis=3), backend)

    def _signed(self, columns: Array, backend: Backend) -> Array:
        """With the signs that bring the factors' own fermions in front of all the others."""
        ends = list(accumulate(self.dims, mul))
        for lattice in self.fermions:
            signs, of_others = np.ones((2, 1), np.int8)
            while len(signs) < lattice.size:
                is_own = bisect(ends, lattice.before * len(signs)) in self.factors
                occupied = (signs * of_others, of_others) if is_own else (signs, -of_others)
                signs, of_others = np.stack([(signs, of_others), occupied], axis=2).reshape(2, -1)
            blocks = columns.reshape(len(columns), lattice.before, lattice.size, -1)
            columns = (blocks * backend.xp.asarray(signs)[:, None]).reshape(columns.shape)
        return columns


def _von_neumann(states: Array, backend: Backend) -> Array:
    weights = (xp := backend.xp).maximum(backend.eigh(states)[0], 1e-300)
    return xp.maximum(-(weights * xp.log(weights)).sum(axis=1), 0.0)
