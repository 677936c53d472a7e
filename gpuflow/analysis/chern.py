"""Chern numbers by the method of Fukui, Hatsugai and Suzuki, J. Phys. Soc. Jpn. 74, 1674 (2005)."""

import math
from collections.abc import Sequence

import numpy as np
import xarray

from gpuflow.analysis import gaps, planes
from gpuflow.backends.stacks import dagger
from gpuflow.report.opening import ResultOrPath, level_positions, opened

# Beyond these, a plaquette may hold 2π more flux than it seems to.
_LONGEST_STEP, _MOST_FLUX = 1.0, 2.2  # radians
# Near a transition one plaquette holds nearly ±π. Its corners see the gap's mass with an error of
# the second order, so the margin to π must grow with the plaquette's side, an angle of the torus.
_MARGIN_PER_SIDE = 3.0


def chern_number(
    result: ResultOrPath, over: Sequence[str] = ("k1", "k2"), levels: Sequence[int] | None = None
) -> xarray.DataArray:
    """C = Σ arg(U₁(k) U₂(k + e₁) U₁(k + e₂)* U₂(k)*) / 2π, with U_i(k) = det ⟨φ(k)|φ(k + e_i)⟩.

    Args:
        result: A Floquet result with ``modes``, or the path of its store.
        over: Two axes that each cover one period of H, without its end.
        levels: A group of levels, which may touch each other. By default each level is alone.

    Returns:
        Whole numbers over the other axes, and over ``level`` unless a group is given. They are NaN
        where a point is flagged, where the gap to another level closes, where a level leaves the
        zone, and where the grid is too coarse to be sure.

    Example:
        >>> k = {"start": 0, "stop": "2*pi", "num": 16, "endpoint": False}
        >>> band = {"workflow": "floquet", "parameters": {"T": 0.5}, "sweep": {"k1": k, "k2": k}}
        >>> band["hamiltonian"] = "sin(k1)*sx + sin(k2)*sy + (1 + cos(k1) + cos(k2))*sz"
        >>> result = gpuflow.sweep(band | {"save": "modes"}, cluster="direct", quiet=True)
        >>> abs(gpuflow.analysis.chern_number(result, over=("k1", "k2"))).values
        array([1., 1.])
    """
    with opened(result) as whole:
        data = planes.needed(whole, "modes", over, all_levels=False)
        count, sign = data.sizes["level"], planes.orientation(data, over)
        groups = (
            [[k] for k in range(count)]
            if levels is None
            else [level_positions(levels, count, "levels")]
        )

        def numbers(plane: xarray.Dataset) -> np.ndarray | float:
            fluxes, is_open = [Flux(plane.error.shape) for _ in groups], np.ones(len(groups), bool)
            for strip, is_closing in planes.torus_strips(plane, copies=6):
                modes, phases, error = strip.vectors.values, strip.phase.values, strip.error.values
                for k, group in enumerate(groups):
                    fluxes[k].add(modes[1:, ..., group], is_closing)
                    is_open[k] &= gaps.stays_open(*gaps.round_group(phases, group), modes, error)
            found = np.where(is_open, [sign * x.number + 0.0 for x in fluxes], math.nan)
            return found if levels is None else found[0]

        found = planes.over_planes(data, over, numbers, {"level": count} if levels is None else {})
        return planes.labelled(found, whole, "chern_number")


class Flux:
    """The Berry flux of a group of bands through a torus, which is added strip by strip."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._allowed = min(_MOST_FLUX, math.pi - _MARGIN_PER_SIDE * math.tau / min(shape))
        self._total = self._most = 0.0
        self._seam = planes.Seam()

    def add(self, modes: np.ndarray, is_closing: bool) -> None:
        """`modes` is (rows, columns, basis, bands). The next strip starts at its last row."""
        if not np.isfinite(modes).all():
            self._total = math.nan
        if math.isnan(self._total) or not modes.size:
            return
        first, first_steps = _links(modes[:-1], modes[1:])
        second, second_steps = _links(modes, np.roll(modes, -1, axis=1))
        flux = np.angle(first * second[1:] * (np.roll(first, -1, axis=1) * second[:-1]).conj())
        self._total += flux.sum()
        self._most = max(self._most, abs(flux).max(initial=0))
        self._seam.add(first_steps, second_steps, is_closing)

    @property
    def number(self) -> float:
        is_fine = self._seam.longest <= _LONGEST_STEP and self._most <= self._allowed
        return (
            float(np.rint(self._total / math.tau)) if is_fine and self._seam.is_closed else math.nan
        )


def _links(modes: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The determinants of the overlaps, and the largest angle between the two spaces."""
    overlaps = dagger(modes) @ neighbours
    if overlaps.shape[-1] == 1:
        return overlaps[..., 0, 0], np.arccos(np.minimum(abs(overlaps[..., 0, 0]), 1))
    return np.linalg.det(overlaps), np.arccos(np.minimum(np.linalg.svdvals(overlaps)[..., -1], 1))
