"""Sums of local terms as hops, in which form they are applied with no matrix.

A one-site matrix is a sum of cyclic diagonals. A hop takes one of those for each factor of a term.
So it has a single entry in each row, whose column is the row with some of its digits shifted.
"""

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import WARP, Kernel, Struct

# On a CPU, one sparse product beats several array operations for each hop. Its table must be small.
_MOST_TABULATED = 2**16
_ARGUMENTS = Struct(
    states="const Complex*",  # (points, columns, size)
    results="Complex*",  # the same, or with MEASURES (points, columns, padded / WARP)
    diagonal="const Complex*",  # (points or 1, size), or null
    coefficients="const Complex*",  # (points or 1, hops)
    first_factors="const int*",  # (hops + 1,)
    strides="const int*",  # (factors,)
    shifts="const int*",
    weights="const Complex*",  # (factors, LEVELS)
    size="int",
    padded="int",
    columns="int",
    hops="int",
    diagonal_stride="int",  # between points
    coefficient_stride="int",
)


def kernel_for(levels: int, measures: bool) -> Kernel:
    macros = {"ARGUMENTS": _ARGUMENTS, "LEVELS": levels, "MEASURES": measures}
    return Kernel(Path(__file__).with_name("hops.cu"), macros)


class Factor(NamedTuple):
    stride: int  # of its site's digit in a state's number
    shift: int
    weights: tuple[complex, ...]  # by the row's digit


class LocalTerms(Protocol):
    """Σ c ⊗ A_i, over products of matrices A_i on a few of so many sites."""

    levels: int
    sites: int
    terms: dict[Any, complex]  # each product's c

    def factors(self, product: Any, /) -> dict[int, np.ndarray]:
        """By their sites."""


