"""The process that a run's own Dask cluster lives in.

Starting a cluster changes its parent's environment, and its workers re-run the parent's script. In
a process of its own it can do neither to the user. It prints the scheduler's address, or why Slurm
failed, and ends when its standard input closes, which also happens when the driver is killed.
"""

import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TextIO

import psutil

from gpuflow.engine.executors.security import tls_options

_LOOK_SECONDS = 15.0  # between looks at Slurm's queue, after the first few
GPU_THREADS = 2  # one reads or writes while the other has the GPU
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_submitting = threading.Lock()


def _worker_environment(threads: int, scratch: str) -> dict[str, Any]:
    return {
        **dict.fromkeys(THREAD_VARIABLES, threads),
        # With Dask's threshold, malloc gives back each array's pages, only to fault them in again.
        "MALLOC_TRIM_THRESHOLD_": 2**28,
        "MALLOC_MMAP_THRESHOLD_": 2**25,
        # Precompiled headers shorten a first run. A killed worker leaves them in TMPDIR.
        "CUPY_NVRTC_USE_PCH": os.environ.get("CUPY_NVRTC_USE_PCH", 1),
        "TMPDIR": scratch,
    }


def _local(
    scratch: str, kind: str, workers: int, dashboard: str, threads: int, devices: str | None
) -> Any:
    import dask

    common: dict[str, Any] = {
        "n_workers": workers,
        "host": "127.0.0.1",
        "dashboard_address": dashboard,
        # Tasks keep nothing that could be spilled, so a paused worker would never resume.
        "memory_limit": 0,
        "silence_logs": logging.WARNING,
        **tls_options(),
    }
    environment = _worker_environment(1 if kind == "cuda" else threads, scratch)
    with dask.config.set({"distributed.nanny.pre-spawn-environ": environment}):
        if kind == "cuda":
            from dask_cuda import LocalCUDACluster

            return LocalCUDACluster(
                CUDA_VISIBLE_DEVICES=devices, threads_per_worker=GPU_THREADS, **common
            )
        from distributed import LocalCluster

        return LocalCluster(threads_per_worker=1, **common)


def _serve(answer: TextIO, scratch: str, slurm: dict[str, Any] | None, **settings: Any) -> Any:
    """Returns a local cluster once it is up. With Slurm it keeps the jobs up until that fails."""
    import dask

    if slurm is None:
        dask.config.set({"temporary-directory": scratch})
        cluster = _local(scratch, **settings)
        # A worker that fails to start is only logged, and would be waited for in vain.
        if len(cluster.scheduler.workers) == settings["workers"]:
            print(cluster.scheduler_address, file=answer, flush=True)
            return cluster
        return None
    from gpuflow.engine.executors.slurm import SlurmWorkers

    name = os.path.basename(scratch)
    jobs = SlurmWorkers(slurm, name, settings["workers"], settings["dashboard"])
    with _submitting:
        jobs.keep_up()
    print(jobs.cluster.scheduler_address, file=answer, flush=True)
    pause = 0.0
    while True:
        time.sleep(pause := min(_LOOK_SECONDS, pause + 1))
        with _submitting:
            jobs.keep_up()


def _end(scratch: str, has_jobs: bool) -> NoReturn:
    """Kills the workers: chunks are written atomically, and a task may be far from done."""
    if has_jobs:
        from gpuflow.engine.executors.slurm import cancel

        _submitting.acquire(timeout=_LOOK_SECONDS)
        cancel(os.path.basename(scratch))
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            worker.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    settings = json.loads(sys.argv[1])
    end = partial(_end, settings["scratch"], settings["slurm"] is not None)
    # Workers inherit standard output, and would fill the pipe.
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def end_with_the_driver() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        end()

    watcher = threading.Thread(target=end_with_the_driver, daemon=True)
    watcher.start()
    try:
        cluster = _serve(answer, **settings)
        if cluster is not None:
            watcher.join()
    except Exception as error:
        traceback.print_exc()
        if settings["slurm"] is not None:
            print(" ".join(str(error).split()), file=answer, flush=True)
    end()


if __name__ == "__main__":
    main()
