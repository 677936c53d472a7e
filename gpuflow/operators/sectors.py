"""Joint eigenspaces of symmetries."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpuflow import limits
from gpuflow.operators.matrix import FixedMatrix, WrittenOut
from gpuflow.operators.sector_basis import SectorBasis

_LARGEST_SPACE = 2**20
_EIGENVALUE_WITHIN = 1e-6  # of the symmetry's largest entry


def eigenspace(symmetries: Sequence[tuple[FixedMatrix, complex]]) -> FixedMatrix:
    """Orthonormal columns (n, m) that span the states with S x = s x for all (S, s), if any."""
    direct = SectorBasis.of(symmetries)
    # Orbits allow for an eigenvalue that was typed with only a few digits.
    if direct is not None and (direct.shape[1] or direct.shape[0] > limits.MATRIX_SIZE):
        return direct
    return _by_orbits(symmetries)


def _by_orbits(symmetries: Sequence[tuple[FixedMatrix, complex]]) -> FixedMatrix:
    """For any operators, which are written out.

    A symmetry of a lattice connects each state to only a few others. Each such orbit is solved
    alone, which is fast and keeps the columns, and with them the Hamiltonian, sparse.
    """
    size = symmetries[0][0].shape[0]
    what = f"this symmetry is no sum over sites, map of sites or flip, and {size:,} states are"
    limits.require_within(size, _LARGEST_SPACE, what)
    penalty = sparse.csr_array((size, size))
    for matrix, value in symmetries:
        miss = sparse.csr_array(matrix.entries) - value * sparse.eye_array(size)
        miss = miss / (matrix.largest_entry or 1.0)
        penalty = penalty + miss.conj().T @ miss
    penalty = sparse.csr_array(WrittenOut(penalty).entries)
    _, orbit = connected_components(abs(penalty), directed=False)
    largest = np.bincount(orbit).max()
    limits.require_within(largest, limits.MATRIX_SIZE, f"the symmetries mix {largest:,} states,")
    states = np.argsort(orbit, kind="stable")
    penalty, blocks, first = penalty[states][:, states], [], 0
    for end in np.cumsum(np.bincount(orbit)):
        values, vectors = np.linalg.eigh(penalty[first:end, first:end].toarray())
        blocks.append(sparse.coo_array(vectors[:, values < _EIGENVALUE_WITHIN**2]))
        first = end
    return WrittenOut(sparse.block_diag(blocks, format="csr")[np.argsort(states)])
