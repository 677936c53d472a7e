"""Slurm's commands. Jobs are followed by number, and by a name that a requeued driver knows."""

import getpass
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

_SECONDS_FOR_A_COMMAND = 60
_PAUSES = (1, 4, 15)  # in seconds
# Anything else may pass: a controller that is busy, or a limit on the number of jobs.
_BAD_REQUEST = re.compile(
    r"invalid|unrecognized|not available|can not be satisfied|denied", re.IGNORECASE
)


# These would hide jobs from squeue and scancel, make sbatch wait, or make one job many.
_UNWANTED_VARIABLE = re.compile(r"S(QUEUE|CANCEL)_.*|SBATCH_(WAIT|ARRAY_INX)")
# Slurm's reasons for a job that no other job's end will let start.
_NEVER_STARTS = re.compile(
    r"Partition(Config|(Time|Node)Limit)|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|Invalid\w+|\w+NotAllowed|(QOS|Assoc)(Min\w+|Max\w+Per(Job|Node)\w*)"
)


class QueuedJob(NamedTuple):
    number: str
    reason: str  # why it waits

    @property
    def never_starts(self) -> bool:
        return bool(_NEVER_STARTS.fullmatch(self.reason))

    @property
    def is_held(self) -> bool:
        return "held" in self.reason.lower()

    @property
    def holdup(self) -> str | None:
        """None if it runs, or only waits for its turn."""
        if self.never_starts:
            return f"job {self.number} can never start as it is ({self.reason})"
        if self.is_held:
            return f"job {self.number} is held ({self.reason}); scontrol release lets it start"
        is_in_turn = self.reason in ("None", "Priority", "Resources", "BeginTime", "Prolog")
        return None if is_in_turn else f"job {self.number} waits ({self.reason})"


class SlurmError(RuntimeError):
    @property
    def is_lasting(self) -> bool:
        return bool(_BAD_REQUEST.search(str(self)))


def _run(*arguments: str, environment: Mapping[str, str] | None = None) -> str:
    given = os.environ if environment is None else environment
    try:
        done = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS_FOR_A_COMMAND,
            env={name: x for name, x in given.items() if not _UNWANTED_VARIABLE.fullmatch(name)},
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SlurmError(str(error)) from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{arguments[0]} failed")
    return done.stdout


def submit(
    script: str, name: str, *options: str, environment: Mapping[str, str] | None = None
) -> str:
    """The job's number. Only the user can read the file, since the script may hold a TLS key."""
    # SBATCH_ variables override a script's directives, and only the command line overrides them.
    header = takewhile(lambda line: line[:1] in ("", "#"), script.splitlines())
    directives = (x.removeprefix("#SBATCH") for x in header if x.startswith("#SBATCH"))
    words = [word for x in directives for word in shlex.split(x, comments=True)]
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as file:
        file.write(script)
        file.flush()
        answer = _run(
            "sbatch", *words, f"--job-name={name}", *options, file.name, environment=environment
        )
    # A site may print a notice first.
    number = re.search(r"(?:batch job |^)(\d+)(?=$|;| on )", answer, re.MULTILINE)
    return number[1] if number else ""


def try_out(script: str, name: str) -> None:
    """Raises what sbatch would. Its own --test-only also fails while the nodes are drained."""
    try:
        submit(script, name, "--begin=now+1day")
    finally:
        cancel(name)


def submit_once(script: str, name: str, environment: Mapping[str, str]) -> str:
    """Tries for a while. An `sbatch` that timed out may have submitted the job all the same."""
    for pause in _PAUSES:
        try:
            return submit(script, name, environment=environment)
        except SlurmError as error:
            if error.is_lasting:
                raise
        time.sleep(pause)
        if jobs := queued(name):
            return jobs[0].number
    return submit(script, name, environment=environment)


def driver_name(name: str) -> str:
    return f"{name}-driver"


def queued(
    name: str, user: str | None = None, numbers: Collection[str] = ()
) -> list[QueuedJob] | None:
    """The jobs of that name or with those numbers that have not ended. None if Slurm is silent."""
    # Without --all, jobs in a hidden partition are left out.
    options = f"--user={user or getpass.getuser()}", "--all", "--noheader", "--format=%A|%r|%j"
    with suppress(SlurmError):
        rows = [line.split("|", 2) for line in _run("squeue", *options).splitlines()]
        return [QueuedJob(*x[:2]) for x in rows if x[0] in numbers or x[2:] == [name]]
    return None


def cancel(name: str, *options: str, numbers: Collection[str] = ()) -> None:
    with suppress(SlurmError):
        _run("scancel", f"--user={getpass.getuser()}", f"--name={name}", *options)
    if numbers:
        with suppress(SlurmError):
            _run("scancel", *options, *numbers)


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
