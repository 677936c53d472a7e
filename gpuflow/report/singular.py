"""Drawing singular values, and a singular vector as a pattern."""

import math
from itertools import combinations

import numpy as np
import xarray
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from gpuflow.report import pictures
from gpuflow.report.selection import View, thinned

VECTOR_SIDES = {"u": "row", "vh": "column"}
_SPARSEST_GRID = 20  # places for each entry
_MOST_CURVES = 100
_MOST_DOTS = 64


def singular_values(figure: Figure, view: View) -> None:
    """Over two axes a map of the smallest, as for a pseudospectrum. Else a curve per point."""
    if len(view.axes) == 2:
        last = view.data.singular_value.isel(component=-1, drop=True)
        last = last.assign_attrs(long_name="smallest singular value")
        data = xarray.Dataset({"last": last, "status": view.data.status})
        pictures.colour_map(figure, view._replace(data=data), "last", logarithmic=True)
        return
    view, flagged, missing = thinned(view, _MOST_CURVES)
    values = np.atleast_2d(pictures.real_values(view.data.singular_value, view)[0])
    axes, shades = (
        figure.subplots(),
        view.data[view.horizontal].values if view.axes else np.zeros(1),
    )
    if (values > 0).any():
        axes.set_yscale("log")
        values = np.where(values > 0, values, np.nan)
    component = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    curves = LineCollection(list(np.stack([component, values], 2)), array=shades, linewidths=1)
    axes.add_collection(curves)
    if values.shape[1] <= _MOST_DOTS:
        axes.scatter(component, values, s=8, c=np.repeat(shades, values.shape[1]))
    axes.autoscale_view()
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="component", ylabel="singular value")
    if view.axes:
        figure.colorbar(curves, label=view.horizontal)
    pictures.note_left_out(figure, flagged, missing)


def pattern(figure: Figure, view: View, name: str) -> None:
    """One vector of `u` or `vh`: a map if its side joins two dimensions, and else a curve.

    If the side has no coordinate and no component is selected, all are drawn as a matrix.
    """
    side = VECTOR_SIDES[name]
    if "component" not in view.fixed and all(x.dims != (side,) for x in view.data.coords.values()):
        pictures.matrix(figure, view, name)
        return
    vector = view.data[name].isel(component=int(view.fixed.setdefault("component", 0)), drop=True)
    along = [str(k) for k, x in vector.coords.items() if x.dims == (side,) and k != side]
    vector, status = vector.compute(), view.data.status.compute()
    if joined := _joined_pair(vector, along):
        vector = (
            vector.reset_coords(drop=True)
            .drop_vars(side, errors="ignore")
            .assign_coords({dim: (side, _as_numbers(view.data[dim].values)) for dim in joined})
        )
        vector = vector.set_index({side: tuple(joined)}).unstack(side).transpose(*reversed(joined))
    else:
        label = along[0] if len(along) == 1 and vector[along[0]].dtype.kind in "iuf" else side
        places = _as_numbers(vector[label].values)
        vector = xarray.DataArray(vector.values, {label: places}, [label], attrs=vector.attrs)
    data = xarray.Dataset({name: vector, "status": status.broadcast_like(vector)})
    view = view._replace(data=data, axes=tuple(map(str, vector.dims)))
    if joined:
        pictures.colour_map(figure, view, name)
    else:
        pictures.curve(figure.subplots(), view, name)


def _joined_pair(vector: xarray.DataArray, along: list[str]) -> list[str]:
    """Two coordinates that tell the entries apart on a grid, the slower first; or none.

    A land mask may have left out many of the grid's places.
    """
    codes = {name: np.unique(vector[name].values, return_inverse=True)[1] for name in along}
    for pair in combinations(sorted(along, key=lambda x: np.count_nonzero(np.diff(codes[x]))), 2):
        shape = [int(codes[name].max()) + 1 for name in pair]
        if min(shape) > 1 and math.prod(shape) <= _SPARSEST_GRID * vector.size:
            places = np.ravel_multi_index([codes[name] for name in pair], shape)
            if max(shape) < len(np.unique(places)) == vector.size:
                return list(pair)
    return []


def _as_numbers(values: np.ndarray) -> np.ndarray:
    """Dates and labels are shown by their position."""
    return values if values.dtype.kind in "iuf" else np.unique(values, return_inverse=True)[1]
