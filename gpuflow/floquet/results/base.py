"""What a result declares about itself, and what it is computed from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.backends.stacks import matmul, with_fixed_phases
from gpuflow.errors import Key
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import Value
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.floquet.averages import MovingExpectation, MovingOperator, Quantity
from gpuflow.floquet.interpolation.source import Estimate
from gpuflow.floquet.means import mean_size
from gpuflow.floquet.nearest import Nearest
from gpuflow.floquet.paths import Path
from gpuflow.floquet.periodicity import Horizon
from gpuflow.floquet.system import Segment, System
from gpuflow.keys import Model
from gpuflow.outputs import Coordinate, Output

Equation = Literal["hamiltonian", "generator", "collapse"]
AVERAGE_FAILED = "a period average did not converge"


class Needs(Flag):
    """What the solver must keep, beyond the eigenvalues."""

    MODES = auto()
    PROPAGATOR = auto()
    GAPS = auto()  # accurate ratios of neighbouring gaps
    PATHS = auto()  # the steps through the period, to follow the modes along


class Picture(NamedTuple):
    """How `gpuflow plot` shows a result, where its dimensions alone do not tell."""

    rank: int | None = None  # of the results that have one, the lowest is shown by default
    least_axes: int = 0  # that must be free for it to be the default
    style: Literal["level statistics"] | None = None
    default_entry: tuple[
        tuple[str, int], ...
    ] = ()  # values on its own dimensions, if not the first


class Problem(NamedTuple):
    """What is known about a sweep before any point is solved."""

    equation: Equation
    system: System  # with `collapse`, that of the Hamiltonian alone
    grid: Grid
    tolerance: float
    horizon: Horizon | None  # up to which operators must be periodic; None with `repeat`
    nearest: Nearest | None = None


class Given(NamedTuple):
    """What a workflow gives a result. The keys are those of the result's `expressions`."""

    settings: Any
    value: Callable[..., Value]
    operator: Callable[..., Operator]  # of the system's size, in the user's basis
    dims: Callable[[], tuple[int, ...]]  # the sizes of the tensor factors


@dataclass
class Solution:
    """A batch of solved points. What no result needs, or the equation does not have, is None."""

    system: System
    points: Points
    error: Array  # (points,)
    converged: Array  # (points,): see `require`
    quasienergy: Array = None  # (points, levels), ascending
    modes: Array = None  # (points, levels, levels): columns in the sector's basis, with any phases
    propagator: Array = None  # (points, levels, levels), in that basis
    paths: tuple[Path, ...] = ()
    resolution: Array = None  # (points,): eigenphases within twice this are degenerate
    steady_state: Array = None  # (points, n, n)
    averages: dict[str, Array] = field(default_factory=dict)  # of the integrands, by name
    # If U(T) was interpolated, so were these arrays of the results, and there are no paths.
    interpolated: dict[str, Estimate] = field(default_factory=dict)
    # Why points are not converged, or invalid: masks (points,) by their cause, in words.
    failures: dict[str, Array] = field(default_factory=dict)
    faults: dict[str, Array] = field(default_factory=dict)
    explanations: dict[str, Array] = field(default_factory=dict)  # of an `error` that is too large
    # Masks (points, levels) or (points, 1) of what more steps would not make right, by their cause.
    doubts: dict[str, Array] = field(default_factory=dict)

    def require(self, holds: Array, cause: str) -> None:
        """Give status 2, with this cause, to the points where a result misses the tolerance."""
        self.converged = self.converged & holds
        self.failures[cause] = ~holds | self.failures.get(cause, False)

    @property
    def period(self) -> Array:
        return self.points.value(self.system.period)

    @cached_property
    def users_modes(self) -> Array:
        """(points, n, levels): in the user's basis, with each largest entry real and positive."""
        backend = self.points.backend
        return with_fixed_phases(self.system.embedded(self.modes, backend), backend.xp)

    @cached_property
    def phased_modes(self) -> Array:
        """Like `modes`, with the phases of `users_modes`."""
        if self.system.embedding is None:
            return self.users_modes
        if self.system.users_size > limits.VECTOR_SIZE:  # then no `modes` can be saved
            return with_fixed_phases(self.modes, self.points.backend.xp)
        return self.system.embedding.adjoint().apply(self.users_modes, self.points.backend)


