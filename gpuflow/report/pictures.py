"""Drawing levels, curves, maps and level statistics. Each reads a bounded part of the store."""

import math
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gpuflow.floquet.results.gap_ratio import gap_ratios
from gpuflow.report.selection import View, thinned

_MOST_ALONG_A_CURVE = 2000
_MOST_LEVELS_DRAWN = 200_000
MOST_ALONG_A_MAP = 800
FLAGGED, MISSING = "#e8262d", "#bdbdbd"
_BINS = 20


def _label(array: xarray.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


def real_values(array: xarray.DataArray, view: View) -> tuple[np.ndarray, str]:
    """Its values at the good points, and their label. Of complex ones, the modulus."""
    values = array.where(view.data.status == 1).values
    if np.iscomplexobj(values):
        return abs(values), f"modulus of {_label(array)}"
    return values, _label(array)


def _is_logarithmic(x: np.ndarray) -> bool:
    if len(x) < 3 or x[0] <= 0 or x[-1] < 100 * x[0]:  # fewer decades get crowded labels
        return False
    return bool(np.allclose(np.diff(np.log(x)), np.log(x[1] / x[0])))


def _along(axes: Axes, view: View, flagged: xarray.DataArray, missing: xarray.DataArray) -> Any:
    """Label the one free axis, mark its bad points, and return its values."""
    x = view.data[view.axes[0]].values
    axes.set(xlabel=view.axes[0], xscale="log" if _is_logarithmic(x) else "linear")
    for mask, colour, label in ((flagged, FLAGGED, "flagged"), (missing, MISSING, "missing")):
        if len(bad := x[mask.values]):
            style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(bad, 0 * bad, "^", color=colour, label=label, **style)
            axes.legend(loc="upper right")
    return x


def thinned_spectra(view: View) -> tuple[View, xarray.DataArray, xarray.DataArray]:
    count = view.data.sizes["level"]
    return thinned(view, min(_MOST_ALONG_A_CURVE, max(2, _MOST_LEVELS_DRAWN // count)))


def levels(figure: Figure, view: View, name: str, colour: str | None) -> None:
    axes, count = figure.subplots(), view.data.sizes["level"]
    view, flagged, missing = thinned_spectra(view)
    energies, edge = real_values(view.data[name], view)[0], view.omega().values / 2
    shades, label = np.broadcast_to(np.arange(count), energies.shape), "level"
    if colour is not None:
        shades, label = real_values(view.data[colour], view)
    finite = shades[np.isfinite(shades)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    style: dict[str, Any] = {"norm": Normalize(low, high), "cmap": "viridis"}
    is_tracked = "overlap" in view.data
    if not view.axes:
        axes.set_xlabel("level")
        drawn: Any = axes.scatter(np.arange(count), energies, c=shades, **style)
        axes.hlines([-edge, edge], -0.5, count - 0.5, colors="0.6", linestyles="--", linewidths=0.8)
    else:
        x = _along(axes, view, flagged, missing)
        axes.plot(x, -edge, x, edge, color="0.6", linestyle="--", linewidth=0.8)
        dots = np.stack([np.broadcast_to(x[:, None], energies.shape), energies], axis=-1)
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


def curve(axes: Axes, view: View, name: str) -> None:
    view, flagged, missing = thinned(view, _MOST_ALONG_A_CURVE)
    values, label = real_values(view.data[name], view)
    axes.plot(_along(axes, view, flagged, missing), values, marker="." if len(values) < 100 else "")
    axes.set_ylabel(label)


def matrix(figure: Figure, view: View, name: str) -> None:
    """The entries of one point's result."""
    array = view.data[name]
    stride = math.ceil(max(array.shape) / MOST_ALONG_A_MAP)
    values, label = real_values(array[::stride, ::stride], view)
    axes, (rows, columns) = figure.subplots(), array.shape
    image = axes.imshow(values, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    figure.colorbar(image, label=label)
    axes.set(ylabel=array.dims[0], xlabel=array.dims[1])
    axes.locator_params(integer=True)


def colour_map(figure: Figure, view: View, name: str, logarithmic: bool = False) -> None:
    view, flagged, missing = thinned(view, MOST_ALONG_A_MAP)
    values, label = real_values(view.data[name], view)
    axes, (x, y) = figure.subplots(), (view.data[axis].values for axis in view.axes)
    mesh: dict[str, Any] = {"shading": "nearest", "rasterized": True}
    # Where the sign changes, zero is white.
    is_signed = (values < -1e-9).any() and (values > 1e-9).any()
    colours: dict[str, Any] = {"cmap": "BrBG", "norm": CenteredNorm()} if is_signed else {}
    if logarithmic and (values > 0).any():
        values, colours = np.maximum(values, values[values > 0].min()), {"norm": LogNorm()}
    figure.colorbar(axes.pcolormesh(x, y, values.T, **mesh, **colours), label=label)
    patches = []
    for mask, colour, meaning in ((missing, MISSING, "missing"), (flagged, FLAGGED, "flagged")):
        if mask.any():
            marked = np.where(mask.values.T, 1, math.nan)
            axes.pcolormesh(x, y, marked, cmap=ListedColormap([colour]), **mesh)
            patches.append(Patch(color=colour, label=meaning))
    if patches:
        figure.legend(handles=patches, loc="outside lower right", ncols=2)
    axes.set(xlabel=view.axes[0], ylabel=view.axes[1])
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


def ratio_density(r: np.ndarray, beta: int) -> Any:
    """The density of the gap ratio: Poisson's for β = 0, else the COE's or CUE's surmise."""
    if not beta:
        return 2 / (1 + r) ** 2
    normal = {1: 8 / 27, 2: 4 * math.pi / (81 * math.sqrt(3))}[beta]
    return 2 / normal * (r + r * r) ** beta / (1 + r + r * r) ** (1 + 1.5 * beta)


def statistics(figure: Figure, view: View) -> None:
    if view.axes:
        figure.set_size_inches(10, 4.2)
        left, axes = figure.subplots(1, 2)
        curve(left, view, "gap_ratio")
    else:
        axes = figure.subplots()
    view = thinned(view, max(2, _MOST_LEVELS_DRAWN // view.data.sizes["level"]))[0]
    levels = np.sort(real_values(view.data.quasienergy, view)[0])
    ratios = gap_ratios(levels, view.omega().values, np)
    groups = {"all points" if view.axes else "this point": ratios}
    if view.axes and not ((x := view.data[view.axes[0]].values) % 1 == 0).all():
        # Only samples, which are numbered, may be pooled: other axes change the statistics.
        good = np.flatnonzero(np.isfinite(ratios[:, 0]))
        groups = {f"{view.axes[0]} = {x[k]:.4g}": ratios[k] for k in (*good[:1], *good[1:][-1:])}
    for label, found in groups.items():
        if len(found := found[np.isfinite(found)]):
            axes.hist(found, _BINS, range=(0, 1), density=True, alpha=0.45, label=label)
    r = np.linspace(0, 1, 200)
    ensembles = [("Poisson", 0.386, ":"), ("COE", 0.53, "-"), ("CUE", 0.6, "--")]
    for beta, (name, mean, dashes) in enumerate(ensembles):
        axes.plot(r, ratio_density(r, beta), dashes, color="0.15", label=f"{name}, mean {mean}")
        if view.axes:
            left.axhline(mean, linestyle=dashes, color="0.15", linewidth=0.8)
    axes.set(
        xlabel="ratio of neighbouring gaps, min/max", ylabel="probability density", xlim=(0, 1)
    )
    axes.legend(fontsize="small")
