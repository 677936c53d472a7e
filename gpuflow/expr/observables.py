"""Expectation values of an operator."""

from functools import cached_property
from pathlib import Path

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel
from gpuflow.backends.stacks import frobenius, matmul
from gpuflow.expr.operators import STATIC, Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE
from gpuflow.expr.sketches import Sketches
from gpuflow.operators.matrix import FixedMatrix, nonzero_entries

COLUMN_PRODUCTS = Kernel(Path(__file__).with_name("column_products.cu"), {})
_MOST_SEPARATE_TERMS = 4  # more are summed at each point, to save products
_LARGEST_SUMMED = 2048  # the sum is dense
_LONGEST_FOR_A_THREAD = 4096


class Observable:
    """An operator O(t), with what is the same for all points worked out once."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        if len(operator.terms) > _MOST_SEPARATE_TERMS and operator.size <= _LARGEST_SUMMED:
            operator = operator.by_drive()
        self.terms, self.drives = operator.driven_terms, operator.drives
        self.is_surely_hermitian = Sketches(operator).is_surely_hermitian
        self._fixed = {k: m for k, (*_, m) in enumerate(self.terms) if isinstance(m, FixedMatrix)}

    @cached_property
    def real_diagonals(self) -> dict[int, np.ndarray]:
        small = ((k, m) for k, m in self._fixed.items() if m.shape[0] <= limits.MATRIX_SIZE)
        diagonals = {k: m.diagonal() for k, m in small if m.is_diagonal}
        return {k: x for k, x in diagonals.items() if x.dtype.kind == "f"}

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether it is constant and equals its transpose, so that x and conj(x) give the same."""
        return (len(self._fixed), len(self.drives)) == (len(self.terms), 0) and all(
            abs(m.entries - m.entries.T).max() <= 1e-15 * m.largest_entry
            for m in self._fixed.values()
        )

    @cached_property
    def _entries(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each fixed term M, the flat places in X and the weights that give tr(M X)."""
        listed = ((k, *nonzero_entries(m)) for k, m in self._fixed.items())
        size = self.operator.size
        return {k: (columns * size + rows, values) for k, rows, columns, values in listed}

    def _factors(self, time: Array, points: Points) -> list[Array]:
        """Of each term (points,), at times (points,)."""
        xp = points.backend.xp
        f = (
            self.drives.values(self.drives.inputs(points), xp.asarray(time), xp)
            if len(self.drives)
            else []
        )
        return [points.value(a) * (1.0 if d == STATIC else f[d].ravel()) for d, a, _ in self.terms]

    def trace_with(self, matrices: Array, time: Array, points: Points) -> Array:
        """tr(O(t) X) (points,), for X (points, n, n) and times (points,)."""
        xp, total = points.backend.xp, points.backend.xp.zeros(len(points), complex)
        for k, factor in enumerate(self._factors(time, points)):
            if k in self._fixed:
                places, weights = map(xp.asarray, self._entries[k])
                traces = (matrices.reshape(len(points), -1)[:, places] * weights).sum(axis=1)
            else:
                traces = (points.matrix(self.terms[k].matrix).swapaxes(1, 2) * matrices).sum(
                    axis=(1, 2)
                )
            total += factor * traces
        return total

    def times(self, matrices: Array, time: Array, points: Points) -> Array:
        """O(t) X (points, n, n), for X (points, n, n) and times (points,)."""
        total = points.backend.xp.zeros(matrices.shape, complex)
        for factor, (*_, matrix) in zip(self._factors(time, points), self.terms, strict=True):
            if isinstance(matrix, FixedMatrix):
                total += factor[:, None, None] * matrix.apply(matrices, points.backend)
            else:
                total += factor[:, None, None] * (points.value(matrix) @ matrices)
        return total

    @cached_property
    def _fixed_sizes(self) -> dict[int, float]:
        return {k: matrix.root_mean_square for k, matrix in self._fixed.items()}

    def size(self, drive_sizes: list[Array], points: Points) -> Array:
        """About ‖O‖_F / √n (points,), where the drives have these magnitudes (points,)."""
        xp = points.backend.xp
        total = xp.zeros(len(points))
        for k, (drive, amplitude, matrix) in enumerate(self.terms):
            size: Array | float | None = self._fixed_sizes.get(k)
            if size is None:
                size = frobenius(points.matrix(matrix), xp) / matrix.shape[0] ** 0.5
            size = size * abs(points.value(amplitude))
            total += size if drive == STATIC else size * drive_sizes[drive]
        return total

    def initial_size(self, points: Points) -> Array:
        """About ‖O(0)‖_F / √n (points,)."""
        xp = points.backend.xp
        values = self.drives.values(self.drives.inputs(points), xp.zeros(len(points)), xp)
        return self.size([abs(f) for f in values], points)


class Expectation:
    """An observable at a batch of points."""

    def __init__(self, observable: Observable, points: Points) -> None:
        self.observable, self.points, self.drives = observable, points, observable.drives
        self._inputs, xp = self.drives.inputs(points), points.backend.xp
        self._diagonals = {k: xp.asarray(x) for k, x in observable.real_diagonals.items()}

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        """⟨x|O(t)|x⟩ (count, k) for states (count, n, k), each with its own point.

        The times are (count,), or (k, count) if each column has its own.
        """
        backend, xp = self.points.backend, self.points.backend.xp
        f = self.drives.values(self._inputs[:, point], time, xp) if len(self.drives) else []
        total = xp.zeros((len(states), states.shape[2]), complex)
        states = xp.ascontiguousarray(states, complex)
        for k, (drive, amplitude, matrix) in enumerate(self.observable.terms):
            if k in self._diagonals:
                weights, images = self._diagonals[k], states
            elif isinstance(matrix, FixedMatrix):
                weights, images = xp.ones(states.shape[1]), matrix.apply(states, backend)
            else:
                stack = self.points.value(matrix)[point]
                weights, images = xp.ones(states.shape[1]), matmul(stack, states, xp)
            values = _column_products(states, weights, images, backend)
            if amplitude != ONE:
                values *= self.points.value(amplitude)[point, None]
            total += values if drive == STATIC else values * f[drive].reshape(-1, len(states)).T
        return total


def _column_products(x: Array, weights: Array, y: Array, backend: Backend) -> Array:
    """Σ_i conj(x_ij) w_i y_ij (count, k), for x and y (count, n, k) and real w (n,)."""
    if backend.launcher is None or x.shape[1] > _LONGEST_FOR_A_THREAD:
        return weights @ (x.conj() * y)
    sums = backend.xp.empty(x.shape[::2], complex)
    arrays = map(backend.xp.ascontiguousarray, (x, weights, y))
    backend.launcher.run(COLUMN_PRODUCTS, sums.size, *map(np.int64, x.shape[1:]), *arrays, sums)
    return sums
