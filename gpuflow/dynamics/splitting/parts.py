"""Parts of a Hamiltonian: sets of terms that are diagonal in one basis."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import (
    dagger,
    frobenius,
    hermitian_part,
    matmul,
    reorthogonalised,
    squared_modulus,
)
from gpuflow.expr import matrices
from gpuflow.expr.operators import STATIC, Term
from gpuflow.expr.points import Points
from gpuflow.operators.kronecker import apply_product
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix, length

# (n, n), (points, n, n), a tuple of Kronecker factors, or None for the user's own basis.
Basis: TypeAlias = Array | tuple[np.ndarray, ...] | None

_COMMUTE_WITHIN = 1e-13
_DIAGONAL_WITHIN = 1e-13  # of a term's Frobenius norm
_LARGEST_FOR_THE_HOST = 128  # one such matrix is not worth a GPU's kernel, which must be compiled


class DiagonalTerm(NamedTuple):
    """The terms of one drive within one part, at a batch of points."""

    part: int
    drive: int
    levels: Array  # (points, n): their eigenvalues in the part's basis
    reach: Array  # (points,): the widest gap between those levels that other parts couple across
    slack: Array  # (points,): the norm of what the basis leaves off the diagonal


def changed_basis(basis: Basis, columns: Array, xp: ArrayModule, inverse: bool = False) -> Array:
    """B x for columns x (..., n, k), which takes them to the user's basis; or B† x."""
    if basis is None:
        return columns
    if isinstance(basis, tuple):
        return apply_product([dagger(x) if inverse else x for x in basis], columns, xp)
    return matmul(dagger(basis) if inverse else basis, columns, xp)


class FixedTerm:
    """A term with a fixed matrix: its Hermitian part, with the trace taken out."""

    def __init__(self, term: Term, matrix: FixedMatrix) -> None:
        size = matrix.shape[0]
        hermitian = matrix * 0.5 + matrix.adjoint() * 0.5
        self.term = term
        self.mean = float((hermitian.diagonal().real / size).sum())
        self.matrix = hermitian + LocalSum.identity(size) * -self.mean
        self._probe = np.random.default_rng(0).standard_normal((size, 1))
        self._probe /= np.linalg.norm(self._probe)
        self._image = self.matrix.apply(self._probe)
        self.norm = length(self._image.ravel()) or 1.0

    def commutator(self, other: FixedMatrix) -> float:
        """‖[M, B]‖ / ‖B‖, as a random vector sees it."""
        image = other.apply(self._probe)
        difference = self.matrix.apply(image) - other.apply(self._image)
        return length(difference.ravel()) / (length(image.ravel()) or 1.0)


def _shares(terms: Sequence[FixedTerm]) -> list[FixedMatrix]:
    """With generic weights: their sum commutes with a matrix only if every term does."""
    weights = np.random.default_rng(1).uniform(1, 2, len(terms))
    return [term.matrix * (w / term.norm) for w, term in zip(weights, terms, strict=True)]


def mixture(terms: Sequence[FixedTerm]) -> FixedMatrix:
    """Σ w_k M_k / ‖M_k‖ with generic weights w_k."""
    first, *rest = _shares(terms)
    return sum(rest, start=first)


def commuting_sets(terms: Sequence[FixedTerm]) -> list[list[FixedTerm]]:
    """Group the terms so that [M_j, M_k] = 0 within each group."""
    sets: list[list[FixedTerm]] = []
    mixtures: list[FixedMatrix] = []
    for term, share in zip(terms, _shares(terms), strict=True):
        for k, others in enumerate(mixtures):
            if term.commutator(others) <= _COMMUTE_WITHIN * term.norm:
                sets[k].append(term)
                mixtures[k] = others + share
                break
        else:
            sets.append([term])
            mixtures.append(share)
    return sets


