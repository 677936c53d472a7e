"""How far a store has got and how its last run stands, from the store alone."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuflow.engine.last_run import ACTIVE, last_run
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.reader import Stored
from gpuflow.engine.store.run_note import RunNote, RunState
from gpuflow.errors import WorkflowError
from gpuflow.solution import Status
from gpuflow.text import duration, rate

_FROM_NOTE = ("host", "job", "log", "dashboard", "rate", "holdup", "error", "command")
_STALE_SECONDS = 30.0  # a run writes its note every few seconds
_LOOK_SECONDS, _QUEUED_LOOK_SECONDS = 0.25, 5.0  # a queued run's state is a question to Slurm
_LEAST_COUNT_SECONDS = 1.0
_IDLE_PER_COUNT = 10  # counting a large store must not slow the run that writes it
_STATES = {
    RunState.STOPPED: "stopped; run the sweep again to resume",
    RunState.DEAD: "dead: the run ended without a word, as when it is killed",
}


@contextmanager
def reading(url: str) -> Iterator[Location]:
    try:
        yield Location(url)
    except OSError as error:
        raise WorkflowError(f"{url} cannot be read: {error}") from None


def status_of(url: str) -> dict[str, Any]:
    """`docs/commands.md` lists the keys. A damaged chunk's points count as missing."""
    with reading(url) as location:
        state, note = last_run(location)
        found = _counted(url, note, state in ACTIVE)
    if state is None:
        state = RunState.STOPPED if found["missing"] else RunState.FINISHED
    elif state == RunState.DEAD and not found["missing"] and not (note and note.replaces):
        state = RunState.FINISHED
    run = {key: getattr(note, key, None) for key in _FROM_NOTE}
    if state != RunState.RUNNING:
        run |= {"dashboard": None, "rate": None} | ({} if state in ACTIVE else {"holdup": None})
    elif note and note.written and (silence := time.time() - note.written) > _STALE_SECONDS:
        run |= {"rate": None, "holdup": f"the run has not been heard of for {duration(silence)}"}
    left = found["missing"] / run["rate"] if run["rate"] else None
    return found | {"running": state in ACTIVE, "state": str(state), **run, "seconds_left": left}


def _counted(url: str, note: RunNote | None, is_active: bool) -> dict[str, Any]:
    """Before a run has made its store, its note says what that will be."""
    try:
        store = None if note and note.replaces and is_active else Stored(url)
    except WorkflowError:
        if note is None or (note.is_prepared and not is_active):
            raise
        store = None
    if store is None:
        assert note is not None
        workflow, axes, counts = note.workflow, note.axes, Counter[int]()
    else:
        workflow, counts = store.workflow["workflow"], store.results.status_counts()
        axes = dict(zip(store.layout.names, store.layout.shape, strict=True))
    points = math.prod(axes.values())
    return {
        "workflow": workflow,
        "axes": axes,
        "points": points,
        "done": counts.total(),
        "good": counts[Status.GOOD],
        "flagged": counts[Status.NOT_CONVERGED] + counts[Status.INVALID],
        "not_converged": counts[Status.NOT_CONVERGED],
        "invalid": counts[Status.INVALID],
        "missing": points - counts.total(),
        "checksums_verified": store is None or store.results.counts_are_verified,
    }


def wait_for_the_end(url: str, seconds: float = math.inf) -> None:
    """Or for that time. It counts nothing."""
    deadline = time.monotonic() + seconds
    with reading(url) as location:
        while time.monotonic() < deadline and (state := last_run(location)[0]) in ACTIVE:
            is_cheap = location.is_local and state == RunState.RUNNING
            time.sleep(_LOOK_SECONDS if is_cheap else _QUEUED_LOOK_SECONDS)


def follow(url: str) -> Iterator[dict[str, Any]]:
    """The status now and then. The last is that of a run that has ended."""
    while True:
        started = time.monotonic()
        yield (status := status_of(url))
        if not status["running"]:
            return
        counting = time.monotonic() - started
        wait_for_the_end(url, max(_LEAST_COUNT_SECONDS, _IDLE_PER_COUNT * counting))


def progress_text(status: dict[str, Any]) -> str:
    text = "{done:,} of {points:,} points".format(**status)
    if status["rate"]:
        text += f", {rate(status['rate'], 1)}, {duration(status['seconds_left'])} left"
    text += ", queued" if status["state"] == RunState.QUEUED else ""
    return text + (f"; {status['holdup']}" if status["holdup"] else "")


def status_lines(status: dict[str, Any]) -> list[str]:
    axes = " x ".join(f"{name} {length:,}" for name, length in status["axes"].items())
    flagged = "{flagged:,} ({not_converged:,} not converged, {invalid:,} invalid)".format(**status)
    state, has_ended_early = status["state"], not status["running"] and status["missing"]
    lines = {
        "Workflow": status["workflow"],
        "Points": f"{status['points']:,}" + (f" ({axes})" if axes else ""),
        "Done": f"{status['done']:,} ({1000 * status['done'] // status['points'] / 10:g}%)",
        "Flagged": flagged if status["flagged"] else "0",
        "Missing": f"{status['missing']:,}",
        "State": _STATES.get(state, state) + (f": {status['error']}" if status["error"] else ""),
        "Rate": status["rate"]
        and f"{rate(status['rate'], 1)}, {duration(status['seconds_left'])} left",
        "Held up": status["holdup"],
        "Job": status["job"],
        "Dashboard": status["dashboard"] and f"{status['dashboard']} on {status['host']}",
        "Log": status["log"],
        "To resume": has_ended_early and (status["command"] or "run the sweep again"),
    }
    if state == RunState.STOPPED:
        del lines["To resume"]
    return [f"{label:<10} {text}" for label, text in lines.items() if text]
