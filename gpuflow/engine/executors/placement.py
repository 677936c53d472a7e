"""Deciding where a run computes, before anything is started."""

import json
import os
import re
import socket
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuflow.backends.choice import may_use_gpu, missing_for, missing_for_gpu, require
from gpuflow.backends.cuda.devices import visible_gpus
from gpuflow.choices import CLUSTERS
from gpuflow.engine.executors.security import Tls, own_cluster_tls
from gpuflow.engine.executors.slurm.network import leaves_loopback
from gpuflow.errors import WorkflowError, blame, suggestion
from gpuflow.inputs.cluster import Cluster
from gpuflow.inputs.paths import usable_path

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK, _USUAL_PORT = "127.0.0.1", 8787
_ADDRESS = re.compile(r"([a-z]+://\S+|\S+:[0-9]+)")
_HOST_AND_PORT = re.compile(r"(?:(\[[0-9a-fA-F:]+\]|[\w.-]*):)?([0-9]{1,5})")


class Placement(NamedTuple):
    kind: str  # direct, cpu, cuda, slurm, allocation, or running: one this run did not start
    backend: str  # "auto" leaves the choice to each worker
    workers: int | None = None
    dashboard: str = ""
    scheduler: "str | Client | None" = None
    reason: str = ""  # why `auto` did not choose a GPU cluster
    devices: str | None = None  # CUDA_VISIBLE_DEVICES for a cuda cluster
    slurm: dict[str, Any] | None = None  # the settings of the jobs, or of the allocation's step
    tls: Tls | None = None  # None leaves it to Dask's configuration
    report: str | None = None  # where to write Dask's performance report

    @property
    def is_own(self) -> bool:
        """Whether its cluster ends with the run."""
        return self.scheduler is None

    @property
    def is_local(self) -> bool:
        return self.is_own and self.slurm is None

    def on_slurm_with(self, **settings: Any) -> "Placement":
        return self if self.slurm is None else self._replace(slurm=self.slurm | settings)

    def secured(self) -> "Placement":
        """With the TLS settings of its workers on Slurm."""
        if self.slurm is None or self.tls is not None:
            return self
        return self._replace(tls=own_cluster_tls(leaves_loopback(self.slurm)))


def place(
    cluster: Cluster, backend: str, client: "Client | None", folder: Path = Path()
) -> Placement:
    """The path of a scheduler file is relative to the folder."""
    kind, workers, dashboard, devices = cluster.kind, cluster.workers, cluster.dashboard, None
    if cluster.devices is not None and kind == "auto":
        kind = "cuda"
    _require_own_keys(cluster, kind)
    scheduler: str | Client | None = client
    if scheduler is None and kind not in CLUSTERS:
        scheduler = kind if _ADDRESS.fullmatch(kind) else _address_in_file(kind, folder)
    if scheduler is None and kind == "auto" and workers is None and dashboard is None:
        scheduler = _current_client() or _configured_address()
    if scheduler is not None:
        return Placement("running", backend, scheduler=scheduler)
    if kind in ("slurm", "allocation"):
        settings = _slurm_settings(cluster, backend)
        return Placement(kind, backend, workers or 1, _dashboard_address(dashboard), slurm=settings)
    require(backend)
    reason = ""
    if backend == "auto" and kind != "cpu":
        reason = missing_for("cupy") or ""
    if kind == "auto":
        kind = "cpu" if reason or not may_use_gpu(backend) else "cuda"
        if kind == "cuda" and (reason := missing_for_gpu("dask_cuda") or ""):
            kind = "direct"
    elif kind == "cuda":
        _require_gpus(workers)
        if cluster.devices is not None:
            devices, workers = _chosen_gpus(cluster.devices, workers)
    if kind == "cuda":
        workers = min(workers or len(visible_gpus()), len(visible_gpus()))
    if kind == "cpu" and backend == "auto":
        backend = "numpy"
    elif kind == "cpu" and may_use_gpu(backend):
        workers = workers or 1  # they would all share the first GPU
    address = "" if kind == "direct" else _dashboard_address(dashboard)
    return Placement(kind, backend, workers, address, reason=reason, devices=devices)


def _require_own_keys(cluster: Cluster, kind: str) -> None:
    owners = dict.fromkeys(cluster.slurm(), "slurm")
    if cluster.devices is not None:
        owners["devices"] = "cuda"
    for key, owner in owners.items():
        if kind != owner and (key, kind) != ("interface", "allocation"):
            raise WorkflowError(f"this key goes with kind: {owner}", ("cluster", key))


