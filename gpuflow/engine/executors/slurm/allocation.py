"""Workers on all nodes of the Slurm allocation that the driver is in, as job steps."""

import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from gpuflow.engine.executors.security import Tls, worker_environment
from gpuflow.engine.executors.slurm import network, node
from gpuflow.engine.executors.slurm.jobs import STARTS_LOST_IN_A_ROW, Scheduler

# srun takes these from the job as its own options. They would give a node's task only one share.
_PER_TASK = re.compile(r"S(LURM|RUN)_(NTASKS.*|NPROCS|.*_PER_TASK|(CPU|GPU|TRES)_BIND.*)")
_ENDING_SECONDS = 10


class JobStep:
    def __init__(
        self, scheduler: Scheduler, settings: dict[str, Any], tls: Tls | None, count: int
    ) -> None:
        self._scheduler, self._starting = scheduler, threading.Lock()
        counts = node.node_counts()
        command = [
            *("--ntasks-per-node=1", "--whole"),
            *("--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none"),
            # The workers of one node may end while the others go on.
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
            *(sys.executable, "-P", "-m", node.__name__, "all" if settings["has_gpu"] else "cores"),
            *(network.DASK_WORKER, scheduler.address, "--death-timeout", "60"),
            *network.worker_arguments(settings),
            *(["--interface", settings["interface"]] if settings.get("interface") else []),
        ]
        self._commands = [
            [
                "srun",
                *[f"--het-group={k}"] * (len(counts) > 1),
                f"--nodes={n}",
                f"--ntasks={n}",
                *command,
            ]
            for k, n in enumerate(counts)
        ]
        inherited = {name: x for name, x in os.environ.items() if not _PER_TASK.fullmatch(name)}
        self._environment = inherited | worker_environment(tls)
        self._steps: dict[int, subprocess.Popen[bytes]] = {}
        self._lost = self._arrivals = 0

    def keep_up(self) -> None:
        """Raises RuntimeError if the step keeps ending without a worker."""
        with self._starting:
            for k, command in enumerate(self._commands):
                if k in self._steps:
                    if self._steps[k].poll() is None:
                        continue
                    self._ended()
                self._steps[k] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, env=self._environment
                )

    def _ended(self) -> None:
        scheduler = self._scheduler
        scheduler.tell("The workers' job step has ended")
        self._lost = 0 if scheduler.arrivals > self._arrivals else self._lost + 1
        self._arrivals = scheduler.arrivals
        if self._lost >= STARTS_LOST_IN_A_ROW:
            raise RuntimeError(
                f"srun ended {self._lost} times without a worker reaching the scheduler at "
                f"{scheduler.address}; cluster.interface may have to name the nodes' network"
            )

    def end(self) -> None:
        """If srun were killed, it could not end the step."""
        self._starting.acquire()
        for step in self._steps.values():
            step.terminate()
        for step in self._steps.values():
            with suppress(subprocess.TimeoutExpired):
                step.wait(_ENDING_SECONDS)
