"""Calling a user's function on a worker. A point at which it raises costs only itself."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.batches import is_out_of_memory
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.engine.tasks.activity import narrow_to
from gpuflow.engine.tasks.device_faults import require_working_device
from gpuflow.engine.workload import Batch
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import STATUS, Raised, Solution, Status, cause_codes
from gpuflow.workloads.user.arguments import XP, Arguments
from gpuflow.workloads.user.pickling import PickledFunction
from gpuflow.workloads.user.returned import WrongResultError, conformed, finite_on_the_gpu, on_host
from gpuflow.workloads.user.tracebacks import place_of, traceback_text

# Code that was written for a plain loop may keep its state in globals, as SciPy's zvode does.
_one_at_a_time = threading.RLock()


class Call(NamedTuple):
    """How a function is called."""

    name: str
    pickled: PickledFunction
    arguments: Arguments
    declared: Mapping[str, Sequence[str]]  # each output's dimensions
    is_batched: bool

    @contextmanager
    def surroundings(self, backend: Backend) -> Iterator[None]:
        with nullcontext() if self.is_batched else _one_at_a_time, backend.for_foreign_kernels():
            yield

    def returned(self, given: dict[str, Any], backend: Backend) -> Any:
        given = given | {XP: backend.xp} if self.arguments.takes_xp else given
        return self.pickled.function()(**given)

    def returned_for(self, batch: Batch, backend: Backend) -> tuple[Any, Backend]:
        """What a batched function returns, and the back end whose arrays it took.

        NumPy and SciPy refuse a GPU's arrays with a TypeError. A function that was written for
        them, without `xp`, then gets the host's, so that it runs on every machine.
        """
        try:
            return self.returned(self.arguments.at(batch, backend), backend), backend
        except TypeError:
            if self.arguments.takes_xp or backend.tuning.computes_on_the_host:
                raise
            return self.returned(self.arguments.at(batch, CPU), CPU), CPU

    def results_at_one(self, given: dict[str, Any], backend: Backend) -> Arrays:
        return on_host(self.returned(given, backend), self.declared, None, backend)


class FunctionSolver:
    def __init__(self, call: Call, outputs: Sequence[Output], backend: Backend) -> None:
        self._call, self._outputs, self._backend = call, outputs, backend
        self.methods = {f"the function {call.name}"}
        call.pickled.function()  # a worker with another version refuses here

    def compute(self, batch: Batch) -> Solution:
        count = len(batch.points)
        found = _Collected(self._outputs, batch.points)
        with self._call.surroundings(self._backend):
            if self._call.is_batched:
                self._bisect(batch, slice(0, count), found)
            else:
                self._loop(batch, found)
        return found.solution(self._backend)

    def _loop(self, batch: Batch, found: "_Collected") -> None:
        progress = Progress(len(batch.points), len(batch.points), self._backend)
        for row, given in enumerate(self._call.arguments.one_by_one(batch)):
            narrow_to(int(batch.points[row]))
            try:
                found.put(slice(row, row + 1), self._call.results_at_one(given, self._backend))
            except (Exception, SystemExit) as error:
                require_working_device(self._backend, error)
                found.put_error(row, error, self._has_nan(batch.take(slice(row, row + 1))))
            progress.advance(1)

    def _bisect(self, batch: Batch, rows: slice, found: "_Collected") -> None:
        part, count = batch.take(rows), rows.stop - rows.start
        try:
            returned, used = self._call.returned_for(part, self._backend)
            if used is not self._backend:
                self.methods.add(f"{self._call.name} on the host, since it refuses a GPU's arrays")
            found.put(rows, on_host(returned, self._call.declared, count, self._backend))
            if count == len(batch.points):
                found.surely_finite = finite_on_the_gpu(returned)
            return
        except (Exception, SystemExit) as error:
            if count > 1 and is_out_of_memory(error):
                raise  # the task then halves all its batches
            require_working_device(self._backend, error)
            if count == 1:
                found.put_error(rows.start, error, self._has_nan(part))
                return
        returned = None  # the halves need its memory
        middle = rows.start + count // 2
        self._bisect(batch, slice(rows.start, middle), found)
        self._bisect(batch, slice(middle, rows.stop), found)

    def _has_nan(self, point: Batch) -> bool:
        given = self._call.arguments.at(point, CPU).values()
        return not all(np.isfinite(x).all() for x in given if x.dtype.kind in "fc")


class _Collected:
    """A batch's results, as they come in."""

    def __init__(self, outputs: Sequence[Output], points: np.ndarray) -> None:
        self._outputs, self._points, self._count = outputs, points, (count := len(points))
        self._arrays: Arrays = {}
        self._status = np.zeros(count, np.uint8)
        self.surely_finite: set[str] = set()  # of the outputs
        self._raised: dict[int, Raised] = {}
        self._firsts: dict[str, Raised] = {}
        self._raised_on_nan = np.zeros(count, bool)

    def _array(self, output: Output) -> np.ndarray:
        if output.name not in self._arrays:
            shape = (self._count, *output.shape)
            self._arrays[output.name] = np.full(shape, output.fill_value, output.dtype)
        return self._arrays[output.name]

    def put(self, rows: slice, returned: Arrays) -> None:
        arrays = conformed(returned, self._outputs)
        self._status[rows] = arrays.pop(STATUS.name, Status.GOOD)
        if rows.stop - rows.start == self._count:
            self._arrays = arrays
            return
        for output in self._outputs:
            self._array(output)[rows] = arrays[output.name]

    def put_error(self, row: int, error: BaseException, has_nan: bool) -> None:
        is_wrong_result = isinstance(error, WrongResultError)
        if has_nan and not is_wrong_result:
            self._status[row], self._raised_on_nan[row] = Status.INVALID, True
            return
        place = error.name if isinstance(error, WrongResultError) else place_of(error)
        if place not in self._firsts:
            text = str(error) if is_wrong_result else traceback_text(error)
            self._firsts[place] = Raised(place, text)
        self._raised[int(self._points[row])] = self._firsts[place]

    def solution(self, backend: Backend) -> Solution:
        arrays, status = {x.name: self._array(x) for x in self._outputs}, self._status
        causes = {"an argument holds NaN or Inf, and the function raised": self._raised_on_nan}
        for name, values in arrays.items():
            is_doubtful = values.dtype.kind in "fc" and name not in self.surely_finite
            if is_doubtful and not (is_finite := np.isfinite(values)).all():
                is_invalid = ~is_finite.reshape(self._count, -1).all(axis=1) & (status != 0)
                causes[f"the function gave NaN or Inf for {name}"] = is_invalid
                status[is_invalid] = Status.INVALID
        causes["the function gave that status"] = status > Status.GOOD
        codes = cause_codes(causes, self._count, backend)
        return replace(Solution.of(arrays, status, codes), raised=self._raised)
