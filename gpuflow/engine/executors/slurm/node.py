"""Starts a Slurm job's workers on one node, each on a GPU of its own and tuned as local ones are.

    python -m gpuflow.engine.executors.slurm.node GPUS MODULE ARGUMENT...

GPUS is a number, or `all`: one worker for each GPU of the step, or without any for each core.
`cores` leaves the GPUs alone. MODULE is Dask's worker, which gets the other arguments.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from gpuflow.engine.executors.slurm.network import node_address
from gpuflow.engine.executors.tuning import GPU_THREADS, worker_environment

# A GPU's number on its node. In CUDA_VISIBLE_DEVICES each job may count its own from 0.
GPU_VARIABLE = "GPUFLOW_GPU"


class WorkerName(NamedTuple):
    node: str
    job: str
    number: int
    total: int  # on its node

    def __str__(self) -> str:
        return f"{self.node}, job {self.job}, {self.number} of {self.total}"

    @classmethod
    def parsed(cls, text: str) -> "WorkerName | None":
        parts = re.fullmatch(r"([\w.-]+), job (\S+), (\d+) of (\d+)", text)
        return parts and cls(parts[1], parts[2], int(parts[3]), int(parts[4]))


def are_all_here(names: Iterable[str]) -> bool:
    """Whether these are all the workers of all the nodes of this process's allocation."""
    found = [name for name in map(WorkerName.parsed, names) if name]
    totals = {(name.node, name.job): name.total for name in found}
    return len(totals) >= sum(node_counts()) and len(found) >= sum(totals.values())


def node_counts() -> list[int]:
    """Of each component of this process's allocation. Only a heterogeneous job has several."""
    suffixes = [f"_HET_GROUP_{k}" for k in range(int(os.environ.get("SLURM_HET_SIZE", 0)))]
    return [int(os.environ[f"SLURM_JOB_NUM_NODES{suffix}"]) for suffix in suffixes or [""]]


def _listed(variable: str) -> list[str]:
    return [x for x in os.environ.get(variable, "").split(",") if x not in ("", "NoDevFiles")]


def _gpu_environments(wanted: str) -> list[dict[str, str]]:
    visible = _listed("CUDA_VISIBLE_DEVICES")
    numbers = _listed("SLURM_STEP_GPUS") or _listed("SLURM_JOB_GPUS")
    if len(numbers) != len(visible):
        numbers = visible
    if wanted.isdecimal() and not visible:
        visible = numbers = list(map(str, range(int(wanted))))
    count = int(wanted) if wanted.isdecimal() else {"all": len(visible), "cores": 0}[wanted]
    pairs = zip(visible[:count], numbers, strict=False)
    return [{"CUDA_VISIBLE_DEVICES": own, GPU_VARIABLE: number} for own, number in pairs]


def main() -> None:
    wanted, module, *arguments = sys.argv[1:]
    if not any(x.startswith(("--host", "--interface", "--listen-address")) for x in arguments):
        arguments += ["--host", node_address()]  # Dask would listen on every network
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1)
    gpus = _gpu_environments(wanted)
    devices = gpus or [{}] * (1 if wanted.isdecimal() else cores)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    job = os.environ.get("SLURM_JOB_ID") or str(os.getpid())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="gpuflow-", ignore_cleanup_errors=True) as scratch:
        tuned = worker_environment(max(1, cores // len(devices)), scratch)
        tuned["DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON"] = repr(tuned)
        command = [
            sys.executable,
            "-P",
            "-m",
            module,
            "--nthreads",
            str(GPU_THREADS if gpus else 1),
        ]
        workers = [
            subprocess.Popen(
                [*command, *arguments, "--name", str(WorkerName(node, job, k, len(devices)))],
                env=os.environ | tuned | device,
            )
            for k, device in enumerate(devices, 1)
        ]
        statuses = [worker.wait() for worker in workers]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
