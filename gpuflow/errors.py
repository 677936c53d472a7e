"""The ways a sweep can fail."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Key = tuple[str | int, ...]
_Error = TypeVar("_Error", "WorkflowError", "RunError")
_CLOSE = 0.7  # the share of their letters that a word and its correction have in common


class WorkflowError(ValueError):
    """Bad input. Nothing was started and nothing was written."""

    _details = ""  # lines below the message, such as a traceback

    def __init__(self, cause: str, key: Key = ()) -> None:
        super().__init__(cause, key)
        self._cause = cause
        self._key = key
        self._source = ""

    def __str__(self) -> str:
        message = ": ".join(filter(None, (self._source, dotted(self._key), self._cause)))
        return "\n".join(filter(None, (message, self._details)))


class AxisDependenceError(WorkflowError):
    """Something that must be the same at every point, such as a size, depends on these axes."""

    axes: tuple[Any, ...] = ()


class RunError(RuntimeError):
    """The run failed. Finished chunks are kept, and running it again computes the rest.

    Attributes:
        result: For a run without an output, the dataset with the points that were computed.
    """

    result: Any = None
    _details = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, (super().__str__(), self._details)))


class ClusterLostError(RunError):
    """The scheduler or all its workers are gone. On another cluster the run could go on."""


class Cancelled(KeyboardInterrupt):
    """By `gpuflow cancel`. It is an interrupt, so that nothing takes it for a task's error."""


class Requeued(KeyboardInterrupt):
    """Slurm ends the driver's job, and will start it again."""


def with_details(error: _Error, details: str) -> _Error:
    error._details = details
    return error


def lines_of(error: WorkflowError | RunError) -> list[str]:
    """Its message, and then its details. A line break in the message is a user's text."""
    message = str(error).removesuffix(f"\n{error._details}") if error._details else str(error)
    return [f"error: {message}", *error._details.splitlines()]


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *first, last = list(words) or ["nothing"]
    return f"{', '.join(first)} {conjunction} {last}" if first else last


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
    word = word.lower()
    # A short word shares most letters with many others, so only a slip of the hand counts there.
    close = [name for name in by_lower_case if _is_slip(word, name)]
    close += difflib.get_close_matches(word, by_lower_case, n=1, cutoff=_CLOSE)
    if word in by_lower_case:
        close = [word]
    return f"; did you mean '{by_lower_case[close[0]]}'?" if close else ""


def _is_slip(word: str, name: str) -> bool:
    """Whether two neighbouring letters are swapped, or a single one after the first is wrong."""
    if len(word) != len(name) or len(word) < 3:
        return False
    wrong = [k for k, letter in enumerate(word) if letter != name[k]]
    is_swap = len(wrong) == 2 and wrong[1] == wrong[0] + 1 and sorted(word) == sorted(name)
    return is_swap or (len(wrong) == 1 and wrong[0] > 0)


def remote_cause(url: str, error: Exception) -> str:
    """What a library said about a URL, or how to get the one that is missing."""
    if isinstance(error, ImportError) and url.startswith("s3://"):
        return "S3 needs gpuflow's s3 extra; in its checkout: pip install '.[s3]'"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"it needs a package that is missing: pip install {error.name.partition('.')[0]}"
    return str(error) or type(error).__name__
