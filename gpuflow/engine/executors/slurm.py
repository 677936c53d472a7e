"""Workers in Slurm jobs, through dask-jobqueue. Import it only where that is installed."""

import asyncio
import getpass
import shlex
import subprocess
import sys
from contextlib import suppress
from typing import Any

import dask
from dask_jobqueue.slurm import SLURMCluster, SLURMJob
from distributed import SchedulerPlugin

from gpuflow.engine.executors.security import tls_options

_JOBS_LOST_IN_A_ROW = 3  # for each worker, without ever connecting
_SECONDS_FOR_A_COMMAND = 60


class _QuotingSlurmJob(SLURMJob):
    """Quotes the paths that dask-jobqueue would paste into the script as they are."""

    def __init__(self, *arguments: Any, security: Any = None, **options: Any) -> None:
        files = security.get_tls_config_for_role("worker") if security else {}
        extra = list(options.pop("worker_extra_args"))
        for key in ("ca_file", "cert", "key"):
            if files.get(key):
                extra += [f"--tls-{key.replace('_', '-')}", shlex.quote(files[key])]
        python = _configured("python") or shlex.quote(sys.executable)
        super().__init__(*arguments, python=python, worker_extra_args=extra, **options)


def _configured(key: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{key}", None)


def interface_of(settings: dict[str, Any]) -> str | None:
    found: str | None = settings.get("interface") or _configured("interface")
    return found


def _memory_of(settings: dict[str, Any]) -> str:
    return str(settings.get("memory") or _configured("memory") or "16GiB")


def job_memory_bytes(settings: dict[str, Any]) -> int:
    return int(dask.utils.parse_bytes(_memory_of(settings)))


def _job_options(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """`settings` were checked to hold plain words. The rest is from Dask's own configuration."""
    cores, interface = settings.get("cores", 4), interface_of(settings)
    directives = ("qos", "constraint", "reservation")
    own = [f"--{key}={settings[key]}" for key in directives if key in settings]
    if settings["has_gpu"]:
        own.append(":".join(filter(None, ["--gres=gpu", settings.get("gpu_type"), "1"])))
    threads = " ".join(f"{library}_NUM_THREADS={cores}" for library in ("OMP", "MKL", "OPENBLAS"))
    # Tasks keep nothing that could be spilled, so a paused worker would never resume.
    arguments = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    arguments += [] if interface else ["--host", "127.0.0.1"]
    return {
        **{key: settings[key] for key in ("queue", "account", "walltime") if key in settings},
        **tls_options(),
        "job_name": name,
        "cores": 1,  # it would otherwise run a task for each core, all on one GPU
        "processes": 1,
        "job_cpu": cores,
        "memory": _memory_of(settings),
        "interface": interface,
        "job_extra_directives": [*(_configured("job-extra-directives") or []), *own],
        "job_script_prologue": [*(_configured("job-script-prologue") or []), f"export {threads}"],
        "worker_extra_args": [*(_configured("worker-extra-args") or []), *arguments],
    }


def job_script(settings: dict[str, Any]) -> str:
    options = _job_options(settings, "gpuflow")
    address = f"{options.get('protocol', 'tcp://')}SCHEDULER:PORT"
    return str(_QuotingSlurmJob(address, name="WORKER", **options).job_script())


class SlurmWorkers:
    """A scheduler and its jobs. One that ends, by pre-emption or its time limit, is replaced."""

    def __init__(self, settings: dict[str, Any], name: str, count: int, dashboard: str) -> None:
        self._name, self._count = name, count
        scheduler = {"dashboard_address": dashboard}
        if not interface_of(settings):
            scheduler["host"] = "127.0.0.1"
        options: Any = _job_options(settings, name) | {"job_cls": _QuotingSlurmJob}
        cluster: Any = SLURMCluster(scheduler_options=scheduler, **options)
        self._connected: set[str] = set()
        self._lost = 0
        cluster.scheduler.add_plugin(_Arrivals(self._connected))
        self.cluster: Any = cluster

    def keep_up(self) -> None:
        """Raises RuntimeError if Slurm refuses a job, or if jobs keep ending without a worker."""
        self.cluster.sync(self._keep_up)

    async def _keep_up(self) -> None:
        cluster, jobs = self.cluster, dict(self.cluster.workers)
        listed = await asyncio.to_thread(_slurm, "squeue", self._name, "--noheader", "--format=%A")
        for name, job in jobs.items() if listed is not None else ():
            if job.job_id not in str(listed).split():
                cluster.worker_spec.pop(name, None)
                self._lost = 0 if name in self._connected else self._lost + 1
                is_hopeless = self._lost >= _JOBS_LOST_IN_A_ROW * self._count
                if is_hopeless and not cluster.scheduler.workers:
                    raise RuntimeError(
                        f"{self._lost} Slurm jobs ended without a worker reaching the scheduler "
                        f"at {cluster.scheduler_address}; see the log of job {job.job_id}, by "
                        f"default slurm-{job.job_id}.out"
                    )
        while len(cluster.worker_spec) < self._count:
            cluster.worker_spec.update(cluster.new_worker_spec())
        await cluster


class _Arrivals(SchedulerPlugin):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._names.add(scheduler.workers[worker].name)


def cancel(name: str) -> None:
    _slurm("scancel", name)


def _slurm(command: str, name: str, *options: str) -> str | None:
    """On this user's jobs of that name. None if Slurm does not answer."""
    arguments = [command, f"--user={getpass.getuser()}", f"--name={name}", *options]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(arguments, text=True, timeout=_SECONDS_FOR_A_COMMAND)
    return None
