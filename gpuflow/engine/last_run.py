"""How a store's last run stands, and ending it from outside."""

import time

from gpuflow.engine.executors.slurm import commands
from gpuflow.engine.store import lease, run_note
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.run_note import RunNote, State
from gpuflow.errors import RunError, WorkflowError

ACTIVE = (State.QUEUED, State.RUNNING)
_CANCEL_SECONDS = 90.0  # a lock from another machine expires sooner, if its run has died
_LOOK_SECONDS = 0.2


def last_run(location: Location) -> tuple[State | None, RunNote | None]:
    """The state is None if the last run finished, or if a gpuflow without notes made the store."""
    before = run_note.read_note(location)
    is_held = lease.holder(location) is not None
    note = run_note.read_note(location)
    if is_held:
        return State.RUNNING, note
    if note != before:  # it has just begun or ended
        return last_run(location)
    if note is None:
        return None, None
    if note.state not in ACTIVE:
        return State(note.state), note
    if note.job is None:
        return State.DEAD, note
    jobs = commands.queued(commands.driver_name(note.name), note.user)
    if jobs is None:  # this machine cannot ask Slurm
        return State.QUEUED if note.state == State.QUEUED else State.DEAD, note
    if not jobs and run_note.read_note(location) != note:
        return last_run(location)
    return State.QUEUED if jobs else State.DEAD, note


def require_no_queued_run(location: Location, own_name: str | None) -> None:
    """A driver in Slurm's queue holds no lock yet."""
    note = run_note.read_note(location)
    if note is None or note.job is None or note.name == own_name or note.state not in ACTIVE:
        return
    if commands.queued(commands.driver_name(note.name), note.user):
        raise WorkflowError(
            f"job {note.job} is in Slurm's queue to write {location.url}; gpuflow cancel ends it",
            ("output",),
        )


def cancel(location: Location) -> bool:
    """Returns once the run has ended and its jobs are cancelled. False if there was none."""
    deadline, was_active = time.monotonic() + _CANCEL_SECONDS, False
    while True:
        state, note = last_run(location)
        was_active = was_active or state in ACTIVE
        if state != State.RUNNING and (state != State.QUEUED or _mark_cancelled(location)):
            break
        if note is not None:
            run_note.ask_to_cancel(location, note.name)
        if time.monotonic() > deadline:
            raise RunError(
                f"the run has not ended after {_CANCEL_SECONDS:.0f} s. If it is in a long batch it "
                "ends after that; otherwise end its process"
                + (f" on {note.host}" if note is not None else "")
            )
        time.sleep(_LOOK_SECONDS)
    if note is not None and note.has_jobs:  # a driver that has died could not do so
        commands.cancel(commands.driver_name(note.name))
        commands.cancel(note.name)
    return was_active


def _mark_cancelled(location: Location) -> bool:
    """A queued driver that Slurm starts after all reads this, and ends. False if it has begun."""
    try:
        with lease.hold(location.url, lease.new_name()) as held:
            if (note := run_note.read_note(held)) is not None:
                note.state = State.CANCELLED
                note.write(held)
    except WorkflowError:
        return False
    return True
