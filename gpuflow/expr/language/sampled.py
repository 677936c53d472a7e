"""`samples` and `square`: periodic waveforms that are given by their values."""

import math
from collections.abc import Sequence

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr import real
from gpuflow.expr.free import Free
from gpuflow.expr.grid import FREE
from gpuflow.expr.language import algebra
from gpuflow.expr.language.values import Value, as_list, as_scalar, is_list, kind
from gpuflow.expr.matrices import recipe
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.waveforms import PointWaveforms, Waveforms

_KINDS = ("hold", "linear", "cubic")


def square(x: Value) -> Value:
    return samples(np.array([1.0, -1.0]), algebra.divide(x, Scalar.of(math.tau)), "hold")


def samples(w: Value, x: Value, between: Value = "linear") -> Value:
    if not isinstance(between, str) or between not in _KINDS:
        found = (
            f"'{between}'{suggestion(between, _KINDS)}"
            if isinstance(between, str)
            else kind(between)
        )
        raise WorkflowError(
            f"the third argument of samples is 'hold', 'linear' or 'cubic', not {found}"
        )
    if not is_list(w) or not isinstance(w, tuple | np.ndarray) or not len(w):
        raise WorkflowError(f"samples needs a flat list of numbers, but was given {kind(w)}")
    if is_list(x):
        return algebra.entry_by_entry(lambda entry: samples(w, entry, between), x)
    limits.require_within(len(w), limits.LIST_LENGTH, f"{len(w):,} samples are")
    place = as_scalar(x, "the place in a waveform").as_real("the place in a waveform")
    if isinstance(w, np.ndarray):
        return Scalar(*(_waveform(part[None], ZERO, place, between) for part in (w.real, w.imag)))
    entries = [as_scalar(entry, "a sample") for entry in as_list(w, "the samples")]
    if any(entry.timed for entry in entries):
        raise WorkflowError("a sample cannot depend on the time t")
    parts = [z.re for z in entries], [z.im for z in entries]
    return Scalar(*(_varying(part, place, between) for part in parts))


def _varying(entries: Sequence[Real], place: Real, between: str) -> Real:
    """A waveform is linear in its samples, so those that share a varying factor make one term."""
    if len(entries) > 1 and any(FREE in x.axes for x in entries):
        return _of_each_point(entries, place, between)
    groups: dict[tuple[Real, Real], dict[int, np.ndarray | float]] = {}
    for k, entry in enumerate(entries):
        value, factor = real.split_constant(entry)
        parts = real.factors(factor)
        # The entries of a table's row that an axis picks all look it up with the same index.
        chosen = next((part for part in parts if part.op == "lookup"), None)
        if chosen is None:
            groups.setdefault((factor, ZERO), {})[k] = value
        else:
            rest = real.multiply(ONE, *(part for part in parts if part is not chosen))
            groups.setdefault((rest, chosen.args[0]), {})[k] = value * chosen.data
    subject = f"the samples depend on the axes in {len(groups):,} different ways, which is"
    limits.require_within(len(groups), limits.WAVEFORM_TERMS, subject)
    terms = []
    for (factor, row), columns in groups.items():
        table = np.zeros((max(map(np.size, columns.values())), len(entries)))
        for k, column in columns.items():
            table[: np.size(column), k] = column
        terms.append(real.multiply(factor, _waveform(table, row, place, between)))
    return real.add(*terms)


def _waveform(values: np.ndarray, row: Real, place: Real, between: str) -> Real:
    """One of the rows of values (rows, N)."""
    if not values.any():
        return ZERO
    return real.waveform(Waveforms(_pieces(values, between)), place, row)


def _of_each_point(entries: Sequence[Real], place: Real, between: str) -> Real:
    """For samples that a study sets, of which there are too many for a term each."""
    whole = entries[0].data[0] if entries[0].op == "entry" else None
    if not isinstance(whole, Free) or whole.entries() != entries:
        whole = recipe(_side_by_side, (len(entries),), *entries)
    waveforms = PointWaveforms(len(entries), 2 ** _KINDS.index(between))
    length = waveforms.cells * waveforms.terms
    # Each slice of time, of which there is one for each cell, gets a copy of all the pieces.
    pieces = recipe(_flat_pieces, (length,), whole, between, peak_entries=length * len(entries))
    return real.waveform(waveforms, place, real.column(pieces, length))


def _side_by_side(backend: Backend, *values: Array) -> Array:
    return backend.xp.stack(values, axis=1)


def _flat_pieces(backend: Backend, values: Array, between: str) -> Array:
    if between == "hold":
        return values
    on_host = backend.to_host(values)
    pieces = _pieces(np.nan_to_num(on_host, posinf=0, neginf=0), between).reshape(len(values), -1)
    return backend.xp.asarray(pieces + 0 * on_host.sum(axis=1, keepdims=True))


def _pieces(values: np.ndarray, between: str) -> np.ndarray:
    """From (rows, N) to (rows, N, terms)."""
    closed = np.concatenate([values, values[:, :1]], axis=1)
    if between == "cubic" and values.shape[1] > 1:
        from scipy.interpolate import CubicSpline  # slow to import, and seldom needed

        spline = CubicSpline(np.arange(closed.shape[1]), closed, axis=1, bc_type="periodic")
        return np.asarray(spline.c[::-1].T)
    return np.stack([values] if between == "hold" else [values, np.diff(closed)], axis=2)
