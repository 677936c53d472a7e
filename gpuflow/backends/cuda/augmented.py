"""An SVD from a Hermitian eigensolver, for a library that has no SVD. It loses no digits."""

from collections.abc import Callable

from gpuflow.backends.base import Array, ArrayModule, Factors


def svd(
    matrices: Array, vectors: bool, eigh: Callable[[Array], tuple[Array, Array]], xp: ArrayModule
) -> Factors:
    """Factor each A of (batch, rows, n) as U diag(s) Vh.

    [[0, A], [A†, 0]] has the eigenvalues ±s, and for +s the vector (u, v) / √2.
    """
    count, rows, size = matrices.shape
    basis, square = xp.linalg.qr(matrices) if rows > size else (None, matrices)
    augmented = xp.zeros((count, 2 * size, 2 * size), matrices.dtype)
    augmented[:, :size, size:], augmented[:, size:, :size] = square, square.swapaxes(1, 2).conj()
    values, found = (x[..., : size - 1 : -1] for x in eigh(augmented))
    values = xp.maximum(values, 0)
    if not vectors:
        return Factors(values)
    u, v = _orthonormal(found[:, :size], xp), _orthonormal(found[:, size:], xp)
    return Factors(values, u if basis is None else basis @ u, v.swapaxes(1, 2).conj())


def _orthonormal(columns: Array, xp: ArrayModule) -> Array:
    """Where s is tiny, the vectors of +s and -s mix. This changes only those by much."""
    q, r = xp.linalg.qr(columns)
    return q * xp.where(r.diagonal(0, 1, 2).real < 0, -1, 1)[:, None, :]
