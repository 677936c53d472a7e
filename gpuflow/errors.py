"""The two ways a sweep can fail."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]


class WorkflowError(ValueError):
    """Bad input. Nothing was started and nothing was written."""

    def __init__(self, cause: str, key: Key = ()) -> None:
        super().__init__(cause, key)
        self._cause = cause
        self._key = key
        self._source = ""

    def __str__(self) -> str:
        return ": ".join(part for part in (self._source, dotted(self._key), self._cause) if part)


class RunError(RuntimeError):
    """The run failed. Finished chunks are kept, and running it again computes the rest."""


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@contextmanager
def blame(*key: str | int) -> Iterator[None]:
    """Attribute bad input found in this block to a key, unless it already has one."""
    try:
        yield
    except WorkflowError as error:
        error._key = error._key or key
        raise


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word; empty if nothing is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean '{by_lower_case[close[0]]}'?" if close else ""
