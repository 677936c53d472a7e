"""Work that every worker of a run needs, and that they can therefore divide among them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Team(Protocol):
    def results(self, key: str, pieces: Sequence[Callable[[], Result]]) -> list[Result]:
        """Of all the pieces, each from whichever worker came to it first.

        Workers that give the same key must give the same pieces. A result must be on the host.
        """


_team: ContextVar[Team | None] = ContextVar("team", default=None)


@contextmanager
def working_in(team: Team) -> Iterator[None]:
    token = _team.set(team)
    try:
        yield
    finally:
        _team.reset(token)


def current_team() -> Team | None:
    """None outside a task on a cluster."""
    return _team.get()
