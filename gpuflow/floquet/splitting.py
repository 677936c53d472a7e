"""Splitting a Hamiltonian into parts that are each diagonal in some basis.

Terms that commute form one part, diagonalised once for the whole sweep. Where that would give more
parts, or a matrix depends on the point, all the terms of one drive are summed and diagonalised at
each point. A step is then only phases within a part and changes of basis, the links, between parts.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.expr import matrices
from gpuflow.expr.matrices import Fixed
from gpuflow.expr.points import Points
from gpuflow.floquet.system import STATIC, Segment, Term
from gpuflow.linalg.stacks import dagger, frobenius, reorthogonalised, squared_modulus

_COMMUTE_WITHIN = 1e-13
_DIAGONAL_WITHIN = 1e-13  # of a term's Frobenius norm


class Row(NamedTuple):
    """The terms of one drive within one part, at a batch of points."""

    part: int
    drive: int
    levels: Array  # (points, n): their eigenvalues in the part's basis
    reach: Array  # (points,): about the level spacing across which other parts couple
    slack: Array  # (points,): the norm of what the basis leaves off the diagonal


class Split(NamedTuple):
    rows: list[Row]  # sorted by part
    offset: Array  # (points,): the static trace, kept apart so that it costs no digits
    basis: Array | None  # of part 0: (n, n), (points, n, n), or None for the user's own
    links: list[Array]  # from each part's basis to the next one's


class _Shared:
    """A term with a fixed matrix: its Hermitian part, with the trace taken out."""

    def __init__(self, term: Term, probe: np.ndarray) -> None:
        size = len(probe)
        hermitian = (term.matrix + matrices.rearranged(term.matrix, "dag")) / 2
        self.term = term
        self.mean = float(hermitian.diagonal().real.mean())
        self.matrix = matrices.tidy(hermitian - self.mean * matrices.identity(size))
        self.diagonal = matrices.is_diagonal(self.matrix)
        self.image = self.matrix @ probe
        self.norm = float(np.linalg.norm(self.image)) or 1.0


def _mixture(terms: Sequence[_Shared]) -> Fixed:
    """A generic combination, which commutes with a matrix only if every term does."""
    weights = np.random.default_rng(1).uniform(1, 2, len(terms))
    scaled = [term.matrix * (w / term.norm) for w, term in zip(weights, terms, strict=True)]
    return sum(scaled[1:], start=scaled[0])


def _commutator(term: _Shared, other: Fixed, probe: np.ndarray) -> float:
    """‖[M, B]‖ / ‖B‖, as a random vector sees it."""
    image = other @ probe
    difference = term.matrix @ image - other @ term.image
    return float(np.linalg.norm(difference) / (np.linalg.norm(image) or 1.0))


def _commuting_sets(terms: Sequence[_Shared], probe: np.ndarray) -> list[list[_Shared]]:
    sets: list[list[_Shared]] = []
    mixtures: list[Fixed] = []
    weights = np.random.default_rng(2).uniform(1, 2, len(terms))
    bound = _COMMUTE_WITHIN / np.linalg.norm(probe)
    for term, weight in zip(terms, weights, strict=True):
        share = term.matrix * (weight / term.norm)
        for k, mixture in enumerate(mixtures):
            if _commutator(term, mixture, probe) <= bound * term.norm:
                sets[k].append(term)
                mixtures[k] = mixture + share
                break
        else:
            sets.append([term])
            mixtures.append(share)
    return sets


class _SharedPart:
    def __init__(self, terms: list[_Shared], backend: Backend) -> None:
        self.terms = terms
        self.basis: Array | None = None
        self.reach = np.full(len(terms), np.inf)
        self.slack = np.zeros(len(terms))
        if all(term.diagonal for term in terms):
            self.levels = np.array([term.matrix.diagonal().real for term in terms])
        elif len(terms) == 1:
            levels, bases = backend.eigh(matrices.on_device(terms[0].matrix, backend)[None])
            self.levels, self.basis = backend.to_host(levels), bases[0]
        else:
            self._diagonalise_jointly(backend)

    def _diagonalise_jointly(self, backend: Backend) -> None:
        xp = backend.xp
        basis = backend.eigh(matrices.on_device(_mixture(self.terms), backend)[None])[1][0]

        def seen_from(basis: Array, term: _Shared) -> tuple[Array, Array]:
            matrix = dagger(basis) @ matrices.on_device(term.matrix, backend) @ basis
            levels = matrix.diagonal().real
            return levels, matrix - xp.diag(levels)

        # Levels that happen to be close in the mixture come out slightly mixed. The terms one by
        # one tell them apart: rotate by the angles that fit them all best.
        couplings, spacings = 0.0, 0.0
        for term in self.terms:
            levels, rest = seen_from(basis, term)
            gaps = (levels - levels[:, None]) / term.norm
            couplings, spacings = couplings + rest * gaps / term.norm, spacings + gaps * gaps
        slight = squared_modulus(xp.asarray(couplings)) < 1e-10 * xp.square(spacings)
        angles = xp.where(slight, couplings / xp.where(slight, spacings, 1.0), 0.0)
        self.basis = reorthogonalised(basis + basis @ angles, xp)
        found = []
        for k, term in enumerate(self.terms):
            levels, rest = seen_from(self.basis, term)
            found.append(backend.to_host(levels))
            self.slack[k] = float(frobenius(rest, xp))
        self.levels = np.array(found)

    @property
    def is_diagonal(self) -> bool:
        return bool(np.all(self.slack <= _DIAGONAL_WITHIN * np.linalg.norm(self.levels, axis=1)))

    def at(self, part: int, points: Points) -> tuple[list[Row], Array, Array | None]:
        xp = points.backend.xp
        means = np.array([term.mean for term in self.terms])
        reach = np.minimum(self.reach, np.ptp(self.levels, axis=1))
        by_drive = defaultdict(list)
        for k, term in enumerate(self.terms):
            by_drive[term.term.drive].append(k)
        rows, offset = [], 0.0
        for drive, ks in by_drive.items():
            amplitudes = xp.stack([points.value(self.terms[k].term.amplitude) for k in ks]).T
            levels = self.levels[ks]
            if drive == STATIC:
                offset = amplitudes @ xp.asarray(means[ks])
            else:
                levels = levels + means[ks, None]
            norms = abs(amplitudes) @ xp.asarray(np.stack([reach[ks], self.slack[ks]], axis=1))
            rows.append(Row(part, drive, amplitudes @ xp.asarray(levels), *norms.T))
        return rows, offset, self.basis


class _PointPart:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._drive = terms[0].drive
        self._matrix = matrices.combination([(term.amplitude, term.matrix) for term in terms])

    def at(self, part: int, points: Points) -> tuple[list[Row], Array, Array | None]:
        xp = points.backend.xp
        distinct, spread = points.distinct(self._matrix.axes)
        stack = distinct.value(self._matrix)
        mean = stack.diagonal(0, 1, 2).real.mean(axis=1)
        traceless = (stack + dagger(stack)) / 2 - mean[:, None, None] * xp.eye(stack.shape[-1])
        levels, bases = points.backend.eigh(traceless)
        levels, mean = levels[spread], mean[spread]
        reach = levels[:, -1] - levels[:, 0]
        if self._drive != STATIC:
            levels, mean = levels + mean[:, None], 0.0
        return [Row(part, self._drive, levels, reach, xp.zeros(len(points)))], mean, bases[spread]


class Splitter:
    """Built once for each segment on each worker."""

    def __init__(self, segment: Segment, backend: Backend) -> None:
        self._size = segment.hamiltonian.size
        self._backend = backend
        self._parts = _choose_parts(segment, backend)
        self._shared_links: dict[int, Array] = {}

    def split(self, points: Points) -> Split:
        xp = self._backend.xp
        rows, bases, offset = [], [], xp.zeros(len(points))
        for number, part in enumerate(self._parts):
            part_rows, part_offset, basis = part.at(number, points)
            rows += part_rows
            bases.append(basis)
            offset += part_offset
        if not rows:
            nothing = xp.zeros((len(points), self._size))
            return Split([Row(0, STATIC, nothing, offset, offset)], offset, None, [])
        links = [self._link(k, *pair) for k, pair in enumerate(pairwise(bases))]
        return Split(rows, offset, bases[0], links)

    def _link(self, number: int, old: Array | None, new: Array | None) -> Array:
        if number in self._shared_links:
            return self._shared_links[number]
        xp = self._backend.xp
        link = xp.eye(self._size) if old is None else old
        # Any departure from unitarity is the same at every use, so it would add up.
        link = reorthogonalised(link if new is None else dagger(new) @ link, xp)
        if link.ndim == 2:
            self._shared_links[number] = link
        return link


def _choose_parts(segment: Segment, backend: Backend) -> list[_SharedPart | _PointPart]:
    probe = np.random.default_rng(0).standard_normal(segment.hamiltonian.size)
    by_drive: dict[int, list[Term]] = defaultdict(list)
    for term in segment.terms:
        by_drive[term.drive].append(term)
    shared = {
        drive: [_Shared(term, probe) for term in terms]
        for drive, terms in by_drive.items()
        if all(matrices.is_fixed(term.matrix) for term in terms)
    }

    def sets_of(drives: Sequence[int]) -> list[list[_Shared]]:
        return _commuting_sets([term for drive in drives for term in shared[drive]], probe)

    drives = list(shared)
    sets = sets_of(drives)
    simple = [drive for drive in drives if len(sets_of([drive])) == 1]
    if simple != drives and len(fewer := sets_of(simple)) + len(drives) - len(simple) < len(sets):
        drives, sets = simple, fewer

    kept: list[_SharedPart] = []
    own = [terms for drive, terms in by_drive.items() if drive not in drives]
    for terms in sets:
        part = _SharedPart(terms, backend)
        if part.is_diagonal:
            kept.append(part)
            continue
        # The terms only nearly commute, and have levels too close to share a basis.
        for drive in dict.fromkeys(term.term.drive for term in terms):
            same = [term for term in terms if term.term.drive == drive]
            if len(same) == 1:
                kept.append(_SharedPart(same, backend))
            else:
                own.append([term.term for term in same])
    if not own:
        for part in kept:
            others = [term for other in kept if other is not part for term in other.terms]
            mixture = _mixture(others) if others else 0 * matrices.identity(len(probe))
            part.reach = np.array([_commutator(term, mixture, probe) for term in part.terms])
    return [*kept, *map(_PointPart, own)]
