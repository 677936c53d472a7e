"""Running `gpuflow sweep` as a user does, and watching its processes."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpuflow.errors import RunError

# The command has no option for this.
_ONE_CHUNK_EACH = """
import sys
from gpuflow.launch import launch
from gpuflow.options import Options
launch(sys.argv[1], Options(output=sys.argv[2], quiet=True, chunks_per_task=1))
"""


@dataclass
class ProcessUsage:
    seconds: float = 0.0
    first_chunk: float = 0.0  # seconds until it was written
    driver_bytes: int = 0  # these three are peaks of resident memory
    scheduler_bytes: int = 0
    worker_bytes: int = 0
    scheduler_cpu_seconds: float = 0.0
    driver_cpu_seconds: float = 0.0

    @property
    def megabytes(self) -> dict[str, float]:
        peaks = self.driver_bytes, self.scheduler_bytes, self.worker_bytes
        names = "Driver, MB", "Scheduler, MB", "Worker, MB"
        return {name: peak / 1e6 for name, peak in zip(names, peaks, strict=True)}


def watched_sweep(
    workflow: Path, output: str, environment: Mapping[str, str], one_chunk_each: bool = False
) -> ProcessUsage:
    command = [sys.executable, "-m", "gpuflow", "sweep", str(workflow), "-q", "-o", output]
    if one_chunk_each:
        command = [sys.executable, "-c", _ONE_CHUNK_EACH, str(workflow), output]
    return watched(command, output, environment)


def watched(command: Sequence[str], output: str, environment: Mapping[str, str]) -> ProcessUsage:
    """Of any program that runs a sweep into that output."""
    found, started = ProcessUsage(), time.perf_counter()
    with psutil.Popen(command, env={**os.environ, **environment}) as driver:
        while found.seconds == 0:
            with suppress(psutil.Error):
                _look(driver, found)
            if not found.first_chunk and Path(output, "status/c").exists():
                found.first_chunk = time.perf_counter() - started
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                if status := driver.wait(0.1):
                    raise RunError(f"the sweep into {output} ended with status {status}")
                found.seconds = time.perf_counter() - started
    return found


def _look(driver: psutil.Process, found: ProcessUsage) -> None:
    found.driver_bytes = max(found.driver_bytes, driver.memory_info().rss)
    found.driver_cpu_seconds = sum(driver.cpu_times()[:2])
    for scheduler in driver.children():
        found.scheduler_bytes = max(found.scheduler_bytes, scheduler.memory_info().rss)
        found.scheduler_cpu_seconds = sum(scheduler.cpu_times()[:2])
        for worker in scheduler.children(recursive=True):
            found.worker_bytes = max(found.worker_bytes, worker.memory_info().rss)
