"""The common home-made sweep: a queue of amplitudes, and a new process for each."""

import time
from collections.abc import Callable, Sequence
from multiprocessing import get_all_start_methods, get_context
from typing import Any

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import one_thread_each


def a_process_for_each(
    function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], runs: int
) -> tuple[list[float], list[Any]]:
    """Seconds for each job, in every run after the first, and the results.

    Processes are forked from one that has done the imports, which is the cheapest way.
    """
    context = get_context("forkserver" if "forkserver" in get_all_start_methods() else "spawn")
    context.set_forkserver_preload(["gpuflow.bench.linalg.eig", "gpuflow.bench.dynamics.floquet"])
    samples = []
    with one_thread_each():
        for _ in range(1 + runs):
            started = time.perf_counter()
            with context.Pool(cpu_cores(), maxtasksperchild=1) as pool:
                found = pool.starmap(function, jobs, chunksize=1)
                samples.append((time.perf_counter() - started) / len(jobs))
    return samples[1:], found
