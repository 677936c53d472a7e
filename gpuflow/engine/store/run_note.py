"""What a store says of its last run while that is under way, or if it did not finish.

A finished run removes its note, since the results say the rest.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum

from gpuflow.engine.store.location import Location

FOLDER = ".run"
_NOTE, _CANCEL = f"{FOLDER}/note.json", f"{FOLDER}/cancel"


class RunState(StrEnum):
    QUEUED = "queued"  # its driver is a job that waits in Slurm's queue
    RUNNING = "running"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    # No note has the following. They are concluded from the note, the lock and the chunks.
    DEAD = "dead"
    FINISHED = "finished"
    STOPPED = "stopped"


@dataclass
class RunNote:
    name: str  # a requeued driver keeps it, and Slurm's jobs are called after it
    state: str
    workflow: str
    axes: dict[str, int]
    user: str
    host: str
    has_jobs: bool = False  # whether it submits any to Slurm
    is_prepared: bool = False  # it has made the store, or found it
    replaces: bool = False  # it has yet to overwrite what the store holds
    job: str | None = None  # the driver's number, if that is a Slurm job
    log: str | None = None
    dashboard: str | None = None
    rate: float | None = None  # points a second
    holdup: str | None = None  # a point that takes long, or why no worker comes
    written: float = 0.0  # in seconds since 1970
    error: str | None = None
    command: str | None = None  # that resumes it
    deaths: list[int] = field(default_factory=list)  # chunks written, each time its driver died

    def write(self, location: Location) -> None:
        self.written = time.time()
        location.make_room_for(_NOTE)
        location.replace(_NOTE, json.dumps(asdict(self), indent=1).encode())


def read_note(location: Location) -> RunNote | None:
    """None if there is none, or it is garbled. Keys from a later gpuflow are passed over."""
    with suppress(ValueError, TypeError, KeyError):
        found = json.loads(location.read(_NOTE) or b"")
        RunState(found["state"])
        return RunNote(**{x.name: found[x.name] for x in fields(RunNote) if x.name in found})
    return None


def ask_to_cancel(location: Location, name: str) -> None:
    """A file reaches the run from any machine, and a signal would not."""
    with suppress(FileNotFoundError):  # the run has just ended
        location.replace(_CANCEL, name.encode())


def is_asked_to_cancel(location: Location, name: str) -> bool:
    return location.read(_CANCEL) == name.encode()
