"""How the workers on Slurm reach their scheduler."""

import socket
from typing import Any

_LOOPBACK = "127.0.0.1"
DASK_WORKER = "distributed.cli.dask_worker"


def leaves_loopback(settings: dict[str, Any]) -> bool:
    """Where Slurm chooses the scheduler's node, loopback could not serve."""
    return bool(settings.get("interface") or settings.get("is_placed_by_slurm"))


def node_address() -> str:
    return socket.gethostbyname(socket.gethostname())


def scheduler_options(settings: dict[str, Any]) -> dict[str, str]:
    if interface := settings.get("interface"):
        return {"interface": interface}
    return {"host": node_address() if leaves_loopback(settings) else _LOOPBACK}


def worker_arguments(settings: dict[str, Any]) -> list[str]:
    # Tasks keep nothing that could be spilled, so a paused worker would never resume.
    arguments = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", f"{_LOOPBACK}:0"]
    return arguments + ([] if leaves_loopback(settings) else ["--host", _LOOPBACK])
