"""The process that a run's own Dask cluster lives in.

Starting a cluster changes its parent's environment, and its workers re-run the parent's script. In
a process of its own it can do neither to the user. It prints the scheduler's address and ends when
its standard input closes, which also happens when the driver is killed.
"""

import json
import logging
import os
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import psutil


def _start(kind: str, workers: int, dashboard: str, threads: int, scratch: str) -> Any:
    import dask

    dask.config.set({"temporary-directory": scratch})
    common: dict[str, Any] = {
        "n_workers": workers,
        "host": "127.0.0.1",
        "dashboard_address": dashboard,
        "worker_dashboard_address": "127.0.0.1:0",
        # Tasks keep nothing that could be spilled, so a paused worker would never resume.
        "memory_limit": 0,
        "silence_logs": logging.WARNING,
    }
    if kind == "cuda":
        from dask_cuda import LocalCUDACluster

        # One thread writes its results while the other has the GPU.
        return LocalCUDACluster(threads_per_worker=2, **common)
    from distributed import LocalCluster

    blas = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    with dask.config.set({f"distributed.nanny.pre-spawn-environ.{k}": n for k, n in blas.items()}):
        return LocalCluster(threads_per_worker=1, **common)


def _end_with_the_driver(scratch: str) -> None:
    """Kills the workers: chunks are written atomically, and a task may be far from done."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    workers = psutil.Process().children(recursive=True)
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    settings = json.loads(sys.argv[1])
    # Workers inherit standard output, and would fill the pipe.
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    watcher = threading.Thread(target=_end_with_the_driver, args=[settings["scratch"]], daemon=True)
    watcher.start()
    with answer:  # closed with nothing written, it tells the driver to read the log
        try:
            cluster = _start(**settings)
        except Exception:
            traceback.print_exc()
        else:
            # A worker that fails to start is only logged, and would be waited for in vain.
            if len(cluster.scheduler.workers) == settings["workers"]:
                print(cluster.scheduler_address, file=answer)
    watcher.join()


if __name__ == "__main__":
    main()
