"""Sums of products of one-site operators, which need not be written out to be used."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial, reduce
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.operators.hops import Hops
from gpuflow.operators.kronecker import apply_factor
from gpuflow.operators.matrix import (
    ALWAYS_DENSE,
    Action,
    FixedMatrix,
    WrittenOut,
    band,
    length,
    require_finite,
    require_writable,
)

# A product of one-site operators: for rising sites, the site and its complex matrix as bytes.
Product: TypeAlias = tuple[tuple[int, bytes], ...]

# A product with more terms than one for every so many states is cheaper written out.
_STATES_PER_TERM = 8


class LocalSum(FixedMatrix):
    """M = Σ_k c_k ⊗_i A_ki, on `sites` sites of `levels` levels. Site 0 is the slowest index."""

    def __init__(self, sites: int, levels: int, terms: Iterable[tuple[Product, complex]]) -> None:
        super().__init__((levels**sites,) * 2)
        self.sites, self.levels = sites, levels
        merged: dict[Product, complex] = {}
        for product, coefficient in terms:
            merged[product] = merged.get(product, 0) + coefficient
        self.terms = {product: c for product, c in merged.items() if c}
        require_finite(list(self.terms.values()))

    @property
    def is_large(self) -> bool:
        """Whether it is too large to be dense. It is then written out only as a last resort."""
        return self.shape[0] > limits.MATRIX_SIZE

    @classmethod
    def identity(cls, size: int) -> "LocalSum":
        return cls(1, size, [((), 1)])

    @classmethod
    def product(cls, factors: dict[int, np.ndarray], sites: int, levels: int) -> "LocalSum":
        return cls(sites, levels, [_term(factors, 1)])

    @classmethod
    def on_site(cls, matrix: FixedMatrix, site: int, sites: int) -> "LocalSum":
        return cls.product({site: matrix.dense()}, sites, matrix.shape[0])

    def factors(self, product: Product) -> dict[int, np.ndarray]:
        shape = self.levels, self.levels
        return {site: np.frombuffer(data, complex).reshape(shape) for site, data in product}

    def _lattice_with(self, other: FixedMatrix) -> "LocalSum | None":
        """One of the two whose sites serve both. A multiple of the identity fits any sites."""
        if not isinstance(other, LocalSum):
            return None
        if not any(self.terms):
            return other
        return self if not any(other.terms) or other.levels == self.levels else None

    def __add__(self, other: FixedMatrix) -> FixedMatrix:
        if not isinstance(other, LocalSum) or (lattice := self._lattice_with(other)) is None:
            return super().__add__(other)
        return LocalSum(lattice.sites, lattice.levels, [*self.terms.items(), *other.terms.items()])

    def __mul__(self, factor: complex) -> FixedMatrix:
        return LocalSum(self.sites, self.levels, [(p, c * factor) for p, c in self.terms.items()])

    def __matmul__(self, other: FixedMatrix) -> FixedMatrix:
        if not any(self.terms) and not isinstance(other, LocalSum):
            return other * self.terms.get((), 0)
        if not isinstance(other, LocalSum) or (lattice := self._lattice_with(other)) is None:
            return super().__matmul__(other)
        count = len(self.terms) * len(other.terms)
        if self.is_large:
            limits.require_within(
                count, limits.LOCAL_TERMS, f"the product has {count:,} local terms,"
            )
        elif count > max(1, self.shape[0] / _STATES_PER_TERM):
            return super().__matmul__(other)
        terms = []
        for left, c in self.terms.items():
            for right, d in other.terms.items():
                a, b = lattice.factors(left), lattice.factors(right)
                terms.append(_term(a | b | {i: a[i] @ b[i] for i in a.keys() & b.keys()}, c * d))
        return LocalSum(lattice.sites, lattice.levels, terms)

    def adjoint(self) -> FixedMatrix:
        terms = (
            _term({site: x.T.conj() for site, x in self.factors(product).items()}, c.conjugate())
            for product, c in self.terms.items()
        )
        return LocalSum(self.sites, self.levels, terms)

    @property
    def is_zero(self) -> bool:
        return not self.terms

    @property
    def is_diagonal(self) -> bool:
        return not self._off_diagonal_terms

    @cached_property
    def _off_diagonal_terms(self) -> list[Product]:
        def is_diagonal(factor: np.ndarray) -> bool:
            return bool(np.count_nonzero(factor) == np.count_nonzero(factor.diagonal()))

        return [x for x in self.terms if not all(map(is_diagonal, self.factors(x).values()))]

    def split_diagonal(self) -> tuple["LocalSum", "LocalSum"]:
        """Its diagonal terms, and the others."""
        moving = set(self._off_diagonal_terms)
        parts = (
            [x for x in self.terms.items() if (x[0] in moving) == side] for side in (False, True)
        )
        diagonal, rest = (LocalSum(self.sites, self.levels, part) for part in parts)
        return diagonal, rest

    def _sizes(self, size_of: Callable[[np.ndarray], Any]) -> np.ndarray:
        """Each term's, from those of its factors."""
        terms = self.terms.items()
        return np.array(
            [abs(c) * math.prod(map(size_of, self.factors(x).values())) for x, c in terms]
        )

    def norm_bound(self, backend: Backend) -> float:
        return float(self._sizes(partial(np.linalg.norm, ord=2)).sum())

    @property
    def root_mean_square(self) -> float:
        if not self.is_large:
            return super().root_mean_square
        # This takes the terms for orthogonal, as different products of Pauli matrices are.
        return length(self._sizes(lambda x: np.linalg.norm(x) / math.sqrt(self.levels)))

    def between_products(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """uᵀ M v (count,) for product vectors (sites, levels, count) with uᵀv = 1 on each site."""
        total = np.zeros(u.shape[2], complex)
        for product, c in self.terms.items():
            each = (
                (u[site] * (x @ v[site])).sum(axis=0) for site, x in self.factors(product).items()
            )
            total += math.prod(each, start=c)
        return total

    def mapped(
        self, change: Callable[[int, np.ndarray], tuple[int, np.ndarray]], sites: int
    ) -> "LocalSum":
        """With each factor changed, or moved to another of so many sites."""
        terms = (
            _term(dict(starmap(change, self.factors(x).items())), c) for x, c in self.terms.items()
        )
        return LocalSum(sites, self.levels, terms)

    def diagonal(self) -> np.ndarray:
        require_writable(self.shape[0])
        total = np.zeros(self.shape[0], complex)
        for product, coefficient in self.terms.items():
            term = np.full(self.shape[0], coefficient, complex)
            for site, factor in self.factors(product).items():
                term.reshape(self.levels**site, self.levels, -1)[...] *= factor.diagonal()[:, None]
            total += term
        return total if total.imag.any() else total.real

    def _action(self, backend: Backend) -> Action:
        """One launch of a kernel for all the terms is faster than one for each factor."""
        if backend.launcher is None:
            return self._apply_terms
        if not self.is_large:
            return super()._action(backend)
        return partial(Hops([self], backend).apply_to_columns, np.ones((1, 1)))

    def _apply_terms(self, columns: Array) -> Array:
        total = np.zeros(columns.shape, complex)
        for product, coefficient in self.terms.items():
            image = columns
            for site, factor in self.factors(product).items():
                image = apply_factor(factor, self.levels**site, image, np)
            total += coefficient * image
        return total

    @cached_property
    def entries(self) -> Any:
        require_writable(self.shape[0])
        if not any(self.terms):
            return band(np.full(self.shape[0], self.terms.get((), 0))).entries
        if math.prod(self.shape) <= ALWAYS_DENSE:
            return WrittenOut(self._apply_terms(np.eye(self.shape[0], dtype=complex))).entries
        total = sparse.csr_array(self.shape)
        for product, coefficient in self.terms.items():
            factors, done = [], 0
            for site, factor in self.factors(product).items():
                factors += [sparse.eye_array(self.levels ** (site - done)), factor]
                done = site + 1
            factors.append(coefficient * sparse.eye_array(self.levels ** (self.sites - done)))
            total = total + reduce(lambda a, b: sparse.kron(a, b, format="coo"), factors)
        return WrittenOut(total).entries

    def _sites_in(self, size: int) -> int:
        return round(math.log(size, self.levels))

    def separates_after(self, size: int) -> bool:
        cut = self._sites_in(size)
        is_cut_across = any(x[0][0] < cut <= x[-1][0] for x in self._off_diagonal_terms)
        return self.levels**cut == size and not is_cut_across

    def summand(self, before: int, after: int) -> FixedMatrix:
        first, end = self._sites_in(before), self._sites_in(after)
        terms = (
            (tuple((site - first, data) for site, data in product), self.terms[product])
            for product in self._off_diagonal_terms
            if first <= product[0][0] < end
        )
        return WrittenOut(LocalSum(end - first, self.levels, terms)._off_diagonal)


def _term(factors: dict[int, np.ndarray], coefficient: complex) -> tuple[Product, complex]:
    """Multiples of the identity go into the coefficient, so that equal products merge."""
    product = []
    for site, factor in sorted(factors.items()):
        require_finite(factor)
        if (factor == factor[0, 0] * np.eye(len(factor))).all():
            coefficient *= complex(factor[0, 0])
        else:
            product.append((site, (factor + 0j).tobytes()))  # adding 0 also removes any -0
    return tuple(product), coefficient
