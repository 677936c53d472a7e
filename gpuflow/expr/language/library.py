"""The built-in names. A function's Python signature is its signature in expressions."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import operators, scalar
from gpuflow.expr.language import algebra, disorder, eigenbasis, lattices, sampled, vectors
from gpuflow.expr.language.fluxonium import fluxonium
from gpuflow.expr.language.transmon import transmon
from gpuflow.expr.language.values import (
    Value,
    as_constant,
    as_count,
    as_list,
    as_operator,
    as_position,
    as_size,
    as_whole,
    from_entries,
    is_list,
)
from gpuflow.expr.operators import Operator
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.subsystems import Subsystem
from gpuflow.operators.matrix import band


def _band(values: np.ndarray, offset: int = 0) -> Operator:
    return Operator.of(band(values, offset))


def _destroy(n: Value) -> Operator:
    size = as_size(n)
    return _band(np.sqrt(np.arange(1, size)), 1).on([Subsystem("ladder", size)])


def _eye(n: Value, k: Value = Scalar.of(0)) -> Value:  # noqa: B008
    if k == Scalar.of(0) and as_constant(n, "a matrix's size") > limits.MATRIX_SIZE:
        return Operator.identity(as_count(n, "a matrix's size", 1, limits.SPACE_SIZE))
    size = as_size(n)
    diagonal = as_whole(k, "the diagonal's number", -size, size)
    return algebra.choose(diagonal, lambda offset: Operator.of(sparse.eye_array(size, k=offset)))


def _ketbra(n: Value, i: Value, j: Value) -> Value:
    size = as_size(n)
    row, column = as_position(i, "the row", size), as_position(j, "the column", size)

    def unit(a: int, b: int) -> Operator:
        return from_entries(size, {(a, b): Scalar.of(1)})

    if row.axes and column.axes:  # as a product, it needs 2n terms and not n²
        ket = algebra.choose(row, lambda a: unit(a, 0))
        return algebra.multiply(ket, algebra.choose(column, lambda b: unit(0, b)))
    return algebra.choose(row, lambda a: algebra.choose(column, lambda b: unit(a, b)))


def _diag(entries: Value) -> Operator:
    values = as_list(entries, "the argument of diag")
    size = as_size(Scalar.of(len(values)))
    return from_entries(size, {(i, i): value for i, value in enumerate(values)})


def _spin(component: str, j: Value) -> Operator:
    spin = as_constant(j, "the spin j")
    if spin > limits.MATRIX_SIZE:
        raise WorkflowError(
            f"the spin j = {spin:g} is over the limit of {limits.MATRIX_SIZE:,} levels"
        )
    if spin < 0 or abs(2 * spin - round(2 * spin)) > 1e-9:
        raise WorkflowError(f"the spin j must be one of 0, 1/2, 1, ..., but is {spin:g}")
    size = as_size(Scalar.of(2 * spin + 1))
    m = (size - 1) / 2 - np.arange(size)
    if component == "z":
        return _band(m)
    half = _band(np.sqrt(m[0] * (m[0] + 1) - m[1:] * (m[1:] + 1)) / 2, 1)
    half = half.scaled(Scalar.of(1 if component == "x" else -1j))
    return operators.add([half, half.rearranged("dag")])


def _kron(a: Value, *more: Value) -> Value:
    if any(map(is_list, (a, *more))):
        return vectors.kron(a, *more)
    numbers = [x for x in (a, *more) if isinstance(x, Scalar)]
    factors = [as_operator(x, "each factor") for x in (a, *more) if not isinstance(x, Scalar)]
    return algebra.product([*numbers, operators.kron(*factors)] if factors else numbers)


CONSTANTS: dict[str, Value] = {
    "pi": Scalar.of(math.pi),
    "sx": Operator.of(np.array([[0, 1], [1, 0]])),
    "sy": Operator.of(np.array([[0, -1j], [1j, 0]])),
    "sz": Operator.of(np.array([[1, 0], [0, -1]])),
    "sp": Operator.of(np.array([[0, 1], [0, 0]])),
    "sm": Operator.of(np.array([[0, 0], [1, 0]])),
}

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(algebra.function, name) for name in scalar.FUNCTIONS},
    "min": partial(algebra.extreme, "minimum"),
    "max": partial(algebra.extreme, "maximum"),
    "arctan2": lambda y, x: algebra.of_reals("angle", timed=True, y=y, x=x),
    "besselj": lambda n, x: algebra.of_reals("besselj", timed=False, n=n, x=x),
    "ohmic": lambda nu, temperature: algebra.of_reals(
        "ohmic", timed=False, nu=nu, temperature=temperature
    ),
    "square": sampled.square,
    "samples": sampled.samples,
    "sum": lambda terms: algebra.add(*as_list(terms, "the argument of sum")),
    "prod": lambda factors: algebra.product(as_list(factors, "the argument of prod")),
    "uniform": disorder.uniform,
    "normal": disorder.normal,
    "uniform_matrix": disorder.uniform_matrix,
    "kron": _kron,
    "eye": _eye,
    "ketbra": _ketbra,
    "destroy": _destroy,
    "number": lambda n: _band(np.arange(as_size(n), dtype=float)),
    "jx": partial(_spin, "x"),
    "jy": partial(_spin, "y"),
    "jz": partial(_spin, "z"),
    "diag": _diag,
    "ket": vectors.ket,
    "coherent": vectors.coherent,
    "site": lattices.site,
    "chain": partial(lattices.summed, False),
    "ring": partial(lattices.summed, True),
    "fermion": lattices.fermion,
    **lattices.maps_of_sites(fermions=()),
    "transmon": partial(transmon, "energies"),
    "transmon_charge": partial(transmon, "charge"),
    "fluxonium": partial(fluxonium, "energies"),
    "fluxonium_phase": partial(fluxonium, "phase"),
    "fluxonium_charge": partial(fluxonium, "charge"),
    "lowest": eigenbasis.lowest,
    "in_eigenbasis": eigenbasis.in_eigenbasis,
}
