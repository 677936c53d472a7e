"""The built-in names. A function's Python signature is its signature in expressions."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import operators, scalar
from gpuflow.expr.language import algebra, disorder, eigenbasis, sampled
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
)
from gpuflow.expr.operators import Operator, common_size, on_sites
from gpuflow.expr.scalar import Scalar


def _band(values: np.ndarray, offset: int = 0) -> Operator:
    size = len(values) + abs(offset)
    return Operator.of(sparse.diags_array(values, offsets=offset, shape=(size, size), dtype=None))


def _eye(n: Value, k: Value = Scalar.of(0)) -> Value:  # noqa: B008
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
    numbers = [x for x in (a, *more) if isinstance(x, Scalar)]
    factors = [as_operator(x, "each factor") for x in (a, *more) if not isinstance(x, Scalar)]
    operators.check_size(math.prod(factor.size for factor in factors))
    return algebra.product([*numbers, operators.kron(*factors)] if factors else numbers)


def _site_count(length: Value, states: int) -> int:
    count = as_count(length, "the number of sites", 1, limits.MATRIX_SIZE)
    if count * math.log2(states) > math.log2(limits.MATRIX_SIZE):
        raise WorkflowError(
            f"{count} sites give a matrix of size {states}^{count}, "
            f"over the limit of {limits.MATRIX_SIZE:,}"
        )
    return count


def _site(op: Value, i: Value, L: Value) -> Value:  # noqa: N803
    operator = as_operator(op, "the first argument of site")
    count = _site_count(L, operator.size)
    site = as_position(i, "the site", count)
    return algebra.choose(site, lambda k: on_sites([operator], k, count))


def _lattice(closed: bool, L: Value, a: Value, *more: Value) -> Operator:  # noqa: N803
    run = [as_operator(x, "each argument after the number of sites") for x in (a, *more)]
    count = _site_count(L, common_size(run))
    if closed and len(run) > count:
        raise WorkflowError(f"a ring of {count} sites has no room for {len(run)} operators")
    firsts = range(count if closed else count - len(run) + 1)
    nothing = Operator(run[0].size ** count, {})
    return operators.add([nothing, *(on_sites(run, first, count) for first in firsts)])


def _reflection(L: Value, d: Value = Scalar.of(2)) -> Operator:  # noqa: B008, N803
    levels = as_size(d, "the number of levels")
    count = _site_count(L, levels)
    states = np.arange(levels**count)
    mirrored = states.reshape((levels,) * count).T.ravel() if levels > 1 else states
    return Operator.of(sparse.coo_array((np.ones(len(states)), (mirrored, states))))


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
    "destroy": lambda n: _band(np.sqrt(np.arange(1, as_size(n))), 1),
    "number": lambda n: _band(np.arange(as_size(n), dtype=float)),
    "jx": partial(_spin, "x"),
    "jy": partial(_spin, "y"),
    "jz": partial(_spin, "z"),
    "diag": _diag,
    "site": _site,
    "chain": partial(_lattice, False),
    "ring": partial(_lattice, True),
    "reflection": _reflection,
    "transmon": partial(transmon, "energies"),
    "transmon_charge": partial(transmon, "charge"),
    "fluxonium": partial(fluxonium, "energies"),
    "fluxonium_phase": partial(fluxonium, "phase"),
    "fluxonium_charge": partial(fluxonium, "charge"),
    "lowest": eigenbasis.lowest,
    "in_eigenbasis": eigenbasis.in_eigenbasis,
}
