"""The process that a run's own Dask cluster lives in.

Starting a cluster changes its parent's environment, and its workers re-run the parent's script. In
a process of its own it can do neither to the user. It prints the scheduler's address, or why Slurm
failed, and ends when its standard input closes, which also happens when the driver is killed.

Imports are most of a short run. So the process may be started before its settings are known, which
come as a line of standard input. Its workers are forked from a server that imports meanwhile.
"""

import gc
import json
import logging
import multiprocessing.forkserver
import os
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, TextIO

import psutil

from gpuflow.engine.executors import working_folder
from gpuflow.engine.executors.security import cluster_options, own_cluster_tls
from gpuflow.engine.executors.tuning import GPU_THREADS, worker_environment

# None of these may touch a GPU when it is imported, or the forked workers could not use one.
_WORKERS_IMPORT = ("distributed", "gpuflow.launch", "gpuflow.engine.executors.worker_side")
_GPU_WORKERS_IMPORT = ("dask_cuda", "gpuflow.backends.cuda.backend")
_ON_SLURM = ("slurm", "allocation")
_before_the_end: list[Callable[[], None]] = []
_ending = threading.Lock()


def _prepare(kind: str, threads: int, scratch: str) -> None:
    """What a local cluster can do before it has its other settings."""
    environment = worker_environment(threads, scratch)
    os.environ.update(environment)
    working_folder.remember(fallback=scratch)
    for_gpu = _GPU_WORKERS_IMPORT if kind == "cuda" else ()
    multiprocessing.forkserver.set_forkserver_preload([*_WORKERS_IMPORT, *for_gpu])
    try:
        multiprocessing.forkserver.ensure_running()
        method = "forkserver"
    except OSError:  # the path of its socket may be too long
        method = "spawn"
    gc.disable()  # collections during the imports would find nothing
    import dask

    dask.config.set(
        {
            "temporary-directory": scratch,
            # Dask closes a nanny for good if its worker happens to be away so long after a loss.
            "distributed.deploy.lost-worker-timeout": "1000 days",
            "distributed.nanny.pre-spawn-environ": environment,
            "distributed.worker.multiprocessing-method": method,
            "distributed.worker.preload": [
                *dask.config.get("distributed.worker.preload", []),
                working_folder.__name__,
            ],
        }
    )
    for module in ("distributed.dashboard.scheduler", *for_gpu[:1]):
        with suppress(ImportError):  # the cluster itself says what that means
            import_module(module)
    gc.enable()


def _local(kind: str, workers: int, dashboard: str, devices: str | None) -> Any:
    common: dict[str, Any] = {
        "n_workers": workers,
        "host": "127.0.0.1",
        "dashboard_address": dashboard,
        # Tasks keep nothing that could be spilled, so a paused worker would never resume.
        "memory_limit": 0,
        "silence_logs": logging.WARNING,
        **cluster_options(own_cluster_tls(leaves_loopback=False)),
    }
    if kind == "cuda":
        from dask_cuda import LocalCUDACluster

        return LocalCUDACluster(
            CUDA_VISIBLE_DEVICES=devices, threads_per_worker=GPU_THREADS, **common
        )
    from distributed import LocalCluster

    return LocalCluster(threads_per_worker=1, **common)


def _serve(
    answer: TextIO, slurm: dict[str, Any] | None, tls: dict[str, Any] | None, **settings: Any
) -> Any:
    """Returns a local cluster once it is up. On Slurm it keeps the workers up until that fails."""
    if slurm is None:
        cluster = _local(**settings)
        # A worker that fails to start is only logged, and would be waited for in vain.
        if len(cluster.scheduler.workers) == settings["workers"]:
            print(cluster.scheduler_address, file=answer, flush=True)
            return cluster
        return None
    from gpuflow.engine.executors.slurm import allocation, jobs

    scheduler = jobs.Scheduler(slurm, tls, settings["dashboard"])
    kind = jobs.WorkerJobs if settings["kind"] == "slurm" else allocation.JobStep
    keeper = kind(scheduler, slurm, tls, settings["workers"])
    _before_the_end.append(keeper.end)
    keeper.keep_up()
    print(scheduler.address, file=answer, flush=True)
    while True:
        scheduler.wait_for_a_change()
        working_folder.require_any(fallback=os.path.expanduser("~"))  # sbatch needs one too
        keeper.keep_up()


def _end(scratch: str) -> NoReturn:
    """Kills the workers: chunks are written atomically, and a task may be far from done."""
    _ending.acquire()
    for step in _before_the_end:
        step()
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            worker.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    kind, threads, scratch = json.loads(sys.argv[1])
    end = partial(_end, scratch)
    # Workers inherit standard output, and would fill the pipe.
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def end_with_the_driver() -> None:
        for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False):
            lines.put(line)
        end()

    watcher = threading.Thread(target=end_with_the_driver, daemon=True)
    watcher.start()
    try:
        if kind in _ON_SLURM:  # Slurm sends it to every process of a job that it ends
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=end).start())
        else:
            _prepare(kind, threads, scratch)
        cluster = _serve(answer, kind=kind, **json.loads(lines.get()))
        if cluster is not None:
            os.chdir(scratch)
            watcher.join()
    except Exception as error:
        traceback.print_exc()
        if kind in _ON_SLURM:
            print(" ".join(str(error).split()), file=answer, flush=True)
    end()


if __name__ == "__main__":
    main()
