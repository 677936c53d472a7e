"""Computing a batch of points of a Floquet sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.tasks.batches import Arrays
from gpuflow.engine.workload import Output, Status, statuses
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.floquet.results.measurements import Measurer, Wanted
from gpuflow.floquet.spectrum import FloquetSolver, Spectrum
from gpuflow.floquet.system import System
from gpuflow.floquet.tracking import mean_eigenstates, recovered_trail
from gpuflow.linalg.ordering import reordered
from gpuflow.linalg.tracking import Trail, track
from gpuflow.workloads.common import swept


@dataclass(frozen=True)
class Problem:
    system: System
    grid: Grid
    tolerance: float
    sambe: bool
    tracked: bool
    wanted: Wanted
    outputs: tuple[Output, ...]


class Solver:
    def __init__(self, problem: Problem, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        self._solver = FloquetSolver(problem.system, problem.tolerance, problem.sambe, backend)
        self._measurer = Measurer(problem.system, problem.wanted, problem.tolerance, backend)

    def methods(self) -> set[str]:
        return self._solver.methods()

    def _spectrum(self, points: Points) -> Spectrum:
        problem = self._problem
        return self._solver.solve(
            points,
            modes=problem.tracked or problem.wanted.needs_modes,
            propagator="propagator" in problem.wanted.save,
            paths=problem.wanted.needs_paths,
        )

    def trail_after(self, numbers: np.ndarray, stored: Mapping[str, np.ndarray]) -> Trail | None:
        """Solve each line's last good point again, and order its modes by the stored levels."""
        if (last := swept.last_good(stored["status"])) is None:
            return None
        points = Points(self._problem.grid, numbers[last], self._backend)
        spectrum = self._spectrum(points)
        return recovered_trail(
            self._problem.system,
            spectrum,
            stored["quasienergy"][last],
            self._problem.tolerance,
            points,
        )

    def compute(
        self, numbers: np.ndarray, trail: Trail | None, inputs: Arrays
    ) -> tuple[Arrays, Trail | None]:
        problem, to_host, xp = self._problem, self._backend.to_host, self._backend.xp
        points = Points(problem.grid, numbers.ravel(), self._backend)
        spectrum = self._spectrum(points)
        arrays, converged = self._measurer.measure(spectrum, points)
        doubtful = self._measurer.doubtful_sizes(points)
        wrong = swept.make_real(arrays, problem.outputs, doubtful, len(points), xp)
        invalid = spectrum.invalid | (wrong & (spectrum.error < 1))
        arrays |= {"quasienergy": spectrum.quasienergy, "error": spectrum.error}
        failed = ~(converged & (spectrum.error <= problem.tolerance))
        status = statuses(invalid, failed, self._backend)
        if problem.tracked:
            good = (status == Status.GOOD).reshape(numbers.shape)
            start = partial(mean_eigenstates, problem.system, points)
            order, overlap, trail = track(spectrum.modes, good, trail, start, self._backend)
            for output in problem.outputs:
                if "level" in output.sizes and output.name in arrays:
                    arrays[output.name] = reordered(arrays[output.name], order, xp)
            arrays["overlap"] = overlap
        return {name: to_host(x) for name, x in arrays.items()} | {"status": status}, trail
