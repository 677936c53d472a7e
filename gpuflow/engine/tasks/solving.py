"""A workload's solver on a worker whose threads share one device."""

import platform
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.activity import Activities
from gpuflow.engine.tasks.device_faults import DeviceLostError, require_working_device
from gpuflow.engine.workload import Batch, LineSolver, Workload
from gpuflow.outputs import Arrays
from gpuflow.solution import Solution, Status

_PACKAGES = ("gpuflow", "numpy", "scipy", "zarr", "distributed", "cupy", "dask_cuda")
_NO_NUMBER = "the table's row has no number in a column that is used"


class SharedSolver:
    """Builds the solver on first use, takes turns on the device, and blanks invalid points."""

    def __init__(self, workload: Workload, backend: Backend) -> None:
        self._workload, self._backend = workload, backend
        self._solver: LineSolver | None = None
        self._building = threading.Lock()
        self._is_device_lost = False
        self.methods: set[str] = set()
        self.activities = Activities()
        self._efforts: deque[tuple[int, int]] = deque()  # threads may add and take at once

    def close(self) -> None:
        self._solver = None
        with suppress(RuntimeError):  # a GPU that has failed frees nothing
            self._backend.release_memory()

    def take_effort(self) -> Tally:
        """The points that have been stepped and interpolated since this was last called."""
        tally = Tally()
        with suppress(IndexError):
            while True:
                stepped, interpolated = self._efforts.popleft()
                tally.add(Tally(stepped=stepped, interpolated=interpolated))
        return tally

    @contextmanager
    def _turn(self, points: np.ndarray) -> Iterator[LineSolver]:
        with self._backend.exclusive(), self._watching_device(points), np.errstate(all="ignore"):
            with self._building:
                solver = self._solver or cast(LineSolver, self._workload.solver(self._backend))
                self._solver = solver
            with self.activities.computing(points):
                yield solver
            self.methods = self.methods | solver.methods  # a new set, since other threads read it

    @contextmanager
    def _watching_device(self, points: np.ndarray) -> Iterator[None]:
        """This is inside a turn, so that the blame for a fault falls on the batch that ran."""
        if self._is_device_lost:
            innocent = DeviceLostError("another task has broken the GPU")
            innocent.is_bystander = True
            raise innocent
        try:
            yield
        except Exception as error:
            try:
                require_working_device(self._backend, error)
            except DeviceLostError as lost:
                self._is_device_lost, lost.points = True, points.ravel()
                raise
            raise

    def _finished(self, solution: Solution, points: np.ndarray) -> Solution:
        if self._workload.row_keys:
            solution.flag(self._workload.lacks_numbers(points.ravel()), _NO_NUMBER, Status.INVALID)
        self._efforts.append((solution.stepped, solution.interpolated))
        if len(invalid := np.flatnonzero(solution.status == Status.INVALID)):
            for output in (x for x in self._workload.outputs if not x.without):
                values = solution.results[output.name].astype(output.dtype, copy=False)
                values[invalid] = output.fill_value
                solution.results[output.name] = values
        return solution

    def compute(self, batch: Batch) -> Solution:
        with self._turn(batch.points) as solver:
            solution = solver.compute(batch)
        return self._finished(solution, batch.points)

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        with self._turn(lines.points) as solver:
            solution, state = solver.follow(lines, state)
        return self._finished(solution, lines.points), state

    def state_after(self, points: np.ndarray, stored: Arrays) -> Any:
        with self._turn(points) as solver:
            return solver.state_after(points, stored)


def versions() -> dict[str, str]:
    loaded = {name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules}
    return {"python": platform.python_version(), **loaded}
