"""What a worker does with a run of chunks. The Dask graph and the direct loop both call this."""

import math
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from gpuflow.backends.choice import open_backend
from gpuflow.engine.plan import Layout, batch_points
from gpuflow.engine.reuse import IS_REUSED, Reuser, Source
from gpuflow.engine.store import lease
from gpuflow.engine.store.chunks import Results
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.batches import Arrays, Batcher, even_parts, joined
from gpuflow.engine.tasks.failures import Failure, cause_of, is_fatal
from gpuflow.engine.tasks.lines import Follow, Lines
from gpuflow.engine.workload import STATUS, LineSolver, Solver, Status, Workload

_PACKAGES = ("gpuflow", "numpy", "scipy", "zarr", "distributed", "cupy", "dask_cuda")


@dataclass(frozen=True)
class Job:
    run: str
    workload: Workload
    layout: Layout
    backend: str
    url: str | None  # None: tasks return their arrays
    resuming: bool
    source: Source | None = None  # of points to reuse


@dataclass
class TaskResult:
    tally: Tally = field(default_factory=Tally)
    done: set[int] = field(default_factory=set)  # the chunks in the tally
    failures: list[Failure] = field(default_factory=list)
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
        self._location = None if job.url is None else lease.HeldLocation(job.url, job.run)
        self._reuser = None if job.source is None else Reuser(job.source, job.workload)

    def close(self) -> None:
        self._solver = None
        self._backend.release_memory()

    def run(self, chunks: range) -> TaskResult:
        """After a fault each line of chunks is tried alone, so a lasting one costs only its own."""
        result, length = TaskResult(), self._job.layout.chunks_per_line
        if self._attempt(chunks, result, self._job.resuming) is None:
            return result
        for line in (chunks[first : first + length] for first in range(0, len(chunks), length)):
            if not result.done.issuperset(line) and (cause := self._attempt(line, result, True)):
                result.failures.append(Failure(line, cause))
        return result

    def _attempt(self, chunks: range, result: TaskResult, resuming: bool) -> str | None:
        """Returns the cause if it fails."""
        try:
            for computed in self._missing(chunks, result, resuming):
                store = self._store()
                for number, arrays in computed.items():
                    reused = int(np.sum(arrays.pop(IS_REUSED, 0)))
                    if store is None:
                        result.chunks[number] = arrays
                    else:
                        store.write(number, arrays)
                    self._count(result, number, arrays[STATUS.name], reused=reused)
        except Exception as error:
            if is_fatal(error):
                raise
            return cause_of(error)
        return None

    def _count(
        self, result: TaskResult, number: int, status: np.ndarray, kept: int = 0, reused: int = 0
    ) -> None:
        if number in result.done:
            return
        result.done.add(number)
        result.tally.count(self._job.layout.points(number), status)
        result.tally.add(Tally(kept=kept, reused=reused))
        if reused and self._reuser is not None:
            result.tally.add(Tally(devices=self._reuser.devices, solvers=self._reuser.solvers))

    def _store(self) -> Results | None:
        """The store, once this run is seen still to hold it."""
        if self._location is None:
            return None
        self._location.require_held()
        return Results(self._location, self._job.workload.outputs, self._job.layout)

    def _missing(
        self, chunks: range, result: TaskResult, resuming: bool
    ) -> Iterator[dict[int, Arrays]]:
        """Compute the chunks that the store lacks, about a batch at a time."""
        layout, store = self._job.layout, self._store()
        follow: Follow = partial(self._solve, result.tally)
        if self._reuser is not None:
            follow = self._reuser.following(follow)
        rows = []
        for first in range(0, len(chunks), layout.chunks_per_line):
            row = list(chunks[first : first + layout.chunks_per_line])
            kept, begun = self._resume(row, store, result) if store and resuming else (0, None)
            if begun is not None:
                yield from begun.compute(follow)
            elif not kept:
                rows.append(row)
        fitting = max(1, self._batcher.size // (layout.chunks_per_line * math.prod(layout.chunk)))
        for part in even_parts(len(rows), fitting):
            if layout.whole_axis is None:
                yield self._independent([number for (number,) in rows[part]], follow)
            else:
                yield from Lines(rows[part], layout, self._batcher).compute(follow)

    def _resume(
        self, row: list[int], store: Results, result: TaskResult
    ) -> tuple[int, Lines | None]:
        """Keep the finished chunks at the start of a row, if the rest can follow on from them."""
        layout, statuses, last, begun = self._job.layout, [], {}, None
        for number in row:
            if (arrays := store.finished(number)) is None:
                break
            last = arrays
            statuses.append(arrays[STATUS.name])
        if 0 < len(statuses) < len(row):
            begun = Lines([row[len(statuses) :]], layout, self._batcher)
            with self._solving() as solver:
                recover: Any = cast(LineSolver, solver).trail_after
                recover = self._reuser.recovering(recover) if self._reuser else recover
                if not begun.pick_up(row[len(statuses) - 1], last, recover):
                    statuses, begun = [], None
        for number, status in zip(row, statuses, strict=False):
            self._count(result, number, status, kept=status.size)
        for number in row[len(statuses) :]:
            store.discard(number)
        return len(statuses), begun

    def _independent(self, numbers: list[int], follow: Follow) -> dict[int, Arrays]:
        points = {number: self._job.layout.points(number) for number in numbers}
        flat = np.concatenate([part.ravel() for part in points.values()])
        inputs = self._read(numbers)

        def batch(some: slice) -> Arrays:
            return follow(flat[some], None, {name: x[some] for name, x in inputs.items()})[0]

        arrays = joined(self._batcher.run(batch, len(flat)), 0)
        chunks, first = {}, 0
        for number, part in points.items():
            own = slice(first, first := first + part.size)
            chunks[number] = {
                name: x[own].reshape(part.shape + x.shape[1:]) for name, x in arrays.items()
            }
        return chunks

    def _read(self, numbers: list[int]) -> Arrays:
        reader, layout = self._job.workload.reader, self._job.layout
        if reader is None:
            return {}
        boxes = (reader.read(layout.region(number)) for number in numbers)
        axes = len(layout.shape)
        flat = [
            {name: x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]) for name, x in box.items()}
            for box in boxes
        ]
        return joined(flat, 0)

    @contextmanager
    def _solving(self) -> Iterator[Solver]:
        with self._backend.exclusive(), np.errstate(all="ignore"):
            with self._building:
                solver = self._solver = self._solver or self._job.workload.solver(self._backend)
            yield solver

    def _solve(
        self, tally: Tally, points: np.ndarray, trail: Any, inputs: Arrays
    ) -> tuple[Arrays, Any]:
        with self._solving() as solver:
            arrays, trail = solver.compute(points, trail, inputs)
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
