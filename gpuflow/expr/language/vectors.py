"""Flat lists as state vectors. One of constants stays an array, however long it is."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import real, scalar
from gpuflow.expr.language.values import (
    Value,
    as_count,
    as_list,
    as_position,
    as_scalar,
    as_size,
    is_list,
    kind,
)
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.operators.matrix import FixedMatrix


def ket(n: Value, i: Value) -> Value:
    size = as_count(n, "a ket's size", 1, limits.VECTOR_SIZE)
    level = as_position(i, "the level", size)
    if level.constant is not None:
        return np.eye(1, size, int(level.constant)).ravel()
    limits.require_within(
        size, limits.LIST_LENGTH, f"a ket of size {size:,} that depends on an axis is"
    )
    return tuple(Scalar(real.equals(level, k)) for k in range(size))


def coherent(n: Value, alpha: Value) -> Value:
    """αᵏ/√k! for k < n, normalised. It is taken through logarithms, since both parts overflow."""
    size, amplitude = as_size(n), as_scalar(alpha, "alpha")
    log_roots = [math.lgamma(k + 1) / 2 for k in range(size)]
    if (number := amplitude.constant) == 0:
        return np.eye(1, size).ravel()
    if number is not None:
        logs = np.arange(size) * math.log(abs(number)) - log_roots
        entries = np.exp(logs - logs.max()) * (number / abs(number)) ** np.arange(size)
        return from_terms([(ONE, entries / np.linalg.norm(entries))])
    logarithm, modulus = scalar.log(amplitude), scalar.modulus(amplitude)
    shift = modulus * modulus * Scalar.of(-0.5)  # which keeps the entries below 1
    powers = [Scalar.of(0), *(logarithm * Scalar.of(k) for k in range(1, size))]
    terms = [scalar.exp(x + shift + Scalar.of(-y)) for x, y in zip(powers, log_roots, strict=True)]
    norm = scalar.sqrt(scalar.total([(x := scalar.modulus(term)) * x for term in terms]))
    return tuple(term / norm for term in terms)


def as_terms(vector: Value, what: str) -> dict[Real, np.ndarray]:
    """A flat list as Σ coefficient(t, point) x, with constant x."""
    if not is_list(vector):
        raise WorkflowError(f"{what} must be a flat list, but is {kind(vector)}")
    if isinstance(vector, np.ndarray):
        return {ONE: vector}
    entries = as_list(vector, what)
    terms = {ONE: np.zeros(len(entries), complex)}
    for k, entry in enumerate(entries):
        number = as_scalar(entry, f"an entry of {what}")
        for part, unit in ((number.re, 1), (number.im, 1j)):
            factor, rest = real.split_constant(part)
            if rest not in terms:
                subject = f"{what} varies in so many ways that its terms' entries are"
                limits.require_within(len(terms) * len(entries), limits.VECTOR_SIZE, subject)
                terms[rest] = np.zeros(len(entries), complex)
            terms[rest][k] += factor * unit
    return terms


def from_terms(terms: Sequence[tuple[Real, np.ndarray]]) -> Value:
    if all(coefficient == ONE for coefficient, _ in terms):
        total = reduce(np.add, (x for _, x in terms))
        return total if total.imag.any() else total.real
    length = len(terms[0][1])
    limits.require_within(
        length, limits.LIST_LENGTH, f"a list of {length:,} that depends on an axis is"
    )
    entries: list[list[Scalar]] = [[] for _ in range(length)]
    for coefficient, vector in terms:
        for k in np.flatnonzero(vector):
            entries[k].append(Scalar(coefficient) * Scalar.of(complex(vector[k])))
    return tuple(map(scalar.total, entries))


def kron(*factors: Value) -> Value:
    lists = [
        as_terms((x,) if isinstance(x, Scalar) else x, "beside a flat list, each factor")
        for x in factors
    ]
    size = math.prod(len(x[ONE]) for x in lists)
    limits.require_within(size, limits.VECTOR_SIZE, f"a list of {size:,} is")
    count = math.prod(map(len, lists))
    limits.require_within(
        count * size, 4 * limits.VECTOR_SIZE, f"{count:,} terms of {size:,} entries are"
    )
    terms = [(ONE, np.ones(1))]
    for factor in lists:
        terms = [(real.multiply(c, d), np.kron(x, y)) for c, x in terms for d, y in factor.items()]
    return from_terms(terms)


def applied(operator: Operator, vector: Value) -> Value:
    """The operator times the flat list."""
    terms = as_terms(vector, "the vector")
    if (length := len(terms[ONE])) != operator.size:
        raise WorkflowError(
            f"an operator of size {operator.size:,} cannot multiply a list of {length:,}"
        )
    fixed = {c: m for c, m in operator.terms.items() if isinstance(m, FixedMatrix)}
    if len(fixed) == len(operator.terms):
        images = [
            (real.multiply(c, d), m.apply(x[:, None])[:, 0])
            for c, m in fixed.items()
            for d, x in terms.items()
        ]
        return from_terms([(ONE, np.zeros(length)), *images])
    limits.require_within(
        length**2, limits.LIST_LENGTH, "the entries of a varying matrix that multiplies a list are"
    )
    entries = [as_scalar(x, "an entry") for x in as_list(vector, "the vector")]
    return tuple(
        scalar.total([operator.entry(i, j) * x for j, x in enumerate(entries)])
        for i in range(length)
    )
