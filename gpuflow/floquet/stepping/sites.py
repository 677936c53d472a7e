"""Lattices whose off-diagonal terms each act on one site, as in Ising and Rydberg models.

Their Hamiltonian splits into its diagonal and sums of one-site operators. The bases of those sums
are Kronecker products, which cost the sum of the sites' sizes to apply, and not their product.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.expr import matrices
from gpuflow.expr.matrices import Fixed
from gpuflow.floquet.stepping.parts import FixedTerm, SharedPart, commuting_sets

_ROUNDING = 4e-16


def site_parts(terms: Sequence[FixedTerm]) -> list[SharedPart] | None:
    """The diagonal part, then parts with factored bases; None if H has no such form."""
    size = terms[0].matrix.shape[0]
    if any(
        not sparse.issparse(t.matrix) and np.count_nonzero(t.matrix) > size**2 / 4 for t in terms
    ):
        return None
    diagonal, rest = [], []
    for term in terms:
        levels = term.matrix.diagonal().real
        if levels.any() or term.mean:
            diagonal.append(_with_matrix(term, sparse.diags_array(levels + term.mean)))
        if not term.diagonal:
            rest.append(
                _with_matrix(term, sparse.csr_array(term.matrix) - sparse.diags_array(levels))
            )
    if not diagonal or not rest:
        return None
    sites = _sites([term.matrix for term in rest])
    if sum(site[0].shape[0] for site in sites) > size / 4:
        return None
    parts = [SharedPart.diagonalising(diagonal, CPU)]
    for commuting in commuting_sets(rest):
        local = [
            SharedPart.diagonalising([_with_matrix(t, site[rest.index(t)]) for t in commuting], CPU)
            for site in sites
        ]
        if not all(part.is_diagonal for part in local):
            return None
        levels = reduce(_all_sums, (part.levels for part in local))
        bases = tuple(np.eye(p.levels.shape[1]) if p.basis is None else p.basis for p in local)
        parts.append(SharedPart(commuting, levels, bases, np.sum([p.slack for p in local], axis=0)))
    return parts


def _with_matrix(term: FixedTerm, matrix: Fixed) -> FixedTerm:
    return FixedTerm(term.term._replace(matrix=matrices.tidy(matrix)))


def _all_sums(a: Array, b: Array) -> Array:
    return (a[:, :, None] + b[:, None, :]).reshape(len(a), -1)


def _sites(hops: Sequence[Fixed]) -> list[list[Fixed]]:
    """For matrices with no diagonal: their summands on each site, as finely as all can be split."""
    hops = [sparse.csr_array(hop) for hop in hops]
    size = hops[0].shape[0]
    for first in (d for d in range(2, size // 2 + 1) if size % d == 0):
        rest = size // first
        if all(_is_sum(hop, hop[::rest, ::rest], hop[:rest, :rest]) for hop in hops):
            return [[hop[::rest, ::rest] for hop in hops], *_sites([h[:rest, :rest] for h in hops])]
    return [list(hops)]


def _is_sum(whole: Fixed, left: Fixed, right: Fixed) -> bool:
    """Whether it is left ⊗ 1 + 1 ⊗ right."""
    return bool(abs(sparse.kronsum(right, left) - whole).max() <= _ROUNDING * abs(whole).max())


def merged(factors: Sequence[np.ndarray], largest: int) -> list[np.ndarray]:
    """The same Kronecker product, in fewer factors of up to this size."""
    result = [factors[0]]
    for factor in factors[1:]:
        if len(result[-1]) * len(factor) <= largest:
            result[-1] = np.kron(result[-1], factor)
        else:
            result.append(factor)
    return result
