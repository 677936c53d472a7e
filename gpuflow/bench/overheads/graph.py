"""The direct loop against the Dask graph, and how a sweep scales."""

import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import xarray
from threadpoolctl import threadpool_limits

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda.devices import visible_gpus
from gpuflow.bench.harness.commands import watched_sweep
from gpuflow.bench.harness.machine import one_thread_each, sweeps, warm_cluster
from gpuflow.bench.harness.printing import number_text, seconds_text
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.bench.overheads import own_function
from gpuflow.engine.executors.connection import connect
from gpuflow.engine.executors.tuning import GPU_THREADS
from gpuflow.text import counted

Workflow = dict[str, Any]
_JOB_SECONDS, _LONG_JOB_SECONDS, _QUICK_SECONDS = 1.5, 12.0, 0.1
_TASK_COUNTS = (None, 256)  # as planned, and many small ones
_MOST_BYTES = 2**30


def _axis(count: int) -> dict[str, Any]:
    return {"batch": {"start": 0, "stop": 1, "num": count}}


def _random(count: int, seed: int = 0) -> dict[str, Any]:
    return {"random": [count, 128, 64], "dtype": "float32", "seed": seed}


def _jobs(count: int) -> dict[str, Workflow]:
    """Each has one axis, `batch`."""
    drive = "transmon(20, 0.2, 0.25, 20) + batch*cos(omega*t)*transmon_charge(20, 0.2, 0.25, 20)"
    mask = {"pattern": "window", "causal": True}
    jobs: dict[str, Workflow] = {
        "floquet": {
            "parameters": {"omega": "2*pi*2"},
            "sweep": _axis(count),
            "hamiltonian": f"2*pi*({drive})",
            "interpolate": False,  # so that the work is in proportion to the points
        },
        "eig": {
            "sweep": _axis(count),
            "matrix": "uniform_matrix(32, 0) + batch*uniform_matrix(32, 1)",
        },
        "svd": {"input": _random(count)},
        "masked_matmul": {
            "a": _random(count),
            "b": _random(count, 1),
            "transpose_b": True,
            "mask": mask,
            "layout": "blocks",
        },
    }
    return {name: {"workflow": name, **keys} for name, keys in jobs.items()}


def _difference(expected: xarray.Dataset, found: xarray.Dataset) -> float:
    if (found.status != 1).any():
        return math.inf
    names = set(found.data_vars) - {"status", "error"}
    return max(float(abs(found[x] - expected[x]).max() / abs(expected[x]).max()) for x in names)


def cases(table: Table) -> Iterator[Case]:
    kind = table.cluster_kind()
    backend, most = ("cupy", len(visible_gpus())) if kind == "cuda" else ("numpy", cpu_cores())
    seconds = _QUICK_SECONDS if table.quick else _JOB_SECONDS
    jobs = {f"{name}, a short job": (name, seconds) for name in _jobs(1)}
    if not table.quick:
        jobs["floquet, a long job"] = "floquet", _LONG_JOB_SECONDS
    with ExitStack() as stack, one_thread_each(), threadpool_limits(1):
        clusters = {}
        for workers in sorted({1, min(2, most), most}) if any(map(table.wants, jobs)) else ():
            started = time.perf_counter()
            address = stack.enter_context(warm_cluster(kind, workers))
            with connect(address) as client:
                client.submit(abs, 0).result()
            clusters[workers] = address, time.perf_counter() - started
        for title, (name, seconds) in jobs.items():
            yield Case(title, partial(_compare, table, name, seconds, backend, clusters))
    yield from own_function.cases(table, backend, kind)
    for name, count in {"floquet": 1_000_000 if kind == "cuda" else 40_000, "svd": 20_000}.items():
        if not table.quick:
            title = f"Ten times the points, as whole commands: {name}"
            yield Case(title, partial(_ten_times, table, name, count, kind))
    count = 200 if table.quick else 100_000
    yield Case(
        f"{count:,} tasks of one point, as a whole command",
        partial(_many_tasks, table, count, kind),
    )


