"""`lowest` and `in_eigenbasis`: keeping only the lowest levels of a static Hamiltonian."""

import math
from collections.abc import Callable

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import dagger, frobenius, with_fixed_phases
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_count, as_operator, grid_of
from gpuflow.expr.matrices import Matrix, Varying, on_device, recipe
from gpuflow.expr.matrix_functions import HALF_THE_DIGITS
from gpuflow.expr.operators import Operator, common_size
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.sketches import HERMITIAN_WITHIN, is_hermitian
from gpuflow.expr.subsystems import Subsystem
from gpuflow.operators.matrix import FixedMatrix, WrittenOut


def lowest(H: Value, k: Value) -> Operator:  # noqa: N803
    matrix, count = _checked("lowest", H, k)
    if isinstance(matrix, Varying):
        return Operator.of(recipe(_energies, (count, count), matrix, count))
    return Operator.of(_of_fixed(_energies, matrix, count))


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
        basis = WrittenOut(_of_fixed(_vectors, matrix, count))

    def seen(term: Matrix) -> Matrix:
        if isinstance(term, FixedMatrix) and isinstance(basis, FixedMatrix):
            return basis.adjoint() @ (term @ basis)
        return recipe(_between, (count, count), basis, term)

    found = Operator.collect(count, ((c, seen(term)) for c, term in operator.terms.items()))
    if isinstance(basis, FixedMatrix):
        return found
    inner = as_operator(H, "it").subsystems
    return found.on([Subsystem("eigenbasis", count, matrix=basis, inner=inner)])


def _checked(function: str, hamiltonian: Value, k: Value) -> tuple[Matrix, int]:
    operator = as_operator(hamiltonian, f"the H of {function}")
    matrix = operator.as_matrix(function)
    if not is_hermitian(operator, grid_of(matrix) if isinstance(matrix, Varying) else grid_of()):
        raise WorkflowError(f"the H of {function} must be Hermitian, but differs from its adjoint")
    return matrix, as_count(k, "the number of levels", 1, operator.size)


def _of_fixed(part: Callable[..., Array], matrix: FixedMatrix, count: int) -> Array:
    found = part(CPU, matrix.dense()[None], count)[0]
    if np.isnan(found).any():
        raise WorkflowError(
            f"levels {count - 1} and {count} of its H are degenerate, so either could be among "
            f"the lowest {count}; keep more levels, or fewer"
        )
    return found


def _lowest_levels(backend: Backend, stack: Array, count: int) -> tuple[Array, Array]:
    """NaN where H is not Hermitian, which a sample of the grid may have missed.

    Also where the cut goes through a degenerate level. Rounding turns the kept states by its own
    size over the gap, and half of the digits must be left.
    """
    xp, adjoint = backend.xp, dagger(stack)
    is_good = frobenius(stack - adjoint, xp) <= 100 * HERMITIAN_WITHIN * frobenius(stack, xp)
    values, vectors = backend.eigh(
        xp.where(is_good[:, None, None], (stack + adjoint) / 2, math.nan)
    )
    if count < values.shape[1]:
        gap, rounding = values[:, count] - values[:, count - 1], EPSILON * abs(values).max(axis=1)
        values[~(HALF_THE_DIGITS * gap > rounding)] = math.nan
    return values[:, :count], vectors[:, :, :count] + 0 * values[:, :1, None]


def _energies(backend: Backend, stack: Array, count: int) -> Array:
    return _lowest_levels(backend, stack, count)[0][:, :, None] * backend.xp.eye(count)


def _vectors(backend: Backend, stack: Array, count: int) -> Array:
    return with_fixed_phases(_lowest_levels(backend, stack, count)[1], backend.xp)


def _between(backend: Backend, basis: Array, matrix: Array) -> Array:
    basis = on_device(basis, backend)
    return dagger(basis) @ (on_device(matrix, backend) @ basis)
