"""Starting and stopping the process that holds a run's own Dask cluster."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from gpuflow.backends.cuda.devices import find_driver
from gpuflow.engine.executors import cluster_host
from gpuflow.engine.executors.slurm import commands
from gpuflow.errors import ClusterLostError, RunError

if TYPE_CHECKING:
    from gpuflow.engine.executors.placement import Placement

_NVIDIA_DEVICE = "/dev/nvidiactl"  # asking the driver itself would take longer
_ENDING_SECONDS = 5
_waiting: list["_Host"] = []  # with a head start


class _Host(NamedTuple):
    process: "subprocess.Popen[str]"
    log: IO[bytes]

    def start(self, **settings: Any) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # `address` gives the cause
            os.write(self.process.stdin.fileno(), f"{json.dumps(settings)}\n".encode())

    def _answer(self) -> str:
        assert self.process.stdout is not None
        return self.process.stdout.readline().strip()

    def address(self) -> str:
        """Waits for it."""
        if re.fullmatch(r"[a-z]+://\S+", answer := self._answer()):
            return answer
        cause = answer or self._cause()
        kind = ClusterLostError if self.process.wait() < 0 else RunError
        raise kind(f"the cluster did not start: {cause}; --cluster direct runs without one")

    def require_alive(self, is_unreachable: bool) -> None:
        if is_unreachable:  # a process's sockets close before it is seen to have ended
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_ENDING_SECONDS)
        if self.process.poll() is not None:
            # It ends of its own accord only for a cause that a new cluster would meet too.
            kind = ClusterLostError if self.process.returncode else RunError
            raise kind(f"the cluster has stopped: {self._answer() or self._cause()}")

    def _cause(self) -> str:
        if self.process.wait() < 0:
            return "its process was killed"
        self.log.seek(0)
        text = self.log.read().decode(errors="replace")
        # The first exception is the cause; those after it only report that something failed.
        cause = re.search(r"^[\w.]*(Error|Exception)\w*\b.*", text, re.MULTILINE)
        return cause[0] if cause else text[-300:].strip() or "it gave no cause"


def child_environment() -> dict[str, str]:
    """The processes of a run must import the very gpuflow that this one did."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@contextmanager
def _host(kind: str, threads: int) -> Iterator[_Host]:
    with (
        tempfile.TemporaryDirectory(prefix="gpuflow-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                cluster_host.__name__,
                json.dumps([kind, threads, scratch]),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C is for the driver to handle
        ) as process,
    ):
        try:
            yield _Host(process, log)
        finally:
            if process.poll():  # it was killed, and could not end what it had started
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGTERM)


@contextmanager
def head_start() -> Iterator[None]:
    """Let a `cuda` cluster's processes import their packages while the workflow is being read.

    They open no port and use no GPU unless `own_cluster` calls on them.
    """
    with ExitStack() as stack:
        if os.path.exists(_NVIDIA_DEVICE) and find_spec("dask_cuda"):
            _waiting.append(stack.enter_context(_host("cuda", 1)))
            stack.callback(_waiting.clear)
            threading.Thread(target=find_driver).start()  # it is slow, and keeps its answer
        yield


@contextmanager
def own_cluster(placement: "Placement", workers: int) -> Iterator[_Host]:
    from gpuflow.backends.cpu.cores import cpu_cores  # NumPy would delay the head start

    with ExitStack() as stack:
        if placement.kind == "cuda":
            host = _waiting.pop() if _waiting else stack.enter_context(_host("cuda", 1))
        else:
            host = stack.enter_context(_host(placement.kind, max(1, cpu_cores() // workers)))
        host.start(
            workers=workers,
            dashboard=placement.dashboard,
            devices=placement.devices,
            slurm=placement.slurm,
            tls=placement.tls,
        )
        try:
            yield host
        finally:
            if placement.kind == "slurm" and host.process.poll():
                assert placement.slurm is not None
                commands.cancel(placement.slurm["name"])
