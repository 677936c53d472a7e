"""Operators within a joint eigenspace of symmetries, and whether they keep to it."""

from gpuflow.expr import matrices, operators
from gpuflow.expr.matrices import Matrix
from gpuflow.expr.operators import Operator
from gpuflow.expr.scalar import Scalar
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.sector_basis import SectorBasis, fits, restricted_to

_ROUNDING = 1e-14


def restricted(operator: Operator, embedding: FixedMatrix | None) -> Operator:
    """E† O E, for the orthonormal columns E (n, m) of a sector, if there is one."""
    if embedding is None:
        return operator

    def inside(matrix: Matrix) -> Matrix:
        if isinstance(matrix, FixedMatrix):
            return restricted_to(embedding, matrix)
        return matrices.product(embedding.adjoint(), matrices.product(matrix, embedding))

    return Operator.collect(embedding.shape[1], ((c, inside(m)) for c, m in operator.terms.items()))


def guard(h: Operator, embedding: FixedMatrix) -> Operator | None:
    """An operator that is Hermitian just where H keeps to the sector; None if H always does."""
    local = {
        c: m
        for c, m in h.terms.items()
        if isinstance(m, LocalSum) and m.is_large and fits(embedding, m)
    }
    if isinstance(embedding, SectorBasis) and len(local) == len(h.terms):
        leak = Operator.collect(h.size, ((c, embedding.leak(m)) for c, m in local.items()))
        return operators.add([h, leak]) if leak.terms else None
    projector = Operator.of(embedding @ embedding.adjoint())
    leak = operators.add([projector @ h, (h @ projector).scaled(Scalar.of(-1))])
    is_tight = all(
        isinstance(m, FixedMatrix)
        and isinstance(own := h.terms[c], FixedMatrix)
        and m.largest_entry <= _ROUNDING * own.largest_entry
        for c, m in leak.terms.items()
    )
    # The leak [P, H] is anti-Hermitian.
    return None if is_tight else operators.add([h, leak])
