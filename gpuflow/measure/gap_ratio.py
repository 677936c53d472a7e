"""`save: gap_ratio`: the mean ratio of neighbouring gaps, which tells chaos from order."""

import math

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.errors import WorkflowError
from gpuflow.floquet.spectrum import Spectrum, zone_gaps
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Measurement, Needs, Picture, Problem, WorkflowValues
from gpuflow.outputs import Output

_UNRESOLVED = "three levels are so close that rounding leaves the ratio of their gaps in doubt"


class GapRatio(Measurement[Spectrum]):
    name = "gap_ratio"
    needs = Needs.GAPS
    picture = Picture(rank=1, style="level statistics")
    fits_a_window = True

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        super().__init__(problem, given)
        if problem.nearest is not None and problem.nearest.levels < 3:
            raise WorkflowError("gap_ratio needs two gaps, so at least 3", ("nearest", "count"))

    def outputs(self) -> list[Output]:
        return [Output(self.name, {}, "float64", "mean ratio of neighbouring gaps")]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        points, levels, inner = spectrum.points, spectrum.quasienergy, slice(None)
        omega, xp = points.value(spectrum.system.omega), points.backend.xp
        if (nearest := self.problem.nearest) is not None:
            offsets = nearest.offsets(levels, spectrum.system, points)
            levels = xp.sort(xp.take_along_axis(offsets, nearest.among(offsets, xp), axis=1))
            inner = slice(1, -1)  # the first and the last ratio have the gap outside the window
        gaps, error = (
            zone_gaps(levels, omega, xp) * spectrum.period[:, None],
            spectrum.error[:, None],
        )
        gaps = xp.where(gaps <= 2 * spectrum.resolution[:, None], 0.0, gaps)
        wider = xp.maximum(gaps, xp.roll(gaps, 1, axis=-1))[:, inner]
        doubt = xp.where(wider > 0, 2 * error / wider, 0.0).mean(axis=1, keepdims=True)
        flags.doubts[_UNRESOLVED] = doubt > math.sqrt(self.problem.tolerance)
        return {self.name: _ratios(gaps, xp)[:, inner].mean(axis=1)}


def gap_ratios(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """min(g_k, g_k-1) / max(g_k, g_k-1) for levels (..., n), all round the zone; 0/0 is 0."""
    return _ratios(zone_gaps(ascending, omega, xp), xp)


def _ratios(gaps: Array, xp: ArrayModule) -> Array:
    following = xp.roll(gaps, 1, axis=-1)
    return xp.minimum(gaps, following) / xp.maximum(xp.maximum(gaps, following), 1e-300)
