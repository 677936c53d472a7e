"""A curve for each size, and the mean over an axis with its standard error."""

from collections.abc import Callable, Sequence

import numpy as np
import xarray
from matplotlib import colormaps
from matplotlib.figure import Figure

from gpuflow.errors import WorkflowError, listed, suggestion
from gpuflow.report.pictures import MOST_IN_A_LEGEND, curve, note_left_out
from gpuflow.report.selection import View

_MOST_CURVES = 32


def require_axis(axes: Sequence[str], axis: str) -> None:
    if axis not in axes:
        hint = suggestion(axis, axes) or f"; there are {listed(axes)}"
        raise WorkflowError(f"--mean: there is no axis '{axis}' left to average over{hint}")


def averaged(view: View, values: xarray.DataArray) -> tuple[View, xarray.DataArray | None]:
    """A view of only these values, or of their mean over the good points; and its error."""
    name, status, error = str(values.name), view.data.status, None
    if (axis := view.mean) is not None:
        label = values.attrs.get("long_name", name)
        values = (abs(values) if values.dtype.kind == "c" else values).where(status == 1)
        count, mean = values.count(axis), values.sum(axis)
        mean = mean / count.where(count > 0)
        error = (((values - mean) ** 2).sum(axis) / (count * (count - 1)).where(count > 1)) ** 0.5
        values = mean.assign_attrs(long_name=f"{label}, mean over {axis}")
        status = status.max(axis).where(count == 0, 1)
    data = xarray.Dataset({name: values, "status": status}, attrs=view.data.attrs)
    return view._replace(data=data), error


def curves(figure: Figure, view: View, values_of: Callable[[View], xarray.DataArray]) -> None:
    """One along the first axis, for each value of any second."""
    axes, (first, *others) = figure.subplots(), view.axes
    members = {"": view}
    if others:
        labels = view.data[family := others[0]].values
        places = range(0, len(labels), -(-len(labels) // _MOST_CURVES))
        parts = {f"{family} = {labels[k]:.6g}": view.data.isel({family: k}) for k in places}
        members = {k: view._replace(data=x, axes=(first,)) for k, x in parts.items()}
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(members)))
    for (label, member), colour in zip(members.items(), colours, strict=True):
        values = values_of(member)
        member, error = averaged(member, values)
        curve(axes, member, str(values.name), error, label=label, color=colour)
    if others:
        lines = [x for x in axes.lines if x.get_label() in members]
        axes.legend(handles=lines[:: -(-len(lines) // MOST_IN_A_LEGEND)])
    if view.mean is not None:
        note_left_out(figure, view.data.status > 1, view.data.status == 0)
