"""Splitting a Hamiltonian into parts that are each diagonal in some basis.

Terms that commute form one part, diagonalised once for the whole sweep. Where that would give more
parts, or a matrix depends on the point, all the terms of one drive are summed and diagonalised at
each point. A step is then only phases within a part and changes of basis, the links, between parts.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, MaybeArray
from gpuflow.backends.stacks import dagger, reorthogonalised
from gpuflow.dynamics.splitting.coupled_gaps import widest_coupled_gaps
from gpuflow.dynamics.splitting.parts import (
    Basis,
    DiagonalTerm,
    FixedTerm,
    PointPart,
    SharedPart,
    commuting_sets,
    mixture,
)
from gpuflow.dynamics.splitting.sites import site_parts
from gpuflow.dynamics.system import Segment
from gpuflow.expr.operators import STATIC, Term
from gpuflow.expr.points import Points
from gpuflow.operators.matrix import FixedMatrix

_LARGEST_NEVER_FACTORED = 64


class Split(NamedTuple):
    rows: list[DiagonalTerm]  # sorted by part
    offset: Array  # (points,): the static trace, kept apart so that it costs no digits
    basis: Basis  # of part 0
    links: list[Any]  # to each next part's basis: all arrays, or all tuples of Kronecker factors
    link_rows: MaybeArray = None  # (points,): each one's place in a link that is a stack

    @property
    def size(self) -> int:
        return int(self.rows[0].levels.shape[1])

    @property
    def is_factored(self) -> bool:
        return any(isinstance(link, tuple) for link in self.links)


class Splitter:
    """Built once for each segment on each worker."""

    def __init__(self, segment: Segment, backend: Backend) -> None:
        self._size = segment.hamiltonian.size
        self._xp = backend.xp
        self._parts = _choose_parts(segment, backend)
        self.part_count = max(1, len(self._parts))
        self._shared_links = {
            number: _link(old.basis, new.basis, self._size, self._xp)
            for number, (old, new) in enumerate(pairwise(self._parts))
            if isinstance(old, SharedPart) and isinstance(new, SharedPart)
        }

    def split(self, points: Points) -> Split:
        """H(t) = offset + Σ_p B_p diag(Σ_j f_j(t) levels_pj) B_p†, with links B_(p+1)† B_p."""
        rows, bases, offset = [], [], self._xp.zeros(len(points))
        for number, part in enumerate(self._parts):
            part_rows, part_offset, basis = part.at(number, points)
            rows += part_rows
            bases.append(basis)
            offset += part_offset
        if not rows:
            nothing = self._xp.zeros((len(points), self._size))
            return Split([DiagonalTerm(0, STATIC, nothing, offset, offset)], offset, None, [])
        return Split(rows, offset, bases[0], *self._links(bases, points))

    def _links(self, bases: list[Any], points: Points) -> tuple[list[Any], MaybeArray]:
        """Points with the same bases share their links, which then stay in a GPU's cache."""
        if len(self._shared_links) == len(bases) - 1:
            return list(self._shared_links.values()), None
        xp, own = self._xp, [x for x in self._parts if isinstance(x, PointPart)]
        distinct, spread = points.distinct({axis for part in own for axis in part.axes})
        examples = xp.empty(len(distinct), np.int64)
        examples[spread] = xp.arange(len(points))
        bases = [x[examples] if getattr(x, "ndim", 0) == 3 else x for x in bases]
        links = [
            self._shared_links[k] if k in self._shared_links else _link(*pair, self._size, xp)
            for k, pair in enumerate(pairwise(bases))
        ]
        return links, xp.arange(len(distinct))[spread]


def _link(old: Basis, new: Basis, size: int, xp: ArrayModule) -> Any:
    if isinstance(new, tuple):
        pairs = zip(old or [None] * len(new), new, strict=True)
        return tuple(_link(a, b, len(b), np) for a, b in pairs)
    link: Any = xp.eye(size) if old is None else old
    # Any departure from unitarity is the same at every use, so it would add up.
    return reorthogonalised(link if new is None else dagger(new) @ link, xp)


def _choose_parts(segment: Segment, backend: Backend) -> Sequence[SharedPart | PointPart]:
    by_drive: dict[int, list[Term]] = defaultdict(list)
    for term in segment.terms:
        by_drive[term.drive].append(term)
    fixed = {}
    for drive, terms in by_drive.items():
        found = [(term, term.matrix) for term in terms if isinstance(term.matrix, FixedMatrix)]
        if len(found) == len(terms):
            fixed[drive] = [FixedTerm(*pair) for pair in found]
    drives, sets = _fewest_sets(fixed)
    own = [terms for drive, terms in by_drive.items() if drive not in drives]

    count = len(sets) + len(own)
    if count and len(fixed) == len(by_drive) and segment.hamiltonian.size > _LARGEST_NEVER_FACTORED:
        factored = site_parts([term for terms in fixed.values() for term in terms])
        # A single part is exact, and must stay one. Otherwise cheap links are worth one more.
        if factored is not None and len(factored) <= (1 if count == 1 else count + 1):
            return _with_reach(factored, backend)

    shared = []
    for commuting in sets:
        part = SharedPart.diagonalising(commuting, backend)
        if part.is_diagonal:
            shared.append(part)
            continue
        for drive in dict.fromkeys(term.term.drive for term in commuting):
            same = [term for term in commuting if term.term.drive == drive]
            if len(same) == 1:
                shared.append(SharedPart.diagonalising(same, backend))
            else:
                own.append([term.term for term in same])
    return [*shared, *map(PointPart, own)] if own else _with_reach(shared, backend)


def _fewest_sets(fixed: dict[int, list[FixedTerm]]) -> tuple[list[int], list[list[FixedTerm]]]:
    """The drives whose terms get shared bases, and those terms in commuting sets."""

    def sets_of(drives: Sequence[int]) -> list[list[FixedTerm]]:
        return commuting_sets([term for drive in drives for term in fixed[drive]])

    drives = list(fixed)
    sets = sets_of(drives)
    simple = [drive for drive in drives if len(sets_of([drive])) == 1]
    if simple != drives and len(fewer := sets_of(simple)) + len(drives) - len(simple) < len(sets):
        return simple, fewer
    return drives, sets


def _with_reach(parts: list[SharedPart], backend: Backend) -> list[SharedPart]:
    """A large splitting that no other part couples across needs no steps."""
    for part in parts:
        if others := [term for other in parts if other is not part for term in other.terms]:
            part.reach = widest_coupled_gaps(part, mixture(others), backend)
        else:
            part.reach = np.zeros(len(part.terms))
    return parts
