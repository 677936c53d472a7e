"""What the engine needs to know about a job."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.batches import Batcher
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.expr.real import Node
from gpuflow.outputs import Arrays, Coordinate, Output
from gpuflow.solution import STATUS, Solution

if TYPE_CHECKING:
    from gpuflow.inputs.names import Namespace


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
    points: np.ndarray  # (count,), or (lines, length): row-major numbers in the grid
    inputs: Arrays  # (count, ...): what the workload's reader read for them
    # (count, entries): values in place of those that the workflow gives its free names. A workload
    # that has any such names needs a mapping here, even an empty one, and then steps every point.
    free: Mapping[str, np.ndarray] | None = None
    # That of an earlier solution, whose order of levels is kept. An empty one asks for a first.
    guide: Arrays | None = None

    def on(self, grid: Grid, backend: Backend) -> Points:
        """The points of this sweep. Any axes of an input come before those of its grid."""
        return Points.freed(grid, self.points % grid.size, self.free, backend)

    def value(self, node: Node, grid: Grid) -> np.ndarray:
        return self.on(grid, CPU).value(node)

    def with_free(self, values: Mapping[str, np.ndarray]) -> "Batch":
        return self._replace(free={**(self.free or {}), **values})

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Batch":
        def each(arrays: Mapping[str, np.ndarray] | None) -> Any:
            return arrays and {name: change(x) for name, x in arrays.items()}

        return Batch(change(self.points), each(self.inputs), each(self.free), each(self.guide))

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return self.map(lambda x: x[rows])

    def stretch(self, places: slice) -> "Batch":
        """A part of each line."""
        return self.map(lambda x: x[:, places])

    def flat(self) -> "Batch":
        """The points of all the lines, one line after another."""
        return self.map(lambda x: x.reshape(self.points.size, *x.shape[2:]))


class Solver(Protocol):
    """A workload's warm state in one process. It knows no task and no store."""

    methods: set[str]  # what has been used so far, for the store's attributes

    def compute(self, batch: Batch) -> Solution:
        """Every output, as (count, ...)."""


class LineSolver(Solver, Protocol):
    """A solver whose points depend on those before them along the workload's line axis."""

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """Compute the next stretch of some lines, whose points are (lines, length).

        Returns the arrays as (lines * length, ...), and the state that the next stretch starts
        from. At the start of the lines, `state` is None.
        """

    def state_after(self, points: np.ndarray, stored: Arrays) -> Any:
        """Recover the state from a stored stretch (lines, length, ...), or else return None."""


class ResultEntry(NamedTuple):
    name: str
    place: int  # among the result's entries at one point, in row-major order
    part: str  # "real" or "imag"


class Sensitivity(NamedTuple):
    weights: np.ndarray  # (points, entries, coefficients): the slope of each in each
    error: np.ndarray  # the same shape, with its sign


class Adjoint(Protocol):
    """Slopes of a few results in all of a workload's coefficients, at the cost of a few points."""

    def serves(self, entries: Sequence[ResultEntry], name: str) -> bool:
        """Whether it has these, and the free name reaches them only through the coefficients."""

    def coefficients(self, batch: Batch) -> np.ndarray:
        """(points, coefficients). They take no solving."""

    def sensitivity(
        self, batch: Batch, entries: Sequence[ResultEntry], accuracy: float, backend: Backend
    ) -> Sensitivity: ...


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
    # For each axis that is a table, the coordinates along it on which a row's results depend.
    row_keys: Mapping[str, frozenset[str]] = field(default_factory=dict)
    size_axes: tuple[str, ...] = ()  # a task has one value of each, and `cost` is the dearest's
    costs: tuple[Cost, ...] = ()  # for those values, in row-major order
    joint_axes: tuple[str, ...] = ()  # the points along them are solved together, in one chunk
    adjoint: Adjoint | None = None
    names: "Namespace | None" = None  # of its sweep, for the studies that are built on it

    def __getstate__(self) -> dict[str, Any]:
        """A worker has no use for the names, which hold every file that was read."""
        return vars(self) | {"names": None}

    @property
    def all_sizes(self) -> dict[str, int]:
        return {**self.sizes, **{dim: n for o in self.outputs for dim, n in o.sizes.items()}}

    @property
    def cost_of_each_size(self) -> tuple[Cost, ...]:
        return self.costs or (self.cost,)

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

    def indices(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Their places along each axis."""
        places = np.unravel_index(points, tuple(self.sizes.values())) if self.sizes else ()
        return dict(zip(self.sizes, places, strict=True))

    def size_number(self, indices: Mapping[str, Any]) -> Any:
        """Which of the `costs` is that of the points at these places."""
        number = 0
        for axis in self.size_axes:
            number = number * self.sizes[axis] + indices[axis]
        return number

    def groups(self, points: np.ndarray) -> np.ndarray:
        """For each point, the first of those that differ from it only along the joint axes."""
        first = np.zeros_like(points)
        for axis, index in self.indices(points).items():
            first = first * self.sizes[axis] + index * (axis not in self.joint_axes)
        return first

    def in_batches(
        self, compute: Callable[[Batch], Solution], batch: Batch, batcher: Batcher
    ) -> Solution:
        """Points that are solved together stay in one batch."""
        if not self.joint_axes:
            return Solution.joined(batcher.run(compute, batch.take, len(batch.points)))
        order = np.argsort(groups := self.groups(batch.points), kind="stable")
        ends = np.cumsum([0, *np.unique(groups, return_counts=True)[1]])

        def whole(some: slice) -> Batch:
            return batch.take(order[ends[some.start] : ends[some.stop]])

        parts = batcher.run(compute, whole, len(ends) - 1, int(np.diff(ends).max()))
        return Solution.joined(parts).take(order.argsort())

    def lacks_numbers(self, points: np.ndarray) -> np.ndarray:
        """Whether each point is a table's row with no number in a column that is used."""
        found, indices = np.zeros(points.shape, bool), self.indices(points)
        for axis, used in self.row_keys.items():
            for column in (x for x in self.coordinates if x.name in used):
                if (values := column.values(indices[axis])).dtype.kind == "f":
                    found |= np.isnan(values)
        return found

    def describe(self, point: int) -> str:
        """A point by its coordinates."""
        indices = self.indices(np.array(point)).values()
        plain = {
            x.name: x for x in self.coordinates if not x.attributes or x.name in self.size_axes
        }

        def named(name: str, index: Any) -> str:
            if name not in plain:
                return f"{name}[{index}]"
            value = plain[name].values(np.array([index])).item()
            return f"{name} = {value!r}" if isinstance(value, str) else f"{name} = {value:.10g}"

        return ", ".join(map(named, self.sizes, indices))
