"""What `gpuflow.submit` returns, and cancelling a run."""

import warnings
from typing import TYPE_CHECKING, Any

from gpuflow.detached import files
from gpuflow.engine import last_run
from gpuflow.engine.request import Detached
from gpuflow.engine.store.reader import open_record, open_result
from gpuflow.engine.store.run_note import RunState, read_note
from gpuflow.errors import RunError
from gpuflow.report.status import reading, status_of, wait_for_the_end
from gpuflow.text import counted

if TYPE_CHECKING:
    import xarray


def cancel(url: str) -> bool:
    """False if no run was writing the store."""
    with reading(url) as location:
        note = read_note(location)
        if not (was_active := last_run.cancel(location)) and note is None:
            open_record(url)  # it refuses what is no store
    if note is not None and note.job is not None:
        files.remove_job_folder(Detached(note.name, str(files.log_path(url))))
    return was_active


class Job:
    """A submitted run. All that it knows is in the store, so the run does not depend on it."""

    def __init__(self, _url: str, _name: str | None) -> None:
        """Only `gpuflow.submit` makes one."""
        self._url, self._name = _url, _name

    def __repr__(self) -> str:
        return f"<gpuflow job for {self._url}>"

    @property
    def dashboard(self) -> str | None:
        """The Dask dashboard's URL. None before the run starts, after it, and in a direct loop."""
        with reading(self._url) as location:
            state, note = last_run.last_run(location)
        return note.dashboard if note and state == RunState.RUNNING else None

    def status(self) -> dict[str, Any]:
        """As `gpuflow.status` gives it."""
        return status_of(self._url)

    def cancel(self) -> None:
        """End the run, and wait for that. It can be resumed. A later run is left alone."""
        with reading(self._url) as location:
            note = read_note(location)
        if note is not None and note.name == self._name:
            cancel(self._url)

    def result(self) -> "xarray.Dataset":
        """Wait for the end, and return what `gpuflow.sweep` would. An interrupt leaves it running.

        Raises:
            RunError: If the run failed, was cancelled or died.
        """
        import xarray

        if self._name is None:
            return xarray.Dataset()
        wait_for_the_end(self._url)
        status, log = self.status(), files.log_path(self._url)
        if status["state"] != RunState.FINISHED:
            cause = status["error"] or f"the run did not finish, but is {status['state']}"
            raise RunError(f"{cause}; see {status['log'] or log}")
        if flagged := status["flagged"]:
            text = f"{counted(flagged, 'point')} flagged; the causes are in {log}"
            warnings.warn(text, stacklevel=2)
        return open_result(self._url)
