"""Drawing levels, curves and maps. Each reads a bounded part of the store."""

import math
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from gpuflow.errors import WorkflowError
from gpuflow.report.selection import View, thinned
from gpuflow.text import printable

_MOST_ALONG_A_CURVE = 2000
MOST_LEVELS_DRAWN = 200_000
MOST_ALONG_A_MAP = 800
FLAGGED, MISSING = "#e8262d", "#bdbdbd"
MOST_IN_A_LEGEND = 10
_DECADES = 1e-6  # the span of a logarithmic map, so that zeros and rounding take no colours


def _label(array: xarray.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


def real_values(array: xarray.DataArray, view: View) -> tuple[np.ndarray, str]:
    """Its values at the good points, and their label. Of complex ones, the modulus."""
    values = array.where(view.data.status == 1).values
    if np.iscomplexobj(values):
        return abs(values), f"modulus of {_label(array)}"
    return values, _label(array)


def _is_logarithmic(x: np.ndarray) -> bool:
    if (
        x.dtype.kind not in "iuf" or x.ndim > 1 or len(x) < 3 or x[0] <= 0 or x[-1] < 100 * x[0]
    ):  # fewer decades get crowded labels
        return False
    return bool(np.allclose(np.diff(np.log(x)), np.log(x[1] / x[0])))


def _along(axes: Axes, view: View, flagged: xarray.DataArray, missing: xarray.DataArray) -> Any:
    """Label the one free axis, mark its bad points, and return its values."""
    x = view.data[view.horizontal].values
    x = (
        x
        if x.dtype.kind in "iuf"
        else np.array([printable(str(label)).replace("$", r"\$") for label in x])
    )
    axes.set(xlabel=view.horizontal, xscale="log" if _is_logarithmic(x) else "linear")
    for mask, colour, label in ((flagged, FLAGGED, "flagged"), (missing, MISSING, "missing")):
        if len(bad := x[mask.values]):
            style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(bad, np.zeros(len(bad)), "^", color=colour, label=label, **style)
            axes.legend(loc="upper right")
    return x


def _positive(values: np.ndarray) -> np.ndarray:
    """For a logarithmic scale, on which zero and less are drawn as the least positive value."""
    if not (values > 0).any() and np.isfinite(values).any():
        raise WorkflowError("--log needs positive values, and there are none")
    return np.asarray(
        np.maximum(values, values.min(where=values > 0, initial=np.nanmax(values, initial=1.0)))
    )


def level_names(view: View, dim: str = "level") -> list[str]:
    label = "state" if "state" in view.data.coords and view.data.state.dims == (dim,) else dim
    return [f"{label} {name}" for name in view.data[label].values]


def thinned_spectra(
    view: View, dim: str = "level"
) -> tuple[View, xarray.DataArray, xarray.DataArray]:
    count = view.data.sizes[dim]
    return thinned(view, min(_MOST_ALONG_A_CURVE, max(2, MOST_LEVELS_DRAWN // count)))


def levels(figure: Figure, view: View, name: str, colour: str | None) -> None:
    axes, numbers = figure.subplots(), view.data.level.values
    view, flagged, missing = thinned_spectra(view)
    energies, edge = real_values(view.data[name], view)[0], view.omega().values / 2
    if view.log:
        energies, edge = _positive(energies), edge * math.nan
        axes.set_yscale("log")
    shades, label = np.broadcast_to(numbers, energies.shape), "level"
    if colour is not None:
        shades, label = real_values(view.data[colour], view)
    finite = shades[np.isfinite(shades)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    style: dict[str, Any] = {"norm": Normalize(low, high), "cmap": "viridis"}
    is_tracked = "overlap" in view.data
    if not view.axes:
        axes.set_xlabel("level")
        drawn: Any = axes.scatter(numbers, energies, c=shades, **style)
        axes.hlines(
            [-edge, edge],
            numbers.min() - 0.5,
            numbers.max() + 0.5,
            colors="0.6",
            linestyles="--",
            linewidths=0.8,
        )
    else:
        x = _along(axes, view, flagged, missing)
        axes.plot(x, -edge, x, edge, color="0.6", linestyle="--", linewidth=0.8)
        dots = np.stack([np.broadcast_to(x[:, None], energies.shape), energies], axis=-1)
        # Labels can change hands at a crossing, and then a line would join two different levels.
        if is_tracked and view.data.overlap.attrs.get("along") == view.axes[0]:
            style |= {"linewidths": 1.6, "capstyle": "round"}
            drawn = LineCollection(list(joining(dots, edge)), array=shades[1:].ravel(), **style)
            axes.add_collection(drawn)
        else:  # without tracking, which level continues which is not known
            size = float(np.clip(30_000 / energies.size, 1, 16))
            tint = {"c": shades.ravel(), **style} if colour is not None else {"color": "#31688e"}
            drawn = axes.scatter(
                dots[..., 0].ravel(), energies.ravel(), s=size, linewidths=0, **tint
            )
        if (reach := np.nanmax(abs(energies), initial=0)) and reach < edge.min() / 2:
            axes.set_ylim(-1.3 * reach, 1.3 * reach)  # the zone's edges are far from any level
        drawn.set_rasterized(energies.size > 20_000)
    axes.set_ylabel(name)
    if colour is not None or (is_tracked and isinstance(drawn, LineCollection)):
        figure.colorbar(drawn, label=label)


def joining(dots: np.ndarray, edge: np.ndarray) -> np.ndarray:
    """Segments between neighbouring dots (points, levels, 2); NaN where a level leaves the zone."""
    segments = np.stack([dots[:-1], dots[1:]], axis=2)
    segments[abs(np.diff(dots[..., 1], axis=0)) > edge[1:, None]] = math.nan
    return segments.reshape(-1, 2, 2)


def _marks(view: View, count: int) -> dict[str, Any]:
    if view.is_scatter:
        return {"marker": ".", "linestyle": ""}
    return {"marker": "." if count < 100 else ""}


def curve(
    axes: Axes, view: View, name: str, error: xarray.DataArray | None = None, **style: Any
) -> None:
    if error is not None:
        view = view._replace(data=view.data.assign({"<error>": error}))
    view, flagged, missing = thinned(view, _MOST_ALONG_A_CURVE)
    values, label = real_values(view.data[name], view)
    x, values = _along(axes, view, flagged, missing), _positive(values) if view.log else values
    (line,) = axes.plot(x, values, **_marks(view, len(values)), **style)
    if error is not None:
        bars = view.data["<error>"].values
        axes.errorbar(x, values, bars, fmt="none", color=line.get_color(), linewidth=1)
    axes.set(ylabel=label, yscale="log" if view.log else "linear")


def level_curves(figure: Figure, view: View, name: str, dim: str = "level") -> None:
    """A result with a value for each level, or for each entry along another dimension."""
    axes, numbers = figure.subplots(), view.data[dim].values
    numbers = numbers if numbers.dtype.kind in "iuf" else np.arange(len(numbers))
    view, flagged, missing = thinned_spectra(view, dim)
    values, label = real_values(view.data[name], view)
    values = _positive(values) if view.log else values
    axes.set(ylabel=label, yscale="log" if view.log else "linear")
    if not view.axes:
        axes.plot(numbers, values, "o")
        axes.set_xlabel(dim)
        axes.locator_params(axis="x", integer=True)
        return
    x = _along(axes, view, flagged, missing)
    lines = axes.plot(
        x,
        values,
        **_marks(view, len(x)),
        label=level_names(view, dim) if len(numbers) > 1 else level_names(view, dim)[0],
    )
    if len(numbers) <= MOST_IN_A_LEGEND:
        axes.legend()
        return
    shades = ScalarMappable(Normalize(numbers.min(), numbers.max()), "viridis")
    for line, colour in zip(lines, shades.to_rgba(numbers), strict=True):
        line.set(color=colour, linewidth=1)
    figure.colorbar(shades, ax=axes, label=dim)


def matrix(figure: Figure, view: View, name: str) -> None:
    """The entries of one point's result."""
    array = view.data[name]
    stride = math.ceil(max(array.shape) / MOST_ALONG_A_MAP)
    values, label = real_values(array[::stride, ::stride], view)
    axes, (rows, columns) = figure.subplots(), array.shape
    values, norm = (_positive(values), "log") if view.log else (values, "linear")
    image = axes.imshow(values, norm=norm, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    figure.colorbar(image, label=label)
    axes.set(ylabel=array.dims[0], xlabel=array.dims[1])
    axes.locator_params(integer=True)


def colour_map(
    figure: Figure | SubFigure, view: View, name: str, logarithmic: bool = False
) -> None:
    view, flagged, missing = thinned(view, MOST_ALONG_A_MAP)
    values, label = real_values(view.data[name], view)
    axes, across, up = figure.subplots(), view.data[view.horizontal], view.data[view.axes[1]]
    if across.dtype.kind not in "iuf":
        raise WorkflowError(f"--x: a map needs numbers, but {view.horizontal} is text")
    x, y = (x.T.values for x in (xarray.broadcast(across, up) if across.ndim > 1 else (across, up)))
    mesh: dict[str, Any] = {"shading": "nearest", "rasterized": True}
    # Where the sign changes, zero is white.
    is_signed = (values < -1e-9).any() and (values > 1e-9).any()
    colours: dict[str, Any] = {"cmap": "BrBG", "norm": CenteredNorm()} if is_signed else {}
    if (view.log and np.isfinite(values).any()) or (logarithmic and (values > 0).any()):
        values = _positive(values)
        colours = {
            "norm": LogNorm(
                max(np.nanmin(values), _DECADES * np.nanmax(values)) if view.log else None
            )
        }
    figure.colorbar(axes.pcolormesh(x, y, values.T, **mesh, **colours), label=label)
    patches = []
    for mask, colour, meaning in ((missing, MISSING, "missing"), (flagged, FLAGGED, "flagged")):
        if mask.any():
            marked = np.where(mask.values.T, 1, math.nan)
            axes.pcolormesh(x, y, marked, cmap=ListedColormap([colour]), **mesh)
            patches.append(Patch(color=colour, label=meaning))
    if patches:
        figure.legend(handles=patches, loc="outside lower right", ncols=2)
    axes.set(xlabel=view.horizontal, ylabel=view.axes[1])
    if _is_logarithmic(x):
        axes.set(xscale="log", xlim=(x[0], x[-1]))
    if _is_logarithmic(y):
        axes.set(yscale="log", ylim=(y[0], y[-1]))


def note_left_out(figure: Figure, flagged: xarray.DataArray, missing: xarray.DataArray) -> None:
    """Say in a legend that bad points are left out, in a picture that has no place for them."""
    kinds = ((flagged, FLAGGED, "flagged"), (missing, MISSING, "missing"))
    notes = [Patch(color=c, label=f"{kind} points left out") for m, c, kind in kinds if m.any()]
    if notes:
        figure.legend(handles=notes, loc="outside lower right", ncols=2)
