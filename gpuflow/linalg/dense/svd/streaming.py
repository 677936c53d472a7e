"""The SVD of tall matrices that come a block of rows at a time, and are never held whole.

Stacking the blocks' triangular factors gives a far shorter matrix with the same singular values and
right vectors. That loses no digits, where a Gram matrix would lose half.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Factors
from gpuflow.backends.stacks import dagger, in_double, replace_rows
from gpuflow.linalg.dense.svd import singular
from gpuflow.linalg.dispatch import backend_for

LEAST_ENTRIES = 2**24  # a smaller matrix is solved faster whole
LEAST_ASPECT = 8  # how many times as long as it is wide
_COPIES = 6  # alive at once during a QR


def is_worth_it(shape: tuple[int, ...]) -> bool:
    short, long = sorted(shape[-2:])
    return long * short > LEAST_ENTRIES and long >= LEAST_ASPECT * short


def working_bytes(entries: int, size: int, dtype: np.dtype) -> int:
    """For so many entries in a block and the saved vectors, and a shorter side of that size."""
    doubles = _COPIES * entries * (16 if dtype.kind == "c" else 8)
    return doubles + singular.working_bytes((size, size), dtype, vectors=True)


def solve(
    blocks: Callable[[], Iterable[np.ndarray]],
    dtype: np.dtype,
    backend: Backend,
    rank: int,
    left: bool,
    right: bool,
) -> singular.SingularTriplets:
    """As a batch of one of that type. The blocks are read a second time for U."""
    xp, triangle = backend.xp, None

    def doubles() -> Iterator[Array]:
        return (xp.asarray(x).astype(np.result_type(dtype, float), copy=False) for x in blocks())

    for block in doubles():
        triangle = _qr(block if triangle is None else xp.vstack([triangle, block]), "r", xp)
    assert triangle is not None
    values, _, vh, invalid, failed = singular.solve(triangle[None], backend, rank, left or right)
    u = None
    if left:
        # A V is U diag(s). Dividing by s would spoil the columns of small values; a QR does not.
        u, lengths = _qr(xp.vstack([x @ dagger(vh[0]) for x in doubles()]), "reduced", xp)
        turns = xp.exp(1j * xp.angle(lengths.diagonal()))
        u = (u * (turns if dtype.kind == "c" else turns.real))[None]
    found = singular.rounded(Factors(values, u, vh), dtype)
    if (invalid := invalid | np.isinf(backend.to_host(found.values[:, 0]))).any():
        replace_rows(found, np.arange(1), (math.nan,) * 3)
    return singular.SingularTriplets(*found, invalid, failed)


def streams(a: Any) -> bool:
    """Whether a Dask array is a stack of such matrices, cut along their longer side."""
    return is_worth_it(a.shape) and a.numblocks[-2 if a.shape[-2] >= a.shape[-1] else -1] > 1


def lazily(a: Any, factors: Callable[[Any], list[Any]]) -> list[Any]:
    """`factors` gives s, or s, U and Vh, for a Dask array whose matrices are each one chunk."""
    if a.shape[-2] < a.shape[-1]:
        values, *vectors = lazily(a.swapaxes(-1, -2), factors)
        return [values, *(x.swapaxes(-1, -2) for x in reversed(vectors))]
    from dask.graph_manipulation import bind

    a = _in_tall_blocks(a)
    values, *vectors = _tree(a, factors, lambda after: bind(a, after))
    real = np.finfo(a.dtype).dtype
    return [values.astype(real), *(x.astype(a.dtype) for x in vectors)]


def _in_tall_blocks(a: Any) -> Any:
    """Neighbouring chunks are joined until their triangles are a small part of them."""
    joined = [0]
    for rows in a.chunks[-2]:
        joined += [0] * (joined[-1] >= LEAST_ASPECT * a.shape[-1])
        joined[-1] += rows
    return a.rechunk({-2: tuple(joined), -1: -1})


def _tree(a: Any, factors: Callable[[Any], list[Any]], again: Callable[[Any], Any]) -> list[Any]:
    """`again` gives the array anew, once another is computed. Else Dask would keep all of it."""
    if a.numblocks[-2] == 1:
        return factors(a)
    size, dtype = a.shape[-1], np.result_type(a.dtype, float)
    heights = tuple(min(rows, size) for rows in a.chunks[-2])
    meta = np.empty_like(a._meta, dtype)
    triangles = a.map_blocks(
        partial(_block_qr, "r"), chunks=(*a.chunks[:-2], heights, (size,)), meta=meta
    )
    shorter = _in_tall_blocks(triangles)
    values, *vectors = _tree(shorter, factors, lambda _: shorter)
    if not vectors:
        return [values]
    small, index = vectors[0].rechunk({-2: heights}), tuple(range(a.ndim - 1))
    u = sys.modules["dask.array"].blockwise(
        _turned, (*index, -1), again(values), (*index, -2), small, (*index, -1),
        concatenate=True, align_arrays=False, adjust_chunks={index[-1]: a.chunks[-2]}, meta=meta,
    )  # fmt: skip
    return [values, u, vectors[1]]


def _qr(matrices: Array, mode: str, xp: ArrayModule) -> Any:
    """They are scaled first, since squares of their entries may overflow or underflow."""
    largest = abs(matrices).max(axis=(-2, -1), keepdims=True)
    scale = xp.exp2(xp.frexp(largest)[1].clip(-1000, 1000).astype(float))
    found = xp.linalg.qr(matrices / scale, mode)
    return found * scale if mode == "r" else (found[0], found[1] * scale)


def _block_qr(mode: str, block: Array) -> Any:
    with backend_for(block) as backend:
        return _qr(in_double(block), mode, backend.xp)


def _turned(block: Array, small: Array) -> Array:
    """The factorisation is made again, and gives the same triangle as before."""
    return _block_qr("reduced", block)[0] @ small
