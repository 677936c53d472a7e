"""What a detached run prints, which goes to its log."""

import os
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gpuflow.detached import files
from gpuflow.report.progress import Reporter


class LogReporter(Reporter):
    """Until the run is under way, its submitter hears the same, to show it."""

    def __init__(self, submitter: Connection | None, log: Path) -> None:
        super().__init__(quiet=False, verbose=True)
        self._submitter, self._log = submitter, log

    def _print(self, line: str, to_stderr: bool = False) -> None:
        with suppress(OSError):  # a full disk must not hide the failure that it causes
            super()._print(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}")

    def note(self, text: str) -> None:
        super().note(text)
        self.tell_submitter("note", text)

    def _alert(self, text: str, label: str = "Warning") -> None:
        super()._alert(text, label)
        self.tell_submitter("warning", text)

    def waiting(self, dashboard: str | None) -> None:
        super().waiting(dashboard)
        self._release_submitter()

    def prepared(self) -> None:
        self._release_submitter()

    def tell_submitter(self, kind: str, content: object = None) -> bool:
        """Whether it is still there."""
        with suppress(OSError):
            if self._submitter is not None:
                self._submitter.send((kind, content))
                return True
        return False

    def _release_submitter(self) -> None:
        if self._submitter is not None:
            # The store is this run's by now, and so is the log.
            files.add_to_log(self._log, sys.stdout.fileno())
            with self._log.open("ab") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
        self.tell_submitter("started")
        self._submitter = None
