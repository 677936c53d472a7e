"""What `eig` and `svd` share: matrices from an expression over a sweep, or from an input stack."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch, Reader, Workload
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import Value, as_list, as_operator, is_list
from gpuflow.expr.matrices import Matrix
from gpuflow.expr.matrix_functions import holds_inverse
from gpuflow.expr.operators import Operator, check_size
from gpuflow.expr.points import Points
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.arrays.formats import reading
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import Definition, Namespace, to_syntax, written_definitions
from gpuflow.inputs.settings import SweepSettings
from gpuflow.inputs.stacks import Stack, StackInput, open_stack
from gpuflow.keys import Expression
from gpuflow.linalg.dispatch import working_type
from gpuflow.outputs import Arrays
from gpuflow.workloads.common import stacked, swept
from gpuflow.workloads.common.swept import Computation, name_of

_SAMPLE_ENTRIES = 2**21
_SAMPLE_MATRICES = 4096


class MatrixSettings(SweepSettings):
    matrix: Expression = None
    """An expression over the sweep."""
    input: StackInput = None
    """A stack whose last two dimensions are the matrix."""


@dataclass(frozen=True)
class Matrices:
    """What a worker needs to have a batch of them."""

    shape: tuple[int, int]
    dtype: np.dtype  # one of the four
    grid: Grid | None = None
    expression: Matrix | None = None

    def at(self, batch: Batch, backend: Backend) -> Array:
        if self.grid is None or self.expression is None:
            return backend.xp.asarray(batch.inputs["matrices"]).astype(self.dtype, copy=False)
        found = Points(self.grid, batch.points, backend).matrix(self.expression)
        found = found[..., : self.shape[0], : self.shape[1]].astype(self.dtype, copy=False)
        return backend.xp.broadcast_to(found, (len(batch.points), *self.shape))


def source_of(
    settings: MatrixSettings, document: Document, expressions: Mapping[Key, Any]
) -> "SweptSource | StackSource":
    """`expressions` are the workload's own, which may use the sweep's names."""
    if (settings.matrix is None) == (settings.input is None):
        key = () if settings.input is None else ("input",)
        raise WorkflowError(f"the {settings.workflow} workflow needs either matrix or input", key)
    if settings.input is None:
        return SweptSource(settings, document, {("matrix",): settings.matrix, **expressions})
    unusable = [(key,) for key in ("sweep", "parameters", "operators") if getattr(settings, key)]
    if keys := [*unusable, *expressions]:
        raise WorkflowError("this goes with matrix, not with input", keys[0])
    return StackSource(settings, document)


def _with_matrices(computation: Computation, matrices: Matrices, more_bytes: int) -> Computation:
    summary = "{} x {} matrices of {}, ".format(*matrices.shape, matrices.dtype.name)
    cost = computation.cost._replace(working_bytes=computation.cost.working_bytes + more_bytes)
    return computation._replace(summary=summary + computation.summary, cost=cost)


def _sample_size(entries: int) -> int:
    return min(_SAMPLE_MATRICES, max(1, _SAMPLE_ENTRIES // entries))


class SweptSource:
    key = ("matrix",)

    def __init__(
        self, settings: MatrixSettings, document: Document, expressions: Mapping[Key, Any]
    ) -> None:
        self._settings, self._document, self._keys = settings, document, list(expressions)
        definitions = written_definitions(settings)
        for key, expression in expressions.items():
            definitions[name_of(key)] = Definition(key, to_syntax(expression, *key))
        self.names = Namespace(settings, definitions, Files(document.folder))
        self.names.refuse_unused(document.added)
        with blame(*self.key):
            operator, shape = _padded(self.names.values[name_of(self.key)])
            check_size(operator.size)
            expression, grid = operator.as_matrix("a sweep of matrices"), self.names.grid
        self._entries = max(operator.size**2, getattr(expression, "peak_entries", 0))
        with np.errstate(all="ignore"):
            dtype = Points(grid, np.zeros(1, int), CPU).matrix(expression).dtype
        self.matrices = Matrices(shape, dtype, grid, expression)
        self._revision = 2 if holds_inverse(expression) else 1

    def sample(self) -> tuple[np.ndarray, Callable[[int], str]]:
        """Some of the matrices, and how to say where one of them is."""
        grid = self.names.grid
        numbers = grid.sample(max(2, _sample_size(self._entries)))
        with np.errstate(all="ignore"):
            found = self.matrices.at(Batch(numbers, {}), CPU)
        return found, lambda row: f" at {grid.describe(numbers[row])}" if grid.axes else ""

    def workload(self, computation: Computation) -> Workload:
        computation = _with_matrices(computation, self.matrices, 48 * self._entries)
        computation = computation._replace(revision=self._revision)
        return swept.workload(self._settings, self._document, self.names, self._keys, computation)


def _padded(value: Value) -> tuple[Operator, tuple[int, int]]:
    """Operators are square, so a table that is not gets zeros, to be cut off again."""
    if isinstance(value, Scalar):
        return Operator.identity(1).scaled(value), (1, 1)
    if isinstance(value, np.ndarray) and value.ndim == 2 and value.size:
        rows, columns = value.shape
        size = Operator.identity(max(rows, columns)).size
        return Operator.of(np.pad(value, ((0, size - rows), (0, size - columns)))), (rows, columns)
    if isinstance(value, tuple) and value and all(map(is_list, value)):
        table: list[tuple[Value, ...]] = [as_list(row, "each row") for row in value]
        rows, columns = len(table), len(table[0])
        if columns and all(len(row) == columns for row in table):
            size, zero = Operator.identity(max(rows, columns)).size, Scalar.of(0)
            table += [()] * (size - rows)
            square = tuple(row + (zero,) * (size - len(row)) for row in table)
            return as_operator(square, "it"), (rows, columns)
    operator = as_operator(value, "it")
    return operator, (operator.size, operator.size)


class StackSource:
    key = ("input",)

    def __init__(self, settings: MatrixSettings, document: Document) -> None:
        self._settings, self._document = settings, document
        with blame(*self.key):
            self._stack = open_stack(settings.input, document.folder)
            if not self._stack.entries:
                raise WorkflowError("the array is empty: it has no blocks")
        dtype = working_type(self._stack.dtype)
        assert dtype is not None
        self.matrices = Matrices(self._stack.shape, dtype)

    def sample(self) -> tuple[np.ndarray, Callable[[int], str]]:
        """The first few matrices, and how to say where one of them is."""
        stack, room = self._stack, _sample_size(math.prod(self._stack.shape))
        box: list[int] = []
        for size in reversed(stack.sizes.values()):
            box.insert(0, min(size, room))
            room //= box[0]
        with blame(*self.key), reading("it", "."):
            found = stack.read([slice(length) for length in box])

        def where(row: int) -> str:
            index = zip(stack.sizes, np.unravel_index(row, box) if box else (), strict=True)
            return f" at {', '.join(f'{dim}[{i}]' for dim, i in index)}" if box else ""

        return found.reshape(-1, *stack.shape).astype(self.matrices.dtype), where

    def workload(self, computation: Computation) -> Workload:
        stack, settings = self._stack, self._settings
        computation = _with_matrices(computation, self.matrices, 2 * stack.matrix_bytes)
        decisive = {"input": stack.identity, **computation.decisive}
        paths = (*stack.paths, *self._document.own_path)
        with blame(*self.key):
            coordinates = stacked.coordinates(
                stack.sizes, stack.labels, computation.outputs, stack.names
            )
        return Workload(
            name=settings.workflow,
            summary=computation.summary,
            sizes=stack.sizes,
            outputs=computation.outputs,
            coordinates=coordinates,
            solver=computation.solver,
            cost=computation.cost,
            provenance=stacked.provenance(settings, decisive, {"input": stack}, paths),
            reader=Reader(
                partial(_read, stack), stack.matrix_bytes, stack.chunks, stack.paths, stack.is_lazy
            ),
        )


def _read(stack: Stack, region: Sequence[slice]) -> Arrays:
    return {"matrices": stack.read(region)}
