"""Running a work list as dense products of panels, with NumPy or CuPy.

A panel is the rows of tiles that keep the same columns and the same terms, with those gathered side
by side. The dense product is one panel of everything.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, MaybeArray, Rows
from gpuflow.backends.cpu.cores import on_cores
from gpuflow.backends.operations import accurate_product, largest_entries
from gpuflow.linalg.masked.operands import Operands, accumulated_in
from gpuflow.linalg.masked.storage import Dense, cropped, entry_count
from gpuflow.linalg.masked.work import Work
from gpuflow.linalg.masks.tiles import NONE, WHOLE, Tiles

# "careful" also hides the inputs that reach no kept entry, so that NaN there does no harm.
Cut = Literal["sparse", "whole", "careful"]


class Panel(NamedTuple):
    rows: np.ndarray  # of tiles
    inner: np.ndarray
    columns: np.ndarray
    kept: MaybeArray  # its entries, or None for all
    a_kept: MaybeArray
    b_kept: MaybeArray  # (inner, columns), however b is held


def panels_of(work: Work, variant: int, cut: Cut, xp: ArrayModule) -> list[Panel]:
    (own, a, b), groups = work.tiles, dict[Any, list[int]]()
    b_live = work.derived("b's live tiles", lambda: work.b_table() > NONE)[variant]
    for row in range(own.counts[0]):
        kept_in_row = (x.columns(variant, range(row, row + 1)).tobytes() for x in (own, a))
        groups.setdefault(cut == "whole" or tuple(kept_in_row), []).append(row)
    panels = []
    for rows in map(np.array, groups.values()):
        inner, columns = np.arange(len(b_live)), np.arange(b_live.shape[1])
        if cut != "whole":
            columns, inner = (x.columns(variant, range(rows[0], rows[0] + 1)) for x in (own, a))
            inner = inner[b_live[np.ix_(inner, columns)].any(axis=1)]
        if not len(columns):
            continue
        kept, a_kept, b_kept = kept_entries(own, variant, rows, columns), None, None
        if len(inner):
            a_kept = kept_entries(a, variant, rows, inner)
            b_kept = kept_entries(
                b, variant, *((columns, inner) if work.transpose_b else (inner, columns))
            )
            b_kept = b_kept.T if work.transpose_b and b_kept is not None else b_kept
        if len(inner) and cut == "careful":
            a_kept, b_kept = _used(work, rows, inner, columns, (kept, a_kept, b_kept))
        masks = (None if x is None else xp.asarray(x) for x in (kept, a_kept, b_kept))
        panels.append(Panel(rows, inner, columns, *masks))
    return panels


def kept_entries(
    tiles: Tiles, variant: int, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray | None:
    """Where those rows and columns of tiles cross. None if all are."""
    if ((patterns := tiles.lookup(variant, *np.ix_(rows, columns))) == WHOLE).all():
        return None
    kept = cropped(tiles.entries(patterns), rows, columns, tiles.shape)
    return None if kept.all() else kept


def _used(
    work: Work,
    rows: np.ndarray,
    inner: np.ndarray,
    columns: np.ndarray,
    masks: tuple[MaybeArray, ...],
) -> tuple[np.ndarray, np.ndarray]:
    m, k, n = map(entry_count, (rows, inner, columns), work.sizes)
    kept, a, b = (
        np.ones(shape, "f") if x is None else x.astype("f")
        for x, shape in zip(masks, [(m, n), (m, k), (k, n)], strict=True)
    )
    return a * (kept @ b.T) > 0, b * (a.T @ kept) > 0


def multiply(operands: Operands, cut: Cut, backend: Backend) -> np.ndarray:
    """Fill `out` with scale * (a @ b) where it is kept, or with its softmax. Returns `invalid`."""
    work, xp, variants = operands.work, backend.xp, operands.picks[:, 2]
    order, invalid = np.argsort(variants, kind="stable"), xp.zeros(len(variants), bool)
    for numbers in np.split(order, np.flatnonzero(np.diff(variants[order])) + 1):
        variant, device = int(variants[numbers[0]]), str(operands.out.device)
        panels = work.derived((variant, cut, device), partial(panels_of, work, variant, cut, xp))
        entries = max((_largest_matrix(work, panel) for panel in panels), default=1)
        room = backend.tuning.panel_bytes
        length = max(1, room // (entries * accumulated_in(operands.out.dtype).itemsize))
        run = partial(_run, operands, invalid, panels, numbers, length, xp)
        on_cores(run, (len(numbers), *work.sizes[::2]), backend.tuning.threads)
    return backend.to_host(invalid) if operands.is_checked else np.zeros(0, bool)


def _largest_matrix(work: Work, panel: Panel) -> int:
    m, k, n = map(entry_count, panel[:3], work.sizes)
    return max(m * k, k * n, m * n)


def _run(
    operands: Operands,
    flags: Array,
    panels: list[Panel],
    numbers: np.ndarray,
    length: int,
    xp: ArrayModule,
    part: slice,
) -> None:
    work = operands.work
    sizes = [tuple(map(entry_count, x[:3], work.sizes)) for x in panels]
    is_whole = isinstance(work.out, Dense) and sizes == [work.sizes]
    # Only the dense product's panel may have tiles that the result does not hold.
    covered = sum(m * n for m, _, n in sizes)
    is_covered = is_whole or (work.sizes not in sizes and covered == operands.out[0].size)
    for first in range(part.start, part.stop, length):
        some = numbers[first : min(first + length, part.stop)]
        a = operands.a[index_of(operands.picks[some, 0], xp)]
        b = operands.b[index_of(operands.picks[some, 1], xp)]
        index, invalid = index_of(some, xp), xp.zeros(len(some), bool)
        out = operands.out[index]
        if not is_covered:
            out[...] = 0
        with np.errstate(all="ignore"):
            for panel in panels:
                in_place = is_whole and out.dtype == accumulated_in(out.dtype)
                found = _product(operands, panel, a, b, out if in_place else None, xp)
                found = _finished(operands, panel, found, invalid, xp)
                if found is not out:
                    work.out.scatter(found, out, panel.rows, panel.columns, xp)
        flags[index] = invalid
        if not isinstance(index, slice):
            operands.out[index] = out


def index_of(numbers: np.ndarray, xp: ArrayModule) -> Rows:
    """A slice where one will do, since that copies nothing."""
    steps = set(np.diff(numbers).tolist()) or {1}
    if len(steps) == 1 and (step := steps.pop()) > 0:
        return slice(int(numbers[0]), int(numbers[-1]) + 1, step)
    return xp.asarray(numbers)


def _product(
    operands: Operands, panel: Panel, a: Array, b: Array, out: MaybeArray, xp: ArrayModule
) -> Array:
    work, dtype = operands.work, accumulated_in(operands.out.dtype)
    if not len(panel.inner):
        return xp.zeros((len(a), *map(entry_count, panel[:3:2], work.sizes[::2])), dtype)
    a = work.a.gather(a, panel.rows, panel.inner, xp)
    if work.transpose_b:
        b = work.b.gather(b, panel.columns, panel.inner, xp).swapaxes(1, 2)
    else:
        b = work.b.gather(b, panel.inner, panel.columns, xp)
    a, b = (
        x if kept is None else xp.where(kept, x, 0)
        for x, kept in ((a, panel.a_kept), (b, panel.b_kept))
    )
    return accurate_product(a, b, dtype, xp, out)


def _finished(
    operands: Operands, panel: Panel, found: Array, invalid: Array, xp: ArrayModule
) -> Array:
    if operands.scale != 1:
        found *= operands.scale
    hidden = None if panel.kept is None else ~panel.kept
    if hidden is not None:
        xp.copyto(found, 0, where=hidden)
    if not operands.softmax:
        found = found.astype(operands.out.dtype, copy=False)
    invalid |= ~xp.isfinite(largest_entries(found, xp))
    if operands.softmax:
        if hidden is not None:
            xp.copyto(found, -math.inf, where=hidden)
        found -= xp.maximum(found.max(axis=2, keepdims=True), float(np.finfo(found.dtype).min))
        xp.exp(found, out=found)
        found /= xp.maximum(found.sum(axis=2, keepdims=True), 1)  # less only for an empty row
    return found
