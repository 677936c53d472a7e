"""The largest eigenvalues of a Hermitian map of norm 1, by block Lanczos with thick restarts."""

from collections.abc import Callable

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend

_MOST_PASSES = 4
_NOTHING = 1e-28  # a squared length that is only rounding


def products(basis: Array, rows: Array) -> Array:
    """⟨basis_i|row_j⟩ (basis, rows). Only the smaller array is conjugated."""
    return (basis @ rows.conj().T).conj() if rows.dtype.kind == "c" else basis @ rows.T


def random_rows(shape: tuple[int, int], dtype: type, seed: int, backend: Backend) -> Array:
    """Of length about 1. They are drawn on the device, and are the same for every point."""
    xp, (count, size) = backend.xp, shape
    numbers = xp.random.default_rng(seed).standard_normal(
        (count, size * (2 if dtype is complex else 1))
    )
    return numbers.view(dtype) / numbers.shape[1] ** 0.5


def orthonormal(rows: Array, basis: Array, backend: Backend) -> Array:
    """Rows that span these, once those of the orthonormal basis have been taken out.

    Random ones make up for any that are missing.
    """
    xp, dtype = backend.xp, complex if rows.dtype.kind == "c" else float
    for attempt in range(_MOST_PASSES):
        lengths, turn = np.linalg.eigh(backend.to_host(products(rows, rows)))
        scales = np.maximum(lengths, max(EPSILON * lengths[-1], _NOTHING)) ** -0.5
        rows = xp.asarray((turn * scales).T) @ rows
        if attempt and abs(lengths - 1).max() < 0.5:
            break  # so little was taken out that this pass has lost nothing to rounding
        if lost := int((lengths < _NOTHING).sum()):
            rows[:lost] = random_rows(
                (lost, rows.shape[1]), dtype, 1 + len(basis) + attempt, backend
            )
        if len(basis):
            rows -= products(basis, rows).T @ basis
    return rows


class BlockLanczos:
    """It keeps every vector orthogonal to all before, so its Ritz values have no ghosts."""

    def __init__(
        self, action: Callable[[Array], Array], start: Array, room: int, backend: Backend
    ) -> None:
        """`start` is (block, n), and at most `room` vectors are kept."""
        self._action, self._backend, self.block = action, backend, len(start)
        self._basis = backend.xp.empty((room, start.shape[1]), start.dtype)
        self._matrix = backend.xp.zeros((room, room), start.dtype)
        self._next = orthonormal(start, start[:0], backend)
        self.count = 0  # of the vectors so far

    @property
    def is_full(self) -> bool:
        return self.count + self.block > len(self._basis)

    def extend(self) -> None:
        new, self.count = slice(self.count, self.count + self.block), self.count + self.block
        self._basis[new], basis = self._next, self._basis[: self.count]
        images = self._action(self._next)
        self._matrix[: self.count, new] = overlaps = products(basis, images)
        images -= overlaps.T @ basis
        self._next = orthonormal(images, basis, self._backend)
        self._coupling = products(self._next, images)

    def ritz(self) -> tuple[np.ndarray, np.ndarray, Array]:
        """The falling values, their residuals, and their vectors' coefficients in columns."""
        xp, to_host = self._backend.xp, self._backend.to_host
        upper = xp.triu(self._matrix[: self.count, : self.count])
        matrix = upper + xp.triu(upper, 1).conj().T
        values, vectors = (x[0][..., ::-1] for x in self._backend.eigh(matrix[None]))
        residuals = np.linalg.norm(to_host(self._coupling @ vectors[-self.block :]), axis=0)
        return to_host(values), residuals, vectors

    def vectors(self, coefficients: Array) -> Array:
        return self._backend.xp.ascontiguousarray(coefficients.T) @ self._basis[: self.count]

    def restart(self, values: np.ndarray, coefficients: Array) -> None:
        """Keep only these Ritz pairs."""
        self._basis[: len(values)], self.count = self.vectors(coefficients), len(values)
        self._matrix[: self.count, : self.count] = self._backend.xp.asarray(np.diag(values))
