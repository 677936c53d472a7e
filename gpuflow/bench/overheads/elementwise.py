"""a + b in float32, from 2¹⁰ elements up to what fits. The data is where the sum is computed."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gpuflow.backends.choice import open_backend
from gpuflow.backends.kernels import Kernel
from gpuflow.bench.harness.table import Arm, Case, Table

_BYTES_EACH = 12  # two reads and a write
_MOST_ON_THE_HOST, _MOST_IF_QUICK, _AT_ONCE = 2**28, 2**18, 2**26
_RUNS = 9
VECTORS = Kernel(Path(__file__).with_name("vectors.cu"), {}, block=256, entry_point="add")


def cases(table: Table) -> Iterator[Case]:
    on_host = min(_MOST_ON_THE_HOST, psutil.virtual_memory().available // (2 * _BYTES_EACH))
    on_device, peak = 0, 0.0
    if table.has("cupy"):
        import cupy

        device = cupy.cuda.Device()
        on_device = int(0.9 * device.mem_info[0]) // _BYTES_EACH
        kilohertz = device.attributes["MemoryClockRate"]
        peak = 250.0 * kilohertz * device.attributes["GlobalMemoryBusWidth"]
    largest = (_MOST_IF_QUICK if table.quick else max(on_host, on_device)).bit_length() - 1
    gpu_wins: dict[int, bool] = {}

    def compare(power: int) -> None:
        count, on_cpu = 2**power, None
        if count <= on_host:
            a, b, out = _vectors(count, np)
            arm = Arm("NumPy", partial(_error, a, b), 0, figures=partial(_figures, count, 0, None))
            on_cpu = table.time(arm, partial(np.add, a, b, out), max(1, 2**20 // count)).seconds
        if count <= on_device:
            fastest = _on_the_device(table, count, partial(_figures, count, peak, on_cpu))
            gpu_wins[power] = on_cpu is None or fastest < on_cpu
        if power == largest and (wins := list(takewhile(gpu_wins.get, reversed(gpu_wins)))):
            table.conclude(f"The GPU wins from 2^{wins[-1]} elements on.")

    for power in sorted({*range(10, largest, 2), largest}):
        yield Case(f"2^{power} elements", partial(compare, power))


def _vectors(count: int, xp: Any) -> list[Any]:
    a, b = xp.empty(count, "f"), xp.empty(count, "f")
    for first in range(0, count, _AT_ONCE):
        for vector in (a, b):
            vector[first : first + _AT_ONCE] = xp.random.default_rng().random(
                min(count, _AT_ONCE), "f"
            )
    return [a, b, xp.full(count, np.nan, "f")]


def _error(a: Any, b: Any, out: Any) -> float:
    parts = (slice(first, first + _AT_ONCE) for first in range(0, len(a), _AT_ONCE))
    return float(np.max([float(abs(out[part] - (a[part] + b[part])).max()) for part in parts]))


def _figures(count: int, peak: float, on_cpu: float | None, seconds: float) -> dict[str, float]:
    figures = {"Elements": count, "Elements/s": count / seconds}
    figures |= {"% of peak bandwidth": 100 * _BYTES_EACH * count / seconds / peak} if peak else {}
    return figures | ({"Speed-up": on_cpu / seconds} if on_cpu else {})


def _on_the_device(table: Table, count: int, figures: Any) -> float:
    """Returns the fastest time."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    a, b, out = _vectors(count, cupy)
    ways: dict[str, Callable[[], Any]] = {"CuPy": partial(cupy.add, a, b, out)}
    if table.has("pycuda") and (launcher := open_backend("pycuda").launcher):
        ways["PyCUDA"] = partial(launcher.run, VECTORS, count, a, b, out)
    medians = []
    for name, call in ways.items():
        out.fill(np.nan)
        samples, start, end = [], cupy.cuda.Event(), cupy.cuda.Event()
        for _ in range(1 + _RUNS):
            start.record()
            call()
            end.record()
            end.synchronize()
            samples.append(cupy.cuda.get_elapsed_time(start, end) / 1000)
        row = table.add(Arm(name, partial(_error, a, b), 0, figures=figures), samples[1:], out)
        medians.append(row.seconds or np.inf)
    return min(medians)
