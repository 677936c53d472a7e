"""`gpuflow.linalg.eig` on complex128 matrices on the device, with right vectors, against its peers.

python scripts/benchmarks/eig.py [SIZE ...]
python scripts/benchmarks/eig.py --solvers     each of gpuflow's solvers alone, on large matrices
"""

import multiprocessing
import os
import sys
import time
from functools import partial
from multiprocessing.pool import Pool

import numpy as np
from timing import seconds

import gpuflow
from gpuflow.backends import eig_kernel, geev
from gpuflow.backends.choice import missing_for, open_backend
from gpuflow.backends.cores import cpu_cores

# For each size, the matrices in gpuflow's batch and in each LAPACK process's.
COUNTS = {
    8: (2**20, 8000),
    16: (2**18, 2000),
    32: (2**16, 400),
    64: (2**13, 80),
    256: (2**10, 4),
    1024: (64, 1),
}


def stack(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(size).standard_normal((count, size, 2 * size)).view(complex)


def lapack_seconds(count: int, size: int) -> float:
    matrices = stack(count, size)
    np.linalg.eig(matrices[0, :64, :64])
    started = time.perf_counter()
    np.linalg.eig(matrices)
    return time.perf_counter() - started


def row(size: int, pool: Pool) -> str:
    import cupy

    (count, each), wait = COUNTS[size], cupy.cuda.Device().synchronize
    times = pool.starmap(lapack_seconds, [(each, size)] * cpu_cores(), chunksize=1)
    peers = [sum(each / taken for taken in times)]
    a = cupy.asarray(stack(count, size))
    values, vectors = gpuflow.linalg.eig(a)
    residual = float(abs(a @ vectors - vectors * values[:, None]).max())
    own = count / seconds(partial(gpuflow.linalg.eig, a), wait)
    few = a[: min(each, 32)]
    peers.append(len(few) / seconds(partial(cupy.linalg.eig, few), wait))
    if missing_for("magma") is None:
        peers.append(len(few) / seconds(partial(open_backend("magma").eig, few, False, True), wait))
    rates = " | ".join(f"{rate:,.{rate < 100:d}f}" for rate in (own, *peers))
    return f"| {size} | {count:,} | {rates} | {own / max(peers):.3g} | {residual:.0e} |"


def solvers() -> None:
    """The figures behind the choice in `CupyBackend.general_eigensolver`."""
    import cupy

    from gpuflow.backends import cusolver

    launcher, wait = open_backend("cupy").launcher, cupy.cuda.Device().synchronize
    print("| n | Batch | Kernel | Xgeev | LAPACK |")
    for size, count in ((256, 1), (256, 264), (512, 1), (512, 132), (1024, 16)):
        on_host = stack(count, size)
        a, few = cupy.asarray(on_host), on_host[: cpu_cores()]
        rates = (
            count / seconds(partial(eig_kernel.eig, a, False, True, launcher, cupy), wait),
            1 / seconds(partial(cusolver.eig, a[:1], True), wait),
            len(few) / seconds(partial(geev.eig, geev.LAPACK, few, False, True, cpu_cores())),
        )
        print(f"| {size} | {count} | {' | '.join(f'{x:,.1f}' for x in rates)} |", flush=True)


def main() -> None:
    print(f"{open_backend('cupy').device}, {cpu_cores()} cores; matrices a second")
    if sys.argv[1:] == ["--solvers"]:
        solvers()
        return
    magma = "MAGMA | " * (missing_for("magma") is None)
    print(f"| n | Batch | gpuflow | LAPACK | CuPy | {magma}Ratio to the best | Residual |")
    before = dict(os.environ)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(cpu_cores()) as pool:
        os.environ.clear()
        os.environ.update(before)
        for size in map(int, sys.argv[1:] or COUNTS):
            print(row(size, pool), flush=True)


if __name__ == "__main__":
    main()