def _slurm_settings(cluster: Cluster, backend: str) -> dict[str, Any]:
    settings = cluster.slurm() | {"has_gpu": may_use_gpu(backend)}
    if cluster.kind == "allocation":
        if "SLURM_JOB_NUM_NODES" not in os.environ:
            cause = "allocation works only inside a Slurm job, as under salloc or sbatch"
            raise WorkflowError(cause, ("cluster",))
        if cluster.workers is not None:
            cause = "an allocation has a worker for each of its GPUs, or else for each core"
            raise WorkflowError(cause, ("cluster", "workers"))
        return settings | {"is_placed_by_slurm": True}
    if find_spec("dask_jobqueue") is None:
        cause = "Slurm needs gpuflow's slurm extra; in its checkout: pip install '.[slurm]'"
        raise WorkflowError(cause, ("cluster",))
    if cluster.gpus is not None and not settings["has_gpu"]:
        raise WorkflowError(f"the {backend} back end would leave them idle", ("cluster", "gpus"))
    from gpuflow.engine.executors.slurm.scripts import configured

    return {"interface": configured("interface")} | settings


def _address_in_file(given: str, folder: Path) -> str:
    """As `dask scheduler --scheduler-file` writes it."""
    with blame("cluster"):
        path = folder / usable_path(given, folder)
        if not (path.is_file() or path.suffix or "/" in given):
            hint = suggestion("cuda" if given.lower() == "gpu" else given, CLUSTERS)
            raise WorkflowError(
                f"must be {', '.join(CLUSTERS)}, or a scheduler's address or file, "
                f"but is '{given}'{hint}"
            )
        try:
            address = json.loads(path.read_bytes())["address"]
        except OSError as error:
            cause = f"the scheduler file {path} cannot be read: {error.strerror}"
            raise WorkflowError(f"{cause}; an address is HOST:PORT") from None
        except (ValueError, KeyError, TypeError):
            address = None
        if not (isinstance(address, str) and _ADDRESS.fullmatch(address)):
            raise WorkflowError(f"{path} is not a scheduler file, since it holds no address")
        return address


def _configured_address() -> str | None:
    import dask

    return str(dask.config.get("scheduler-address", None) or "") or None


def _chosen_gpus(chosen: list[int], workers: int | None) -> tuple[str, int]:
    """They are counted among the visible ones, so that a batch system's choice holds."""
    count = len(visible_gpus())
    if not chosen or len(set(chosen)) < len(chosen) or max(chosen) >= count:
        cause = f"must be different numbers from 0 to {count - 1}, but is {chosen}"
        raise WorkflowError(cause, ("cluster", "devices"))
    if workers and workers > len(chosen):
        cause = f"there are {len(chosen)} devices for {workers} workers"
        raise WorkflowError(cause, ("cluster", "workers"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return ",".join(visible[number].strip() for number in chosen), workers or len(chosen)


def _current_client() -> "Client | None":
    if "distributed" not in sys.modules:
        return None
    try:
        client: Client = sys.modules["distributed"].default_client()
    except ValueError:
        return None
    return client


def _require_gpus(workers: int | None) -> None:
    if reason := missing_for_gpu("dask_cuda"):
        raise WorkflowError(f"the cuda cluster is not available: {reason}", ("cluster",))
    if workers and workers > len(visible_gpus()):
        raise WorkflowError(
            f"the cuda cluster has one worker for each GPU, and there are {len(visible_gpus())} "
            f"GPUs for {workers} workers",
            ("cluster", "workers"),
        )


def _dashboard_address(wanted: str | None) -> str:
    if wanted is None:
        return f"{_LOOPBACK}:{0 if _why_not_free(_LOOPBACK, _USUAL_PORT) else _USUAL_PORT}"
    key = ("cluster", "dashboard")
    match = _HOST_AND_PORT.fullmatch(wanted)
    if match is None or int(match[2]) > 65535:
        raise WorkflowError(f"must be HOST:PORT, such as 127.0.0.1:8787, but is '{wanted}'", key)
    host = match[1] or _LOOPBACK
    if reason := _why_not_free(host.strip("[]"), int(match[2])):
        raise WorkflowError(f"the dashboard cannot listen on {wanted}: {reason}", key)
    return f"{host}:{match[2]}"


def _why_not_free(host: str, port: int) -> str:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return ""
