"""What a measurement declares about itself, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Flag, auto
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from gpuflow.backends.base import Array
from gpuflow.dynamics.periodicity import Horizon
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.splitting.averages import Quantity
from gpuflow.dynamics.states import States
from gpuflow.dynamics.system import Segment, System
from gpuflow.errors import Key
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.language.values import Value
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.floquet.nearest import Nearest
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.keys import Model
from gpuflow.measure.flags import Flags
from gpuflow.outputs import Coordinate, Output, per_level

# Where states come from: the modes of a Hamiltonian or of a generator, the steady state with
# `collapse` in a Floquet sweep, an evolution, the eigenvectors of a matrix, or a steady workflow.
Kind = Literal["hamiltonian", "generator", "collapse", "evolve", "eig", "steady"]
S = TypeVar("S", bound=States)


class Needs(Flag):
    """What a Floquet solver must keep, beyond the eigenvalues."""

    MODES = auto()
    PROPAGATOR = auto()
    GAPS = auto()  # accurate ratios of neighbouring gaps


class Picture(NamedTuple):
    """How `gpuflow plot` shows a result, where its dimensions alone do not tell."""

    rank: int | None = None  # of the results that have one, the lowest is shown by default
    least_axes: int = 0  # that must be free for it to be the default
    style: Literal["level statistics"] | None = None
    along: str | None = None  # one of its own dimensions that it is drawn against
    # Values on its own dimensions, if not the first.
    default_entry: tuple[tuple[str, int], ...] = ()


class Problem(NamedTuple):
    """What is known about a sweep before any point is solved."""

    kind: Kind
    system: System  # with `collapse`, that of the Hamiltonian alone
    grid: Grid
    tolerance: float
    per_state: Mapping[str, int]  # the dimensions that run over the states at one point
    horizon: Horizon | None = None  # up to which operators must be periodic; None with `repeat`
    nearest: Nearest | None = None
    has_density_matrices: bool = False

    def output(self, name: str, dtype: str, description: str) -> Output:
        """A number for each state."""
        return per_level(name, self.per_state, dtype, description)


class WorkflowValues(NamedTuple):
    """What a workflow gives a measurement. The keys are those of its `expressions`."""

    settings: Any
    value: Callable[..., Value]
    operator: Callable[..., Operator]  # of the system's size, in the user's basis
    operators: Callable[..., list[Operator]]  # the same, under a key that may list several
    axis: Callable[[str], Axis]  # under a key that is written as an axis is
    dims: Callable[[], tuple[int, ...]]  # the sizes of the tensor factors


class Measurement(ABC, Generic[S]):
    """Optional results, from states of the type S. It is built once, and sent to the workers."""

    name: ClassVar[str]  # its word under `save`, or else the key of its own that asks for it
    is_saved: ClassVar[bool] = True
    Keys: ClassVar[type[Model] | None] = None  # what it adds to a workflow's keys
    kinds: ClassVar[tuple[Kind, ...]] = ("hamiltonian",)
    needs: ClassVar[Needs] = Needs.MODES
    picture: ClassVar[Picture] = Picture()
    fits_a_window: ClassVar[bool] = False  # it needs no more than a few levels and their modes
    checks_itself: ClassVar[bool] = False  # if not, a value that is not finite gives status 3

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        self.problem = problem
        self.coordinates: list[Coordinate] = []
        self.identity: dict[str, str] = {}  # its plain settings that change the numbers
        self.readout: Readout | None = None  # what it needs from inside the period
        self.drives: list[Real] = []  # its functions of t, which a steady state's steps must follow
        self.solves = 0  # roughly, of a steady state's equation
        self.unproven: set[str] = set()  # real outputs whose operators may fail to be Hermitian

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        """Its variables in the store of this workflow; none if it is not asked for."""
        if cls.is_saved:
            return [cls.name] if cls.name in workflow.get("save", ()) else []
        return list(workflow.get(cls.name, ()))

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        """The expressions under its keys. They are evaluated, and enter the run's identity."""
        named = {} if cls.is_saved else getattr(settings, cls.name)
        return {(cls.name, name): x for name, x in named.items()}

    @abstractmethod
    def outputs(self) -> list[Output]: ...

    @abstractmethod
    def compute(self, states: S, flags: Flags) -> dict[str, Array]:
        """Each output (points, ...), on the device, with one dimension for all the states."""

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        """The scale (points,) of each output, if that is not 1. Its largest value counts too."""
        return {}

    def integrands(self, spectrum: Spectrum, segment: Segment) -> dict[str, Quantity]:
        """Functions of the moving modes to put into `averages`, besides its readout's means."""
        return {}

    def cost(self, steps: float) -> float:
        """The matrix products that it adds to a point of so many steps. Readouts share a pass."""
        return 40 * steps + 100 * len(self.problem.system.segments) if self.readout else 0
