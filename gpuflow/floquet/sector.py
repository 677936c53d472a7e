"""Restricting a system to a joint eigenspace of its symmetries."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpuflow.expr import matrices, operators
from gpuflow.expr.matrices import Fixed, Matrix
from gpuflow.expr.operators import Operator
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.system import System

_EIGENVALUE_WITHIN = 1e-6  # of the symmetry's largest entry
_ROUNDING = 1e-14


def eigenspace(symmetries: Sequence[tuple[Fixed, complex]]) -> Fixed:
    """Orthonormal columns that span it; there may be none.

    A symmetry of a lattice connects each state to only a few others. Each such orbit is solved
    alone, which is fast and keeps the columns, and with them the Hamiltonian, sparse.
    """
    size = symmetries[0][0].shape[0]
    penalty = sparse.csr_array((size, size))
    for matrix, value in symmetries:
        miss = sparse.csr_array(matrix) - value * sparse.eye_array(size)
        miss = miss / (abs(matrix).max() or 1.0)
        penalty = penalty + miss.conj().T @ miss
    penalty = sparse.csr_array(matrices.tidy(penalty))
    _, orbit = connected_components(abs(penalty), directed=False)
    states = np.argsort(orbit, kind="stable")
    penalty, blocks, first = penalty[states][:, states], [], 0
    for end in np.cumsum(np.bincount(orbit)):
        values, vectors = np.linalg.eigh(penalty[first:end, first:end].toarray())
        blocks.append(sparse.coo_array(vectors[:, values < _EIGENVALUE_WITHIN**2]))
        first = end
    return matrices.tidy(sparse.block_diag(blocks, format="csr")[np.argsort(states)])


def restricted(operator: Operator, embedding: Fixed) -> Operator:
    def inside(matrix: Matrix) -> Matrix:
        return matrices.product(
            matrices.rearranged(embedding, "dag"), matrices.product(matrix, embedding)
        )

    return Operator.collect(embedding.shape[1], ((c, inside(m)) for c, m in operator.terms.items()))


def within(system: System, embedding: Fixed) -> System:
    projector = Operator.of(embedding @ matrices.rearranged(embedding, "dag"))
    guards = []
    for segment in system.segments:
        h = segment.hamiltonian
        leak = operators.add([projector @ h, (h @ projector).scaled(Scalar.of(-1))])
        is_tight = all(
            matrices.is_fixed(m) and abs(m).max() <= _ROUNDING * abs(h.terms[c]).max()
            for c, m in leak.terms.items()
        )
        # [P, H] is anti-Hermitian, so H + [P, H] is Hermitian just where H keeps to the sector.
        guards.append(None if is_tight else replace(segment, hamiltonian=operators.add([h, leak])))
    segments = [
        replace(s, hamiltonian=restricted(s.hamiltonian, embedding)) for s in system.segments
    ]
    return replace(
        system,
        size=embedding.shape[1],
        segments=tuple(segments),
        embedding=embedding,
        guards=tuple(guards),
    )
