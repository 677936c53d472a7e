"""Three sizes: chunks belong to the store, tasks to the run, and batches to a worker."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.backends.choice import may_use_gpu
from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, suggestion

Region = tuple[slice, ...]

_CHUNK_BYTES = 4 * 2**20
_CHUNK_CORE_SECONDS = 60.0  # the most work that a kill can lose on one core
_LEAST_CORE_SECONDS = 0.25  # below this, a chunk is not worth its files
_CHUNKS_WANTED = 16
_READ_BYTES = 32 * 2**20
_WHOLE_INPUT_CHUNK_BYTES = 512 * 2**20
_WHOLE_INPUT_CHUNK_CORE_SECONDS = 600.0

_TASK_SECONDS = 1.0
_TASK_BYTES = 64 * 2**20
_TASK_CHUNKS = 256
_TASKS_PER_THREAD = 2
_BRIEF_SECONDS = 0.1  # with less for a GPU's thread to do, a second task costs more than it saves


class Worker(NamedTuple):
    backend: str
    device: str
    threads: int
    batch_bytes: int
    memory_bytes: int | None = None  # None: that of the driver's machine

    @property
    def has_gpu(self) -> bool:
        return may_use_gpu(self.backend)


@dataclass(frozen=True)
class Layout:
    """The chunks of a grid. They are numbered size by size, with the line axis running fastest."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    line_axis: str | None = None
    size_axes: tuple[str, ...] = ()

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(math.ceil(n / each) for n, each in zip(self.shape, self.chunk, strict=True))

    @property
    def chunk_count(self) -> int:
        return math.prod(self.counts)

    @property
    def chunks_per_line(self) -> int:
        """How many consecutive chunks it takes to span the line axis."""
        return self.counts[self.names.index(self.line_axis)] if self.line_axis else 1

    def position(self, number: int) -> tuple[int, ...]:
        position, counts = [0] * len(self.shape), self.counts
        for axis in reversed(slowest_first(self.names, self.line_axis, self.size_axes)):
            number, position[axis] = divmod(number, counts[axis])
        return tuple(position)

    def without(self, axes: Collection[str]) -> "Layout":
        """For axes that each chunk spans, so that the chunks keep their numbers."""
        names = tuple(x for x in self.names if x not in axes)
        shape, chunk = (
            tuple(x[self.names.index(k)] for k in names) for x in (self.shape, self.chunk)
        )
        return Layout(names, shape, chunk, self.line_axis, self.size_axes)

    def first_along(self, axes: Collection[str]) -> tuple[int | slice, ...]:
        """The index that takes these axes out of an array."""
        return tuple(0 if name in axes else slice(None) for name in self.names)

    def corner(self, number: int) -> dict[str, int]:
        """The place of a chunk's first point along each axis."""
        return {name: x.start for name, x in zip(self.names, self.region(number), strict=True)}

    def number(self, positions: np.ndarray) -> np.ndarray:
        """The reverse of `position`, for an array (axes, chunks)."""
        axes = slowest_first(self.names, self.line_axis, self.size_axes)
        counts = [self.counts[k] for k in axes]
        return np.asarray(np.ravel_multi_index(tuple(positions[axes]), counts))

    def region(self, number: int) -> Region:
        places = zip(self.position(number), self.chunk, self.shape, strict=True)
        return tuple(slice(i * length, min((i + 1) * length, size)) for i, length, size in places)

    def points(self, number: int) -> np.ndarray:
        """The row-major numbers of a chunk's points, in the chunk's shape."""
        points = np.zeros((), np.int64)
        for part, size in zip(self.region(number), self.shape, strict=True):
            points = points[..., None] * size + np.arange(part.start, part.stop)
        return points

    def label(self, chunks: range) -> str:
        """The box of indices from the first of these chunks to the last."""
        ends = zip(self.names, self.region(chunks[0]), self.region(chunks[-1]), strict=True)
        parts, wraps = [], False
        for (name, first, last), size in zip(ends, self.shape, strict=True):
            indices = f"{name}[{first.start}:{last.stop}]"
            parts.append(f"{name}[:]" if wraps and size > 1 else indices)
            wraps = wraps or first != last
        return " ".join(parts) or "the only point"


def slowest_first(
    names: Sequence[str], line_axis: str | None, size_axes: Sequence[str] = ()
) -> list[int]:
    """The axes' numbers, in the order in which a run goes through them."""
    return sorted(
        range(len(names)), key=lambda k: (names[k] not in size_axes, names[k] == line_axis)
    )


