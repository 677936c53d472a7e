"""`save: micromotion`: Φ(t) = exp(iεt) U(t) φ at evenly spaced times in the period."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.backends.stacks import matmul
from gpuflow.floquet.inner_times import states_at
from gpuflow.floquet.results.base import Given, Needs, Problem, Result, Solution
from gpuflow.keys import Model
from gpuflow.outputs import Coordinate, Output, per_level

_FAILED = "the micromotion did not converge"


class MicromotionKeys(Model):
    times: Annotated[int, Field(gt=0, le=limits.TIMES)] = 32
    """How many evenly spaced times micromotion holds."""


class Micromotion(Result):
    name = "micromotion"
    Keys = MicromotionKeys
    needs = Needs.MODES | Needs.PATHS

    def __init__(self, problem: Problem, given: Given) -> None:
        super().__init__(problem, given)
        self._times = given.settings.times
        self.identity["times"] = str(self._times)
        fractions = partial(np.take, np.arange(self._times) / self._times)
        self.coordinates.append(Coordinate("time", ("time",), "float64", fractions))

    def outputs(self) -> list[Output]:
        system = self.problem.system
        sizes = {"time": self._times, "basis": system.users_size, "level": system.size}
        return [per_level(self.name, sizes, "complex128", "Floquet modes in time")]

    def interpolated_matrices(self) -> int | None:
        """U(t) has a kink in the parameters wherever the end of a step passes one of the times."""
        segments = self.problem.system.segments
        is_smooth = len(segments) == 1 or not any(x.duration.axes for x in segments)
        return self._times if is_smooth else None

    def node_arrays(self, node: Solution, tolerance: float) -> dict[str, Array]:
        return {self.name: self._carried(node.modes, node, tolerance)}

    def _moments(self, solution: Solution) -> Array:
        return solution.period[:, None] * (
            solution.points.backend.xp.arange(self._times) / self._times
        )

    def _carried(self, states: Array, solution: Solution, tolerance: float) -> Array:
        times, is_wanted = self._moments(solution), solution.error <= tolerance
        everyone = solution.points.backend.xp.arange(len(times))
        states, settled = states_at(
            solution.paths, states, everyone, times, is_wanted, tolerance, solution.points
        )
        solution.require(settled, _FAILED)
        return states

    def compute(self, solution: Solution) -> dict[str, Array]:
        system, points, tolerance = solution.system, solution.points, self.problem.tolerance
        xp, modes = points.backend.xp, solution.phased_modes
        if solution.interpolated:
            propagators, error = solution.interpolated[self.name]
            states = matmul(propagators, modes[:, None], xp)
            solution.require(error <= tolerance, _FAILED)
        else:
            states = self._carried(modes, solution, tolerance)
        times = self._moments(solution)
        states *= xp.exp(1j * times[:, :, None, None] * solution.quasienergy[:, None, None, :])
        return {self.name: system.embedded(states, points.backend)}
