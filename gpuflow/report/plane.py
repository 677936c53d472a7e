"""Drawing spectra in the complex plane."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from gpuflow.report.pictures import note_left_out, real_values, thinned_spectra
from gpuflow.report.selection import View


def complex_plane(figure: Figure, view: View, name: str, colour: str | None) -> None:
    """Coloured by a result with a value for each level, or else by the free axis."""
    view, flagged, missing = thinned_spectra(view)
    axes, values = figure.subplots(), view.data[name].where(view.data.status == 1).values
    tint: dict[str, Any] = {"color": "#31688e"}
    label = colour or (view.horizontal if view.axes else None)
    if colour is not None:
        shades, label = real_values(view.data[colour], view)
        tint = {"c": shades.ravel()}
    elif label is not None:
        tint = {"c": np.repeat(view.data[label].values, values.shape[-1])}
    size = float(np.clip(30_000 / values.size, 1.5, 24))
    drawn = axes.scatter(values.real.ravel(), values.imag.ravel(), s=size, linewidths=0, **tint)
    drawn.set_rasterized(values.size > 20_000)
    if label is not None:
        figure.colorbar(drawn, label=label)
    if name == "multiplier":
        axes.add_patch(Circle((0, 0), 1, fill=False, color="0.6", linestyle="--", linewidth=0.8))
    axes.set(xlabel=f"real part of the {name}", ylabel=f"imaginary part of the {name}")
    axes.set_aspect("equal", adjustable="datalim")
    note_left_out(figure, flagged, missing)
