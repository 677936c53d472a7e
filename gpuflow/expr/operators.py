"""Operators as sums of a real coefficient, which may depend on t, times a matrix, which may not."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import matrices, real
from gpuflow.expr.drives import Drives
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.matrix_functions import function_of, inverse
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar, total
from gpuflow.expr.subsystems import Subsystem, Subsystems, after
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix, WrittenOut

# A product with more terms than this is multiplied out at each point instead of symbolically.
_EXPANDED_TERMS = 256
STATIC = -1


class Term(NamedTuple):
    """f_drive(t, point) amplitude(point) matrix(point)."""

    drive: int  # an index into the operator's drives, or STATIC
    amplitude: Real
    matrix: Matrix


def check_size(size: int) -> int:
    limits.require_within(size, limits.MATRIX_SIZE, f"a matrix of size {size:,} is")
    return size


def check_space(size: int, is_local: bool) -> int:
    """The size of an operator that is sparse, or even a sum of local terms."""
    most = limits.SPACE_SIZE if is_local else limits.VECTOR_SIZE
    limits.require_within(size, most, f"a matrix of size {size:,} is")
    return size


def _check_terms(count: int) -> None:
    limits.require_within(count, limits.OPERATOR_TERMS, f"the operator has {count:,} terms,")


def split_time(coefficient: Real) -> tuple[Real, Real]:
    """A coefficient as its factors with t, the drive, times those without, the amplitude."""
    parts = real.factors(coefficient)
    return (
        real.multiply(*(part for part in parts if part.timed)),
        real.multiply(*(part for part in parts if not part.timed)),
    )


@dataclass(frozen=True, eq=False)
class Operator:
    size: int
    terms: dict[Real, Matrix]
    subsystems: Subsystems = frozenset()

    @classmethod
    def collect(cls, size: int, terms: Iterable[tuple[Real, Matrix]]) -> "Operator":
        """Sum terms, merging those whose coefficients differ only by a constant factor."""
        groups: dict[Real, list[tuple[Real, Matrix]]] = defaultdict(list)
        for coefficient, matrix in terms:
            factor, rest = real.split_constant(coefficient)
            if factor:
                group = groups[rest]
                group.append((ONE, matrices.scaled(matrix, factor)))
                if len(group) == 2 and all(isinstance(m, FixedMatrix) for _, m in group):
                    groups[rest] = [(ONE, matrices.combination(group))]
        _check_terms(len(groups))
        merged = {rest: matrices.combination(group) for rest, group in groups.items()}
        nonzero = {c: m for c, m in merged.items() if isinstance(m, Varying) or not m.is_zero}
        return cls(size, nonzero)

    @classmethod
    def of(cls, matrix: Any) -> "Operator":
        """From a `Matrix`, or a NumPy or SciPy array."""
        size = matrix.shape[0]
        if not isinstance(matrix, Matrix):
            check_space(size, is_local=False) if sparse.issparse(matrix) else check_size(size)
            matrix = WrittenOut(matrix)
        return cls.collect(size, [(ONE, matrix)])

    @classmethod
    def identity(cls, size: int) -> "Operator":
        return cls.of(LocalSum.identity(check_space(size, is_local=True)))

    def on(self, subsystems: Iterable[Subsystem]) -> "Operator":
        """The same operator, known to act on these."""
        subsystems = frozenset(subsystems)
        return self if subsystems == self.subsystems else replace(self, subsystems=subsystems)

    def with_terms(self, terms: Iterable[tuple[Real, Matrix]]) -> "Operator":
        """Another operator on the same space."""
        return Operator.collect(self.size, terms).on(self.subsystems)

    @property
    def timed(self) -> bool:
        return any(coefficient.timed for coefficient in self.terms)

    @cached_property
    def drives(self) -> Drives:
        found = (split_time(coefficient)[0] for coefficient in self.terms)
        return Drives([drive for drive in dict.fromkeys(found) if drive != ONE])

    @cached_property
    def driven_terms(self) -> list[Term]:
        """The terms, with each coefficient split into drive and amplitude; static ones first."""
        numbers = {ONE: STATIC} | {drive: j for j, drive in enumerate(self.drives.functions)}
        split = ((*split_time(coefficient), matrix) for coefficient, matrix in self.terms.items())
        terms = (Term(numbers[drive], amplitude, matrix) for drive, amplitude, matrix in split)
        return sorted(terms, key=lambda term: term.drive)

    def scaled(self, factor: Scalar) -> "Operator":
        return self.with_terms(
            (
                (real.multiply(part, coefficient), matrices.scaled(matrix, unit))
                for part, unit in ((factor.re, 1), (factor.im, 1j))
                if part != ZERO
                for coefficient, matrix in self.terms.items()
            )
        )

    def rearranged(self, how: str) -> "Operator":
        return self.with_terms((c, matrices.rearranged(m, how)) for c, m in self.terms.items())

    def at_time(self, time: Real) -> "Operator":
        return self.with_terms((real.at_time(c, time), m) for c, m in self.terms.items())

    def by_drive(self) -> "Operator":
        """Sum the terms that share a function of t."""
        groups = defaultdict(list)
        for coefficient, matrix in self.terms.items():
            drive, amplitude = split_time(coefficient)
            groups[drive].append((amplitude, matrix))
        return Operator(self.size, {d: matrices.combination(g) for d, g in groups.items()})

    def as_matrix(self, purpose: str) -> Matrix:
        if self.timed:
            raise WorkflowError(f"{purpose} needs an operator without t")
        return self.by_drive().terms.get(ONE, LocalSum.identity(self.size) * 0)

    def split_number(self) -> tuple[Scalar, "Operator"]:
        """The varying multiples of the identity among the terms, as one number; and the others."""
        numbers, rest = [], {}
        for coefficient, matrix in self.terms.items():
            entries = np.empty(0)
            if coefficient != ONE and isinstance(matrix, FixedMatrix) and matrix.is_diagonal:
                entries = np.unique(matrix.diagonal())
            if len(entries) == 1:
                numbers.append(Scalar(coefficient) * Scalar.of(complex(entries[0])))
            else:
                rest[coefficient] = matrix
        return total(numbers), replace(self, terms=rest)

    def function(self, name: str) -> "Operator":
        return self.with_terms(
            [(ONE, function_of(name, self.as_matrix(f"the matrix function {name}")))]
        )

    def entry(self, row: int, column: int) -> Scalar:
        def of(matrix: Matrix) -> Scalar:
            if isinstance(matrix, FixedMatrix):
                return Scalar.of(complex(matrix.entries[row, column]))
            return Scalar(*(real.entry(matrix, (row, column), part) for part in ("real", "imag")))

        return total([Scalar(coefficient) * of(m) for coefficient, m in self.terms.items()])

    def __matmul__(self, other: "Operator") -> "Operator":
        product = _bilinear(matrices.product, common_size([self, other]), self, other)
        return product.on(self.subsystems | other.subsystems)

    def inverse(self, accuracy: float) -> "Operator":
        return self.with_terms([(ONE, inverse(self.as_matrix("a negative power"), accuracy))])

    def __pow__(self, exponent: int) -> "Operator":
        """The exponent must not be negative."""
        if exponent < 2:
            return self if exponent else Operator.identity(self.size)
        half = self ** (exponent // 2)
        return half @ half @ self if exponent % 2 else half @ half


def common_size(operators: Sequence[Operator]) -> int:
    sizes = list(dict.fromkeys(operator.size for operator in operators))
    if len(sizes) > 1:
        raise WorkflowError(
            f"operators must have the same size, but one is {sizes[0]} x {sizes[0]} "
            f"and another {sizes[1]} x {sizes[1]}"
        )
    return sizes[0]


def add(operators: Sequence[Operator]) -> Operator:
    terms = (term for operator in operators for term in operator.terms.items())
    return Operator.collect(common_size(operators), terms).on(subsystems_of(operators))


def subsystems_of(operators: Iterable[Operator]) -> Subsystems:
    """Those of operators on one space."""
    return frozenset().union(*(operator.subsystems for operator in operators))


def kron(*operators: Operator) -> Operator:
    befores = accumulate((x.size for x in operators), mul, initial=1)
    placed = (after(before, x.subsystems) for x, before in zip(operators, befores, strict=False))
    return _tensor_product(operators).on(frozenset().union(*placed))


def _tensor_product(operators: Sequence[Operator]) -> Operator:
    size = math.prod(operator.size for operator in operators)
    if size > limits.MATRIX_SIZE:
        if (on_a_lattice := _as_sites(operators, check_space(size, is_local=True))) is not None:
            return on_a_lattice
        check_size(size)
    return reduce(lambda a, b: _bilinear(matrices.kron, a.size * b.size, a, b), operators)


def _as_sites(operators: Sequence[Operator], size: int) -> Operator | None:
    """Their tensor product as local terms, if each is one site, or a lattice, of equal levels."""
    fixed = [matrix for operator in operators for matrix in operator.terms.values()]
    acting = [x for x in fixed if not isinstance(x, LocalSum) or any(x.terms)]
    levels = min(
        (x.levels if isinstance(x, LocalSum) else x.shape[0] for x in acting if x.shape[0] > 1),
        default=2,
    )
    counts = [round(math.log(operator.size, levels)) for operator in operators]
    product, sites = Operator.identity(size), sum(counts)
    for operator, count, first in zip(operators, counts, accumulate([0, *counts]), strict=False):
        terms = []
        for coefficient, matrix in operator.terms.items():
            if not isinstance(matrix, FixedMatrix) or levels**count != operator.size:
                return None
            if (
                matrix.is_diagonal
                and not isinstance(matrix, LocalSum)
                and len(x := np.unique(matrix.diagonal())) == 1
            ):
                matrix = LocalSum.identity(operator.size) * x[0]
            if isinstance(matrix, LocalSum) and (matrix.levels == levels or not any(matrix.terms)):
                moved = (
                    (tuple((first + i, x) for i, x in term), c) for term, c in matrix.terms.items()
                )
                terms.append((coefficient, LocalSum(sites, levels, moved)))
            elif count == 1:
                terms.append((coefficient, LocalSum.on_site(matrix, first, sites)))
            else:
                return None
        product = product @ Operator.collect(size, terms)
    return product


def on_sites(run: Sequence[Operator], first: int, sites: int) -> Operator:
    """The product of operators on neighbouring sites from `first` on, wrapping round the end."""
    placed = []
    for site, operator in enumerate(run, first):
        fixed = {c: m for c, m in operator.terms.items() if isinstance(m, FixedMatrix)}
        if len(fixed) == len(operator.terms) and sites > 1 and operator.size > 1:
            terms = ((c, LocalSum.on_site(m, site % sites, sites)) for c, m in fixed.items())
            subsystems = after(operator.size ** (site % sites), operator.subsystems)
            placed.append(Operator.collect(operator.size**sites, terms).on(subsystems))
    if len(placed) == len(run):
        return reduce(Operator.__matmul__, placed)
    wrapped = max(0, first + len(run) - sites)
    head, tail = run[len(run) - wrapped :], run[: len(run) - wrapped]
    idle = first - wrapped, sites - first - len(tail)
    gaps = [Operator.identity(run[0].size ** count) for count in idle]
    return kron(*head, gaps[0], *tail, gaps[1])


def _bilinear(
    pair: Callable[[Matrix, Matrix], Matrix], size: int, a: Operator, b: Operator
) -> Operator:
    is_many = len(a.terms) * len(b.terms) > max(_EXPANDED_TERMS, len(a.terms), len(b.terms))
    if is_many and size <= limits.MATRIX_SIZE:
        a, b = a.by_drive(), b.by_drive()
    _check_terms(len(a.terms) * len(b.terms))
    return Operator.collect(
        size,
        ((real.multiply(c, d), pair(m, n)) for c, m in a.terms.items() for d, n in b.terms.items()),
    )
