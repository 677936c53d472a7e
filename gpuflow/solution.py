"""What a solver answers for a batch of points: their results, and how far each can be trusted."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.outputs import Arrays, Output

UNKNOWN = ""  # a cause that is not given
# Only the texts of causes leave a process, so each process numbers them as it meets them.
_causes = [UNKNOWN]
_lock = threading.Lock()


class Status(IntEnum):
    NOT_COMPUTED = 0
    GOOD = 1
    NOT_CONVERGED = 2
    INVALID = 3


STATUS = Output(
    "status", {}, "uint8", "0 not computed, 1 good, 2 not converged, 3 invalid", integer_fill=0
)


class Origin(IntEnum):
    COMPUTED = 0
    KEPT = 1  # from an earlier run into the same store
    REUSED = 2  # from another store
    CHANGED = 3  # computed, since the other store had the point from other entries of the input


class Raised(NamedTuple):
    """An exception in a user's function."""

    place: str  # its type and line; exceptions that agree in these are shown as one
    traceback: str


@dataclass
class Solution:
    """Every array is on the host, and has the points as its first dimensions."""

    results: Arrays
    status: np.ndarray
    causes: np.ndarray  # as `cause_codes` gives them; at a good point, a remark on its search
    origin: np.ndarray
    raised: dict[int, Raised] = field(default_factory=dict)  # by the numbers of points of status 0
    # From a solver that can interpolate. Points that were stepped for it need not lie on the grid.
    stepped: int = 0
    interpolated: int = 0
    guide: Arrays = field(default_factory=dict)  # if the batch asked for one, and there are levels

    @classmethod
    def of(
        cls, results: Arrays, status: np.ndarray, causes: np.ndarray | None = None
    ) -> "Solution":
        """For points that have just been computed."""
        causes = np.zeros_like(status) if causes is None else causes
        return cls(results, status, causes, np.zeros_like(status))

    @classmethod
    def blank(cls, outputs: Iterable[Output], count: int) -> "Solution":
        results = {x.name: np.full((count, *x.shape), x.fill_value, x.dtype) for x in outputs}
        return cls.of(results, np.zeros(count, STATUS.dtype))

    @classmethod
    def stored(cls, arrays: Arrays) -> "Solution":
        """From a chunk of a store, with its status among the arrays."""
        status = arrays[STATUS.name]
        found = cls.of({name: x for name, x in arrays.items() if name != STATUS.name}, status)
        found.origin[status != Status.NOT_COMPUTED] = Origin.KEPT
        return found

    @classmethod
    def joined(cls, parts: Sequence["Solution"], axis: int = 0) -> "Solution":
        if len(parts) == 1:
            return parts[0]
        results = {k: np.concatenate([x.results[k] for x in parts], axis) for k in parts[0].results}
        flags = zip(*((x.status, x.causes, x.origin) for x in parts), strict=True)
        status, causes, origin = (np.concatenate(x, axis) for x in flags)
        raised = {point: x for part in parts for point, x in part.raised.items()}
        whole = cls(results, status, causes, origin, raised)
        whole.guide = {k: np.concatenate([x.guide[k] for x in parts], axis) for k in parts[0].guide}
        for part in parts:
            whole.add_effort(part)
        return whole

    @property
    def arrays(self) -> Arrays:
        """What a store keeps of it."""
        return self.results | {STATUS.name: self.status}

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Solution":
        """With the same change to each array, such as a choice of points or a new shape."""
        results = {name: change(x) for name, x in self.results.items()}
        status, causes, origin = map(change, (self.status, self.causes, self.origin))
        guide = {name: change(x) for name, x in self.guide.items()}
        return Solution(
            results, status, causes, origin, self.raised, self.stepped, self.interpolated, guide
        )

    def take(self, rows: np.ndarray) -> "Solution":
        return self.map(lambda x: x[rows])

    def reshaped(self, shape: Sequence[int], rows: slice = slice(None)) -> "Solution":
        """These rows of a flat batch, as a box of points."""
        return self.map(lambda x: x[rows].reshape((*shape, *x.shape[1:])))

    def put(self, rows: np.ndarray, other: "Solution") -> None:
        """Replace some points by those of a flat batch. Their origin and any padding stay."""
        for name, values in self.results.items():
            new = other.results[name]
            values[corner(new.shape[1:])][rows] = new
        for name, values in self.guide.items():
            values[rows] = other.guide[name]
        self.status[rows], self.causes[rows] = other.status, other.causes
        self.raised |= other.raised

    def add_effort(self, other: "Solution") -> None:
        self.stepped += other.stepped
        self.interpolated += other.interpolated

    def flag(self, rows: np.ndarray, cause: str, status: Status = Status.NOT_CONVERGED) -> None:
        self.status[rows], self.causes[rows] = status, cause_code(cause)


def corner(shape: Iterable[int]) -> tuple[Any, ...]:
    """The index of the part of a padded array whose last dimensions have this shape."""
    return (..., *map(slice, shape))


def statuses(invalid: Array, failed: Array, backend: Backend) -> np.ndarray:
    """From two masks (points,), which may be on the device or on the host."""
    status = np.full(len(invalid), Status.GOOD, np.uint8)
    status[backend.to_host(failed)] = Status.NOT_CONVERGED
    status[backend.to_host(invalid)] = Status.INVALID
    return status


def cause_codes(masks: Mapping[str, Array], count: int, backend: Backend) -> np.ndarray:
    """For each of so many points, the first cause whose mask holds there."""
    codes = np.zeros(count, np.uint8)
    for text, mask in reversed(list(masks.items())):
        codes[backend.to_host(mask)] = cause_code(text)
    return codes


def cause_code(text: str) -> int:
    with _lock:
        if text not in _causes:
            _causes.append(text)
    return _causes.index(text)


def cause_text(code: int) -> str:
    return _causes[code]