def chunk_shape(workload: Workload, wanted: Mapping[str, int]) -> tuple[int, ...]:
    """Plan the chunks from the workload alone, so a store is the same whatever machine made it."""
    sizes, cost = workload.sizes, workload.cost.core_seconds
    for name in wanted:
        if name not in sizes:
            raise WorkflowError(f"there is no such axis{suggestion(name, sizes)}", ("chunks", name))
    lengths = {name: min(length, sizes[name]) for name, length in wanted.items()}
    lengths |= dict.fromkeys(workload.size_axes, 1) | {x: sizes[x] for x in workload.joint_axes}
    points_of_a_size = workload.points // len(workload.cost_of_each_size)
    reader, bytes_each = workload.reader, _bytes_per_point(workload)
    room = min(
        _CHUNK_BYTES / workload.bytes_per_point,
        _READ_BYTES / bytes_each,
        _CHUNK_CORE_SECONDS / cost,
        max(points_of_a_size / _CHUNKS_WANTED, _LEAST_CORE_SECONDS / cost),
        workload.cost.most_in_chunk,
    )
    names = list(sizes)
    free = [names[k] for k in reversed(slowest_first(names, workload.line_axis))]
    free = [name for name in free if name not in lengths]
    given = math.prod(lengths.values())
    units = _read_together(workload, free, given) if reader else dict.fromkeys(free, 1)
    room /= given * math.prod(units.values())
    for name in free:
        count = math.ceil(sizes[name] / units[name])
        multiple = math.ceil(count / math.ceil(count / max(1, math.floor(room))))
        lengths[name] = min(sizes[name], multiple * units[name])
        room /= multiple
    points = math.prod(lengths.values())
    if points > 1 and points * bytes_each > limits.CHUNK_BYTES:
        raise WorkflowError(
            f"a chunk would take {points * bytes_each / 2**30:,.1f} GiB, "
            f"over the limit of {limits.CHUNK_BYTES // 2**30} GiB",
            ("chunks",),
        )
    return tuple(lengths[name] for name in sizes)


def _bytes_per_point(workload: Workload) -> int:
    """Read and written."""
    return workload.bytes_per_point + (workload.reader.bytes_per_point if workload.reader else 0)


def _read_together(workload: Workload, axes: list[str], given: int) -> dict[str, int]:
    """The input's chunk, so that it is read once, or else the largest part of it that fits."""
    assert workload.reader is not None
    most = min(
        _WHOLE_INPUT_CHUNK_BYTES / _bytes_per_point(workload),
        _WHOLE_INPUT_CHUNK_CORE_SECONDS / workload.cost.core_seconds,
    )
    room, units = most / given, {}
    for name in axes:
        length = workload.reader.chunks.get(name, 1)
        units[name] = math.ceil(length / math.ceil(length / max(1, math.floor(room))))
        room /= units[name]
    return units


def batch_points(cost: Cost, batch_bytes: int) -> int:
    return max(1, batch_bytes // cost.working_bytes)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    starts: tuple[range, ...]  # the first chunk of each task, for each size and the dearest first
    batch_points: int  # of the dearest size, on the worker with the least memory

    @property
    def chunks_per_task(self) -> int:
        return self.starts[0].step

    @property
    def task_count(self) -> int:
        return sum(map(len, self.starts))

    def tasks(self) -> Iterator[range]:
        for starts in self.starts:
            yield from (range(first, min(first + starts.step, starts.stop)) for first in starts)


def plan_tasks(
    workload: Workload, layout: Layout, workers: Sequence[Worker], chunks_each: int | None = None
) -> Plan:
    costs, line = workload.cost_of_each_size, layout.chunks_per_line
    count, starts = layout.chunk_count // len(costs), []
    for k in sorted(range(len(costs)), key=lambda k: -costs[k].core_seconds):
        wanted = chunks_each or _chunks_per_task(workload, costs[k], layout, count, workers)
        starts.append(range(k * count, (k + 1) * count, max(1, wanted // line) * line))
    batch = batch_points(workload.cost, min(worker.batch_bytes for worker in workers))
    return Plan(layout, tuple(starts), min(batch, starts[0].step * math.prod(layout.chunk)))


def _chunks_per_task(
    workload: Workload, cost: Cost, layout: Layout, count: int, workers: Sequence[Worker]
) -> int:
    """For so many chunks whose points have this cost."""
    on_gpus = all(worker.has_gpu for worker in workers)
    speed = cost.gpu_as_cores if on_gpus else 1
    threads = sum(worker.threads for worker in workers)
    points = math.prod(layout.chunk)
    per_second, share = speed / (points * cost.core_seconds), count / threads
    brief = _BRIEF_SECONDS * per_second if on_gpus else 0
    most = min(
        _TASK_SECONDS * per_second,
        _TASK_BYTES / (points * _bytes_per_point(workload)),
        _TASK_CHUNKS,
        max(share / _TASKS_PER_THREAD, min(share, brief)),
    )
    batch = batch_points(cost, min(worker.batch_bytes for worker in workers))
    wanted, fitting = math.ceil(most), batch // points
    # A task has whole batches only, since each has a fixed cost.
    return wanted - wanted % fitting if 0 < fitting < wanted else wanted
