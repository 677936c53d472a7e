"""Restricting a system to a joint eigenspace of its symmetries."""

from dataclasses import replace

from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.sectors import guard, restricted
from gpuflow.operators.matrix import FixedMatrix


def guard_of(segment: Segment, embedding: FixedMatrix) -> Segment | None:
    """A segment that is Hermitian just where this one keeps to the sector; None if always."""
    found = guard(segment.hamiltonian, embedding)
    return None if found is None else replace(segment, hamiltonian=found)


def within(system: System, embedding: FixedMatrix) -> System:
    """The system with E† H E for each H, and guards that tell where H leaves the sector."""
    guards = tuple(guard_of(segment, embedding) for segment in system.segments)
    segments = [
        replace(s, hamiltonian=restricted(s.hamiltonian, embedding)) for s in system.segments
    ]
    system = replace(system, size=embedding.shape[1], segments=tuple(segments))
    return replace(system, embedding=embedding, guards=guards)
