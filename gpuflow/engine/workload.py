"""What the engine needs to know about a job."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpuflow.backends.base import Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.outputs import Arrays, Coordinate, Output
from gpuflow.solution import STATUS, Solution


def names_taken(outputs: Sequence[Output]) -> dict[str, str]:
    """The names that these results bring into a store, and what each is."""
    taken = {dim: "a dimension of the results" for output in outputs for dim in output.sizes}
    return taken | {output.name: "a result" for output in (*outputs, STATUS)}


class Reader(NamedTuple):
    """How a task reads its own input. It does so while another thread may have the device."""

    read: Callable[[tuple[slice, ...]], Arrays]  # a box of points, in its shape
    bytes_per_point: int
    chunks: Mapping[str, int]  # the input's own along each of its axes, which are read whole
    paths: tuple[str, ...]  # that the workers must see
    is_lazy: bool = False  # then only its entries, as they are read, say whether it has changed


class Identity(NamedTuple):
    """Fingerprints by name. Text before a # is fit to show to a user."""

    decisive: Mapping[str, str]  # runs are the same if these are
    explanatory: Mapping[str, str]  # help to name the cause when they are not


class Correction(NamedTuple):
    """A fault that has been mended, and that the stores of earlier revisions may hold."""

    revision: int
    fault: str


@dataclass(frozen=True)
class Provenance:
    """What a run's numbers depend on. A store records it, and refuses a run that differs."""

    identity: Identity
    resolved: str  # the workflow as JSON
    input_paths: tuple[str, ...] = ()
    # Keys of the identity that start so depend only on the axes' values. If there are any, another
    # run's points can be reused by matching those values.
    grid_keys: tuple[str, ...] = ()
    corrections: tuple[Correction, ...] = ()  # those that bear on such results
    # The keys that stand for what the reader reads. If they differ, another run's points can still
    # be reused where the same entries are read.
    input_keys: tuple[str, ...] = ()
    # For a key that differs, what the user can do about it. The recorded value goes in the braces.
    remedies: Mapping[str, str] = field(default_factory=dict)
    # Whether an explanatory key of an earlier run still has that value. It serves for what not
    # every run can know beforehand, such as the files that a function reads.
    still_holds: Callable[[str, str], bool] | None = None
    # The identity may miss a change, so some finished points are computed again before any is kept.
    needs_spot_check: bool = False


class Cost(NamedTuple):
    """The cost of one point. It sizes chunks, so a built-in workload's is the same everywhere."""

    core_seconds: float  # roughly, on one CPU core
    working_bytes: int  # in a batch
    must_fit: bool = False  # the bytes are known so well that a smaller worker is refused
    gpu_as_cores: int = 1000  # how many times as fast a worker with a GPU is
    most_in_chunk: float = math.inf  # points; for a cost that may be far too low elsewhere


class Batch(NamedTuple):
    points: np.ndarray  # (count,): row-major numbers in the grid
    inputs: Arrays  # (count, ...): what the workload's reader read for them
    grid: Grid | None = None  # in place of the workload's, for points that are not on that

    def on(self, grid: Grid, backend: Backend) -> Points:
        """The points, for a solver whose workload has this grid."""
        return Points(self.grid or grid, self.points, backend)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.points[rows], {k: x[rows] for k, x in self.inputs.items()}, self.grid)


class Solver(Protocol):
    """A workload's warm state in one process. It knows no task and no store."""

    methods: set[str]  # what has been used so far, for the store's attributes

    def compute(self, batch: Batch) -> Solution:
        """Every output, as (count, ...)."""


class LineSolver(Solver, Protocol):
    """A solver whose points depend on those before them along the workload's line axis."""

    def follow(self, points: np.ndarray, state: Any) -> tuple[Solution, Any]:
        """Compute the next stretch of some lines, whose points are (lines, length).

        Returns the arrays as (lines * length, ...), and the state that the next stretch starts
        from. At the start of the lines, `state` is None.
        """

    def state_after(self, points: np.ndarray, stored: Arrays) -> Any:
        """Recover the state from a stored stretch (lines, length, ...), or else return None."""


