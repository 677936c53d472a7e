"""Inputs are paired by position, so their coordinates must not say otherwise."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.stacks import Stack


class Input(NamedTuple):
    key: str
    stack: Stack
    matrix: tuple[str, str] | None  # what its rows and columns run along; None in blocks


class _Labelled(NamedTuple):
    key: str
    name: str
    places: tuple[str, ...]  # the dimensions of the product that it runs along
    values: np.ndarray


def require_agreeing_coordinates(inputs: Iterable[Input]) -> None:
    """Refuse two that share a name but not their values, or their values but not the order."""
    found = [x for given in inputs for x in _labelled(given)]
    for a, b in combinations(found, 2):
        is_comparable = a.key != b.key and (a.places, a.values.shape) == (b.places, b.values.shape)
        if not is_comparable or _are_equal(a.values, b.values):
            continue
        if a.name == b.name:
            cause = f"its coordinate '{b.name}' differs from that of {a.key}"
        elif a.values.ndim == 1 and _is_reordering(a.values, b.values):
            cause = (
                f"its coordinate '{b.name}' has the values of {a.key}'s '{a.name}' in another order"
            )
        else:
            continue
        raise WorkflowError(
            f"{cause}, and inputs are paired by position; put them in the same order", (b.key,)
        )


def _labelled(given: Input) -> Iterable[_Labelled]:
    own_axes = 3 if given.matrix is None else 2
    matrix = dict(zip((-2, -1), given.matrix or (), strict=False))
    for name, axes, values in given.stack.positions:
        if all(axis < -own_axes or axis in matrix for axis in axes):
            places = [matrix.get(axis, f"leading {axis + own_axes}") for axis in axes]
            order = np.argsort(places).tolist()
            yield _Labelled(given.key, name, tuple(sorted(places)), values.transpose(order))


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    kinds = {a.dtype.kind, b.dtype.kind}
    if kinds <= set("iufc") and kinds & set("fc"):
        rounding = 4 * max(np.finfo(x.dtype).eps for x in (a, b) if x.dtype.kind in "fc")
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=rounding * scale, equal_nan=True)
    if kinds == {"M"}:
        return np.array_equal(a, b, equal_nan=True)
    return np.array_equal(_as_text(a), _as_text(b))


def _is_reordering(a: np.ndarray, b: np.ndarray) -> bool:
    if {a.dtype.kind, b.dtype.kind} <= set("iufM"):
        return _are_equal(np.sort(a), np.sort(b))
    return sorted(_as_text(a)) == sorted(_as_text(b))


def _as_text(values: np.ndarray) -> np.ndarray:
    return np.array(values.tolist(), str)
