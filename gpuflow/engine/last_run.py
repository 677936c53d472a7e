"""How a store's last run stands, and ending it from outside."""

import time
from contextlib import suppress
from dataclasses import replace

import psutil

from gpuflow.engine.executors.slurm import commands
from gpuflow.engine.store import lease, run_note
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.run_note import RunNote, RunState
from gpuflow.errors import RunError, WorkflowError

ACTIVE = (RunState.QUEUED, RunState.RUNNING)
_FORCE_SECONDS = 20.0  # by then the run has interrupted itself, if it can
_CANCEL_SECONDS = 90.0  # a lock from another machine expires sooner, if its run has died
_LOOK_SECONDS = 0.2


def last_run(location: Location) -> tuple[RunState | None, RunNote | None]:
    """The state is None if the last run finished, or if a gpuflow without notes made the store."""
    before = run_note.read_note(location)
    is_held = lease.holder(location) is not None
    note = run_note.read_note(location)
    if is_held:
        return RunState.RUNNING, note
    if note != before:  # it has just begun or ended
        return last_run(location)
    if note is None:
        return None, None
    if note.state not in ACTIVE:
        return RunState(note.state), note
    if note.job is None:
        return RunState.DEAD, note
    jobs = commands.queued(commands.driver_name(note.name), note.user)
    if jobs is None:  # this machine cannot ask Slurm
        return RunState.QUEUED if note.state == RunState.QUEUED else RunState.DEAD, note
    if not jobs:
        return (RunState.DEAD, note) if run_note.read_note(location) == note else last_run(location)
    if jobs[0].never_starts:
        return RunState.FAILED, replace(note, error=jobs[0].holdup)
    return RunState.QUEUED, replace(note, holdup=jobs[0].holdup)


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
    started, was_active = time.monotonic(), False
    while True:
        state, note = last_run(location)
        was_active = was_active or state in ACTIVE
        is_open = state == RunState.QUEUED or (was_active and state == RunState.DEAD)
        if state != RunState.RUNNING and (not is_open or _mark_cancelled(location)):
            break
        if note is not None:
            run_note.ask_to_cancel(location, note.name)
            if time.monotonic() - started > _FORCE_SECONDS:
                _end_by_force(location, note)
        if time.monotonic() - started > _CANCEL_SECONDS:
            raise RunError(
                f"the run has not ended after {_CANCEL_SECONDS:.0f} s, and is inside a call that "
                "cannot be interrupted; end its process" + (f" on {note.host}" if note else "")
            )
        time.sleep(_LOOK_SECONDS)
    if note is not None and note.has_jobs:  # a driver that has died could not do so
        commands.cancel(commands.driver_name(note.name))
        commands.cancel(note.name)
    return was_active


def _end_by_force(location: Location, note: RunNote) -> None:
    """Only a process that gpuflow's command has started is killed, and never a user's Python."""
    if note.job is not None:
        commands.cancel(commands.driver_name(note.name))
    elif (note.log or note.command) and (process := lease.holding_process(location)):
        with suppress(psutil.Error):
            process.kill()


def _mark_cancelled(location: Location) -> bool:
    """A queued driver that Slurm starts after all reads this, and ends. False if it has begun."""
    try:
        with lease.hold(location.url, lease.new_name()) as held:
            if (note := run_note.read_note(held)) is not None:
                note.state = RunState.CANCELLED
                note.write(held)
    except WorkflowError:
        return False
    return True
