"""What an operator's matrix does not tell about the tensor factors on which it acts."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from gpuflow.expr.matrices import Varying

Subsystems: TypeAlias = frozenset["Subsystem"]


class Subsystem(NamedTuple):
    """A tensor factor of `size` states, with factors of `before` states to its left.

    A "ladder" is an infinite ladder of levels, cut off. "fermions" are a whole lattice. The other
    two have a basis that depends on the point. For an "eigenbasis", `matrix` holds its vectors in
    the space that has the `inner` subsystems. For a "circuit" it is a real operator in that basis,
    whose signs follow a convention.
    """

    kind: Literal["ladder", "fermions", "eigenbasis", "circuit"]
    size: int
    before: int = 1
    matrix: Varying | None = None
    inner: Subsystems = frozenset()


class Raising(NamedTuple):
    """What `converge` asks of the ladders whose sizes it raises."""

    within: float
    kept_sizes: frozenset[int]  # of the ladders that it does not raise


def after(states: int, subsystems: Iterable[Subsystem]) -> Subsystems:
    """The same, once a factor of so many states stands to their left."""
    return frozenset(x._replace(before=x.before * states) for x in subsystems)


def of_kind(kind: str, subsystems: Iterable[Subsystem]) -> list[Subsystem]:
    """From left to right."""
    return sorted((x for x in subsystems if x.kind == kind), key=lambda x: (x.before, x.size))
