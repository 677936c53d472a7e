"""The winding number of Rudner, Lindner, Berg and Levin, Phys. Rev. X 3, 031005 (2013)."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import xarray

from gpuflow.analysis import gaps, planes
from gpuflow.analysis.chern import Flux
from gpuflow.backends.stacks import dagger, frobenius
from gpuflow.errors import WorkflowError
from gpuflow.report.opening import ResultOrPath, opened

_LONGEST_STEP = 1.3  # about the norm of V - 1, for the link V between neighbours
_NEARLY_WHOLE = 0.25
_ERROR_PER_STEP = 1 / 8  # of a cell's share, in proportion to its squared edges


def winding_number(result: ResultOrPath, over: Sequence[str], gap: float) -> xarray.DataArray:
    """W = (1/8π²) ∫ tr(U⁻¹∂_t U [U⁻¹∂_1 U, U⁻¹∂_2 U]), for U(t) exp(i H_eff t) cut in a gap.

    It counts the edge states that cross that gap. The Chern number of the bands between two gaps
    is W(upper) - W(lower).

    Args:
        result: A Floquet result with ``micromotion``, or the path of its store.
        over: Two axes that each cover one period of H, without its end.
        gap: An eigenphase εT within the gap, such as 0 or π.

    Returns:
        Whole numbers over the other axes. They are NaN where a point is flagged, where the gap
        closes, and where the grid or the ``times`` are too coarse to be sure, as they always are
        for a strong kick.

    Example:
        >>> k = {"start": 0, "stop": "2*pi", "num": 24, "endpoint": False}
        >>> band = {"workflow": "floquet", "parameters": {"T": 0.5}, "sweep": {"k1": k, "k2": k}}
        >>> band["hamiltonian"] = "sin(k1)*sx + sin(k2)*sy + (1 + cos(k1) + cos(k2))*sz"
        >>> result = gpuflow.sweep(band | {"save": "micromotion"}, cluster="direct", quiet=True)
        >>> abs(gpuflow.analysis.winding_number(result, ("k1", "k2"), gap=0)).item()
        1.0
    """
    if not isinstance(gap, Real) or not math.isfinite(gap):
        raise WorkflowError(f"gap must be an eigenphase, such as 0 or pi, but is {gap!r}")
    with opened(result) as whole:
        data = planes.needed(whole, "micromotion", over, all_levels=True)
        sign = planes.orientation(data, over)
        found = planes.over_planes(data, over, lambda plane: sign * _of_plane(plane, gap) + 0.0, {})
        return planes.labelled(found, whole, "winding_number")


def _of_plane(plane: xarray.Dataset, gap: float) -> float:
    """The integrand is smoothest for the widest gap. Chern numbers lead from there to others."""
    phases, error = plane.phase.values, plane.error.values[..., None]
    if not (abs(np.exp(1j * phases) - np.exp(1j * gap)) > error).all():
        return math.nan
    ascending = np.sort(phases, axis=None)
    widths = np.diff(ascending, append=ascending[0] + math.tau)
    cut = ascending[widths.argmax()] + widths.max() / 2
    counts = np.unique(((phases - cut) % math.tau < (gap - cut) % math.tau).sum(axis=2))
    if len(counts) > 1:
        return math.nan
    # The first point's modes span the sector, if there is one.
    sector, times = dagger(plane.vectors[0, 0, 0].values), plane.time.values

    def loops(strip: xarray.Dataset) -> np.ndarray:
        """exp(imωt) Φ(t), with the m that moves each level into the zone above the cut."""
        zones, rest = np.divmod(strip.phase.values - cut, math.tau)
        turns = np.exp(-1j * math.tau * zones[:, :, None, None, :] * times[:, None, None])
        order = rest.argsort(axis=2)[:, :, None, None, :]
        return np.take_along_axis(sector @ strip.vectors.values * turns, order, axis=4)

    winding, flux = _Winding(), Flux(plane.error.shape)
    for strip, is_closing in planes.torus_strips(plane, copies=30):
        at_start, phases, error = (
            strip.vectors.values[:, :, 0],
            strip.phase.values,
            strip.error.values,
        )
        for eigenphase in (gap, cut):
            if not gaps.stays_open(*gaps.round_eigenphase(phases, eigenphase), at_start, error):
                return math.nan
        modes = loops(strip)[1:]
        winding.add(modes @ dagger(modes[:, :, :1]), is_closing)
        flux.add(modes[:, :, 0, :, : counts[0]], is_closing)
    return winding.number + flux.number


class _Winding:
    """The integral over cubes of (k1, k2, t), from the means of their parallel edges."""

    def __init__(self) -> None:
        self._total = self._error = self._longest_in_time = 0.0
        self._seam = planes.Seam()

    def add(self, u: np.ndarray, is_closing: bool) -> None:
        """`u` is (rows, columns, times, n, n), and periodic in time."""
        first, first_steps = _logarithms(u[:-1], u[1:])
        second, second_steps = _logarithms(u, np.roll(u, -1, axis=1))
        in_time, time_steps = _logarithms(u, np.roll(u, -1, axis=2))
        self._seam.add(first_steps, second_steps, is_closing)
        self._longest_in_time = np.max([self._longest_in_time, time_steps.max()])
        a, b, c = _centred(first, 1, 2), _centred(second, 0, 2), _centred(in_time, 0, 1)
        shares = (c.swapaxes(-1, -2) * (a @ b - b @ a)).sum(axis=(-2, -1)).real / (8 * math.pi**2)
        edges = (
            _centred(first_steps**2, 1, 2)
            + _centred(second_steps**2, 0, 2)
            + _centred(time_steps**2, 0, 1)
        )
        self._total += shares.sum()
        self._error += _ERROR_PER_STEP * (abs(shares) * edges).sum()

    @property
    def number(self) -> float:
        nearest = float(np.rint(self._total))
        is_fine = self._seam.longest <= _LONGEST_STEP and self._longest_in_time <= _LONGEST_STEP
        is_sure = abs(self._total - nearest) <= _NEARLY_WHOLE and self._error < 1 - _NEARLY_WHOLE
        return nearest if is_fine and is_sure and self._seam.is_closed else math.nan


def _logarithms(u: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """About log V for the links V = U†U', and a bound on ‖V - 1‖. A common phase does not count."""
    links = dagger(u) @ neighbours
    links *= np.exp(-1j * np.angle(links.trace(axis1=-2, axis2=-1)))[..., None, None]
    one, skew = np.eye(u.shape[-1]), (links - dagger(links)) / 2
    distance = 2 * one - links - dagger(links)  # (V - 1)†(V - 1)
    # With x = 4 sin²(θ/2), θ / sin θ = 1 + x/6 + x²/30 + ...
    squared = distance @ distance
    steps = frobenius(squared, np) ** 0.25
    return skew @ (one + distance / 6 + squared / 30), steps


def _centred(edges: np.ndarray, *axes: int) -> np.ndarray:
    """The means of neighbours along these axes. A strip is open only along the first."""
    for axis in axes:
        edges = (edges[:-1] + edges[1:] if axis == 0 else edges + np.roll(edges, -1, axis)) / 2
    return edges
