"""Getting a store's files onto the disk, while the work goes on."""

from collections.abc import Collection
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import PurePosixPath

from gpuflow.engine.store.location import Location

SYNCING_THREADS = 16  # a file system commits the requests that arrive together as one


class Syncing:
    def __init__(self, location: Location, threads: Executor) -> None:
        self._location, self._threads = location, threads
        self._pending: list[Future[None]] = []
        self._folders = {".."}  # that one holds the store's own name

    def add(self, files: Collection[str]) -> None:
        """They may have been written by a run that was killed. Any that is absent is left out."""
        if self._location.is_local:
            self._pending += [self._threads.submit(self._sync, file) for file in files]
            self._folders |= {str(x) for file in files for x in PurePosixPath(file).parents}

    def _sync(self, file: str) -> None:
        with suppress(FileNotFoundError):
            self._location.sync(file)

    def wait(self) -> None:
        """Raises OSError if the disk cannot take them."""
        self._pending += [
            self._threads.submit(self._location.sync_folder, x) for x in self._folders
        ]
        while self._pending:
            self._pending.pop().result()
