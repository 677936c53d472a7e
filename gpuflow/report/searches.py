"""Drawing what a search has found: a fit beside its data, or the waveform of a pulse."""

import numpy as np
import xarray
from matplotlib.figure import Figure

from gpuflow.report.opening import workflow_of
from gpuflow.report.pictures import note_left_out, real_values
from gpuflow.report.selection import View, thinned
from gpuflow.studies.search.fitted import DATA, MODEL, RESIDUAL

_MOST_POINTS = 5000


def varied_names(data: xarray.Dataset) -> list[str]:
    return [name for name in workflow_of(data).get("find", {}).get("vary", ()) if name in data]


def shared_axes(data: xarray.Dataset) -> list[str]:
    """Those along which a search's points share their values."""
    return [x for x in workflow_of(data).get("find", {}).get("over", ()) if x in data.dims]


def along_its_axes(data: xarray.Dataset, name: str) -> xarray.Dataset:
    """Without the shared axes, if that result is stored without them."""
    if not (gone := [x for x in shared_axes(data) if x not in data[name].dims]):
        return data
    status = data.status.min(gone)  # a row that was left out does not spoil a fit
    return data.isel(dict.fromkeys(gone, 0), drop=True).assign(status=status)


def fit(figure: Figure, view: View) -> None:
    """The data and the model, if the residual is a difference of them, above the residuals."""
    view, flagged, missing = thinned(view, _MOST_POINTS)
    residual = real_values(view.data[RESIDUAL], view)[0]
    x = view.data[view.horizontal].values if view.axes else np.arange(residual.size)
    order, has_model = np.argsort(x, kind="stable"), MODEL in view.data
    ratios = [3, 1] if has_model else [1]
    panels = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]

    def in_order(name: str) -> np.ndarray:
        return real_values(view.data[name], view)[0].reshape(len(x), -1)[order]

    if has_model:
        panels[0].plot(x[order], in_order(DATA), "o", color="0.25", markersize=4)[0].set_label(
            "data"
        )
        panels[0].plot(x[order], in_order(MODEL), color="#31688e")[0].set_label("model")
        panels[0].legend()
    values = (name for name in varied_names(view.data) if view.data[name].size == 1)
    found = [(name, float(view.data[name]), float(view.data[f"{name}_error"])) for name in values]
    panels[0].set_title(
        ", ".join(f"{k} = {x:.6g} ± {error:.2g}" for k, x, error in found[:4]), size=9
    )
    panels[-1].axhline(0, color="0.6", linewidth=0.8)
    panels[-1].plot(x[order], in_order(RESIDUAL), "o", color="0.25", markersize=4)
    panels[-1].set(xlabel=view.horizontal if view.axes else "entry", ylabel="residual")
    note_left_out(figure, flagged, missing)


def waveforms(figure: Figure, view: View, names: list[str]) -> None:
    """Each varied list. A sample stands at the start of its part of the waveform."""
    axes, is_held = figure.subplots(), "hold" in view.data.attrs.get("workflow", "")
    for name in names:
        values = real_values(view.data[name], view)[0]
        values, style = np.append(values, values[-1 if is_held else 0]), "steps-post" * is_held
        axes.plot(np.linspace(0, 1, len(values)), values, drawstyle=style or "default", label=name)
    axes.set(xlabel="place in the waveform", ylabel="value found", xlim=(0, 1))
    axes.legend()
    note_left_out(figure, view.data.status > 1, view.data.status == 0)
