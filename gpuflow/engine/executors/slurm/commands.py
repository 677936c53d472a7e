"""Slurm's commands. A run's jobs are found by their name, which a requeued driver still knows."""

import getpass
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

_SECONDS_FOR_A_COMMAND = 60
_PAUSES = (1, 4, 15)  # in seconds
# Anything else may pass: a controller that is busy, or a limit on the number of jobs.
_BAD_REQUEST = re.compile(
    r"invalid|unrecognized|not available|can not be satisfied|denied", re.IGNORECASE
)


class SlurmError(RuntimeError):
    @property
    def is_lasting(self) -> bool:
        return bool(_BAD_REQUEST.search(str(self)))


def _run(*arguments: str, environment: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS_FOR_A_COMMAND,
            env=environment,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SlurmError(str(error)) from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{arguments[0]} failed")
    return done.stdout


def submit(script: str, *options: str, environment: Mapping[str, str] | None = None) -> str:
    """The job's number. Only the user can read the file, since the script may hold a TLS key."""
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as file:
        file.write(script)
        file.flush()
        answer = _run("sbatch", *options, file.name, environment=environment)
    # A site may print a notice first.
    number = re.search(r"(?:batch job |^)(\d+)(?=$|;| on )", answer, re.MULTILINE)
    return number[1] if number else ""


def submit_once(script: str, name: str, environment: Mapping[str, str]) -> str:
    """Tries for a while. An `sbatch` that timed out may have submitted the job all the same."""
    for pause in _PAUSES:
        try:
            return submit(script, environment=environment)
        except SlurmError as error:
            if error.is_lasting:
                raise
        time.sleep(pause)
        if jobs := queued(name):
            return min(jobs)
    return submit(script, environment=environment)


def driver_name(name: str) -> str:
    return f"{name}-driver"


def queued(name: str, user: str | None = None) -> set[str] | None:
    """The numbers of the jobs of that name that have not ended. None if Slurm does not answer."""
    with suppress(SlurmError):
        # Without --all, jobs in a hidden partition are left out.
        return set(
            _run("squeue", *_chosen(name, user), "--all", "--noheader", "--format=%A").split()
        )
    return None


def cancel(name: str, *options: str) -> None:
    with suppress(SlurmError):
        _run("scancel", *_chosen(name, None), *options)


def _chosen(name: str, user: str | None) -> tuple[str, str]:
    return f"--user={user or getpass.getuser()}", f"--name={name}"


def field_of(job: str, field: str) -> str:
    """Empty if Slurm does not answer, or has forgotten the job, as it does after some minutes."""
    with suppress(SlurmError):
        options = "--all", "--states=all", "--noheader", f"--Format={field}"
        return _run("squeue", f"--jobs={job}", *options).strip()
    return ""


def is_this_job_requeued() -> bool:
    """Slurm counts the restart before it ends the job's processes."""
    restarts = field_of(os.environ.get("SLURM_JOB_ID", ""), "RestartCnt")
    return restarts.isdecimal() and int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0))


def requeue_this_job() -> bool:
    """Whether Slurm has done so."""
    with suppress(SlurmError):
        _run("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
        return True
    return False
