"""An operator's terms in the forms in which they act on states."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import matmul, sum_of
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.operators import STATIC, Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.operators.hops import Hops
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.sector_basis import Restricted, SectorBasis


class Terms:
    """Σ_j a_j(point) M_j, for terms that share a drive. Built once on each worker."""

    def __init__(self, terms: Sequence[tuple[Real, Matrix]], size: int, backend: Backend) -> None:
        self.size, self.backend = size, backend
        self.amplitudes = [amplitude for amplitude, _ in terms]
        self.basis: SectorBasis | None = None
        self.diagonal: dict[int, LocalSum] = {}  # by the term's number
        self.local: dict[int, LocalSum] = {}  # off the diagonal, in the whole space
        self.written_diagonal: dict[int, FixedMatrix] = {}  # that have no local terms
        self.others: dict[int, Matrix] = {}
        for number, (_, matrix) in enumerate(terms):
            whole = matrix.whole if isinstance(matrix, Restricted) else matrix
            if not isinstance(whole, LocalSum):
                if isinstance(matrix, FixedMatrix) and matrix.is_diagonal:
                    self.written_diagonal[number] = matrix
                    continue
                self.others[number] = matrix
                continue
            diagonal, rest = whole.split_diagonal()
            if isinstance(matrix, Restricted):
                self.basis = matrix.basis
                diagonal = self.basis.symmetrised(diagonal)
                self.others |= {} if rest.is_zero else {number: Restricted(rest, self.basis)}
            elif not rest.is_zero:
                self.local[number] = rest
            self.diagonal |= {} if diagonal.is_zero else {number: diagonal}

    @classmethod
    def by_drive(cls, operator: Operator, backend: Backend) -> list["Terms"]:
        """One for each of the operator's drives, and last that of its static terms."""
        drives = *range(len(operator.drives)), STATIC
        groups = ([x[1:] for x in operator.driven_terms if x.drive == drive] for drive in drives)
        return [cls(terms, operator.size, backend) for terms in groups]

    @cached_property
    def hops(self) -> Hops:
        return Hops(list(self.local.values()), self.backend)

    @cached_property
    def diagonal_hops(self) -> Hops:
        return Hops(list(self.diagonal.values()), self.backend)

    @cached_property
    def norm_bounds(self) -> dict[int, float]:
        """Of the fixed matrices that are not among the diagonal terms."""
        matrices = {**self.local, **self.others}.items()
        return {k: x.norm_bound(self.backend) for k, x in matrices if not isinstance(x, Varying)}


class Combination:
    """Those terms at some points, which are on the host."""

    def __init__(self, terms: Terms, points: Points) -> None:
        self.terms, self._backend, self._xp = terms, terms.backend, terms.backend.xp
        columns = [points.value(amplitude) for amplitude in terms.amplitudes]
        self.amplitudes = np.array(columns).reshape(len(columns), len(points)).T
        self._on_device = Points(points.grid, points.numbers, self._backend)

    def _of(self, numbers: Sequence[int]) -> np.ndarray:
        """The amplitudes of some terms (points, terms), or only (1, terms) if all points agree."""
        chosen = self.amplitudes[:, list(numbers)]
        return chosen[:1] if (chosen == chosen[:1]).all() else chosen

    @cached_property
    def diagonal(self) -> Array | None:
        """The sum (points or 1, n) of the diagonal terms."""
        total = self._local_diagonal() if self.terms.diagonal else None
        for number, matrix in self.terms.written_diagonal.items():
            term = self._xp.asarray(self._of([number]) * matrix.diagonal(), complex)
            total = term if total is None else total + term
        return total

    def _local_diagonal(self) -> Array:
        terms, xp = self.terms, self._xp
        hops = terms.diagonal_hops
        coefficients = hops.with_amplitudes(self._of(list(terms.diagonal)))
        if terms.basis is None:
            return hops.apply(coefficients, xp.ones((len(coefficients), 1, terms.size), complex))[
                :, 0
            ]
        states, pairs = (
            terms.basis.representatives(self._backend)[0],
            zip(hops.hops, coefficients.T, strict=True),
        )
        return sum_of(x[:, None] * hops.sources(hop, states)[1] for hop, x in pairs)

    @cached_property
    def _coefficients(self) -> Array:
        return self.terms.hops.with_amplitudes(self._of(list(self.terms.local)))

    @cached_property
    def _weights(self) -> Array:
        return self._xp.asarray(self.amplitudes)[:, :, None, None]

    def apply(self, states: Array) -> Array:
        """M x for states x (points, columns, n)."""
        total = self.terms.hops.apply(self._coefficients, states, self.diagonal)
        for number, matrix in self.terms.others.items():
            if isinstance(matrix, Varying):
                image = matmul(self._on_device.matrix(matrix), states.swapaxes(1, 2), self._xp)
            else:
                image = matrix.apply(states.swapaxes(1, 2), self._backend)
            total += self._weights[:, number] * image.swapaxes(1, 2)
        return total

    def measure(self, states: Array) -> Array:
        """⟨x|M|x⟩ (points, columns)."""
        if self.terms.others:
            return (states.conj() * self.apply(states)).sum(axis=2)
        return self.terms.hops.measure(self._coefficients, states, self.diagonal)

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """A real centre (points,), and a bound (points,) on the norm of M minus that."""
        to_host, zeros = self._backend.to_host, np.zeros(len(self.amplitudes))
        centre, radius = zeros, zeros.copy()
        if self.diagonal is not None:
            low, high = (
                to_host(x(axis=1)) for x in (self.diagonal.real.min, self.diagonal.real.max)
            )
            centre, radius = zeros + (low + high) / 2, zeros + (high - low) / 2
            radius += to_host(abs(self.diagonal.imag).max(axis=1))
        for number, matrix in {**self.terms.local, **self.terms.others}.items():
            if isinstance(matrix, Varying):
                sizes = abs(self._on_device.matrix(matrix))
                bound = np.sqrt(
                    to_host(sizes.sum(axis=1).max(axis=1) * sizes.sum(axis=2).max(axis=1))
                )
            else:
                bound = self.terms.norm_bounds[number]
            radius += abs(self.amplitudes[:, number]) * bound
        return centre, radius

    @property
    def norm(self) -> np.ndarray:
        centre, radius = self.extent
        return np.asarray(abs(centre) + radius)


class LocalExpectation:
    """An operator O(t) at some points, to be measured in states."""

    def __init__(self, operator: Operator, terms: Sequence[Terms], points: Points) -> None:
        """The terms are the operator's, from `Terms.by_drive`."""
        self.drives, self._xp = operator.drives, terms[0].backend.xp
        self._inputs = self.drives.inputs(points)
        self.parts = [Combination(x, points) for x in terms]

    def __call__(self, states: Array, time: np.ndarray) -> Array:
        """⟨x|O(t)|x⟩ (points, columns) for states (points, columns, n) and times (points,)."""
        *driven, static = self.parts
        total = static.measure(states)
        for part, values in zip(driven, self.drives.values(self._inputs, time, np), strict=True):
            total += self._xp.asarray(values)[:, None] * part.measure(states)
        return total
