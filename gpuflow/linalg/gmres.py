"""GMRES for a batch of independent linear systems, which share each call of their operator."""

from collections.abc import Callable

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import solved_or_nan, squared_modulus

_CHUNK = 16  # basis vectors in one array, so that the basis can grow without being copied


def gmres(
    operator: Callable[[Array], Array], b: Array, target: np.ndarray, most: int, backend: Backend
) -> Array:
    """The x (batch, size) in the Krylov space of b (batch, size) with the least ‖b - A x‖.

    Each system stops once that is within its target (batch,), or after `most` products.
    """
    xp, count, length = backend.xp, len(b), _lengths(b, backend)
    is_open = length > target
    chunks: list[Array] = []
    hessenberg = np.zeros((count, most + 1, most), b.dtype)
    # The residual is the start's length over that of this vector u, for which u H = 0.
    null, vector, norm, used = np.zeros((count, most + 1), b.dtype), b, length, 0
    null[:, 0] = 1
    while used < most and is_open.any():
        if used % _CHUNK == 0:
            chunks.append(xp.zeros((count, min(_CHUNK, most - used), b.shape[1]), b.dtype))
        with np.errstate(all="ignore"):
            scale = xp.asarray(np.where(is_open, 1 / norm, 0.0))[:, None]
        vector = chunks[-1][:, used % _CHUNK] = xp.where(scale > 0, vector * scale, 0)
        vector, overlaps = _orthogonalised(operator(vector), chunks, backend)
        norm, overlaps, used = _lengths(vector, backend), overlaps[:, : used + 1], used + 1
        # A column with only its last entry leaves a system's solution as it is.
        is_open &= np.isfinite(norm)
        hessenberg[is_open, :used, used - 1] = overlaps[is_open]
        hessenberg[:, used, used - 1] = np.where(is_open, norm, 1)
        with np.errstate(all="ignore"):
            null[:, used] = -(null[:, :used] * overlaps).sum(axis=1) / np.maximum(norm, 1e-150)
            is_open &= length / np.linalg.norm(null, axis=1) > target
    x = xp.zeros_like(b)
    if used:
        q, r = np.linalg.qr(hessenberg[:, : used + 1, :used])
        y = solved_or_nan(r, q[:, 0, :, None].conj() * length[:, None, None], np)[:, :, 0]
        weights = xp.asarray(np.pad(y, ((0, 0), (0, _CHUNK))))
        for k, chunk in enumerate(chunks):
            x += (weights[:, None, k * _CHUNK :][:, :, : chunk.shape[1]] @ chunk)[:, 0]
    return x


def _lengths(vectors: Array, backend: Backend) -> np.ndarray:
    return np.sqrt(backend.to_host(squared_modulus(vectors).sum(axis=1)))


def _orthogonalised(
    vector: Array, chunks: list[Array], backend: Backend
) -> tuple[Array, np.ndarray]:
    """By Gram and Schmidt's method, twice. Also the overlaps (batch, vectors) that were removed."""
    xp, total = backend.xp, 0
    for _ in range(2):
        overlaps = []
        for chunk in chunks:
            overlaps.append((chunk @ vector.conj()[:, :, None])[:, :, 0].conj())
            vector = vector - (overlaps[-1][:, None] @ chunk)[:, 0]
        total = total + xp.concatenate(overlaps, axis=1)
    return vector, backend.to_host(xp.asarray(total))
