"""Computing a batch of points of a Floquet sweep."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.engine.workload import Output, Status
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.floquet.measurements import Measurer, Wanted
from gpuflow.floquet.spectrum import FloquetSolver, Spectrum
from gpuflow.floquet.system import System
from gpuflow.floquet.tracking import Trail, recovered_trail, track

_IMAGINARY_WITHIN = 1e-9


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
        good = stored["status"] == Status.GOOD
        if not good.any(axis=1).all():
            return None
        last = np.arange(len(good)), good.shape[1] - 1 - good[:, ::-1].argmax(axis=1)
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
        self, numbers: np.ndarray, trail: Trail | None
    ) -> tuple[dict[str, np.ndarray], Trail | None]:
        problem, to_host = self._problem, self._backend.to_host
        points = Points(problem.grid, numbers.ravel(), self._backend)
        spectrum = self._spectrum(points)
        arrays, converged = self._measurer.measure(spectrum, points)
        invalid = spectrum.invalid | (self._make_real(arrays, len(points)) & (spectrum.error < 1))
        arrays |= {"quasienergy": spectrum.quasienergy, "error": spectrum.error}
        status = np.full(len(points), Status.NOT_CONVERGED, np.uint8)
        status[to_host(converged & (spectrum.error <= problem.tolerance))] = Status.GOOD
        status[to_host(invalid)] = Status.INVALID
        if problem.tracked:
            good = (status == Status.GOOD).reshape(numbers.shape)
            order, overlap, trail = track(problem.system, spectrum.modes, good, trail, points)
            self._reorder(arrays, order)
            arrays["overlap"] = overlap
        return {name: to_host(x) for name, x in arrays.items()} | {"status": status}, trail

    def _make_real(self, measured: dict[str, Array], count: int) -> Array:
        """Drop imaginary parts for real outputs. Returns where one was large, or a value NaN."""
        xp = self._backend.xp
        wrong = xp.zeros(count, bool)
        for output in self._problem.outputs:
            if tuple(output.sizes) == ("level",) and output.name in measured:
                values = measured[output.name]
                size = abs(values).sum(axis=1)
                wrong |= ~xp.isfinite(size)
                if output.dtype == "float64":
                    if output.name in self._measurer.maybe_complex:
                        wrong |= abs(values.imag).sum(axis=1) > _IMAGINARY_WITHIN * (1 + size)
                    measured[output.name] = values.real
        return wrong

    def _reorder(self, arrays: dict[str, Array], order: Array) -> None:
        for output in self._problem.outputs:
            if "level" in output.sizes and output.name in arrays:
                values = arrays[output.name]
                index = order.reshape(len(order), *[1] * (values.ndim - 2), -1)
                arrays[output.name] = self._backend.xp.take_along_axis(
                    values, index, axis=values.ndim - 1
                )
