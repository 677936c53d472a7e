"""What the engine needs to know about a job."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import Array, Backend


class Status(IntEnum):
    NOT_COMPUTED = 0
    GOOD = 1
    NOT_CONVERGED = 2
    INVALID = 3


def statuses(invalid: Array, failed: Array, backend: Backend) -> np.ndarray:
    """The masks may be on the device or on the host."""
    status = np.full(len(invalid), Status.GOOD, np.uint8)
    status[backend.to_host(failed)] = Status.NOT_CONVERGED
    status[backend.to_host(invalid)] = Status.INVALID
    return status


class Output(NamedTuple):
    name: str
    sizes: Mapping[str, int]  # the dimensions after the axes
    dtype: str
    description: str
    details: tuple[tuple[str, str | float], ...] = ()  # more attributes, for whoever reads it

    @property
    def attributes(self) -> dict[str, Any]:
        return {"long_name": self.description, **dict(self.details)}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def bytes_per_point(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


STATUS = Output("status", {}, "uint8", "0 not computed, 1 good, 2 not converged, 3 invalid")


def names_taken(outputs: Sequence[Output]) -> dict[str, str]:
    """The names that these results bring into a store, and what each is."""
    taken = {dim: "a dimension of the results" for output in outputs for dim in output.sizes}
    return taken | {output.name: "a result" for output in (*outputs, STATUS)}


class Coordinate(NamedTuple):
    name: str
    dims: tuple[str, ...]
    dtype: str
    values: Callable[[np.ndarray], np.ndarray]  # at row-major positions in its own dimensions
    attributes: Mapping[str, Any] | None = None


class Reader(NamedTuple):
    """How a task reads its own input. It does so while another thread may have the device."""

    read: Callable[[tuple[slice, ...]], dict[str, np.ndarray]]  # a box of points, in its shape
    bytes_per_point: int
    chunks: Mapping[str, int]  # the input's own along each axis, which are read whole
    paths: tuple[str, ...]  # that the workers must see


class Identity(NamedTuple):
    """Fingerprints by name. Text before a # is fit to show to a user."""

    decisive: Mapping[str, str]  # runs are the same if these are
    explanatory: Mapping[str, str]  # help to name the cause when they are not


# For a key of the identity that stores of the first revision lack: from the workflow recorded in
# such a store, whether its numbers are those of this run all the same.
LaterKey = Callable[[str], bool]


class Solver(Protocol):
    """A workload's state on one worker."""

    def compute(
        self, points: np.ndarray, trail: Any, inputs: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], Any]:
        """Every output and "status" at these row-major point numbers, with the points flattened.

        `inputs` is what the workload's reader read for them, flattened likewise.
        With a whole axis the points are (lines, length), the next stretch of some lines along it,
        and `trail` is what the call for the stretch before returned beside its arrays, or None.
        """

    def methods(self) -> set[str]:
        """What has been used so far, for the store's attributes."""


class LineSolver(Solver, Protocol):
    """That of a workload with a whole axis."""

    def trail_after(self, points: np.ndarray, stored: Mapping[str, np.ndarray]) -> Any:
        """The trail after a stretch that an earlier run stored, or None if it cannot be recovered.

        The stored arrays are (lines, length, ...).
        """


@dataclass(frozen=True)
class Workload:
    """It is pickled and sent to each worker once."""

    name: str
    summary: str
    sizes: Mapping[str, int]  # the axes, in order
    outputs: tuple[Output, ...]
    coordinates: tuple[Coordinate, ...]
    solver: Callable[[Backend], Solver]
    core_seconds: float  # a rough cost of one point on one CPU core, the same on any machine
    working_bytes: int  # the memory that one point takes in a batch
    identity: Identity
    resolved: str  # the workflow as JSON
    input_paths: tuple[str, ...] = ()
    whole_axis: str | None = None  # a task owns whole lines along it, and computes them in order
    reader: Reader | None = None  # not with a whole axis
    revision: int = 1  # the last revision of gpuflow's methods that corrected such results
    later_keys: Mapping[str, LaterKey] = field(default_factory=dict)

    @property
    def all_sizes(self) -> dict[str, int]:
        return {**self.sizes, **{dim: n for o in self.outputs for dim, n in o.sizes.items()}}

    @property
    def points(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def bytes_per_point(self) -> int:
        return sum(output.bytes_per_point for output in (*self.outputs, STATUS))

    def describe(self, point: int) -> str:
        """A point by its coordinates."""
        indices = np.unravel_index(point, tuple(self.sizes.values())) if self.sizes else ()
        numbers = {
            c.name: c.values for c in self.coordinates if c.dtype != "str" and not c.attributes
        }
        return ", ".join(
            f"{name} = {numbers[name](np.array([i]))[0]:.10g}"
            if name in numbers
            else f"{name}[{i}]"
            for name, i in zip(self.sizes, indices, strict=True)
        )
