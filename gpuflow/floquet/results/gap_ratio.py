"""`save: gap_ratio`: the mean ratio of neighbouring gaps, which tells chaos from order."""

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.errors import WorkflowError
from gpuflow.floquet.results.base import Given, Picture, Problem, Result, Solution
from gpuflow.floquet.spectrum import zone_gaps
from gpuflow.outputs import Output


class GapRatio(Result):
    name = "gap_ratio"
    picture = Picture(rank=1, style="level statistics")
    fits_a_window = True

    def __init__(self, problem: Problem, given: Given) -> None:
        super().__init__(problem, given)
        if problem.nearest is not None and problem.nearest.levels < 3:
            raise WorkflowError("gap_ratio needs two gaps, so at least 3", ("nearest", "count"))

    def outputs(self) -> list[Output]:
        return [Output(self.name, {}, "float64", "mean ratio of neighbouring gaps")]

    def compute(self, solution: Solution) -> dict[str, Array]:
        points, levels, inner = solution.points, solution.quasienergy, slice(None)
        omega, xp = points.value(solution.system.omega), points.backend.xp
        if (nearest := self.problem.nearest) is not None:
            offsets = nearest.offsets(levels, solution.system, points)
            levels = xp.sort(xp.take_along_axis(offsets, nearest.among(offsets, xp), axis=1))
            inner = slice(1, -1)  # the first and the last ratio have the gap outside the window
        return {self.name: gap_ratios(levels, omega, xp)[:, inner].mean(axis=1)}


def gap_ratios(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """min(g_k, g_k-1) / max(g_k, g_k-1) for levels (..., n), all round the zone; 0/0 is 0."""
    gaps = zone_gaps(ascending, omega, xp)
    following = xp.roll(gaps, 1, axis=-1)
    return xp.minimum(gaps, following) / xp.maximum(xp.maximum(gaps, following), 1e-300)
