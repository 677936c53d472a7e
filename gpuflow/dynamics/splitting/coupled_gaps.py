"""How far apart the levels of one part are that the other parts couple.

A coupling across a gap Δ oscillates as exp(iΔt). Steps that do not follow that oscillation alias
it, and two step counts can alias it alike, however weak the coupling is. So every coupling above
rounding counts in full. A gap that nothing couples across needs no steps.
"""

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.dynamics.splitting.parts import SharedPart, changed_basis
from gpuflow.operators.matrix import FixedMatrix

_EVEN_GROUPS, _GROUPS_AT_GAPS = 64, 32
_ROUNDING = 1e-14  # of the largest coupling


def widest_coupled_gaps(part: SharedPart, coupling: FixedMatrix, backend: Backend) -> np.ndarray:
    """For each term of a part, an upper bound on |λ_i - λ_j| wherever ⟨i|coupling|j⟩ is not 0.

    The coupling is applied to a random vector on each group of neighbouring levels, so a sparse
    coupling and a factored basis are never written out.
    """
    xp, gaps = backend.xp, np.zeros(len(part.levels))
    for term, levels in enumerate(part.levels):
        floors = _group_floors(levels)
        group = np.searchsorted(floors, levels, side="right") - 1
        vectors = np.zeros((len(levels), len(floors)))
        vectors[np.arange(len(levels)), group] = np.random.default_rng(0).uniform(1, 2, len(levels))
        images = coupling.apply(backend.to_host(changed_basis(part.basis, xp.asarray(vectors), xp)))
        images = changed_basis(part.basis, xp.asarray(images), xp, inverse=True)
        images = abs(backend.to_host(images))
        is_reached = images > _ROUNDING * images.max()
        gaps[term] = (levels[:, None] - floors).max(where=is_reached, initial=0)
    return gaps


def _group_floors(levels: np.ndarray) -> np.ndarray:
    """The lowest level of each group. No group is large, or spans one of the widest gaps."""
    ascending = np.unique(levels)
    evenly = np.arange(_EVEN_GROUPS) * len(ascending) // _EVEN_GROUPS
    above_gaps = np.argsort(np.diff(ascending))[-_GROUPS_AT_GAPS:] + 1
    return np.asarray(ascending[np.union1d(evenly, above_gaps)])
