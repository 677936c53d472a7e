"""Drawing singular values."""

import numpy as np
import xarray
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from gpuflow.report import pictures
from gpuflow.report.selection import View, thinned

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
