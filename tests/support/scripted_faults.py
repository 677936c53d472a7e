"""Dask preloads this into workers, which then meet the fault that the variable FAULT names."""

import itertools
import os
import signal
import time
from pathlib import Path

FAULT, FOLDER = os.environ["FAULT"], Path(os.environ["FAULT_FOLDER"])
BATCHES = itertools.count()


def before_computing(points):
    if FAULT == "always dies at one point" and 599 in points:
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "fails at the start" and points.min() < 100:
        raise ArithmeticError("scripted")
    if FAULT == "has little memory" and points.size > 2:
        raise type("CUSOLVERError", (RuntimeError,), {"status": 2})
    while FAULT == "stalls in its second batch" and next(BATCHES):
        (FOLDER / "stalled").touch()
        time.sleep(0.05)
    if FAULT == "is slow":
        time.sleep(0.02)
    if FAULT == "is slow until told" and not (FOLDER / "told").exists():
        time.sleep(0.2)
    if FAULT == "dies in every third batch" and next(BATCHES) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "has a broken GPU":
        raise RuntimeError("cudaErrorECCUncorrectable: uncorrectable ECC error encountered")
    while FAULT == "waits for a verdict" and not (FOLDER / "verdict").exists():
        time.sleep(0.05)
    if FAULT == "is the second worker":
        (FOLDER / "second").touch()
    while FAULT == "waits for a second worker" and not (FOLDER / "second").exists():
        (FOLDER / "waiting").touch()
        time.sleep(0.05)


def dask_setup(worker):
    from gpuflow.engine import code
    from gpuflow.engine.store import lease

    if FAULT == "has other code":
        code.CODE = "gpuflow 0 (other)"
    from gpuflow.engine.executors import workers
    from gpuflow.engine.tasks.solving import SharedSolver

    if FAULT == "has other files":
        lease.is_held, workers._SECONDS_BETWEEN = lambda *_: False, 0
    if FAULT in ("is slow", "is slow until told", "dies in every third batch"):
        from gpuflow.engine.tasks import runner

        runner.batch_points = lambda workload, batch_bytes: 4
    if FAULT == "fills the disk":
        writes, original = itertools.count(), Path.open

        def opened(path, *arguments, **options):
            is_full = path.suffix == ".partial" and next(writes) > 40
            return original(Path("/dev/full") if is_full else path, *arguments, **options)

        Path.open = opened
    compute, follow = SharedSolver.compute, SharedSolver.follow
    SharedSolver.compute = lambda self, batch: (
        before_computing(batch.points) or compute(self, batch)
    )
    SharedSolver.follow = lambda self, points, state: (
        before_computing(points) or follow(self, points, state)
    )