class Result(ABC):
    """An optional result. It is built once, from the workflow, and sent to the workers."""

    name: ClassVar[str]  # its word under `save`, or else the key of its own that asks for it
    is_saved: ClassVar[bool] = True
    Keys: ClassVar[type[Model] | None] = None  # what it adds to a workflow's keys
    equations: ClassVar[tuple[Equation, ...]] = ("hamiltonian",)
    needs: ClassVar[Needs] = Needs(0)
    picture: ClassVar[Picture] = Picture()
    fits_a_window: ClassVar[bool] = False  # it needs no more than a few levels and their modes
    checks_itself: ClassVar[bool] = False  # if not, a value that is not finite gives status 3

    def __init__(self, problem: Problem, given: Given) -> None:
        self.problem = problem
        self.coordinates: list[Coordinate] = []
        self.identity: dict[str, str] = {}  # its plain settings that change the numbers
        self.averaged: dict[str, Observable] = {}  # operators to average over a period

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        """Its variables in the store of this workflow; none if it is not asked for."""
        if cls.is_saved:
            return [cls.name] if cls.name in workflow.get("save", ()) else []
        return list(workflow.get(cls.name, ()))

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        """The expressions under its keys. They are evaluated, and enter the run's identity."""
        return {}

    @abstractmethod
    def outputs(self) -> list[Output]: ...

    def cost(self, steps: float) -> float:
        """The matrix products that it adds to a point of so many steps. Results share a pass."""
        products = 40 * steps + 100 * len(self.problem.system.segments)
        return products if Needs.PATHS in self.needs else 0

    def observables_in(self, segment: Segment) -> dict[str, Observable]:
        """The operators to average over this segment. In a kick they count as delta functions."""
        return {} if segment.is_kick else self.averaged

    def watched_in(self, segment: Segment) -> dict[str, Observable]:
        """The operators that go into its interpolated arrays, by the names of those."""
        return self.observables_in(segment)

    def integrands(self, solution: Solution, segment: Segment) -> dict[str, Quantity]:
        """What to integrate over this segment, on the way to `solution.averages`."""
        named = self.observables_in(segment)
        return {name: MovingExpectation(x, solution.points) for name, x in named.items()}

    def interpolated_matrices(self) -> int | None:
        """How many matrices it adds to a node; None if every point must be stepped for it."""
        names = {name for x in self.problem.system.segments for name in self.observables_in(x)}
        return None if Needs.PATHS in self.needs and not names else len(names)

    def node_integrands(self, points: Points, segment: Segment) -> dict[str, Quantity]:
        """Modes are not smooth in the parameters, so at the nodes whole operators are averaged."""
        return {name: MovingOperator(x, points) for name, x in self.observables_in(segment).items()}

    def node_arrays(self, node: Solution, tolerance: float) -> dict[str, Array]:
        """Other arrays to interpolate, from a solution whose modes are the identity.

        One that has the name of a watched operator is of that operator's size, and any other of 1.
        """
        return {}

    def operator_sizes(self, points: Points) -> dict[str, Array]:
        """The mean of ‖O(t)‖_F / √n over the period (points,), for each watched operator."""
        system = self.problem.system
        sizes: dict[str, Array] = {}
        for segment in system.segments:
            start, duration = points.value(segment.start), points.value(segment.duration)
            for name, observable in self.watched_in(segment).items():
                size = mean_size(observable, start, duration, points) * duration
                sizes[name] = sizes.get(name, 0) + size / points.value(system.period)
        return sizes

    def average_interpolated(self, solution: Solution) -> None:
        """Fill `solution.averages` with ⟨φ|Ō|φ⟩, for each interpolated mean operator Ō."""
        points, modes = solution.points, solution.modes
        for name, size in self.operator_sizes(points).items():
            xp, (operator, error) = points.backend.xp, solution.interpolated[name]
            values = (modes.conj() * matmul(operator, modes, xp)).sum(axis=1)
            allowed = self.problem.tolerance * xp.maximum(size, abs(values).max(axis=1))
            solution.averages[name] = values
            solution.require(error <= allowed, AVERAGE_FAILED)

    def compute(self, solution: Solution) -> dict[str, Array]:
        """Each output (points, ...), on the device. By default it is the average of its name."""
        return {output.name: solution.averages[output.name] for output in self.outputs()}

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        """The scale (points,) of each output, if that is not 1. Its largest value counts too."""
        return self.operator_sizes(points)

    def doubtful_sizes(self, solution: Solution) -> dict[str, Array]:
        """For a real output whose operator may fail to be Hermitian, that operator's size."""
        return {}
