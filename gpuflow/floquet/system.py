"""A periodically driven system, as a sequence of segments."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuflow.backends.base import Array, Backend
from gpuflow.expr.drives import Drives
from gpuflow.expr.matrices import Fixed, Matrix, on_device
from gpuflow.expr.operators import Operator, split_time
from gpuflow.expr.real import ONE, Node, Real

STATIC = -1


class Term(NamedTuple):
    """f_drive(t, point) amplitude(point) matrix(point)."""

    drive: int  # an index into the segment's drives, or STATIC
    amplitude: Real
    matrix: Matrix


@dataclass(frozen=True, eq=False)
class Segment:
    """Evolution under one Hamiltonian. A kick exp(-iK) is K acting for a duration of 1."""

    hamiltonian: Operator
    start: Real
    duration: Real
    must_be_periodic: bool = False
    is_kick: bool = False
    is_hermitian: bool = True  # if not, `hamiltonian` is the A of x' = A x

    @cached_property
    def drives(self) -> Drives:
        found = (split_time(coefficient)[0] for coefficient in self.hamiltonian.terms)
        return Drives([drive for drive in dict.fromkeys(found) if drive != ONE])

    @cached_property
    def matrices(self) -> dict[Real, Matrix]:
        """One for each drive, and for the static terms under ONE."""
        return self.hamiltonian.by_drive().terms

    @cached_property
    def terms(self) -> list[Term]:
        """Static terms first."""
        numbers = {ONE: STATIC} | {drive: j for j, drive in enumerate(self.drives.functions)}
        terms = []
        for coefficient, matrix in self.hamiltonian.terms.items():
            drive, amplitude = split_time(coefficient)
            terms.append(Term(numbers[drive], amplitude, matrix))
        return sorted(terms, key=lambda term: term.drive)


@dataclass(frozen=True, eq=False)
class System:
    size: int
    segments: tuple[Segment, ...]
    period: Real
    omega: Real
    also_the_period: tuple[Real, ...] = ()  # other ways to compute it, which must agree
    # From a symmetry sector, in which the segments act, to the user's basis.
    embedding: Fixed | None = None
    guards: tuple[Segment | None, ...] = ()  # Hermitian where each segment keeps to the sector

    @property
    def users_size(self) -> int:
        return self.size if self.embedding is None else int(self.embedding.shape[0])

    def embedding_on(self, backend: Backend) -> Array | None:
        return None if self.embedding is None else on_device(self.embedding, backend)

    @cached_property
    def varying_entries(self) -> int:
        """Roughly how many numbers it takes to evaluate the terms at one point."""
        nodes: list[Node] = [self.period]
        for segment in self.segments:
            nodes += [segment.duration, *segment.drives.functions]
            nodes += [part for term in segment.terms for part in term if isinstance(part, Node)]
        samples = max(s.drives.tones * (len(s.drives.steps) + 8) for s in self.segments)
        return max(node.bulk for node in nodes) + len(nodes) + samples

    @property
    def entries_per_point(self) -> int:
        """The same for solving it. Each drive may bring its own basis."""
        drives = max(len(segment.drives) for segment in self.segments)
        return self.size**2 * (1 + drives // 4) + self.varying_entries // 4
