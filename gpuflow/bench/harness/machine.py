"""The hardware under a benchmark, and the clusters and pools that run on it."""

import math
import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import packages_distributions, version
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import xarray

from gpuflow._version import __version__
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.backends.cuda.devices import visible_gpus
from gpuflow.engine.executors.own_cluster import own_cluster
from gpuflow.engine.executors.placement import place
from gpuflow.engine.executors.tuning import THREAD_VARIABLES
from gpuflow.inputs.cluster import Cluster
from gpuflow.launch import launch
from gpuflow.options import Options

_PACKAGES = ("numpy", "scipy", "distributed", "cupy", "pycuda", "torch", "qutip", "dynamiqs")


def hardware() -> dict[str, Any]:
    processor, installed = platform.processor() or platform.machine(), packages_distributions()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {name: version(installed[name][0]) for name in _PACKAGES if name in installed}
    return {
        "cpu": processor,
        "cores": cpu_cores(),
        "gpus": [gpu.name for gpu in visible_gpus()],
        "versions": {"gpuflow": __version__, "python": platform.python_version(), **versions},
    }


def synchronise() -> None:
    import cupy

    cupy.cuda.Device().synchronize()


def copy_bandwidth() -> float:
    """The bytes that the GPU reads and writes in a second, in a copy too large for its cache."""
    import cupy
    from cupyx.profiler import benchmark

    source, target = cupy.zeros((2, 2**26))
    seconds = benchmark(cupy.copyto, (target, source), n_repeat=20).gpu_times
    return float(2 * source.nbytes / np.median(seconds))


def on_host(array: Any) -> np.ndarray:
    """From NumPy, CuPy or PyTorch."""
    if hasattr(array, "resolve_conj"):
        array = array.resolve_conj().cpu()
    return np.asarray(array.get() if hasattr(array, "get") else array)


def one_thread_each() -> Any:
    """Give one BLAS thread to the processes that start inside this context."""
    return patch.dict(os.environ, dict.fromkeys(THREAD_VARIABLES, "1"))


def process_pool(processes: int) -> Pool:
    with one_thread_each():
        return get_context("spawn").Pool(processes)


@contextmanager
def warm_cluster(kind: str, workers: int) -> Iterator[str]:
    """The address of a cluster just like the one that a sweep starts."""
    placement = place(Cluster(kind=kind, workers=workers, dashboard="127.0.0.1:0"), "auto", None)
    with own_cluster(placement, workers) as host:
        yield host.address()


def sweeps(
    workflow: Path | Mapping[str, Any], runs: int, whole_call: bool = False, **options: Any
) -> tuple[list[float], xarray.Dataset, int]:
    """The seconds of each run after one that warms up, the result, and the task count.

    They are the store's own, or those of the `whole_call`, from reading the file to the dataset.
    """
    samples = []
    for run in range(1 + runs):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            _, finished = launch(workflow, Options(output=folder, quiet=True, **options))
            result = xarray.open_zarr(folder, chunks=None)
            samples.append(time.perf_counter() - started if whole_call else result.attrs["seconds"])
            if run == runs:
                result.load()
    return samples[1:], result, finished.tasks


def estimated_error(result: xarray.Dataset) -> float:
    """A sweep's own, at its worst point. It is infinite if any point is flagged."""
    return float(result.error.max()) if (result.status == 1).all() else math.inf
