"""Lattices whose off-diagonal terms each act on one site, as in Ising and Rydberg models.

Their Hamiltonian splits into its diagonal and sums of one-site operators. The bases of those sums
are Kronecker products, which cost the sum of the sites' sizes to apply, and not their product.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.splitting.parts import FixedTerm, SharedPart, commuting_sets
from gpuflow.operators.matrix import FixedMatrix, WrittenOut


def site_parts(terms: Sequence[FixedTerm]) -> list[SharedPart] | None:
    """Split H into D + Σ_i h_i: any diagonal part, then parts with factored bases; or None."""
    size, hopping = terms[0].matrix.shape[0], [x for x in terms if not x.matrix.is_diagonal]
    cuts = [1]
    for cut in range(2, size // 2 + 1 if hopping else 0):
        is_possible = size % cut == 0 and cut % cuts[-1] == 0
        if is_possible and all(term.matrix.separates_after(cut) for term in hopping):
            cuts.append(cut)
    sites = list(pairwise([*cuts, size]))
    if sum(after // before for before, after in sites) > size / 4:
        return None
    diagonal, rest = [], {}
    for term in terms:
        levels = term.matrix.diagonal().real
        if levels.any() or term.mean:
            diagonal.append(FixedTerm(term.term, _diagonal_matrix(levels + term.mean)))
        if term in hopping:
            rest[FixedTerm(term.term, term.matrix + _diagonal_matrix(-levels))] = term.matrix
    parts = [SharedPart.diagonalising(diagonal, CPU)] if diagonal else []
    for commuting in commuting_sets(list(rest)):
        summands = (
            [FixedTerm(x.term, rest[x].summand(*site)) for x in commuting] for site in sites
        )
        local = [SharedPart.diagonalising(on_site, CPU) for on_site in summands]
        if not all(part.is_diagonal for part in local):
            return None
        levels = reduce(_all_sums, (part.levels for part in local))
        bases: Any = tuple(np.eye(p.levels.shape[1]) if p.basis is None else p.basis for p in local)
        parts.append(SharedPart(commuting, levels, bases, np.sum([p.slack for p in local], axis=0)))
    return parts


def _diagonal_matrix(levels: np.ndarray) -> FixedMatrix:
    return WrittenOut(sparse.diags_array(levels))


def _all_sums(a: Array, b: Array) -> Array:
    return (a[:, :, None] + b[:, None, :]).reshape(len(a), -1)
