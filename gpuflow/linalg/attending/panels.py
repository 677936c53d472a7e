"""Attention with NumPy or CuPy: a group of rows at a time, against the keys that it keeps."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, MaybeArray
from gpuflow.backends.cpu.cores import on_cores
from gpuflow.backends.operations import accurate_product, largest_entries
from gpuflow.linalg.attending.problem import BFLOAT16, AttentionOperands, Gradients, summed_in
from gpuflow.linalg.masked.panels import kept_entries
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP


class _RowPanel(NamedTuple):
    """Some rows of the matrices with these numbers, against the keys that their mask keeps."""

    numbers: np.ndarray
    rows: slice
    keys: np.ndarray
    kept: MaybeArray  # (rows, keys), unless all are


def attend(operands: AttentionOperands, out: Array, backend: Backend) -> Array:
    """Fill `out`. Returns which matrices met NaN or Inf."""
    xp, invalid = backend.xp, backend.xp.zeros(len(out), bool)
    out.fill(0)

    def fill(panel: _RowPanel) -> None:
        scored, numbers = _Scored(operands, panel, xp), xp.asarray(panel.numbers)
        found = accurate_product(scored.weights, scored.v, scored.weights.dtype, xp)
        out[numbers, panel.rows] = narrowed(found, out.dtype)
        invalid[numbers] |= scored.invalid | ~xp.isfinite(largest_entries(found, xp))

    _for_each_panel(operands, fill, backend)
    return invalid


def fill_gradients(
    operands: AttentionOperands, gradient: Array, found: Gradients, backend: Backend
) -> None:
    """A panel has whole rows, so it needs nothing from the pass forward."""
    xp, dtype, adding = backend.xp, summed_in(gradient.dtype), threading.Lock()
    of_k, of_v = (xp.zeros(x.shape, dtype) for x in (found.k, found.v))
    product = partial(accurate_product, dtype=dtype, xp=xp)
    found.q.fill(0)

    def fill(panel: _RowPanel) -> None:
        scored, numbers, keys = _Scored(operands, panel, xp), xp.asarray(panel.numbers), panel.keys
        q, k, weights, picks = scored.q, scored.k, scored.weights, operands.picks[panel.numbers]
        g = widened(gradient[numbers, panel.rows])
        if (kept := scored.kept) is not None:
            q, g, k = _used(q, kept, -1, xp), _used(g, kept, -1, xp), _used(k, kept, -2, xp)
            weights = xp.where(kept, weights, 0)
        of_weights = product(g, scored.v.swapaxes(1, 2))
        of_weights = of_weights if kept is None else xp.where(kept, of_weights, 0)
        of_scores = weights * (of_weights - (weights * of_weights).sum(axis=2, keepdims=True))
        of_scores = of_scores if kept is None else xp.where(kept, of_scores, 0)
        found.q[numbers, panel.rows] = narrowed(
            operands.scale * product(of_scores, k), found.q.dtype
        )
        of_k[numbers[:, None], xp.asarray(keys)] += product(of_scores.swapaxes(1, 2), q)
        of_v[numbers[:, None], xp.asarray(keys)] += product(weights.swapaxes(1, 2), g)
        with adding:
            if found.bias is not None:
                rows = np.arange(*panel.rows.indices(operands.problem.rows))
                places = np.ix_(
                    picks["bias"], rows % found.bias.shape[1], keys % found.bias.shape[2]
                )
                xp.add.at(found.bias, tuple(map(xp.asarray, places)), of_scores)
            if found.slopes is not None:
                sums = -(of_scores * scored.distances).sum(axis=(1, 2), dtype=float)
                xp.add.at(found.slopes, xp.asarray(picks["head"]), sums)

    _for_each_panel(operands, fill, backend)
    found.k[...], found.v[...] = (
        narrowed(x, gradient.dtype) for x in (operands.scale * of_k, of_v)
    )


def _for_each_panel(
    operands: AttentionOperands, use: Callable[[_RowPanel], None], backend: Backend
) -> None:
    """The panels of one matrix come one after another, in one thread."""
    problem, variants = operands.problem, operands.picks["variant"]
    order = np.argsort(variants, kind="stable")

    def run(numbers: np.ndarray, part: slice) -> None:
        with np.errstate(all="ignore"):
            for panel in _panels(operands, numbers[part], backend):
                use(panel)

    for numbers in np.split(order, np.flatnonzero(np.diff(variants[order])) + 1):
        shape = len(numbers), problem.rows, problem.columns
        on_cores(partial(run, numbers), shape, backend.tuning.threads)


def _panels(
    operands: AttentionOperands, numbers: np.ndarray, backend: Backend
) -> Iterator[_RowPanel]:
    """The matrices with those numbers share their mask."""
    problem = operands.problem
    tiles, variant = problem.tiles, int(operands.picks["variant"][numbers[0]])
    for top in range(0, tiles.counts[0], GROUP):
        group = range(top, min(top + GROUP, tiles.counts[0]))
        rows, columns = slice(top * TILE, group.stop * TILE), tiles.columns(variant, group)
        if not len(columns):
            continue
        kept = kept_entries(tiles, variant, np.array(group), columns)
        kept = None if kept is None else backend.xp.asarray(kept)
        keys = (columns[:, None] * TILE + np.arange(TILE)).ravel()
        keys = keys[keys < problem.columns]
        widest = max(GROUP * TILE, problem.key_size, problem.value_size)
        length = max(1, backend.tuning.score_bytes // (8 * widest * len(keys)))
        for first in range(0, len(numbers), length):
            yield _RowPanel(numbers[first : first + length], rows, keys, kept)


class _Scored:
    """A panel's operands and weights. Values that it does not keep are 0."""

    def __init__(self, operands: AttentionOperands, panel: _RowPanel, xp: ArrayModule) -> None:
        problem, dtype = operands.problem, summed_in(operands.q.dtype)
        (_, rows, keys, kept), picks = panel, operands.picks[panel.numbers]
        self.q = widened(operands.q[xp.asarray(picks["q"]), rows])
        self.k, self.v = (widened(_rows(getattr(operands, x), picks[x], keys, xp)) for x in "kv")
        scores = accurate_product(self.q, self.k.swapaxes(1, 2), dtype, xp)
        scores *= operands.scale
        if operands.slopes is not None:
            positions = np.arange(*rows.indices(problem.rows)) + problem.columns - problem.rows
            self.distances = xp.asarray(abs(keys - positions[:, None]), dtype)
            slopes = xp.asarray(operands.slopes, dtype)[xp.asarray(picks["head"])]
            scores -= slopes[:, None, None] * self.distances
        if (bias := operands.bias) is not None:
            bias = bias[:, rows] if bias.shape[1] > 1 else bias
            own_keys = keys if bias.shape[2] > 1 else np.zeros(1, int)
            added = _rows(bias.swapaxes(1, 2), picks["bias"], own_keys, xp).swapaxes(1, 2)
            scores += added
            kept = (added != -math.inf) & (True if kept is None else kept)
        if kept is not None:
            xp.copyto(scores, 0, where=~kept)
        self.kept, self.invalid = kept, ~xp.isfinite(largest_entries(scores, xp))
        if kept is not None:
            xp.copyto(scores, -math.inf, where=~kept)
            self.v = _used(self.v, kept, -2, xp)
        scores -= xp.maximum(scores.max(axis=2, keepdims=True), float(np.finfo(dtype).min))
        self.weights = xp.exp(scores, out=scores)
        self.weights /= xp.maximum(scores.sum(axis=2, keepdims=True), 1)  # less only if it is empty


def _used(rows: Array, kept: Array, across: int, xp: ArrayModule) -> Array:
    """With 0 for the queries or keys that have no kept entry across that dimension."""
    return xp.where(kept.view(np.uint8).max(axis=across)[..., None] > 0, rows, 0)


def _rows(stack: Array, matrices: np.ndarray, rows: np.ndarray, xp: ArrayModule) -> Array:
    """Some rising rows of some matrices."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return stack[xp.asarray(matrices), int(rows[0]) : int(rows[-1]) + 1]
    return stack[xp.asarray(matrices)[:, None], xp.asarray(rows)]


def widened(values: Array) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == BFLOAT16 else values


def narrowed(values: Array, dtype: np.dtype) -> Array:
    if dtype != BFLOAT16:
        return values
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to the even
    return rounded | (values != values) * np.uint32(0x7FC0)  # rounding can carry out of a NaN
