"""Joint eigenspaces of symmetries."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpuflow.operators.matrix import FixedMatrix, WrittenOut

_EIGENVALUE_WITHIN = 1e-6  # of the symmetry's largest entry


def eigenspace(symmetries: Sequence[tuple[FixedMatrix, complex]]) -> FixedMatrix:
    """Orthonormal columns (n, m) that span the states with S x = s x for each (S, s); m may be 0.

    A symmetry of a lattice connects each state to only a few others. Each such orbit is solved
    alone, which is fast and keeps the columns, and with them the Hamiltonian, sparse.
    """
    size = symmetries[0][0].shape[0]
    penalty = sparse.csr_array((size, size))
    for matrix, value in symmetries:
        miss = sparse.csr_array(matrix.entries) - value * sparse.eye_array(size)
        miss = miss / (matrix.largest_entry or 1.0)
        penalty = penalty + miss.conj().T @ miss
    penalty = sparse.csr_array(WrittenOut(penalty).entries)
    _, orbit = connected_components(abs(penalty), directed=False)
    states = np.argsort(orbit, kind="stable")
    penalty, blocks, first = penalty[states][:, states], [], 0
    for end in np.cumsum(np.bincount(orbit)):
        values, vectors = np.linalg.eigh(penalty[first:end, first:end].toarray())
        blocks.append(sparse.coo_array(vectors[:, values < _EIGENVALUE_WITHIN**2]))
        first = end
    return WrittenOut(sparse.block_diag(blocks, format="csr")[np.argsort(states)])