def _sized(name: str, seconds: float, backend: str) -> int:
    """The points that the direct loop computes in that time."""
    count = 16
    while True:
        (taken,), result, _ = sweeps(_jobs(count)[name], 1, cluster="direct", backend=backend)
        if taken > seconds / 4 or result.nbytes > _MOST_BYTES / 4:
            return math.ceil(count * min(seconds / taken, _MOST_BYTES / result.nbytes))
        count = math.ceil(count * min(32, seconds / 2 / taken))


def _compare(
    table: Table, name: str, seconds: float, backend: str, clusters: dict[int, tuple[str, float]]
) -> None:
    count, is_long = _sized(name, seconds, backend), seconds == _LONG_JOB_SECONDS
    threads = 1 if backend == "numpy" else GPU_THREADS
    runs = 1 if table.quick else 2 if is_long else 3
    error: Callable[[xarray.Dataset], float] | None = None
    for wanted in _TASK_COUNTS[: 1 if is_long or table.quick else None]:
        job = _jobs(count)[name] | ({"chunks": {"batch": -(-count // wanted)}} if wanted else {})
        measure = partial(sweeps, job, runs, backend=backend, chunks_per_task=wanted and 1)
        samples, result, tasks = measure(cluster="direct")
        error, direct = error or partial(_difference, result), statistics.median(samples)
        table.add(
            Arm("direct", error, 1e-6, figures={"Tasks": tasks, "Points": count}),
            samples,
            result,
        )
        for workers, (address, start) in clusters.items():
            samples, result, tasks = measure(cluster=address)
            graph = statistics.median(samples)
            figures: dict[str, float] = {"Tasks": tasks, "Points": count}
            if wanted and workers == 1:
                figures["Extra ms a task"] = 1000 * (graph - direct) / tasks
            title = f"graph, {counted(workers, 'worker')}"
            arm = Arm(title, error, 1e-6, threads * workers, figures=figures)
            table.add(arm, samples, result)
            if not wanted:
                wins = (
                    f"wins above {seconds_text(start / (1 - graph / direct))} of direct work"
                    if graph < direct
                    else "never wins"
                )
                table.conclude(f"With its start of {seconds_text(start)}, the {arm.name}, {wins}.")


def _ten_times(table: Table, name: str, count: int, kind: str) -> None:
    for points in (count, 10 * count):
        job = {key: x for key, x in _jobs(points)[name].items() if key != "interpolate"}
        _watch(table, f"{points:,} points", job, kind, lambda x: float((x.status != 1).any()))


def _many_tasks(table: Table, count: int, kind: str) -> None:
    def error(result: xarray.Dataset) -> float:
        return float(abs(result.singular_value[:, 0] - result.batch).max())

    job = {"workflow": "svd", "sweep": _axis(count), "matrix": "batch", "chunks": {"batch": 1}}
    busiest = _watch(table, "gpuflow", job, kind, error, one_chunk_each=True)
    table.conclude(
        f"The busier of driver and scheduler spends {seconds_text(busiest / count)} on a task, "
        f"which is enough for {number_text(count / busiest)} workers with tasks of a second."
    )


def _watch(
    table: Table,
    name: str,
    job: Workflow,
    kind: str,
    error: Callable[[Any], float],
    one_chunk_each: bool = False,
) -> float:
    """Returns the CPU seconds of the busier of the driver and the scheduler."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.yaml")).write_text(json.dumps(job))
        found = watched_sweep(path, f"{folder}/out", {}, one_chunk_each)
        result = xarray.open_zarr(f"{folder}/out", chunks=None).load()
    threads = GPU_THREADS * len(visible_gpus()) if kind == "cuda" else cpu_cores()
    figures = {"First chunk, s": found.first_chunk} | found.megabytes
    arm = Arm(name, error, 1e-12, threads, figures=figures)
    table.add(arm, [found.seconds], result)
    return max(found.driver_cpu_seconds, found.scheduler_cpu_seconds)
