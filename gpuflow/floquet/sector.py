"""Restricting a system to a joint eigenspace of its symmetries."""

from dataclasses import replace

from gpuflow.expr import matrices, operators
from gpuflow.expr.operators import Operator
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.system import Segment, System
from gpuflow.operators.matrix import FixedMatrix

_ROUNDING = 1e-14


def restricted(operator: Operator, embedding: FixedMatrix | None) -> Operator:
    """E† O E, for the orthonormal columns E (n, m) of a sector, if there is one."""
    if embedding is None:
        return operator
    adjoint = embedding.adjoint()
    terms = (
        (coefficient, matrices.product(adjoint, matrices.product(matrix, embedding)))
        for coefficient, matrix in operator.terms.items()
    )
    return Operator.collect(embedding.shape[1], terms)


def guard_of(segment: Segment, embedding: FixedMatrix) -> Segment | None:
    """A segment that is Hermitian just where this one keeps to the sector; None if always."""
    projector, h = Operator.of(embedding @ embedding.adjoint()), segment.hamiltonian
    leak = operators.add([projector @ h, (h @ projector).scaled(Scalar.of(-1))])
    is_tight = all(
        isinstance(m, FixedMatrix)
        and isinstance(own := h.terms[c], FixedMatrix)
        and m.largest_entry <= _ROUNDING * own.largest_entry
        for c, m in leak.terms.items()
    )
    # The leak [P, H] is anti-Hermitian.
    return None if is_tight else replace(segment, hamiltonian=operators.add([h, leak]))


def within(system: System, embedding: FixedMatrix) -> System:
    """The system with E† H E for each H, and guards that tell where H leaves the sector."""
    guards = tuple(guard_of(segment, embedding) for segment in system.segments)
    segments = [
        replace(s, hamiltonian=restricted(s.hamiltonian, embedding)) for s in system.segments
    ]
    system = replace(system, size=embedding.shape[1], segments=tuple(segments))
    return replace(system, embedding=embedding, guards=guards)
