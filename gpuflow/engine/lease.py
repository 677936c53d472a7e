"""One run at a time in a store, on any file system and after any kind of death.

Claims are numbered files, and the highest holds the store. A run creates the next number, which
only one can do, once the holder is gone. Tasks check the claim before they write, so the workers of
a dead driver stop writing as soon as another run takes over.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from gpuflow.engine.location import Location
from gpuflow.errors import RunError, WorkflowError

FOLDER = ".lease"
_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0  # for a holder on another machine, whose process cannot be looked up


class LeaseLostError(RunError):
    pass


def _latest(location: Location) -> tuple[int, dict[str, Any] | None]:
    numbers = [int(name) for name in location.names(FOLDER) if name.isdecimal()]
    if not numbers:
        return 0, None
    name = f"{FOLDER}/{max(numbers)}"
    try:
        return max(numbers), dict(json.loads(location.read(name) or b""))
    except (ValueError, TypeError):  # it is being written, or its writer died doing so
        with suppress(FileNotFoundError):
            return max(numbers), {
                "renewed": location.modified(name) - _EXPIRY_SECONDS + _RENEW_SECONDS
            }
        return max(numbers), None


def _is_alive(claim: dict[str, Any]) -> bool:
    if claim.get("host") != socket.gethostname():
        return bool(time.time() - claim.get("renewed", 0) < _EXPIRY_SECONDS)
    try:
        process = psutil.Process(claim["pid"])
        same = abs(process.create_time() - claim["started"]) < 2  # process numbers are reused
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _busy(location: Location, claim: dict[str, Any]) -> WorkflowError:
    cause = f"another run is writing {location.url}"
    if "pid" in claim:
        cause += f" (process {claim['pid']} on {claim['host']})"
    if claim.get("host") != socket.gethostname():
        cause += f"; if it has died, its lock expires within {_EXPIRY_SECONDS:.0f} s"
    return WorkflowError(cause, ("output",))


def require_free(location: Location) -> int:
    """The number of the last claim, whose run is gone."""
    number, claim = _latest(location)
    if claim is not None and _is_alive(claim):
        raise _busy(location, claim)
    return number


def holder(location: Location) -> dict[str, Any] | None:
    """The claim of the run that is writing, if there is one."""
    claim = _latest(location)[1]
    return claim if claim is not None and _is_alive(claim) else None


def is_held(location: Location, run: str) -> bool:
    claim = _latest(location)[1]
    return claim is not None and claim.get("run") == run


def require_held(location: Location, run: str) -> None:
    if not is_held(location, run):
        raise LeaseLostError(
            f"{socket.gethostname()} does not find this run's lock in {location.url}: another run "
            "took the store over, it was moved, or the workers do not share the driver's files"
        )


@contextmanager
def hold(location: Location, run: str) -> Iterator[None]:
    name = f"{FOLDER}/{require_free(location) + 1}"
    me = {
        "run": run,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }

    def claim() -> bytes:
        return json.dumps(me | {"renewed": time.time()}).encode()

    try:
        location.create(name, claim())
    except FileExistsError:
        raise _busy(location, _latest(location)[1] or {}) from None
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(_RENEW_SECONDS):
            with suppress(OSError):  # a missed renewal is made up for by the next
                if is_held(location, run):
                    location.replace(name, claim())

    renewer = threading.Thread(target=renew, name="gpuflow lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        finished.set()
        renewer.join()
        with suppress(OSError):  # a claim left behind only expires
            if is_held(location, run):
                location.remove(FOLDER)
