"""`samples` and `square`: periodic waveforms that are given by their values."""

import math
from collections.abc import Sequence

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.expr import real
from gpuflow.expr.language import algebra
from gpuflow.expr.language.values import Value, as_list, as_scalar, is_list, kind
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.waveforms import Waveforms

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
    closed = np.concatenate([values, values[:, :1]], axis=1)
    if between == "cubic" and values.shape[1] > 1:
        from scipy.interpolate import CubicSpline  # slow to import, and seldom needed

        spline = CubicSpline(np.arange(closed.shape[1]), closed, axis=1, bc_type="periodic")
        pieces = spline.c[::-1].T
    else:
        pieces = np.stack([values] if between == "hold" else [values, np.diff(closed)], axis=2)
    return real.waveform(Waveforms(pieces), place, row)
