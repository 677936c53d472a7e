"""Floquet sweeps against QuTiP's FloquetBasis at its defaults, with each side's true error.

    python scripts/benchmarks/speed.py [NAME ...]              # the GPU against every core
    python scripts/benchmarks/speed.py --one-core [NAME ...]   # one core against one core

It needs the `bench` extra. `docs/performance.md` describes the method.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import peers
import xarray
from scipy.optimize import linear_sum_assignment

import gpuflow

REPEATS = 3
PEER_SECONDS = 3.0
# The same ranges with fewer points, so that one core takes seconds.
ON_ONE_CORE = {
    "transmon": {"sweep.f.num": 50, "sweep.amp.num": 50},
    "qubit": {"sweep.omega.num": 150, "sweep.A.num": 150},
    "chain": {"sweep.omega.num": 3, "sweep.A.num": 3},
    "general": {"sweep.phase.num": 8, "sweep.twist.num": 8, "sweep.A.num": 8},
    "kicked": {"sweep.g.num": 4},
}
OBSERVABLES = [
    {},
    {"track": "amp", "expect.excitation": "number(20)"},
    {"track": "amp", "average.excitation": "number(20)"},
]


def distance(a: np.ndarray, b: np.ndarray) -> float:
    costs = abs(a[:, None] - b)
    return float(costs[linear_sum_assignment(costs)].max())


def random_points(result: xarray.Dataset, count: int) -> list[peers.Point]:
    rng = np.random.default_rng(count)
    drawn = {axis: rng.choice(result[axis].values, count) for axis in result.status.dims}
    return [{str(axis): float(values[k]) for axis, values in drawn.items()} for k in range(count)]


def peer_rate(pool: Pool, processes: int, name: str, result: xarray.Dataset, trial: float) -> float:
    """Only the peer's own calls count, timed while every process is busy."""
    count = processes * max(2, round(PEER_SECONDS / trial))
    calls = pool.map(partial(peers.peer, name), random_points(result, count))
    return processes / statistics.mean(seconds for seconds, _ in calls)


def timed(path: Path, options: dict[str, Any]) -> tuple[xarray.Dataset, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for _ in range(1 + REPEATS):
            result = gpuflow.sweep(path, output=folder, overwrite=True, quiet=True, **options)
            runs.append(result.attrs["seconds"])
        result = result.load(scheduler="synchronous")
    assert (result.status == 1).all()
    return result, sorted(runs[1:])  # the first run compiles kernels


def compare(name: str, path: Path, pool: Pool, processes: int, options: dict[str, Any]) -> str:
    result, seconds = timed(path, options)
    sample = random_points(result, max(processes, 4 if result.sizes["level"] > 100 else 64))
    references = pool.map(partial(peers.reference, name), sample)
    trials = pool.map(partial(peers.peer, name), sample)
    ours = theirs = 0.0
    for point, (period, exact), (_, found) in zip(sample, references, trials, strict=True):
        ours = max(
            ours, distance(np.exp(-1j * period * result.quasienergy.sel(point).values), exact)
        )
        theirs = max(theirs, distance(found, exact))
    rate = result.status.size / statistics.median(seconds)
    peer = peer_rate(pool, processes, name, result, statistics.median(t for t, _ in trials))
    return (
        f"| {name} | {result.status.size:,} | {statistics.median(seconds):.3g} "
        f"({seconds[0]:.3g} to {seconds[-1]:.3g}) | {rate:,.1f} | {ours:.0e} "
        f"| {peer:,.2f} | {theirs:.0e} | {rate / peer:,.1f} |"
    )


def cost_of_observables(path: Path, options: dict[str, Any]) -> None:
    plain = 0.0
    for changes in OBSERVABLES:
        seconds = statistics.median(timed(path, options | {"set": changes})[1])
        plain = plain or seconds
        print(
            f"| {', '.join(changes) or 'nothing more'} | {seconds:.3g} | {seconds / plain:.2f} |",
            flush=True,
        )


def whole_command(path: Path, kernel_cache: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = {} if kernel_cache else {"CUPY_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
        command = [sys.executable, "-m", "gpuflow", "sweep", str(path), "-q", "-o", f"{folder}/out"]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | caches, check=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(ON_ONE_CORE), metavar="NAME")
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--workflows", type=Path, default=Path(__file__).parent, metavar="FOLDER")
    arguments = parser.parse_args()
    processes = 1 if arguments.one_core else len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        pool = stack.enter_context(get_context("spawn").Pool(processes))
        if arguments.one_core:
            options: dict[str, Any] = {"backend": "numpy", "cluster": "direct"}
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        else:
            from dask_cuda import LocalCUDACluster

            cluster = LocalCUDACluster(
                n_workers=1, threads_per_worker=2, dashboard_address="127.0.0.1:0"
            )
            options = {
                "backend": "cupy",
                "client": stack.enter_context(stack.enter_context(cluster).get_client()),
            }
        trial = gpuflow.sweep(
            {"workflow": "floquet", "steps": [{"kick": "sx"}]}, quiet=True, **options
        )
        print(f"{trial.attrs['devices'][0]}, against {processes} processes of one thread")
        print(json.loads(trial.attrs["versions"]) | {"qutip": peers.qutip.__version__})
        print("| System | Points | Seconds | Points/s | Error | Peer | Its error | Ratio |")
        for name in arguments.names:
            smaller = {"set": ON_ONE_CORE[name]} if arguments.one_core else {}
            path = arguments.workflows / f"{name}.yaml"
            print(compare(name, path, pool, processes, options | smaller), flush=True)
        if "transmon" in arguments.names and not arguments.one_core:
            cost_of_observables(arguments.workflows / "transmon.yaml", options)
    if "transmon" in arguments.names and not arguments.one_core:
        for kernel_cache, label in ((True, "kernels cached"), (False, "nothing cached")):
            seconds = whole_command(arguments.workflows / "transmon.yaml", kernel_cache)
            print(f"The whole command on the transmon, {label}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
