"""Job scripts, with dask-jobqueue's configuration. Import this only where that is installed."""

import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import dask

from gpuflow.engine.executors import security
from gpuflow.engine.executors.slurm import commands, network, node
from gpuflow.engine.executors.tuning import GPU_THREADS

# It would make Ctrl-C end the program without a word, and fail in any thread but the main one.
with patch("signal.signal"):
    from dask_jobqueue.slurm import SLURMJob

_DRIVER_MEMORY_BYTES = 4 * 2**30
_WARNING_SECONDS = 60  # before the driver's time limit
_GPU_DIRECTIVE = re.compile(r"\s*(--gres|--gpu|-G|--\w+-per-gpu|--exclusive)")


def configured(key: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{key}", None)


def job_memory_bytes(settings: dict[str, Any]) -> int:
    """A bare G is binary, as it is for sbatch. Dask would take it for 10⁹."""
    written = str(settings.get("memory") or configured("memory") or "16GiB")
    return int(dask.utils.parse_bytes(re.sub(r"([KMGT])$", r"\1iB", written)))


def _job(settings: dict[str, Any], target: str, directives: list[str], **options: Any) -> Any:
    """`settings` were checked to hold plain words. The rest is from Dask's own configuration."""
    own = {key: settings[key] for key in ("queue", "account", "walltime") if key in settings}
    flags = [f"--{key}={settings[key]}" for key in ("qos", "reservation") if key in settings]
    return SLURMJob(
        target,
        name="WORKER",
        processes=1,
        python=_python(),
        job_extra_directives=[*directives, *flags],
        **own | options,
    )


def _python() -> str:
    return str(configured("python") or shlex.quote(sys.executable))


def worker_script(
    settings: dict[str, Any], address: str, tls: security.Tls | None, bad_nodes: Sequence[str] = ()
) -> str:
    gpus = settings.get("gpus", 1) if settings["has_gpu"] else 0
    directives = list(configured("job-extra-directives") or [])
    if "constraint" in settings:
        directives.append(f"--constraint={settings['constraint']}")
    if gpus:
        directives.append(
            ":".join(filter(None, ["--gres=gpu", settings.get("gpu_type"), f"{gpus}"]))
        )
        directives.append("--nodes=1")
    if bad_nodes:
        directives.append(f"--exclude={','.join(bad_nodes)}")
    prologue = list(configured("job-script-prologue") or [])
    for name, value in security.worker_environment(tls).items():
        prologue.append(f"export {name}={shlex.quote(value)}")
    if path := settings.get("scheduler_file"):
        # Such a job keeps its place in the queue when the driver is requeued, so it may be early.
        driver = f"squeue --all --noheader --name={commands.driver_name(settings['name'])}"
        prologue.append("unset $(env | grep -o '^SQUEUE_[A-Z_]*')")
        prologue.append(f"until [ -s {shlex.quote(path)} ]; do")
        prologue += [f'  [ -n "$({driver})" ] || exit', "  sleep 15", "done"]
        address = f"--scheduler-file {shlex.quote(path)}"
    job = _job(
        settings,
        address,
        directives,
        job_name=settings.get("name", "gpuflow"),
        cores=GPU_THREADS if gpus else 1,  # to dask-jobqueue, these are the worker's threads
        job_cpu=settings.get("cores", 4 * max(1, gpus)),
        memory=f"{job_memory_bytes(settings)}B",
        interface=settings.get("interface"),
        job_script_prologue=prologue,
        worker_command=f"{node.__name__} {gpus} {configured('worker-command')}",
        worker_extra_args=[
            *(configured("worker-extra-args") or []),
            *network.worker_arguments(settings),
        ],
    )
    return str(job.job_script())


def driver_script(settings: dict[str, Any], arguments: Sequence[str], log: str) -> str:
    """It is requeued near its time limit, and if the driver is killed, as for lack of memory."""
    directives = [
        x for x in configured("job-extra-directives") or [] if not _GPU_DIRECTIVE.match(x)
    ]
    job = _job(
        settings | ({"queue": settings["driver_queue"]} if "driver_queue" in settings else {}),
        "",
        [*directives, "--requeue", f"--signal=B:USR1@{_WARNING_SECONDS}", "--output=/dev/null"],
        job_name=commands.driver_name(settings["name"]),
        cores=1,
        job_cpu=1,
        memory=f"{min(_DRIVER_MEMORY_BYTES, job_memory_bytes(settings))}B",
    )
    lines = [
        f"{job.shebang}\n\n{job.job_header}",
        # As a directive, a path could not hold every character.
        f"exec >>{shlex.quote(log)} 2>&1",
        *(configured("job-script-prologue") or []),
        "set +e",
        # Slurm kills what is left as soon as this shell ends, and the driver has jobs to cancel.
        "trap 'wait; exit' TERM",
        "trap : USR1",
        f"{_python()} {shlex.join(arguments)} &",
        "wait $!",
        "status=$?",
        '[ $status -gt 128 ] && scontrol requeue "$SLURM_JOB_ID"',
        "wait",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"
