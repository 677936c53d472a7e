"""A periodically driven system, as a sequence of segments."""

from dataclasses import dataclass
from functools import cached_property

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.dynamics.periodicity import Periodicity
from gpuflow.expr.drives import Drives
from gpuflow.expr.matrices import Matrix
from gpuflow.expr.operators import Operator, Term
from gpuflow.expr.real import Node, Real
from gpuflow.expr.subsystems import Subsystems
from gpuflow.operators.matrix import FixedMatrix

KICK_SLACK = 1e-12  # of the period: a kick that is so little before a time counts as being at it


@dataclass(frozen=True, eq=False)
class Segment:
    """Evolution under one Hamiltonian. A kick exp(-iK) is K acting for a duration of 1."""

    hamiltonian: Operator
    start: Real
    duration: Real
    is_periodic: bool = False  # it fills the period, and its formula repeats beyond that
    is_kick: bool = False
    is_hermitian: bool = True  # if not, `hamiltonian` is the A of x' = A x

    @property
    def drives(self) -> Drives:
        return self.hamiltonian.drives

    @cached_property
    def matrices(self) -> dict[Real, Matrix]:
        """One for each drive, and for the static terms under ONE."""
        return self.hamiltonian.by_drive().terms

    @property
    def terms(self) -> list[Term]:
        return self.hamiltonian.driven_terms


@dataclass(frozen=True, eq=False)
class System:
    size: int
    segments: tuple[Segment, ...]
    period: Real
    omega: Real
    also_the_period: tuple[Real, ...] = ()  # other ways to compute it, which must agree
    # From a symmetry sector, in which the segments act, to the user's basis.
    embedding: FixedMatrix | None = None
    guards: tuple[Segment | None, ...] = ()  # Hermitian where each segment keeps to the sector
    periodicity: tuple[Periodicity, ...] = ()  # of what must repeat, but is not proven to
    subsystems: Subsystems = frozenset()  # of the user's space
    closed: "System | None" = None  # if this is a Lindblad equation, the system of its Hamiltonian

    @property
    def users_size(self) -> int:
        return self.size if self.embedding is None else int(self.embedding.shape[0])

    def require_whole_states(self) -> None:
        limits.require_whole_states(self.users_size)

    def embedded(self, states: Array, backend: Backend) -> Array:
        """States (..., size, k) of the sector, if there is one, as (..., users_size, k)."""
        return states if self.embedding is None else self.embedding.apply(states, backend)

    @cached_property
    def varying_entries(self) -> int:
        """Roughly how many numbers it takes to evaluate the terms at one point."""
        nodes: list[Node] = [self.period]
        for segment in self.segments:
            nodes += [segment.duration, *segment.drives.functions]
            nodes += [part for term in segment.terms for part in term if isinstance(part, Node)]
        samples = max(s.drives.tones * (len(s.drives.steps) + 8) for s in self.segments)
        return max(node.peak_entries for node in nodes) + len(nodes) + samples

    @property
    def entries_per_point(self) -> int:
        """Roughly how many numbers it takes to solve one point. Each drive may bring a basis."""
        drives = max(len(segment.drives) for segment in self.segments)
        return self.size**2 * (1 + drives // 4) + self.varying_entries // 4
