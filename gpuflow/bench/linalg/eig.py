"""General complex128 eigenproblems with right vectors, against LAPACK, CuPy and MAGMA."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import scipy.linalg

from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import on_host, process_pool, synchronise
from gpuflow.bench.harness.queued import a_process_for_each
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.linalg.dense.eig import eigen

# For each size: the matrices in the stack, and those that each core takes of it.
_COUNTS = {
    8: (2**20, 2000),
    16: (2**18, 500),
    32: (2**16, 100),
    64: (2**13, 20),
    256: (1024, 1),
    1024: (64, 1),
}
_QUICK_COUNTS = {8: (1024, 100), 32: (64, 4)}
_ALLOWED = 1e-11
_LONG_SECONDS = 2.0  # a run of this length is not repeated


def _stack(count: int, size: int) -> np.ndarray:
    """A shorter stack is the start of a longer one."""
    return np.random.default_rng(size).standard_normal((count, size, 2 * size)).view(complex)


def _residual(size: int, found: Any) -> float:
    values, vectors = (on_host(x[0]) for x in found)
    a = _stack(1, size)[0]
    return float(abs(a @ vectors - vectors * values).max() / abs(values).max())


def _own(name: str, a: Any, count: int) -> tuple[Any, Any]:
    solved = eigen.solve(a[:count], open_backend(name), "general", left=False, right=True)
    return solved.values, solved.right


def _in_one_process(solve: Callable[[np.ndarray], Any], count: int, size: int) -> tuple[float, Any]:
    a = _stack(count, size)
    started = time.perf_counter()
    values, vectors = solve(a)
    return time.perf_counter() - started, (values[:1], vectors[:1])


def _scipy_loop(a: np.ndarray) -> list[np.ndarray]:
    return [np.array(x) for x in zip(*map(scipy.linalg.eig, a), strict=True)]


def _on_every_core(
    table: Table, pool: Pool, arm: Arm, solve: Any, size: int, each: int, total: int
) -> None:
    """Only the solver's own calls count, timed while every process is busy."""
    cores = cpu_cores()
    samples: list[float] = []
    pool.starmap(_in_one_process, [(solve, 1, min(size, 64))] * cores, chunksize=1)
    while len(samples) < 3:
        found = pool.starmap(_in_one_process, [(solve, each, size)] * cores, chunksize=1)
        samples.append(total / sum(each / seconds for seconds, _ in found))
        if found[0][0] > _LONG_SECONDS:
            break
    table.add(arm, samples, found[0][1], f"scaled from {each * cores:,}")


def cases(table: Table) -> Iterator[Case]:
    with process_pool(cpu_cores()) as pool:
        for size, (total, each) in (_QUICK_COUNTS if table.quick else _COUNTS).items():
            yield Case(
                f"n = {size}, {total:,} matrices", partial(_compare, table, pool, size, total, each)
            )


def _compare(table: Table, pool: Pool, size: int, total: int, each: int) -> None:
    arm = Arm("", partial(_residual, size), _ALLOWED, figures=lambda x: {"Matrices/s": total / x})
    on_cores, is_small = replace(arm, threads=cpu_cores()), size <= 64
    if table.has("cupy"):
        import cupy

        a, on_gpu = cupy.asarray(_stack(total, size)), replace(arm, wait=synchronise)
        for name in ("cupy", "pycuda") if is_small else ("cupy",):
            if table.has(name):
                table.time(replace(on_gpu, name=f"gpuflow, {name}"), partial(_own, name, a, total))
        if table.has("magma"):
            magma = replace(on_gpu, name="gpuflow, magma", threads=cpu_cores())
            table.time_stack(magma, partial(_own, "magma", a), total)
        table.time_stack(replace(on_gpu, name="CuPy"), lambda n: cupy.linalg.eig(a[:n]), total)
    lapack = partial(_on_every_core, table, pool, size=size, each=each, total=total)
    lapack(replace(on_cores, name="LAPACK through NumPy"), np.linalg.eig)
    if is_small:
        lapack(replace(on_cores, name="LAPACK through SciPy"), _scipy_loop)
        on_cpu = replace(on_cores, name="gpuflow, numpy")
        solve = partial(_own, "numpy", _stack(total, size))
        table.time_stack(on_cpu, solve, total, each * cpu_cores())
    if size == 32:
        jobs = [(np.linalg.eig, 1, size)] * cpu_cores()
        samples, found = a_process_for_each(_in_one_process, jobs, 1 if table.quick else 3)
        queued = replace(on_cores, name="A process for each, from a queue")
        table.add(queued, [x * total for x in samples], found[0][1], f"scaled from {len(jobs)}")
