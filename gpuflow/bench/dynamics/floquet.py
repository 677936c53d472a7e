"""Floquet sweeps against QuTiP, dynamiqs, SciPy and CuPy. Errors are in the multipliers."""

import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import xarray
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

from gpuflow.api import sweep
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.dynamics import floquet_peers as peers
from gpuflow.bench.dynamics.floquet_models import Point
from gpuflow.bench.harness.commands import watched_sweep
from gpuflow.bench.harness.machine import process_pool, sweeps, warm_cluster
from gpuflow.bench.harness.queued import a_process_for_each
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.engine.executors.tuning import GPU_THREADS
from gpuflow.inputs.document import Document

SYSTEMS = Path(__file__).with_name("systems")
# The lengths of the axes without a GPU, and how many points one core steps in about a second.
_ON_THE_CPU = {
    "transmon": ((200, 200), 900),
    "transmon-bath": ((100, 100), 64),
    "qubit": ((500, 500), 10_000),
    "readout": ((2, 2), 4),
    "coupler": ((4, 4), 16),
    "charge": ((3, 100, 50), 729),
    "fluxonium": ((2, 2), 4),
    "nv": ((200, 100), 400),
    "general": ((6, 6, 6), 216),
    "open-qubit": ((250, 250), 1600),
    "open-kerr": ((2, 2), 4),
    "damped-transmon": ((50, 100), 64),
    "chain": ((2, 2), 4),
    "graphene": ((4, 100, 100), 8000),
    "kicked": ((2,), 2),
}
_QUICK_LENGTHS = (10, 10)
_OBSERVABLES = {"no observable": None, "track and expect": "expect", "track and average": "average"}
_OURS, _THEIRS = 1e-8, 1e-2  # QuTiP's defaults reach 1e-3
_MANY_STEPS, _TIGHT = {"nsteps": 1e7}, {"atol": 1e-10, "rtol": 1e-10}
_PEER_SECONDS = 1.0
_CORE_SECONDS_ON_A_GPU = 5000  # the most work that a GPU is given to step point by point


