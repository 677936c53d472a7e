"""Attention with NumPy or CuPy: a group of rows at a time, against the keys that it keeps."""

import math
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, MaybeArray
from gpuflow.backends.cpu.cores import on_cores
from gpuflow.backends.operations import accurate_product, largest_entries
from gpuflow.linalg.attending.problem import BFLOAT16, AttentionOperands, summed_in
from gpuflow.linalg.masked.panels import kept_entries
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP


def attend(operands: AttentionOperands, out: Array, backend: Backend) -> np.ndarray:
    """Fill `out`. Returns which matrices met NaN or Inf."""
    xp, problem, variants = backend.xp, operands.problem, operands.picks["variant"]
    order, invalid = np.argsort(variants, kind="stable"), xp.zeros(len(out), bool)
    room = backend.tuning.score_bytes
    for numbers in np.split(order, np.flatnonzero(np.diff(variants[order])) + 1):
        run = partial(_run, operands, out, invalid, numbers, room, xp)
        shape = len(numbers), problem.rows, problem.columns
        on_cores(run, shape, backend.tuning.threads)
    return backend.to_host(invalid)


def _run(
    operands: AttentionOperands,
    out: Array,
    invalid: Array,
    numbers: np.ndarray,
    room: int,
    xp: ArrayModule,
    part: slice,
) -> None:
    """The matrices with those numbers share their mask."""
    problem, numbers = operands.problem, numbers[part]
    tiles, variant = problem.tiles, int(operands.picks["variant"][numbers[0]])
    for top in range(0, tiles.counts[0], GROUP):
        group = range(top, min(top + GROUP, tiles.counts[0]))
        rows, columns = slice(top * TILE, group.stop * TILE), tiles.columns(variant, group)
        if not len(columns):
            out[xp.asarray(numbers), rows] = 0
            continue
        kept = kept_entries(tiles, variant, np.array(group), columns)
        kept = None if kept is None else xp.asarray(kept)
        keys = (columns[:, None] * TILE + np.arange(TILE)).ravel()
        keys = keys[keys < problem.columns]
        widest = max(GROUP * TILE, problem.key_size, problem.value_size)
        length = max(1, room // (8 * widest * len(keys)))
        for first in range(0, len(numbers), length):
            some = numbers[first : first + length]
            with np.errstate(all="ignore"):
                found, is_invalid = _panel(operands, operands.picks[some], rows, keys, kept, xp)
                out[xp.asarray(some), rows] = _narrowed(found, out.dtype)
            invalid[xp.asarray(some)] |= is_invalid


def _panel(
    operands: AttentionOperands,
    picks: np.ndarray,
    rows: slice,
    keys: np.ndarray,
    kept: MaybeArray,
    xp: ArrayModule,
) -> tuple[Array, Array]:
    problem, dtype = operands.problem, summed_in(operands.q.dtype)
    q = _widened(operands.q[xp.asarray(picks["q"]), rows])
    k, v = (_widened(_rows(getattr(operands, x), picks[x], keys, xp)) for x in "kv")
    scores = accurate_product(q, k.swapaxes(1, 2), dtype, xp)
    scores *= operands.scale
    if operands.slopes is not None:
        positions = np.arange(*rows.indices(problem.rows)) + problem.columns - problem.rows
        distances = xp.asarray(abs(keys - positions[:, None]), dtype)
        scores -= xp.asarray(operands.slopes[picks["head"], None, None], dtype) * distances
    if (bias := operands.bias) is not None:
        bias = bias[:, rows] if bias.shape[1] > 1 else bias
        own_keys = keys if bias.shape[2] > 1 else np.zeros(1, int)
        added = _rows(bias.swapaxes(1, 2), picks["bias"], own_keys, xp).swapaxes(1, 2)
        scores += added
        kept = (added != -math.inf) & (True if kept is None else kept)
    if kept is not None:
        xp.copyto(scores, 0, where=~kept)
    invalid = ~xp.isfinite(largest_entries(scores, xp))
    if kept is not None:
        xp.copyto(scores, -math.inf, where=~kept)
        v = xp.where(kept.view(np.uint8).max(axis=-2)[..., None] > 0, v, 0)
    scores -= xp.maximum(scores.max(axis=2, keepdims=True), float(np.finfo(dtype).min))
    weights = xp.exp(scores, out=scores)
    weights /= xp.maximum(weights.sum(axis=2, keepdims=True), 1)  # less only for an empty row
    found = accurate_product(weights, v, dtype, xp)
    return found, invalid | ~xp.isfinite(largest_entries(found, xp))


def _rows(stack: Array, matrices: np.ndarray, rows: np.ndarray, xp: ArrayModule) -> Array:
    """Some rising rows of some matrices."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return stack[xp.asarray(matrices), int(rows[0]) : int(rows[-1]) + 1]
    return stack[xp.asarray(matrices)[:, None], xp.asarray(rows)]


def _widened(values: Array) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == BFLOAT16 else values


def _narrowed(values: Array, dtype: np.dtype) -> Array:
    if dtype != BFLOAT16:
        return values
    bits = values.view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to the even
