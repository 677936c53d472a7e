"""`save: gap_ratio`: the mean ratio of neighbouring gaps, which tells chaos from order."""

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.floquet.results.base import Picture, Result, Solution
from gpuflow.floquet.spectrum import zone_gaps
from gpuflow.outputs import Output


class GapRatio(Result):
    name = "gap_ratio"
    picture = Picture(rank=1, style="level statistics")

    def outputs(self) -> list[Output]:
        return [Output(self.name, {}, "float64", "mean ratio of neighbouring gaps")]

    def compute(self, solution: Solution) -> dict[str, Array]:
        omega, xp = solution.points.value(solution.system.omega), solution.points.backend.xp
        return {self.name: gap_ratios(solution.quasienergy, omega, xp).mean(axis=1)}


def gap_ratios(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """min(g_k, g_k-1) / max(g_k, g_k-1) for levels (..., n), all round the zone; 0/0 is 0."""
    gaps = zone_gaps(ascending, omega, xp)
    following = xp.roll(gaps, 1, axis=-1)
    return xp.minimum(gaps, following) / xp.maximum(xp.maximum(gaps, following), 1e-300)
