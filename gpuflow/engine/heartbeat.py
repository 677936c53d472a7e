"""Keeping a run's note in its store up to date, and hearing when the run is cancelled."""

import getpass
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuflow.engine.pace import Pace
from gpuflow.engine.request import Listener, Request
from gpuflow.engine.store import lease, run_note
from gpuflow.engine.store.run_note import RunNote, RunState
from gpuflow.errors import Cancelled, Requeued, RunError

_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 0.5, 5.0  # for a request to cancel
_WRITE_SECONDS = 2.0
_GRACE_SECONDS = 10.0  # for a run to end by itself when it is cancelled


def first_note(request: Request, name: str, state: RunState) -> RunNote:
    workload, detached = request.workload, request.detached
    return RunNote(
        name,
        state,
        workload.name,
        dict(workload.sizes),
        _user(),
        socket.gethostname(),
        has_jobs=request.placement.kind == "slurm",
        replaces=request.overwrite,
        job=detached and detached.job,
        log=detached and detached.log,
    )


def record_the_end(note: RunNote, error: BaseException) -> None:
    note.dashboard = note.rate = note.holdup = None
    if isinstance(error, KeyboardInterrupt):
        states = {Cancelled: RunState.CANCELLED, Requeued: RunState.QUEUED}
        note.state = states.get(type(error), RunState.INTERRUPTED)
    else:
        note.state, note.error = RunState.FAILED, str(error).partition("\n")[0] or repr(error)


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""


class Heartbeat:
    """It is also what the run's executor tells and asks."""

    def __init__(self, request: Request, name: str, listener: Listener) -> None:
        self._request, self._listener = request, listener
        self._note = first_note(request, name, RunState.RUNNING)
        self._held: lease.HeldLocation | None = None
        self._thread = threading.current_thread()
        self._why_no_worker: str | None = None
        self._is_cancelled, self._writing = threading.Event(), threading.Lock()
        # A run that ends before anyone was told of it leaves no trace.
        self._is_known = self._note.job is not None
        self.note, self.warn, self.detail = listener.note, listener.warn, listener.detail

    @contextmanager
    def kept_in(self, held: lease.HeldLocation) -> Iterator[None]:
        self._held, earlier = held, run_note.read_note(held)
        if earlier is not None and earlier.name == self._note.name:
            self._note.deaths, self._note.command = earlier.deaths, earlier.command
            self._note.is_prepared = earlier.is_prepared
        self._write()
        has_ended = threading.Event()
        keeper = threading.Thread(target=self._keep, args=(held, has_ended), daemon=True)
        keeper.start()
        last: RunNote | None = None
        try:
            yield
        except BaseException as error:
            is_ours = isinstance(error, KeyboardInterrupt) and self._is_cancelled.is_set()
            record_the_end(self._note, Cancelled() if is_ours else error)
            last = self._note if self._is_known else earlier
            raise
        finally:
            has_ended.set()
            keeper.join()
            with suppress(OSError, RunError):  # the store may be full, or another run's by now
                if last is None:
                    held.require_held()
                    held.remove(run_note.FOLDER)
                else:
                    last.write(held)

    def _keep(self, held: lease.HeldLocation, has_ended: threading.Event) -> None:
        written = patient_since = time.monotonic()
        while not has_ended.wait(_LOOK_SECONDS if held.is_local else _REMOTE_LOOK_SECONDS):
            with suppress(OSError):
                if run_note.is_asked_to_cancel(held, self._note.name):
                    self._is_cancelled.set()
            if not self._is_cancelled.is_set():
                patient_since = time.monotonic()
            elif time.monotonic() - patient_since > _GRACE_SECONDS:
                patient_since = time.monotonic()
                self._interrupt()
            # This also makes a network file system's client look at the folder afresh.
            if time.monotonic() - written > _WRITE_SECONDS:
                self._write()
                written = time.monotonic()

    def _interrupt(self) -> None:
        """As Ctrl-C would, for a run that is inside a long point or waits for an answer."""
        if self._thread is threading.main_thread() and self._thread.ident:
            signal.pthread_kill(self._thread.ident, signal.SIGINT)

    def _write(self) -> None:
        if self._held is not None:
            with self._writing, suppress(OSError, RunError):  # the tasks will meet the same fault
                self._note.write(self._held)

    def require_wanted(self) -> None:
        if self._is_cancelled.is_set():
            raise Cancelled

    def waiting(self, dashboard: str | None) -> None:
        self._note.dashboard = dashboard
        self._is_known = self._is_known or self._request.detached is not None
        self._write()
        self._listener.waiting(dashboard)

    def prepared(self, dashboard: str | None) -> None:
        note, self._is_known = self._note, True
        note.is_prepared, note.replaces = True, False
        note.dashboard, note.command = dashboard, self._request.command
        self._write()
        self._listener.prepared()

    def held_up(self, cause: str | None) -> None:
        if cause and cause != self._why_no_worker:
            self._listener.warn(cause)
        self._why_no_worker = self._note.holdup = cause

    def advanced(self, pace: Pace) -> None:
        self._note.rate, self._note.holdup = pace.rate, self._why_no_worker or pace.holdup