class SharedPart:
    """Terms that commute, with a basis that serves the whole sweep."""

    def __init__(
        self, terms: list[FixedTerm], levels: np.ndarray, basis: Basis, slack: np.ndarray
    ) -> None:
        self.terms, self.levels, self.basis, self.slack = terms, levels, basis, slack
        self.reach = np.ptp(levels, axis=1)

    @classmethod
    def diagonalising(cls, terms: list[FixedTerm], backend: Backend) -> "SharedPart":
        """Find one unitary B (n, n) with B† M_k B = diag(levels_k) for all the terms."""
        if all(term.matrix.is_diagonal for term in terms):
            levels = np.array([term.matrix.diagonal().real for term in terms])
            return cls(terms, levels, None, np.zeros(len(terms)))
        if len(terms) == 1:
            levels, basis = _eigensystem(terms[0].matrix, backend)
            return cls(terms, levels[None], basis, np.zeros(1))
        basis, found, slack = _joint_basis(terms, backend), [], []
        for term in terms:
            levels, rest = _seen_from(basis, term, backend)
            found.append(backend.to_host(levels))
            slack.append(term.norm * float(frobenius(rest / term.norm, backend.xp)))
        return cls(terms, np.array(found), basis, np.array(slack))

    @property
    def is_diagonal(self) -> bool:
        """False if the terms only nearly commute, and have levels too close to share a basis."""
        sizes = np.array([length(levels) for levels in self.levels])
        return bool(np.all(self.slack <= _DIAGONAL_WITHIN * sizes))

    def at(self, part: int, points: Points) -> tuple[list[DiagonalTerm], Array | float, Basis]:
        """The rows, the static trace, and the basis."""
        xp = points.backend.xp
        means = np.array([term.mean for term in self.terms])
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
            of_terms = np.stack([self.reach[ks], self.slack[ks]], axis=1)
            bounds = abs(amplitudes) @ xp.asarray(of_terms)
            rows.append(DiagonalTerm(part, drive, amplitudes @ xp.asarray(levels), *bounds.T))
        return rows, offset, self.basis


def _eigensystem(matrix: FixedMatrix, backend: Backend) -> tuple[np.ndarray, Array]:
    """The levels (n,) on the host, and the basis (n, n) on the device."""
    solver = CPU if matrix.shape[0] <= _LARGEST_FOR_THE_HOST else backend
    levels, bases = solver.eigh(matrices.on_device(matrix, solver)[None])
    return solver.to_host(levels)[0], backend.xp.asarray(bases[0])


def _seen_from(basis: Array, term: FixedTerm, backend: Backend) -> tuple[Array, Array]:
    """A term's diagonal in this basis, and the rest of it."""
    matrix = dagger(basis) @ matrices.on_device(term.matrix, backend) @ basis
    levels = matrix.diagonal().real
    return levels, matrix - backend.xp.diag(levels)


def _joint_basis(terms: list[FixedTerm], backend: Backend) -> Array:
    xp = backend.xp
    _, basis = _eigensystem(mixture(terms), backend)
    # Levels that happen to be close in the mixture come out slightly mixed. The terms one by one
    # tell them apart: rotate by the angles that fit them all best.
    couplings, spacings = xp.zeros(basis.shape), xp.zeros(basis.shape)
    for term in terms:
        levels, rest = _seen_from(basis, term, backend)
        gaps = (levels - levels[:, None]) / term.norm
        couplings, spacings = couplings + rest * gaps / term.norm, spacings + gaps * gaps
    slight = squared_modulus(couplings) < 1e-10 * spacings * spacings
    angles = xp.where(slight, couplings / xp.where(slight, spacings, 1.0), 0.0)
    return reorthogonalised(basis + basis @ angles, xp)


class PointPart:
    """Terms of one drive, summed and diagonalised at each point."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._drive = terms[0].drive
        matrix = matrices.combination([(term.amplitude, term.matrix) for term in terms])
        assert isinstance(matrix, matrices.Varying)
        self._matrix, self.axes = matrix, matrix.axes

    def at(self, part: int, points: Points) -> tuple[list[DiagonalTerm], Array | float, Basis]:
        xp = points.backend.xp
        distinct, spread = points.distinct(self.axes)
        stack = distinct.value(self._matrix)
        mean = stack.diagonal(0, 1, 2).real.mean(axis=1)
        traceless = hermitian_part(stack) - mean[:, None, None] * xp.eye(stack.shape[-1])
        levels, bases = points.backend.eigh(traceless)
        levels, mean = levels[spread], mean[spread]
        reach = levels[:, -1] - levels[:, 0]
        if self._drive != STATIC:
            levels, mean = levels + mean[:, None], 0.0
        return (
            [DiagonalTerm(part, self._drive, levels, reach, xp.zeros(len(points)))],
            mean,
            bases[spread],
        )