class Hops:
    """Σ_j a_j M_j for some sums M_j on the same sites, with amplitudes a (points or 1, sums)."""

    def __init__(self, sums: Sequence[LocalTerms], backend: Backend) -> None:
        self.backend, self.levels = (
            backend,
            max((x.levels for x in sums if any(x.terms)), default=1),
        )
        found: dict[tuple[Factor, ...], np.ndarray] = {}
        for number, matrix in enumerate(sums):
            for term, coefficient in matrix.terms.items():
                strides = (
                    (self.levels ** (matrix.sites - 1 - i), x)
                    for i, x in matrix.factors(term).items()
                )
                choices = [_cyclic_diagonals(x, stride) for stride, x in strides]
                count = len(found) + math.prod(map(len, choices))
                limits.require_within(
                    count, limits.LOCAL_TERMS, f"an operator has {count:,} entries in a row,"
                )
                for hop in product(*choices):
                    found.setdefault(hop, np.zeros(len(sums), complex))[number] += coefficient
        self.hops = list(found)
        self._sparse: dict[int, tuple[sparse.csr_array, np.ndarray]] = {}
        self.coefficients = np.array(list(found.values())).reshape(len(found), len(sums)).T

    def sources(self, hop: Sequence[Factor], states: Array) -> tuple[Array, Array]:
        """For rows with these numbers, the columns and the values of a hop's entries."""
        xp, columns = self.backend.xp, states.copy()
        values = xp.ones(len(states), complex)
        for stride, shift, weights in hop:
            digits = states // stride % self.levels
            values *= xp.asarray(np.array(weights))[digits]
            if shift:
                columns += ((digits + shift) % self.levels - digits) * stride
        return columns, values

    def with_amplitudes(self, amplitudes: np.ndarray) -> Array:
        """Each hop's coefficient (points or 1, hops), on the device."""
        return self.backend.xp.asarray(np.ascontiguousarray(amplitudes @ self.coefficients))

    def apply(self, coefficients: Array, states: Array, diagonal: Array | None = None) -> Array:
        """(M + diag) x for states x (points, columns, n), and a diagonal (points or 1, n)."""
        if self.backend.launcher:
            return self._launch(coefficients, states, diagonal, measures=False)
        total = np.zeros_like(states) if diagonal is None else diagonal[:, None] * states
        if 0 < len(self.hops) * states.shape[-1] <= _MOST_TABULATED and len(coefficients) == 1:
            matrix, values = self._as_sparse(states.shape[-1])
            matrix = copy(matrix)  # other threads share the table
            matrix.data = (values * coefficients).ravel()
            return total + (matrix @ states.reshape(-1, states.shape[-1]).T).T.reshape(states.shape)
        for hop, coefficient in zip(self.hops, coefficients.T, strict=True):
            image = states * coefficient[:, None, None]
            for stride, shift, weights in hop:
                image = image.reshape(-1, self.levels, stride)
                image = np.roll(image, -shift, axis=1) if shift else image
                for level in (k for k, weight in enumerate(weights) if weight != 1):
                    image[:, level] *= weights[level]
            total += image.reshape(states.shape)
        return total

    def _as_sparse(self, size: int) -> tuple[sparse.csr_array, np.ndarray]:
        """A matrix with an entry for each hop in each row, and the hops' own values (n, hops)."""
        if size not in self._sparse:
            found = (self.sources(hop, np.arange(size)) for hop in self.hops)
            columns, values = (np.stack(x, axis=1) for x in zip(*found, strict=True))
            rows = len(self.hops) * np.arange(size + 1)
            matrix = sparse.csr_array((values.ravel(), columns.ravel(), rows), shape=(size, size))
            self._sparse[size] = matrix, values
        return self._sparse[size]

    def measure(self, coefficients: Array, states: Array, diagonal: Array | None) -> Array:
        """⟨x|M + diag|x⟩ (points, columns). A GPU only reads the states for it, once."""
        if self.backend.launcher:
            return self._launch(coefficients, states, diagonal, measures=True).sum(axis=2)
        return np.vecdot(states, self.apply(coefficients, states, diagonal))

    def apply_to_columns(self, amplitudes: np.ndarray, columns: Array) -> Array:
        """M x for columns x (..., n, k), with the same amplitudes (1, sums) for all."""
        rows = self.backend.xp.ascontiguousarray(columns.swapaxes(-1, -2), complex)
        images = self.apply(self.with_amplitudes(amplitudes), rows.reshape(1, -1, rows.shape[-1]))
        return images.reshape(rows.shape).swapaxes(-1, -2)

    @cached_property
    def _tables(self) -> dict[str, Array]:
        xp, factors = self.backend.xp, [factor for hop in self.hops for factor in hop]
        return {
            "first_factors": xp.asarray(np.cumsum([0, *map(len, self.hops)], dtype=np.int32)),
            "strides": xp.asarray(np.array([x.stride for x in factors], np.int32)),
            "shifts": xp.asarray(np.array([x.shift for x in factors], np.int32)),
            "weights": xp.asarray(np.array([x.weights for x in factors], complex)),
        }

    def _launch(
        self, coefficients: Array, states: Array, diagonal: Array | None, measures: bool
    ) -> Array:
        xp, launcher, (points, columns, size) = self.backend.xp, self.backend.launcher, states.shape
        assert launcher is not None
        padded, states = math.ceil(size / WARP) * WARP, xp.ascontiguousarray(states)
        results = xp.empty((points, columns, padded // WARP if measures else size), complex)
        launcher.run(
            kernel_for(self.levels, measures),
            points * columns * padded,
            states=states,
            results=results,
            diagonal=0 if diagonal is None else diagonal,
            coefficients=coefficients,
            **self._tables,
            size=size,
            padded=padded,
            columns=columns,
            hops=len(self.hops),
            diagonal_stride=0 if diagonal is None or len(diagonal) == 1 else size,
            coefficient_stride=0 if len(coefficients) == 1 else len(self.hops),
        )
        return results


def _cyclic_diagonals(matrix: np.ndarray, stride: int) -> list[Factor]:
    rows = np.arange(len(matrix))
    diagonals = (matrix[rows, (rows + shift) % len(matrix)] for shift in rows)
    return [
        Factor(stride, shift, tuple(x.tolist())) for shift, x in enumerate(diagonals) if x.any()
    ]
