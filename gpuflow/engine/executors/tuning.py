"""The settings that make a worker fast, whoever starts it. Importing this costs nothing."""

import ctypes
import os
import sys
from typing import Any

GPU_THREADS = 2  # one reads or writes while the other has the GPU
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# With Dask's threshold, malloc gives back each array's pages, only to fault them in again.
_TRIM_BYTES, _MMAP_BYTES = 2**28, 2**25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def worker_environment(threads: int, scratch: str) -> dict[str, str]:
    """For a worker that gpuflow starts. Its nanny must be told too, or it sets its own values."""
    values = {
        **dict.fromkeys(THREAD_VARIABLES, threads),
        "MALLOC_TRIM_THRESHOLD_": _TRIM_BYTES,
        "MALLOC_MMAP_THRESHOLD_": _MMAP_BYTES,
        # Precompiled headers shorten a first run. A killed worker leaves them in TMPDIR.
        "CUPY_NVRTC_USE_PCH": os.environ.get("CUPY_NVRTC_USE_PCH", 1),
        "TMPDIR": scratch,
    }
    return {name: str(value) for name, value in values.items()}


def tune_running_worker(task_threads: int) -> Any:
    """What can still be set in a worker that the user has started.

    Returns threadpoolctl's limit, which the run lifts when it ends. malloc's cannot be read back.
    """
    from threadpoolctl import threadpool_limits

    from gpuflow.backends.cpu.cores import blas_threads, cpu_cores

    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
    return threadpool_limits(min(blas_threads(), max(1, cpu_cores() // task_threads)), "blas")
