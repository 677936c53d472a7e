"""What a worker does with a run of chunks. The Dask graph and the direct loop both call this."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.batches import Batcher, even_parts
from gpuflow.backends.choice import open_backend
from gpuflow.backends.progress import settling
from gpuflow.engine.input_matching import EarlierInput
from gpuflow.engine.plan import Layout, batch_points
from gpuflow.engine.reuse import Reuser, Source
from gpuflow.engine.store import lease
from gpuflow.engine.store.chunks import Results, input_checksum
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.syncing import SYNCING_THREADS, Syncing
from gpuflow.engine.tally import Tally
from gpuflow.engine.tasks.checkpoints import kept_in
from gpuflow.engine.tasks.device_faults import require_working_device
from gpuflow.engine.tasks.failures import Failure, is_fatal
from gpuflow.engine.tasks.fault_search import FaultSearch
from gpuflow.engine.tasks.lines import Lines
from gpuflow.engine.tasks.solving import SharedSolver, versions
from gpuflow.engine.workload import Batch, LineSolver, Workload
from gpuflow.outputs import Arrays
from gpuflow.solution import STATUS, Solution, Status


@dataclass(frozen=True)
class RunContext:
    run: str
    workload: Workload
    layout: Layout
    backend: str
    url: str | None  # None: tasks return their arrays
    resuming: bool
    source: Source | None = None  # of points to reuse

    def stored(self, chunks: range) -> int:
        """How many of these chunks have been written."""
        if self.url is None:
            return 0
        results = Results(Location(self.url), self.workload.outputs, self.layout)
        return sum(map(results.has_status, chunks))


@dataclass
class TaskResult:
    tally: Tally = field(default_factory=Tally)
    done: set[int] = field(default_factory=set)  # the chunks in the tally
    failures: list[Failure] = field(default_factory=list)
    chunks: dict[int, Arrays] = field(default_factory=dict)  # only for a result in memory
    slot: str = ""  # on a cluster, the worker that ran it, whichever process that is at the time
    syncing: Syncing | None = None  # only while the task runs


class Runner:
    """A job's state in one process. Its threads may run tasks at the same time."""

    def __init__(self, job: RunContext) -> None:
        self._job = job
        self._backend = open_backend(job.backend)
        room, costs = self._backend.batch_bytes(), job.workload.cost_of_each_size
        self._batchers = [Batcher(batch_points(x, room), self._backend) for x in costs]
        self._location = None if job.url is None else lease.HeldLocation(job.url, job.run)
        if self._location is not None:
            self._results = Results(self._location, job.workload.outputs, job.layout)
        self._shared = SharedSolver(job.workload, self._backend)
        self._reuser = Reuser(job.source, job.workload, self._shared) if job.source else None
        self._solver: LineSolver = self._reuser or self._shared
        writers = self._backend.tuning.writers
        self._writers = ThreadPoolExecutor(writers) if writers else None
        self._syncers = ThreadPoolExecutor(SYNCING_THREADS)
        self.activities = self._shared.activities
        self._checksums: dict[
            int, np.ndarray
        ] = {}  # of the input of chunks that are being computed

    def close(self) -> None:
        if self._writers is not None:
            self._writers.shutdown()
        self._syncers.shutdown(wait=False)
        self._shared.close()

    def begin(self, chunks: range, search: FaultSearch | None = None) -> Callable[[], TaskResult]:
        """Compute a task. What this returns waits for its last writes, and gives its result."""
        result = TaskResult()
        if self._location is not None:
            result.syncing = Syncing(self._location, self._syncers)
        finish = self._attempt(chunks, result, self._job.resuming, search)

        def finished() -> TaskResult:
            if finish() is not None:
                self._line_by_line(chunks, result, search)
            if result.syncing is not None:
                result.syncing.wait()
            return replace(result, syncing=None)

        return finished

    def _line_by_line(self, chunks: range, result: TaskResult, search: FaultSearch | None) -> None:
        """After a fault each line of chunks is tried alone, so a lasting one costs only its own."""
        length = self._job.layout.chunks_per_line
        for line in (chunks[first : first + length] for first in range(0, len(chunks), length)):
            if not result.done.issuperset(line) and (
                failure := self._attempt(line, result, True, search)()
            ):
                result.failures.append(failure)

    def _attempt(
        self, chunks: range, result: TaskResult, resuming: bool, search: FaultSearch | None
    ) -> Callable[[], Failure | None]:
        """What this returns waits for the last writes, and gives the failure if there was one."""
        writing: deque[tuple[Future[None], Callable[[], None]]] = deque()
        failures: list[Failure] = []

        def failed(error: BaseException) -> None:
            if is_fatal(error):
                raise error
            require_working_device(self._backend, error)
            failures.append(Failure.of(chunks, error))  # the error would keep a batch's arrays

        def count_written() -> None:
            while writing:
                write, count = writing.popleft()
                if error := write.exception():
                    failed(error)
                else:
                    count()

        def finish() -> Failure | None:
            count_written()
            return failures[0] if failures else None

        def keep(number: int, chunk: Solution, store: Results | None) -> None:
            count = partial(self._count, result, number, self._tally(number, chunk))
            write = partial(self._write, result, number, chunk, self._checksums.pop(number, None))
            if store is None:
                result.chunks[number] = chunk.arrays
                count()
            elif self._writers is None:
                write()
                count()
            else:
                writing.append((self._writers.submit(write), count))

        try:
            with settling() as settle, kept_in(self._location):
                points = 0
                for computed in self._missing(chunks, result, resuming, search):
                    count_written()
                    if failures:
                        break
                    store = self._store()
                    result.tally.add(self._shared.take_effort())
                    for number, chunk in computed.items():
                        keep(number, chunk, store)
                        points += chunk.status.size
                    settle(points)
        except Exception as error:
            failed(error)
        return finish

    def _write(
        self, result: TaskResult, number: int, chunk: Solution, checksum: np.ndarray | None
    ) -> None:
        self._results.write(number, chunk.arrays, checksum)
        self._sync(result, number)

    def _sync(self, result: TaskResult, number: int) -> None:
        if result.syncing is not None:
            result.syncing.add(self._results.files(number))

    def _count_kept(self, result: TaskResult, number: int, tally: Tally) -> None:
        """The run that wrote the chunk may have been killed before it reached the disk."""
        self._sync(result, number)
        self._count(result, number, tally)

    def _tally(self, number: int, chunk: Solution) -> Tally:
        tally = Tally.of(self._job.layout.points(number), chunk, self._job.workload.outputs)
        if not self._job.resuming:  # then this run computed them, on a worker that was lost
            tally.kept = 0
        return tally

    def _count(self, result: TaskResult, number: int, tally: Tally) -> None:
        if number in result.done:
            return
        result.done.add(number)
        result.tally.add(tally)
        if tally.reused and self._reuser is not None:
            result.tally.add(Tally(devices=self._reuser.devices, solvers=self._reuser.methods))
        if tally.computed:
            result.tally.add(Tally(devices={self._backend.device}, solvers=self._shared.methods))
            result.tally.versions = versions()

    def _store(self) -> Results | None:
        """The store, once this run is seen still to hold it."""
        if self._location is None:
            return None
        self._location.require_held()
        return self._results

    def _missing(
        self, chunks: range, result: TaskResult, resuming: bool, search: FaultSearch | None
    ) -> Iterator[dict[int, Solution]]:
        """Compute the chunks that the store lacks, about a batch at a time."""
        layout, store = self._job.layout, self._store()
        # A task is not told that it runs again, but chunks are written in their order.
        resuming = resuming or (store is not None and store.has_status(chunks.start))
        rows = []
        for first in range(0, len(chunks), layout.chunks_per_line):
            row = list(chunks[first : first + layout.chunks_per_line])
            if store is None or not resuming:
                rows.append(row)
            elif layout.line_axis is not None:
                kept, begun = self._resume_line(row, store, result)
                if begun is not None:
                    yield from begun.compute(self._solver)
                elif not kept:
                    rows.append(row)
            elif (chunk := self._kept(row[0], store, result)) is None:
                rows.append(row)
            elif chunk.status.all():
                self._count_kept(result, row[0], self._tally(row[0], chunk))
            else:  # a function or the GPU failed at some of its points
                is_missing, chunk = chunk.status == Status.NOT_COMPUTED, chunk.map(np.array)
                batch = self._batch(row).take(is_missing.ravel())
                chunk.put(is_missing, found := self._computed(batch, search))
                chunk.origin[is_missing] = found.origin
                yield {row[0]: chunk}
        batcher = self._batcher(self._job.layout.corner(chunks.start))
        fitting = max(1, batcher.size // (layout.chunks_per_line * math.prod(layout.chunk)))
        for part in even_parts(len(rows), fitting):
            if layout.line_axis is None:
                numbers = [number for (number,) in rows[part]]
                yield self._as_chunks(numbers, self._computed(self._batch(numbers), search))
            else:
                yield from Lines(rows[part], layout, batcher).compute(self._solver)

    def _kept(self, number: int, store: Results, result: TaskResult) -> Solution | None:
        """What the store has of a chunk. If that cannot be used, it is discarded."""
        layout, reader, arrays = self._job.layout, self._job.workload.reader, store.stored(number)
        if arrays is not None and reader is not None and reader.is_lazy:
            earlier = EarlierInput(store, layout, reader, [0] * len(layout.shape))
            if not earlier.is_same(number):
                result.tally.changed += int(np.count_nonzero(arrays[STATUS.name]))
                arrays = None
        if arrays is None:
            store.discard(number)
            return None
        return Solution.stored(arrays)

    def _resume_line(
        self, row: list[int], store: Results, result: TaskResult
    ) -> tuple[int, Lines | None]:
        """Keep the finished chunks at the start of a row, if the rest can follow on from them."""
        layout, kept, last, begun = self._job.layout, [], {}, None
        for number in row:
            if (arrays := store.finished(number)) is None:
                break
            last = arrays
            kept.append(self._tally(number, Solution.stored(arrays)))
        if 0 < len(kept) < len(row):
            begun = Lines([row[len(kept) :]], layout, self._batcher(layout.corner(row[0])))
            if not begun.pick_up(row[len(kept) - 1], last, self._solver):
                kept, begun = [], None
        for number, tally in zip(row, kept, strict=False):
            self._count_kept(result, number, tally)
        for number in row[len(kept) :]:
            store.discard(number)
        return len(kept), begun

    def _batch(self, numbers: list[int]) -> Batch:
        """All the points of these chunks, with their input."""
        reader, layout = self._job.workload.reader, self._job.layout
        points = np.concatenate([layout.points(number).ravel() for number in numbers])
        parts, axes = defaultdict(list), len(layout.shape)
        if reader is None:
            return Batch(points, {})
        for number in numbers:
            box = reader.read(layout.region(number))
            if self._location is not None:
                self._checksums[number] = input_checksum(box, axes)
            for name, x in box.items():
                parts[name].append(x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]))
        return Batch(points, {k: np.concatenate(x) if x[1:] else x[0] for k, x in parts.items()})

    def _computed(self, batch: Batch, search: FaultSearch | None = None) -> Solution:
        if search is not None:
            return search.computed(batch, self._computed, self._job.workload.outputs)
        batcher = self._batcher(self._job.workload.indices(batch.points[0]))
        return self._job.workload.in_batches(self._solver.compute, batch, batcher)

    def _batcher(self, indices: Mapping[str, Any]) -> Batcher:
        return self._batchers[int(self._job.workload.size_number(indices))]

    def _as_chunks(self, numbers: list[int], solution: Solution) -> dict[int, Solution]:
        chunks, first = {}, 0
        for number in numbers:
            shape = [part.stop - part.start for part in self._job.layout.region(number)]
            chunks[number] = solution.reshaped(
                shape, slice(first, first := first + math.prod(shape))
            )
        return chunks
