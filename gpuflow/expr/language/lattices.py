"""Operators on L sites of equally many levels. Site 0 is the leftmost tensor factor."""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr import operators
from gpuflow.expr.language import algebra
from gpuflow.expr.language.values import Value, as_count, as_operator, as_position, as_size
from gpuflow.expr.operators import Operator, common_size, on_sites
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.subsystems import Subsystem
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.symmetries import LatticeMap, Monomial

_TWO = Scalar.of(2)


def _site_count(length: Value, levels: int) -> int:
    count = as_count(length, "the number of sites", 1, limits.MATRIX_SIZE)
    if count * math.log2(levels) > math.log2(limits.SPACE_SIZE):
        raise WorkflowError(
            f"{count} sites give a matrix of size {levels}^{count}, over the limit of 2^62"
        )
    return count


def site(op: Value, i: Value, L: Value) -> Value:  # noqa: N803
    operator = as_operator(op, "the first argument of site")
    count = _site_count(L, operator.size)
    return algebra.choose(
        as_position(i, "the site", count), lambda k: on_sites([operator], k, count)
    )


def summed(closed: bool, L: Value, a: Value, *more: Value) -> Operator:  # noqa: N803
    run = [as_operator(x, "each argument after the number of sites") for x in (a, *more)]
    count = _site_count(L, common_size(run))
    if closed and len(run) > count:
        raise WorkflowError(f"a ring of {count} sites has no room for {len(run)} operators")
    firsts = range(count if closed else count - len(run) + 1)
    nothing = Operator(run[0].size ** count, {})
    return operators.add([nothing, *(on_sites(run, first, count) for first in firsts)])


def fermion(i: Value, L: Value) -> Value:  # noqa: N803
    count = _site_count(L, 2)

    def lowering(k: int) -> Operator:
        string = dict.fromkeys(range(k), np.diag([1.0, -1.0]))
        matrix = LocalSum.product({**string, k: np.eye(2, k=1)}, count, 2)
        return Operator.of(matrix).on([Subsystem("fermions", 2**count)])

    return algebra.choose(as_position(i, "the site", count), lowering)


def maps_of_sites(fermions: Collection[Subsystem]) -> dict[str, Callable[..., Value]]:
    """`translation` and `reflection`. On a lattice of fermions they have exchange signs."""

    def moving(order: Callable[[np.ndarray], np.ndarray], L: Value, d: Value = _TWO) -> Operator:  # noqa: N803
        levels = as_size(d, "the number of levels")
        sites = order(np.arange(_site_count(L, levels)))
        if levels == 1:
            return Operator.identity(1)
        is_fermionic = levels == 2 and any(x.size == 2 ** len(sites) for x in fermions)
        return Operator.of(LatticeMap(Monomial.moving(sites.tolist(), levels, is_fermionic)))

    return {
        "translation": partial(moving, partial(np.roll, shift=-1)),
        "reflection": partial(moving, np.flip),
    }
