"""Starting and stopping the process that holds a run's own Dask cluster."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.engine.executors import cluster_host
from gpuflow.engine.executors.placement import Placement
from gpuflow.errors import RunError


class _Host(NamedTuple):
    process: "subprocess.Popen[str]"
    log: IO[bytes]

    def _answer(self) -> str:
        assert self.process.stdout is not None
        return self.process.stdout.readline().strip()

    def address(self) -> str:
        """Waits for it."""
        if re.fullmatch(r"[a-z]+://\S+", answer := self._answer()):
            return answer
        raise RunError(
            f"the cluster did not start: {answer or self._cause()}; "
            "--cluster direct runs without one"
        )

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise RunError(f"the cluster has stopped: {self._answer() or self._cause()}")

    def _cause(self) -> str:
        self.log.seek(0)
        text = self.log.read().decode(errors="replace")
        # The first exception is the cause; those after it only report that something failed.
        cause = re.search(r"^[\w.]*(Error|Exception)\w*\b.*", text, re.MULTILINE)
        return cause[0] if cause else text[-300:].strip() or "its process was killed"


@contextmanager
def own_cluster(placement: Placement, workers: int) -> Iterator[_Host]:
    with (
        tempfile.TemporaryDirectory(prefix="gpuflow-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as log,
    ):
        settings = {
            "kind": placement.kind,
            "workers": workers,
            "dashboard": placement.dashboard,
            "threads": max(1, cpu_cores() // workers),
            "devices": placement.devices,
            "slurm": placement.slurm,
            "scratch": scratch,
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", cluster_host.__name__, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # Workers must import the very gpuflow that the driver did.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the driver to handle
        ) as host:
            yield _Host(host, log)
