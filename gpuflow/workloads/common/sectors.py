"""The key `sector`: symmetries and their values."""

from collections.abc import Sequence
from typing import Any

from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.values import as_scalar, not_constant
from gpuflow.expr.matrices import Varying
from gpuflow.inputs.names import Namespace
from gpuflow.keys import Expression, Model
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.sectors import eigenspace
from gpuflow.workloads.common.swept import name_of, operator_at


class Symmetry(Model):
    operator: Expression
    """A constant operator that commutes with the Hamiltonian."""
    value: Expression
    """One of its eigenvalues."""


def symmetry_expressions(sector: Sequence[Symmetry] | None) -> dict[Key, Any]:
    return {("sector", i, key): x for i, symmetry in enumerate(sector or []) for key, x in symmetry}


def symmetries_of(names: Namespace, size: int, count: int) -> list[tuple[FixedMatrix, complex]]:
    """The operators and values of the `count` entries of `sector`."""
    symmetries = []
    for i in range(count):
        operator = operator_at(names, size, "sector", i, "operator")
        with blame("sector", i, "operator"):
            if isinstance(matrix := operator.as_matrix("a symmetry"), Varying):
                raise not_constant("a symmetry", matrix)
        with blame("sector", i, "value"):
            number = as_scalar(names.values[name_of(("sector", i, "value"))], "it")
            if number.timed:
                raise WorkflowError("it cannot depend on the time t")
            if (value := number.constant) is None:
                raise not_constant("it", number.re, number.im)
        symmetries.append((matrix, value))
    return symmetries


def embedding_of(
    names: Namespace, size: int, count: int, most: int, key: Key, hint: str = ""
) -> FixedMatrix | None:
    """The orthonormal columns of the eigenspace that the `count` entries of `sector` name, if any.

    It may have `most` states, or else the key is blamed, with a hint how to get past that.
    """
    symmetries, embedding = symmetries_of(names, size, count), None
    for i in range(count):
        with blame("sector", i, "value"):
            embedding = eigenspace(symmetries[: i + 1])
            if not embedding.shape[1]:
                others = " together with those before" if i > 0 else ""
                raise WorkflowError(f"no state has this eigenvalue{others}, among {size:,}")
    size, subject = (
        (size, "the system") if embedding is None else (embedding.shape[1], "the sector")
    )
    if size > most:
        power = f" = 2^{size.bit_length() - 1}" if size.bit_count() == 1 else ""
        raise WorkflowError(
            f"{subject} has {size:,}{power} states, over the limit of {most:,}{hint}",
            ("sector",) if symmetries else key,
        )
    return embedding
