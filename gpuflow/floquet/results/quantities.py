"""Things to measure on states: expectation values, and probabilities of transitions."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, any_of
from gpuflow.backends.stacks import frobenius, matmul, squared_modulus
from gpuflow.expr import matrices
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, ZERO
from gpuflow.floquet.degeneracy import Degeneracies
from gpuflow.floquet.means import mean_peaks
from gpuflow.floquet.survey import Surveyor
from gpuflow.floquet.system import STATIC, Segment

_MOST_SEPARATE_TERMS = 4  # more are summed at each point, to save products


class Quantity(Protocol):
    drives: Drives  # how it depends on the time, other than through the states
    even: bool  # it has no drives, and is the same for the states' complex conjugates
    mixes_modes: Array | bool  # for each point: it holds products of different modes

    def mean_size(self, start: Array, duration: Array) -> Array:
        """For each point, the scale of its values over that time. Tolerances are relative to it."""

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        """Its value for states (len(point), n, levels), one time for each."""


class Observable:
    """An operator, prepared once on each worker."""

    def __init__(self, operator: Operator, backend: Backend) -> None:
        if len(operator.terms) > _MOST_SEPARATE_TERMS:
            operator = operator.by_drive()
        form = Segment(operator, ZERO, ONE)
        self.terms, self.drives = form.terms, form.drives
        self.surely_hermitian = Surveyor(form, 0.0).surely_hermitian
        self.fixed, self._sizes = {}, {}
        for k, (_, _, matrix) in enumerate(self.terms):
            if matrices.is_fixed(matrix):
                self._sizes[k] = matrices.root_mean_square(matrix)
                is_weights = matrices.is_diagonal(matrix) and matrix.dtype.kind == "f"
                self.fixed[k] = matrices.on_device(
                    matrix.diagonal() if is_weights else matrix, backend
                )
        self.even = not len(self.drives) and all(
            matrices.is_fixed(m) and abs(m - m.T).max() <= 1e-15 * abs(m).max()
            for _, _, m in self.terms
        )

    def mean_size(self, start: Array, duration: Array, points: Points) -> Array:
        """About the mean over that time of its root-mean-square singular value."""
        return self._size(mean_peaks(self.drives, start, duration, points), points)

    def initial_size(self, points: Points) -> Array:
        """The same at t = 0."""
        xp = points.backend.xp
        values = self.drives.values(self.drives.inputs(points), xp.zeros(len(points)), xp)
        return self._size([abs(f) for f in values], points)

    def _size(self, drive_sizes: list[Array], points: Points) -> Array:
        xp = points.backend.xp
        total = xp.zeros(len(points))
        for k, (drive, amplitude, matrix) in enumerate(self.terms):
            size = self._sizes.get(k)
            if size is None:
                size = frobenius(points.value(matrix), xp) / matrix.shape[0] ** 0.5
            size = size * abs(points.value(amplitude))
            total += size if drive == STATIC else size * drive_sizes[drive]
        return total


def doubtful_sizes(
    initial: Mapping[str, Observable],
    averaged: Mapping[str, Observable],
    period: Array,
    points: Points,
) -> dict[str, Array]:
    """The sizes of those operators that may not be Hermitian at every point."""
    sizes = {name: x.initial_size(points) for name, x in initial.items() if not x.surely_hermitian}
    for name, observable in averaged.items():
        if not observable.surely_hermitian:
            sizes[name] = observable.mean_size(0 * period, period, points)
    return sizes


class Expectation:
    """⟨x|O(t)|x⟩ for each column x, at a batch of points."""

    mixes_modes = False

    def __init__(self, observable: Observable, points: Points) -> None:
        self._observable, self._points = observable, points
        self.drives, self.even = observable.drives, observable.even
        self._inputs = self.drives.inputs(points)

    def mean_size(self, start: Array, duration: Array) -> Array:
        return self._observable.mean_size(start, duration, self._points)

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        observable, backend = self._observable, self._points.backend
        f = self.drives.values(self._inputs[:, point], time, backend.xp) if len(self.drives) else []
        total = backend.xp.zeros((len(states), states.shape[2]), complex)
        for k, (drive, amplitude, matrix) in enumerate(observable.terms):
            matrix = (
                observable.fixed[k] if k in observable.fixed else self._points.value(matrix)[point]
            )
            values = _diagonal_elements(matrix, states, backend)
            if amplitude != ONE:
                values *= self._points.value(amplitude)[point, None]
            total += values if drive == STATIC else values * f[drive][:, None]
        return total


def _diagonal_elements(matrix: Array, states: Array, backend: Backend) -> Array:
    """A one-dimensional `matrix` is a real diagonal."""
    xp, (count, rows, columns) = backend.xp, states.shape
    states = xp.ascontiguousarray(states)
    weights, images = matrix, states
    if matrix.ndim > 1:
        weights, images = xp.ones(rows), xp.ascontiguousarray(matmul(matrix, states, xp))
    if backend.launcher is None:
        return weights @ (states.conj() * images)
    sums = xp.empty((count, columns), complex)
    launch = backend.launcher.kernel("column_products.cu", "column_products", {})
    sizes = map(np.int64, states.shape)
    launch(sums.size, *sizes, states, xp.ascontiguousarray(weights), images, sums)
    return sums


def embedded(states: Array, embedding: Array | None, xp: ArrayModule) -> Array:
    """From a symmetry sector, if there is one, to the user's basis."""
    return states if embedding is None else matmul(embedding, states, xp)


class Transitions:
    """|⟨final|U(t + kT)|initial⟩|², averaged over all k, from the modes propagated to t.

    The average over k removes the interference between modes, except between degenerate ones.
    """

    drives = Drives([])

    def __init__(
        self, modes: Array, phases: Array, error: Array, embedding: Array | None, backend: Backend
    ) -> None:
        """The phases ascend. Those closer than their error cannot be told from degenerate."""
        xp = self._xp = backend.xp
        self._embedding = embedding
        self.even = embedding is None or embedding.dtype.kind == "f"
        modes = embedded(modes, embedding, xp)
        classes, _, self.mixes_modes = Degeneracies.among(phases, error, xp)
        self._alone = squared_modulus(modes).swapaxes(1, 2)
        self._pairs = {}
        for shift in range(1, phases.shape[1]):
            same = classes == xp.roll(classes, shift, axis=1)
            if any_of(same):
                self._pairs[shift] = same[:, :, None]
        self._modes = modes.swapaxes(1, 2)

    def mean_size(self, start: Array, duration: Array) -> Array:
        return self._xp.ones(len(start))

    def __call__(self, states: Array, time: Array, point: Array) -> Array:
        xp, states = self._xp, embedded(states, self._embedding, self._xp)
        total = squared_modulus(states) @ self._alone[point]
        for shift, same in self._pairs.items():
            modes = self._modes[point]
            initial = modes.conj() * xp.roll(modes, shift, axis=1) * same[point]
            total += ((states * xp.roll(states, shift, axis=2).conj()) @ initial).real
        return total
