"""The process of a detached run. Its output is the log.

Its arguments end with the log's path. Before that is a file descriptor, through which its submitter
sends the run, or in a Slurm job the store's URL, the run's name and the digest of the saved run.
"""

import logging
import os
import signal
import socket
import sys
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from gpuflow.detached import files
from gpuflow.detached.log import LogReporter
from gpuflow.engine.executors.slurm import commands
from gpuflow.engine.heartbeat import record_the_end
from gpuflow.engine.last_run import ACTIVE
from gpuflow.engine.request import Detached
from gpuflow.engine.run import run
from gpuflow.engine.store import lease
from gpuflow.engine.store.chunks import written_chunks
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.run_note import RunNote, RunState, read_note
from gpuflow.errors import Cancelled, Requeued, RunError, WorkflowError, lines_of

_MOST_DEATHS = 3
_LOCK_SECONDS = 1.0


def _slurm_ends_the_job(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the ending short
    if commands.is_this_job_requeued():
        raise Requeued
    # Where a site pre-empts by cancelling, the job is not requeued for us.
    was_pre_empted = commands.field_of(os.environ["SLURM_JOB_ID"], "PreemptTime")[:1].isdecimal()
    raise Requeued if was_pre_empted and commands.requeue_this_job() else Cancelled


def _own_note(location: Location, name: str) -> RunNote:
    """As this start of the job finds it."""
    # The submitter, or this job's last start, may still seem to hold the store.
    while lease.holder(location) and getattr(read_note(location), "name", name) == name:
        time.sleep(_LOCK_SECONDS)
    note = read_note(location)
    if note is None or note.name != name:
        raise RunError("another run has taken the store since this job was submitted")
    if note.state not in ACTIVE:
        raise Cancelled
    if note.state == RunState.RUNNING:  # the last start was killed
        written = written_chunks(location)
        note.deaths = [x for x in note.deaths if x == written] + [written]
        note.write(location)
        if len(note.deaths) > _MOST_DEATHS:
            raise RunError(f"the driver was killed {len(note.deaths)} times without any progress")
    return note


def _as_a_job(url: str, name: str, log: str, digest: str, reporter: LogReporter) -> None:
    signal.signal(signal.SIGTERM, _slurm_ends_the_job)
    location, detached = Location(url), Detached(name, log, os.environ["SLURM_JOB_ID"])
    is_last_start = True
    try:
        note, request = _own_note(location, name), files.load(detached, digest)
        run(replace(request, detached=detached, overwrite=note.replaces), reporter)
    except Requeued:
        is_last_start = False
        raise
    except BaseException as error:
        left = read_note(location)
        if left and left.name == name and left.state in ACTIVE:  # the run never took the store
            record_the_end(left, error)
            left.write(location)
        raise
    finally:
        if is_last_start:
            commands.cancel(name)  # the jobs that an earlier start left in the queue
            files.remove_job_folder(detached)


def main(arguments: list[str]) -> int:
    """The status is below 128, since the job's script takes any higher one for a kill."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    submitter = Connection(int(arguments[0])) if len(arguments) == 2 else None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & has it ignored
    if submitter is not None:
        os.set_inheritable(submitter.fileno(), False)
    # The log says so when the scheduler is gone, and Dask would add each attempt to reconnect.
    logging.getLogger("distributed.client").disabled = True
    reporter = LogReporter(submitter, Path(arguments[-1]))
    reporter.detail(f"The driver starts, as process {os.getpid()} on {socket.gethostname()}")
    try:
        if submitter is None:
            url, name, digest, log = arguments
            _as_a_job(url, name, log, digest, reporter)
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            run(files.unpacked(submitter.recv_bytes()), reporter)
    except (WorkflowError, RunError) as error:
        if not reporter.tell_submitter("error", error):
            reporter.detail("\n".join(lines_of(error)))
    except KeyboardInterrupt as interrupt:
        words = {Cancelled: "Cancelled.", Requeued: "Slurm has requeued the driver."}
        reporter.detail(words.get(type(interrupt), "Interrupted."))
    except Exception:
        reporter.detail(traceback.format_exc())
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
