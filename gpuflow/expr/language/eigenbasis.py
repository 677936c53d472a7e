"""`lowest` and `in_eigenbasis`: keeping only the lowest levels of a static Hamiltonian."""

import math

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import dagger, frobenius, with_fixed_phases
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_count, as_operator, grid_of
from gpuflow.expr.matrices import Matrix, Varying, on_device, recipe
from gpuflow.expr.operators import Operator, common_size
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.sketches import HERMITIAN_WITHIN, is_hermitian
from gpuflow.operators.matrix import FixedMatrix, WrittenOut


def lowest(H: Value, k: Value) -> Operator:  # noqa: N803
    matrix, count = _checked("lowest", H, k)
    if isinstance(matrix, Varying):
        return Operator.of(recipe(_energies, (count, count), matrix, count))
    return Operator.of(_energies(CPU, matrix.dense()[None], count)[0])


def in_eigenbasis(O: Value, H: Value, k: Value) -> Value:  # noqa: E741, N803
    matrix, count = _checked("in_eigenbasis", H, k)
    if isinstance(O, Scalar):
        return Operator.identity(count).scaled(O)
    operator = as_operator(O, "the first argument of in_eigenbasis")
    size = common_size([operator, Operator.of(matrix)])
    basis: Matrix
    if isinstance(matrix, Varying):
        basis = recipe(_vectors, (size, count), matrix, count)
    else:
        basis = WrittenOut(_vectors(CPU, matrix.dense()[None], count)[0])

    def seen(term: Matrix) -> Matrix:
        if isinstance(term, FixedMatrix) and isinstance(basis, FixedMatrix):
            return basis.adjoint() @ (term @ basis)
        return recipe(_between, (count, count), basis, term)

    return Operator.collect(count, ((c, seen(term)) for c, term in operator.terms.items()))


def _checked(function: str, hamiltonian: Value, k: Value) -> tuple[Matrix, int]:
    operator = as_operator(hamiltonian, f"the H of {function}")
    matrix = operator.as_matrix(function)
    if not is_hermitian(operator, grid_of(matrix) if isinstance(matrix, Varying) else grid_of()):
        raise WorkflowError(f"the H of {function} must be Hermitian, but differs from its adjoint")
    return matrix, as_count(k, "the number of levels", 1, operator.size)


def _diagonalised(backend: Backend, stack: Array) -> tuple[Array, Array]:
    """NaN for a matrix that is not Hermitian, which a sample of the grid may have missed."""
    xp, adjoint = backend.xp, dagger(stack)
    is_good = frobenius(stack - adjoint, xp) <= 100 * HERMITIAN_WITHIN * frobenius(stack, xp)
    return backend.eigh(xp.where(is_good[:, None, None], (stack + adjoint) / 2, math.nan))


def _energies(backend: Backend, stack: Array, count: int) -> Array:
    return _diagonalised(backend, stack)[0][:, :count, None] * backend.xp.eye(count)


def _vectors(backend: Backend, stack: Array, count: int) -> Array:
    return with_fixed_phases(_diagonalised(backend, stack)[1][:, :, :count], backend.xp)


def _between(backend: Backend, basis: Array, matrix: Array) -> Array:
    basis = on_device(basis, backend)
    return dagger(basis) @ (on_device(matrix, backend) @ basis)
