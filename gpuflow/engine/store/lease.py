"""One run at a time in a store, on any file system and after any kind of death.

Claims are numbered files, and the highest holds the store. A run creates the next number, which
only one can do, once the holder is gone. A run that only seemed gone, or the workers of a dead
driver, must then write nothing more: see `HeldLocation`.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from gpuflow.engine.store.location import Location, remove_path
from gpuflow.errors import RunError, WorkflowError

FOLDER = ".lease"
_STAGING = "run-"
_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0  # for a holder on another machine, whose process cannot be looked up


class LeaseLostError(RunError):
    pass


def new_name() -> str:
    """For a run."""
    return uuid.uuid4().hex


def _latest(location: Location) -> tuple[int, dict[str, Any] | None]:
    numbers = [int(name) for name in location.names(FOLDER) if name.isdecimal()]
    if not numbers:
        return 0, None
    name = f"{FOLDER}/{max(numbers)}"
    try:
        return max(numbers), dict(json.loads(location.read(name) or b""))
    except (ValueError, TypeError):  # it is being written, or its writer died doing so
        with suppress(FileNotFoundError):
            renewed = location.modified(name) - _EXPIRY_SECONDS + _RENEW_SECONDS
            return max(numbers), {"renewed": renewed}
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


def holding_process(location: Location) -> psutil.Process | None:
    """That of the run that is writing, if it is on this machine."""
    with suppress(psutil.NoSuchProcess):
        if (claim := holder(location)) and claim.get("host") == socket.gethostname():
            return psutil.Process(claim["pid"])
    return None


def is_held(location: Location, run: str) -> bool:
    claim = _latest(location)[1]
    return claim is not None and claim.get("run") == run


class HeldLocation(Location):
    """A store as one run writes it. Once another run has taken it over, writing fails.

    Checking the claim is not enough, since a process can be stopped between the check and the
    write. So on a file system every change is a rename out of, or into, a folder of the run's own,
    which a takeover removes. An object store has no rename, but can refuse to replace an object.
    """

    def __init__(self, url: str, run: str) -> None:
        super().__init__(url)
        self.run, self._checked = run, 0.0
        self._staging = Path(url, FOLDER, _STAGING + run)

    def require_held(self) -> None:
        now = time.time()
        if not is_held(self, self.run):
            raise LeaseLostError(
                f"{socket.gethostname()} does not find this run's lock in {self.url}: another run "
                "took the store over, it was moved, or the workers do not share the driver's files"
            )
        self._checked = now

    def _require_held_lately(self) -> None:
        if not 0 <= time.time() - self._checked < _RENEW_SECONDS:
            self.require_held()

    def shut_out_earlier_runs(self) -> None:
        if not self.is_local:
            return
        earlier = [name for name in self.names(FOLDER) if name.startswith(_STAGING)]
        self._staging.mkdir()
        self.require_held()
        for name in earlier:
            self.remove(f"{FOLDER}/{name}")

    def _staging_folder(self, path: Path) -> Path:
        return self._staging

    def replace(self, name: str, *parts: bytes | memoryview, durable: bool = False) -> None:
        if not self.is_local:
            self._require_held_lately()
            with suppress(FileExistsError):
                self.create(name, b"".join(parts))
                return
            self.require_held()
        super().replace(name, *parts, durable=durable)

    def remove(self, name: str) -> None:
        if not self.is_local:
            super().remove(name)
            return
        path, moved = Path(self.url, name), self._staging / uuid.uuid4().hex
        try:
            path.rename(moved)
        except FileNotFoundError:
            if os.path.lexists(path):  # then it is the staging folder that is gone
                raise
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            moved = path  # in an array that is a link to another disk
        remove_path(moved)

    def remove_file(self, name: str) -> None:
        if self.is_local:
            self.remove(name)
        else:
            self._require_held_lately()
            super().remove_file(name)


@contextmanager
def hold(url: str, run: str) -> Iterator[HeldLocation]:
    location = HeldLocation(url, run)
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
        # If the reply to a request is lost, its repetition finds the claim that it made itself.
        if not is_held(location, run):
            raise _busy(location, _latest(location)[1] or {}) from None
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(_RENEW_SECONDS):
            with suppress(OSError, LeaseLostError):  # a missed renewal is made up for by the next
                location.require_held()
                location.replace(name, claim())

    renewer = threading.Thread(target=renew, name="gpuflow lease", daemon=True)
    renewer.start()
    try:
        location.shut_out_earlier_runs()
        yield location
    finally:
        finished.set()
        renewer.join()
        with suppress(OSError):  # a claim left behind only expires
            if is_held(location, run):
                Location(url).remove(FOLDER)
