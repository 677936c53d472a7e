"""An open system as its operators, from which either way of propagating it starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.dissipative.lindblad import drift, liouvillian
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.operators import Operator


@dataclass(frozen=True, eq=False)
class OpenSystem:
    """ρ' = Gρ + ρG† + Σ CρC†, with the drift G = -iH - Σ C†C/2. Nothing decays in a kick."""

    closed: System
    collapse: Sequence[Operator]
    without_jumps: System  # x' = G x, with all the tests of periodicity

    @classmethod
    def of(cls, closed: System, collapse: Sequence[Operator]) -> "OpenSystem":
        segments = tuple(
            replace(x, hamiltonian=drift(x.hamiltonian, _in(x, collapse)), is_hermitian=False)
            for x in closed.segments
        )
        return cls(closed, collapse, replace(closed, segments=segments, closed=closed))

    @property
    def size(self) -> int:
        return self.closed.size

    @property
    def is_static(self) -> bool:
        first, *others = self.entries
        return not others and not len(first.drives)

    @cached_property
    def entries(self) -> list[Entries]:
        """One for each segment."""
        segments = self.without_jumps.segments
        return [Entries([x.hamiltonian, *_in(x, self.collapse)]) for x in segments]

    @cached_property
    def superoperator(self) -> System:
        """The equation for the n² real numbers that `dissipative/lindblad.py` holds of ρ."""
        segments = tuple(
            replace(x, hamiltonian=liouvillian(x.hamiltonian, _in(x, self.collapse)))
            for x in self.without_jumps.segments
        )
        return replace(self.without_jumps, size=self.size**2, segments=segments)


def _in(segment: Segment, collapse: Sequence[Operator]) -> Sequence[Operator]:
    return () if segment.is_kick else collapse