@dataclass
class _BenchSystem:
    name: str
    table: Table
    pool: Pool
    lengths: Sequence[int] | None = None  # of the axes, in place of the file's
    _references: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return SYSTEMS / f"{self.name}.yaml"

    @cached_property
    def axes(self) -> dict[str, int]:
        written = {axis: x["num"] for axis, x in Document.read(self.path).data["sweep"].items()}
        return dict(zip(written, self.lengths or written.values(), strict=True))

    @property
    def points(self) -> int:
        return math.prod(self.axes.values())

    def arm(self, name: str, error: Any, allowed: float, threads: int) -> Arm:
        return Arm(name, error, allowed, threads, figures=lambda x: {"Points/s": self.points / x})

    def error(self, points: list[Point], found: Any) -> float:
        """On as many of the points as there are cores, or on more if they are small."""
        points = points[: cpu_cores() * (1 if len(found[0]) > 50 or self.table.quick else 4)]
        new = [point for point in points if str(point) not in self._references]
        solved = self.pool.map(partial(peers.reference, self.name), new)
        self._references |= zip(map(str, new), solved, strict=True)
        references = (self._references[str(point)] for point in points)
        costs = (abs(x[:, None] - y) for x, y in zip(references, found, strict=False))
        return max(float(cost[linear_sum_assignment(cost)].max()) for cost in costs)

    def own_error(self, result: xarray.Dataset) -> float:
        def multipliers(point: Point) -> Any:
            if "multiplier" in result:
                return result.multiplier.sel(point).values
            return np.exp(
                -1j * peers.period_of(self.name, point) * result.quasienergy.sel(point).values
            )

        points = _random_points(result, 4 * cpu_cores())
        error = self.error(points, list(map(multipliers, points)))
        return error if result.status.isin((1, 2)).all() else math.inf

    def time_own(
        self, name: str, threads: int, most: int | None = None, **options: Any
    ) -> xarray.Dataset:
        """With `most`, every point is stepped, on a coarser grid if the whole has more."""
        lengths, changes = self.axes, options.pop("set", {})
        if most is not None:
            changes |= {"interpolate": False}
            if most < self.points:
                lengths = dict.fromkeys(self.axes, max(2, round(most ** (1 / len(self.axes)))))
        changes |= {f"sweep.{axis}.num": length for axis, length in lengths.items()}
        with threadpool_limits(threads):
            is_direct = options["cluster"] == "direct"
            runs = 1 if self.table.quick else 3
            samples, result, _ = sweeps(
                self.path, runs, whole_call=is_direct, set=changes, **options
            )
        samples = [x * self.points / result.status.size for x in samples]
        remarks = [x.partition(": ")[2] for x in result.attrs["solvers"] if "interpolation" in x]
        if flagged := int((result.status == 2).sum()):
            remarks.append(f"{flagged:,} flagged")
        remarks += [f"scaled from {result.status.size:,}"] if lengths != self.axes else []
        self.table.add(
            self.arm(name, self.own_error, _OURS, threads), samples, result, "; ".join(remarks)
        )
        return result

    def time_both_ways(self, threads: int, most: int, **options: Any) -> xarray.Dataset:
        """So that what the method gives can be told from what the kernels give."""
        name = f"gpuflow, {options['backend']}"
        result = self.time_own(name, threads, **options)
        if any("interpolation" in method for method in result.attrs["solvers"]):
            self.time_own(f"{name}, interpolate: false", threads, most, **options)
        return result

    def time_peer(
        self, name: str, solve: Any, grid: xarray.Dataset, pool: Pool, processes: int
    ) -> None:
        """Only the peer's own calls count, timed while every process is busy."""
        solve, seconds = partial(solve, self.name), _PEER_SECONDS / (10 if self.table.quick else 1)
        pool.map(solve, _random_points(grid, processes), chunksize=1)
        trial = statistics.median(x for x, _ in pool.map(solve, _random_points(grid, processes)))
        points, samples = _random_points(grid, processes * math.ceil(seconds / trial)), []
        for _ in range(3):
            times, found = zip(*pool.map(solve, points), strict=True)
            samples.append(statistics.mean(times) * self.points / processes)
        arm = self.arm(name, partial(self.error, points), _THEIRS, processes)
        self.table.add(arm, samples, found, f"scaled from {len(points):,}")

    def time_main_peer(self, grid: xarray.Dataset, pool: Pool, processes: int) -> None:
        if self.name == "kicked":
            self.time_peer("NumPy eigvals", peers.by_eigvals, grid, pool, processes)
        elif self.table.has("qutip"):
            self.time_peer("QuTiP", peers.by_qutip, grid, pool, processes)


def _random_points(grid: xarray.Dataset, count: int) -> list[Point]:
    generator = np.random.default_rng(count)
    drawn = {str(axis): generator.choice(grid[axis].values, count) for axis in grid.status.dims}
    return [{axis: float(values[k]) for axis, values in drawn.items()} for k in range(count)]


def cases(table: Table) -> Iterator[Case]:
    has_gpu = table.cluster_kind() == "cuda"
    cluster = warm_cluster(*(("cuda", 1) if has_gpu else ("cpu", cpu_cores())))
    with process_pool(cpu_cores()) as pool, cluster as address:
        backend, threads = ("cupy", GPU_THREADS) if has_gpu else ("numpy", cpu_cores())
        warm = {"threads": threads, "cluster": address, "backend": backend}
        fastest = warm | {"cluster": "direct"} if has_gpu else warm
        for name in ["transmon"] if table.quick else _ON_THE_CPU:
            lengths, few = (_QUICK_LENGTHS, 90) if table.quick else _ON_THE_CPU[name]
            small = _BenchSystem(name, table, pool, lengths)
            system = _BenchSystem(name, table, pool) if has_gpu and not table.quick else small
            most = (
                min(system.points, few * _CORE_SECONDS_ON_A_GPU) if has_gpu else few * cpu_cores()
            )
            title = f"Against every core: {name}, {system.points:,} points"
            yield Case(title, partial(_against_every_core, system, most, fastest))
            yield Case(
                f"One core each: {name}, {small.points:,} points", partial(_one_core, small, few)
            )
            if name in ("transmon", "qubit"):
                yield Case(f"Other ways: {name}", partial(_other_ways, system, most, warm))
            if name in ("transmon", "qubit", "nv", "fluxonium"):
                yield Case(f"One point: {name}", partial(_one_point, system))
            if name == "transmon":
                yield Case("Observables: transmon", partial(_observables, system, warm))
        whole = partial(_whole_command, _BenchSystem("transmon", table, pool))
        yield Case(
            "The whole command, with its cluster's start: transmon", whole, ("cupy", "dask_cuda")
        )


