"""The cost of one small call: two vectors of 10,000 floats are multiplied, from host to host."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuflow.bench.harness.machine import warm_cluster
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.bench.overheads.elementwise import VECTORS
from gpuflow.engine.executors.connection import connect

Ways = dict[str, Callable[[], np.ndarray]]
_COUNT, _BLOCK = 10_000, 256
_GRID = -(-_COUNT // _BLOCK)
_TOGETHER = 20


def cases(table: Table) -> Iterator[Case]:
    yield Case(f"Multiplying {_COUNT:,} pairs of floats", partial(_compare, table))


def _compare(table: Table) -> None:
    a, b = np.random.default_rng(0).standard_normal((2, _COUNT), "f")

    def time(ways: Ways) -> None:
        for name, call in ways.items():
            table.time(Arm(name, lambda found: abs(found - a * b).max(), 0), call, _TOGETHER)

    time({"NumPy": partial(np.multiply, a, b)})
    if table.has("pycuda"):
        from gpuflow.backends.cuda.pycuda_launcher import PycudaLauncher

        with PycudaLauncher().in_context():
            time(_with_pycuda(a, b))
    if table.has("cupy"):
        time(_with_cupy(a, b))
    with warm_cluster("cpu", 1) as address, connect(address) as client:
        submit = partial(client.submit, np.multiply, a, b, pure=False)
        time({"A Dask task with NumPy": lambda: submit().result()})


def _with_pycuda(a: np.ndarray, b: np.ndarray) -> Ways:
    from pycuda import driver, gpuarray
    from pycuda.compiler import SourceModule

    module = SourceModule(VECTORS.source(), no_extern_c=True)
    kernel = module.get_function("multiply")
    prepared = module.get_function("multiply").prepare("qPPP")
    shape = {"block": (_BLOCK, 1, 1), "grid": (_GRID, 1)}

    def copying(launch: Callable[..., None]) -> Callable[[], np.ndarray]:
        buffers = [driver.mem_alloc(a.nbytes) for _ in range(3)]
        driver.memset_d32(buffers[2], 0, _COUNT)

        def call() -> np.ndarray:
            driver.memcpy_htod(buffers[0], a)
            driver.memcpy_htod(buffers[1], b)
            launch(np.int64(_COUNT), *buffers)
            driver.memcpy_dtoh(out := np.empty_like(a), buffers[2])
            return out

        return call

    def in_and_out() -> np.ndarray:
        out = np.empty_like(a)
        kernel(np.int64(_COUNT), driver.In(a), driver.In(b), driver.Out(out), **shape)
        return out

    return {
        "PyCUDA, explicit copies": copying(partial(kernel, **shape)),
        "PyCUDA, a prepared call": copying(
            partial(prepared.prepared_call, shape["grid"], shape["block"])
        ),
        "PyCUDA, In and Out": in_and_out,
        "PyCUDA, gpuarray": lambda: (gpuarray.to_gpu(a) * gpuarray.to_gpu(b)).get(),
    }


def _with_cupy(a: np.ndarray, b: np.ndarray) -> Ways:
    import cupy
    import cupyx

    kernel = cupy.RawKernel(VECTORS.source(), "multiply")

    def raw(first: np.ndarray, second: np.ndarray, out: Any) -> Callable[[], np.ndarray]:
        buffers = list(cupy.zeros((3, _COUNT), "f"))

        def call() -> Any:
            buffers[0].set(first)
            buffers[1].set(second)
            kernel((_GRID,), (_BLOCK,), (np.int64(_COUNT), *buffers))
            return buffers[2].get(out=out)

        return call

    pinned = cupyx.zeros_pinned((3, _COUNT), "f")
    pinned[:2] = a, b
    return {
        "CuPy, RawKernel": raw(a, b, None),
        "CuPy, RawKernel, pinned copies": raw(*pinned),
        "CuPy, array product": lambda: (cupy.asarray(a) * cupy.asarray(b)).get(),
    }
