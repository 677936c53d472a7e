"""Drawing the ratios of neighbouring gaps beside those of the standard ensembles."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpuflow.floquet.spectrum import zone_gaps
from gpuflow.measure.gap_ratio import gap_ratios
from gpuflow.report.opening import workflow_of
from gpuflow.report.pictures import MOST_LEVELS_DRAWN, curve, real_values
from gpuflow.report.selection import View, thinned

_BINS = 20


def ratio_density(r: np.ndarray, beta: int) -> Any:
    """The density of the gap ratio: Poisson's for β = 0, else the COE's or CUE's surmise."""
    if not beta:
        return 2 / (1 + r) ** 2
    normal = {1: 8 / 27, 2: 4 * math.pi / (81 * math.sqrt(3))}[beta]
    return 2 / normal * (r + r * r) ** beta / (1 + r + r * r) ** (1 + 1.5 * beta)


def level_statistics(figure: Figure, view: View) -> None:
    if view.axes:
        figure.set_size_inches(10, 4.2)
        left, axes = figure.subplots(1, 2)
        curve(left, view, "gap_ratio")
    else:
        axes = figure.subplots()
    view = thinned(view, max(2, MOST_LEVELS_DRAWN // view.data.sizes["level"]))[0]
    levels = np.sort(real_values(view.data.quasienergy, view)[0])
    ratios = gap_ratios(levels, view.omega().values, np)
    if workflow_of(view.data).get("nearest"):  # the widest gap is the rest of the zone
        gaps = zone_gaps(levels, view.omega().values, np)
        is_outer = gaps == gaps.max(axis=-1, keepdims=True)
        ratios[is_outer | np.roll(is_outer, 1, axis=-1)] = math.nan
    groups = {"all points" if view.axes else "this point": ratios}
    if view.axes and not ((x := view.data[view.axes[0]].values) % 1 == 0).all():
        # Only samples, which are numbered, may be pooled: other axes change the statistics.
        good = np.flatnonzero(np.isfinite(ratios).any(axis=1))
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
