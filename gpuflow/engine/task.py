"""What a worker does with a run of chunks. The Dask graph and the direct loop both call this."""

import math
import platform
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuflow.backends.choice import open_backend
from gpuflow.engine import lease
from gpuflow.engine.batches import Arrays, Batcher, even_parts, joined
from gpuflow.engine.chunks import Results
from gpuflow.engine.lines import along_lines
from gpuflow.engine.location import Location
from gpuflow.engine.plan import Layout, batch_points
from gpuflow.engine.workload import STATUS, Solver, Status, Workload

_PACKAGES = ("gpuflow", "numpy", "scipy", "zarr", "distributed", "cupy", "dask_cuda")


@dataclass(frozen=True)
class Job:
    run: str
    workload: Workload
    layout: Layout
    backend: str
    url: str | None  # None: tasks return their arrays
    resuming: bool


@dataclass
class Tally:
    """What one task, or a whole run, has done."""

    statuses: Counter[int] = field(default_factory=Counter)
    kept: int = 0  # points that an earlier run had finished
    first_flagged: dict[int, int] = field(default_factory=dict)  # a point for each bad status
    devices: set[str] = field(default_factory=set)
    solvers: set[str] = field(default_factory=set)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def done(self) -> int:
        return self.statuses.total()

    @property
    def flagged(self) -> int:
        return self.done - self.statuses[Status.GOOD]

    def count(self, points: np.ndarray, status: np.ndarray) -> None:
        for value, count in enumerate(np.bincount(status.ravel()).tolist()):
            if count:
                self.statuses[value] += count
                if value != Status.GOOD:
                    self._flag(value, int(points[status == value].min()))

    def add(self, other: "Tally") -> None:
        self.statuses += other.statuses
        self.kept += other.kept
        for status, point in other.first_flagged.items():
            self._flag(status, point)
        self.devices |= other.devices
        self.solvers |= other.solvers
        self.versions |= other.versions

    def _flag(self, status: int, point: int) -> None:
        self.first_flagged[status] = min(point, self.first_flagged.get(status, point))


@dataclass
class TaskResult:
    tally: Tally = field(default_factory=Tally)
    chunks: dict[int, Arrays] = field(default_factory=dict)  # only for a result in memory


class Runner:
    """A job's state in one process. Its threads may run tasks at the same time."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._backend = open_backend(job.backend)
        self._batcher = Batcher(
            batch_points(job.workload, self._backend.batch_bytes()), self._backend
        )
        self._solver: Solver | None = None
        self._building = threading.Lock()
        self._location = None if job.url is None else Location(job.url)
        self._results: Results | None = None

    def close(self) -> None:
        self._solver = None
        self._backend.release_memory()

    def run(self, chunks: range) -> TaskResult:
        result, layout = TaskResult(), self._job.layout
        rows = self._unfinished(chunks, result.tally)
        fitting = max(1, self._batcher.size // (layout.chunks_per_line * math.prod(layout.chunk)))
        for part in even_parts(len(rows), fitting):
            for computed in self._compute(rows[part], result.tally):
                store = self._store()
                for number, arrays in computed.items():
                    if store is None:
                        result.chunks[number] = arrays
                    else:
                        store.write(number, arrays)
                    result.tally.count(layout.points(number), arrays[STATUS.name])
        return result

    def _store(self) -> Results | None:
        """The store, once this run is seen still to hold it."""
        if self._location is None:
            return None
        lease.require_held(self._location, self._job.run)
        if self._results is None:
            self._results = Results(self._location, self._job.workload, self._job.layout)
        return self._results

    def _unfinished(self, chunks: range, tally: Tally) -> list[list[int]]:
        """The lines of chunks that must be computed. What is left of them is removed."""
        layout, store = self._job.layout, self._store()
        length = layout.chunks_per_line
        lines = [list(chunks[first : first + length]) for first in range(0, len(chunks), length)]
        if store is None or not self._job.resuming:
            return lines
        unfinished = []
        for line in lines:
            found = {n: status for n in line if (status := store.finished_status(n)) is not None}
            if len(found) == len(line):
                for number, status in found.items():
                    tally.count(layout.points(number), status)
                    tally.kept += status.size
            else:
                # Among degenerate levels another device may choose differently, so none is kept.
                for number in line:
                    store.discard(number)
                unfinished.append(line)
        return unfinished

    def _compute(self, rows: list[list[int]], tally: Tally) -> Iterator[dict[int, Arrays]]:
        """Finished chunks, about a batch at a time."""
        layout = self._job.layout

        def follow(points: np.ndarray, trail: Any) -> tuple[Arrays, Any]:
            return self._solve(points, trail, tally)

        if layout.whole_axis is not None:
            yield from along_lines(rows, layout, self._batcher, follow)
            return
        points = {number: layout.points(number) for (number,) in rows}
        flat = np.concatenate([part.ravel() for part in points.values()])
        arrays = joined(self._batcher.run(lambda some: follow(flat[some], None)[0], len(flat)), 0)
        chunks, first = {}, 0
        for number, part in points.items():
            own = slice(first, first := first + part.size)
            chunks[number] = {
                name: x[own].reshape(part.shape + x.shape[1:]) for name, x in arrays.items()
            }
        yield chunks

    def _solve(self, points: np.ndarray, trail: Any, tally: Tally) -> tuple[Arrays, Any]:
        with self._backend.exclusive(), np.errstate(all="ignore"):
            with self._building:
                solver = self._solver = self._solver or self._job.workload.solver(self._backend)
            arrays, trail = solver.compute(points, trail)
        invalid = np.flatnonzero(arrays[STATUS.name] == Status.INVALID)
        for output in self._job.workload.outputs:
            is_complex = arrays[output.name].dtype.kind == "c"
            arrays[output.name][invalid] = complex(math.nan, math.nan) if is_complex else math.nan
        tally.devices.add(self._backend.device)
        tally.solvers |= solver.methods()
        tally.versions = _versions()
        return arrays, trail


def _versions() -> dict[str, str]:
    loaded = {name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules}
    return {"python": platform.python_version(), **loaded}