def _against_every_core(system: _BenchSystem, most: int, options: dict[str, Any]) -> None:
    system.time_main_peer(system.time_both_ways(most=most, **options), system.pool, cpu_cores())


def _one_core(system: _BenchSystem, most: int) -> None:
    grid = system.time_both_ways(1, most, cluster="direct", backend="numpy")
    with process_pool(1) as alone:
        system.time_main_peer(grid, alone, 1)


def _one_point(system: _BenchSystem) -> None:
    """The grid's last, in memory on one core. gpuflow's time includes reading the workflow."""
    workflow = Document.read(system.path).data
    point = {axis: float(x["stop"]) for axis, x in workflow["sweep"].items()}
    workflow = {**workflow, "sweep": {axis: [x] for axis, x in point.items()}}
    solve = partial(sweep, workflow, cluster="direct", backend="numpy", quiet=True)
    system.table.time(Arm("gpuflow, numpy", system.own_error, _OURS), solve)
    if system.table.has("qutip"):
        for label, options in (("QuTiP", _MANY_STEPS), ("QuTiP at 1e-10", _MANY_STEPS | _TIGHT)):
            with threadpool_limits(1):
                times, found = zip(
                    *(peers.by_qutip(system.name, point, options) for _ in range(6)), strict=True
                )
            arm = Arm(label, partial(system.error, [point]), _THEIRS)
            system.table.add(arm, times[1:], found)


def _observables(system: _BenchSystem, options: dict[str, Any]) -> None:
    for label, key in _OBSERVABLES.items():
        changes = {"track": "amp", f"{key}.excitation": "number(20)"} if key else {}
        system.time_own(f"gpuflow, {label}", set=changes, **options)


def _other_ways(system: _BenchSystem, most: int, options: dict[str, Any]) -> None:
    grid = system.time_own(f"gpuflow, {options['backend']}, on a warm cluster", **options)
    table, name, runs = system.table, system.name, 1 if system.table.quick else 3
    for backend, count in (("pycuda", None), ("magma", min(most, 400))):
        if table.has(backend):
            system.time_own(
                f"gpuflow, {backend}, direct", 1, count, cluster="direct", backend=backend
            )
    system.time_peer("SciPy DOP853 at 1e-9", peers.by_scipy, grid, system.pool, cpu_cores())

    def add(label: str, threads: int, points: list[Point], solved: list[peers.Solved]) -> None:
        arm = system.arm(label, partial(system.error, points), _THEIRS, threads)
        samples = [seconds * system.points / len(points) for seconds, _ in solved]
        table.add(arm, samples, solved[0][1], f"scaled from {len(points):,}")

    points = _random_points(grid, 2 * cpu_cores())
    samples, found = a_process_for_each(peers.by_scipy, [(name, x) for x in points], runs)
    values = np.array([x for _, x in found])
    solved = [(x * len(points), values) for x in samples]
    add("That, a process for each from a queue", cpu_cores(), points, solved)
    points = _random_points(grid, 8 if table.quick else 512)
    if table.has("cupy"):
        import cupy

        solved = [peers.by_arrays(name, points, cupy) for _ in range(1 + runs)]
        add("CuPy, Runge-Kutta and eigvals", 1, points, solved[1:])
    if table.has("dynamiqs"):
        with process_pool(1) as alone:
            by_dynamiqs = alone.apply(peers.by_dynamiqs, (name, points, runs))
            add("dynamiqs at 1e-10", 1, points, by_dynamiqs)


def _whole_command(system: _BenchSystem) -> None:
    for label, runs in (("gpuflow", 3), ("gpuflow, the first time on a machine", 1)):
        with tempfile.TemporaryDirectory() as folder:
            # The CUDA driver deletes what it does not know in its cache's folder.
            empty = ("CUPY_CACHE_DIR", "CUDA_CACHE_PATH") if runs == 1 else ()
            caches = {name: f"{folder}/{name}" for name in empty}
            watched = [watched_sweep(system.path, f"{folder}/{k}", caches) for k in range(runs)]
            result = xarray.open_zarr(f"{folder}/0", chunks=None).load()
        whole_command = Arm(label, system.own_error, _OURS, GPU_THREADS)
        system.table.add(whole_command, [x.seconds for x in watched], result)