class RaisedInTrialError(WorkflowError):
    """A user's function raised at every point that was tried."""


class Trial(NamedTuple):
    """A workload whose outputs and cost are known only once it has computed a point."""

    # It takes a back end, and may be sent to a worker. A later `attempt` starts at another point.
    measure: Callable[..., Any]
    conclude: Callable[[Any], "Workload"]  # from what was measured
    why_not_sent: str = ""  # if it can run only in this process


@dataclass(frozen=True)
class Workload:
    """A job as the engine sees it. It is pickled and sent to each worker once."""

    name: str
    summary: str
    sizes: Mapping[str, int]  # the axes, in order
    outputs: tuple[Output, ...]
    coordinates: tuple[Coordinate, ...]
    solver: Callable[[Backend], Solver]
    cost: Cost
    provenance: Provenance
    # With a line axis, a task owns whole lines along it, and the solver must be a LineSolver.
    line_axis: str | None = None
    reader: Reader | None = None  # not with a line axis
    warnings: tuple[str, ...] = ()  # about input that is accepted, but may not be what was meant
    trial: Trial | None = None
    why_no_gpu: str = ""  # if it would leave one idle
    grid: Grid | None = None  # of its sweep

    @property
    def all_sizes(self) -> dict[str, int]:
        return {**self.sizes, **{dim: n for o in self.outputs for dim, n in o.sizes.items()}}

    @property
    def points(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def bytes_per_point(self) -> int:
        return sum(output.bytes_per_point for output in (*self.outputs, STATUS))

    def keeping(self, arrays: Collection[str]) -> "Workload":
        """With only these of its outputs. A store that was made without one stays without it."""
        return replace(self, outputs=tuple(x for x in self.outputs if x.name in arrays))

    def batch(self, points: np.ndarray) -> Batch:
        """Any points, with their input, which is read for one at a time."""
        if self.reader is None:
            return Batch(points, {})
        shape = tuple(self.sizes.values())
        places = (np.unravel_index(point, shape) for point in points)
        read = [self.reader.read(tuple(slice(int(k), int(k) + 1) for k in x)) for x in places]
        first = (0,) * len(shape)
        return Batch(points, {name: np.stack([x[name][first] for x in read]) for name in read[0]})

    def listed(self, **values: ArrayLike) -> Batch:
        """Points with any values (count,) of each axis, within the range of its sweep.

        Expressions have been simplified for those ranges, and for any axis of whole numbers.
        """
        if self.grid is None or self.reader is not None or set(values) != set(self.sizes):
            raise ValueError(f"{self.name} takes a value for each of the axes {list(self.sizes)}")
        columns = np.broadcast_arrays(*(np.ravel(values[x]).astype(float) for x in self.sizes))
        for axis, x in zip(self.grid.axes, columns, strict=True):
            if (x != x.clip(*axis.bounds)).any() or (axis.whole and (x % 1).any()):
                kind = "whole numbers" if axis.whole else "numbers"
                raise ValueError(f"{axis.name} takes {kind} within {axis.bounds}")
        points = Points.listed(self.grid, columns, CPU)
        return Batch(points.numbers, {}, points.grid)

    def describe(self, point: int) -> str:
        """A point by its coordinates."""
        indices = np.unravel_index(point, tuple(self.sizes.values())) if self.sizes else ()
        plain = {x.name: x for x in self.coordinates if not x.attributes}

        def named(name: str, index: Any) -> str:
            if name not in plain:
                return f"{name}[{index}]"
            value = plain[name].values(np.array([index])).item()
            return f"{name} = {value!r}" if isinstance(value, str) else f"{name} = {value:.10g}"

        return ", ".join(map(named, self.sizes, indices))
