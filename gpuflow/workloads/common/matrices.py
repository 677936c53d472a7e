"""What `eig` and `svd` share: matrices from an expression over a sweep, or from an input stack."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch, Workload
from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import Value, as_list, as_operator, is_list
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.matrix_functions import holds_inverse
from gpuflow.expr.operators import Operator, check_size
from gpuflow.expr.points import Points
from gpuflow.expr.scalar import Scalar
from gpuflow.expr.sectors import restricted
from gpuflow.inputs.arrays.formats import reading
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.labels import MATRIX_DIMS
from gpuflow.inputs.names import Definition, Namespace, to_syntax, written_definitions
from gpuflow.inputs.settings import SweepSettings
from gpuflow.inputs.stacks import StackInput
from gpuflow.keys import Expression
from gpuflow.linalg.dispatch import working_type
from gpuflow.workloads.common import stacked, swept
from gpuflow.workloads.common.broadcast import BroadcastStacks
from gpuflow.workloads.common.corrections import INVERSE
from gpuflow.workloads.common.pairing import Input, require_agreeing_coordinates
from gpuflow.workloads.common.sectors import embedding_of
from gpuflow.workloads.common.swept import Computation, name_of

_SAMPLE_ENTRIES = 2**21
_SAMPLE_MATRICES = 4096
_MATRICES = "matrices"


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
    name: str = _MATRICES  # among a batch's inputs, if there is no expression
    is_constant: bool = False  # it is known to be the same at every point

    def at(self, batch: Batch, backend: Backend) -> Array:
        """(points, rows, columns), or (1, rows, columns) if it is constant."""
        count = 1 if self.is_constant else len(batch.points)
        if self.grid is None or self.expression is None:
            given = backend.xp.asarray(batch.inputs[self.name][:count])
            return given.astype(self.dtype, copy=False)
        found = batch.on(self.grid, backend).matrix(self.expression)
        found = found[..., : self.shape[0], : self.shape[1]].astype(self.dtype, copy=False)
        return backend.xp.broadcast_to(found, (count, *self.shape))


def source_of(
    settings: MatrixSettings,
    document: Document,
    expressions: Mapping[Key, Any],
    symmetries: int = 0,
    may_stream: bool = False,
) -> "SweptSource | StackSource":
    """`expressions` are the workload's own, which may use the sweep's names.

    Among them are those of so many `symmetries`.
    """
    if (settings.matrix is None) == (settings.input is None):
        key = () if settings.input is None else ("input",)
        raise WorkflowError(f"the {settings.workflow} workflow needs either matrix or input", key)
    if settings.input is None:
        expressions = {("matrix",): settings.matrix, **expressions}
        return SweptSource(settings, document, expressions, symmetries)
    unusable = [(key,) for key in ("sweep", "parameters", "operators") if getattr(settings, key)]
    if keys := [*unusable, *expressions]:
        raise WorkflowError("this goes with matrix, not with input", keys[0][:1])
    return StackSource(settings, document, may_stream)


def _with_matrices(computation: Computation, matrices: Matrices, more_bytes: int) -> Computation:
    summary = "{} x {} matrices of {}, ".format(*matrices.shape, matrices.dtype.name)
    cost = computation.cost._replace(working_bytes=computation.cost.working_bytes + more_bytes)
    return computation._replace(summary=summary + computation.summary, cost=cost)


def _sample_size(entries: int) -> int:
    return min(_SAMPLE_MATRICES, max(1, _SAMPLE_ENTRIES // entries))


class SweptSource:
    key = ("matrix",)

    def __init__(
        self,
        settings: MatrixSettings,
        document: Document,
        expressions: Mapping[Key, Any],
        symmetries: int,
    ) -> None:
        self._settings, self._document, self._keys = settings, document, list(expressions)
        definitions = written_definitions(settings)
        for key, expression in expressions.items():
            definitions[name_of(key)] = Definition(key, to_syntax(expression, *key))
        self.names = Namespace(
            settings, definitions, Files(document.folder), system=[name_of(self.key)]
        )
        self.names.refuse_unused(document.added)
        self._entries, self._has_inverse, self.embedding = 0, False, None
        with blame(*self.key):
            self.operator, shape = _padded(self.names.values[name_of(self.key)])
        if symmetries and shape[0] == shape[1]:
            most = limits.MATRIX_SIZE
            self.embedding = embedding_of(self.names, shape[0], symmetries, most, self.key)
        with blame(*self.key):
            self.matrices = self._of(self.operator, shape)

    def paired(self, key: str) -> Matrices:
        """Another matrix of the same size at each point, from the expression under that key."""
        operator = swept.operator_at(self.names, self.operator.size, key)
        with blame(key):
            found = self._of(operator, (operator.size, operator.size))
        return replace(found, is_constant=not isinstance(found.expression, Varying))

    def _of(self, operator: Operator, shape: tuple[int, int]) -> Matrices:
        operator, grid = restricted(operator, self.embedding), self.names.grid
        size = check_size(operator.size)
        expression = operator.as_matrix("a sweep of matrices")
        self._entries += max(size**2, getattr(expression, "peak_entries", 0))
        self._has_inverse |= holds_inverse(expression)
        with np.errstate(all="ignore"):
            dtype = Points(grid, np.zeros(1, int), CPU).matrix(expression).dtype
        return Matrices(shape if self.embedding is None else (size, size), dtype, grid, expression)

    def sample(self) -> tuple[np.ndarray, Callable[[int], str]]:
        """Some of the matrices, and how to say where one of them is."""
        grid = self.names.grid
        numbers = grid.sample(max(2, _sample_size(self._entries)))
        with np.errstate(all="ignore"):
            found = self.matrices.at(Batch(numbers, {}), CPU)
        return found, lambda row: f" at {grid.describe(numbers[row])}" if grid.axes else ""

    def workload(self, computation: Computation) -> Workload:
        computation = _with_matrices(computation, self.matrices, 48 * self._entries)
        if self._has_inverse:
            computation = computation._replace(corrections=(INVERSE, *computation.corrections))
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

    def __init__(self, settings: MatrixSettings, document: Document, may_stream: bool) -> None:
        self._settings, self._document = settings, document
        self._stacks = BroadcastStacks(document.folder)
        self.matrices = self._opened("input", _MATRICES, may_stream)
        self.stack = self._stacks.stacks[self.key]

    def _opened(self, key: str, name: str, may_stream: bool) -> Matrices:
        stack = self._stacks.open((key,), name, getattr(self._settings, key), may_stream)
        if not stack.entries:
            raise WorkflowError("the array is empty: it has no blocks", (key,))
        dtype = working_type(stack.dtype)
        assert dtype is not None
        return Matrices(stack.shape, dtype, name=name)

    def paired(self, key: str) -> Matrices:
        """Another matrix of the same size at each point, from the stack under that key."""
        found, stacks = self._opened(key, key, may_stream=False), self._stacks.stacks
        if found.shape != self.stack.shape:
            cause = f"its shape {found.shape} and the input's {self.stack.shape} do not broadcast"
            raise WorkflowError(cause, (key,))
        require_agreeing_coordinates(Input(dotted(k), x, MATRIX_DIMS) for k, x in stacks.items())
        return replace(found, is_constant=math.prod(stacks[key,].sizes.values()) == 1)

    def sample(self) -> tuple[np.ndarray, Callable[[int], str]]:
        """The first few matrices, and how to say where one of them is."""
        stack, room = self.stack, _sample_size(math.prod(self.stack.shape))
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
        stacks = {dotted(key): stack for key, stack in self._stacks.stacks.items()}
        held_bytes = (
            0 if self.stack.is_streamed else 2 * sum(x.matrix_bytes for x in stacks.values())
        )
        computation = _with_matrices(computation, self.matrices, held_bytes)
        settings, paths = self._settings, self._document.own_path
        provenance = stacked.provenance(settings, computation.decisive, stacks, paths)
        at_one_matrix = Workload(
            name=settings.workflow,
            summary=computation.summary,
            sizes={},
            outputs=computation.outputs,
            coordinates=(),
            solver=computation.solver,
            cost=computation.cost,
            provenance=replace(provenance, corrections=computation.corrections),
        )
        return self._stacks.added_to(at_one_matrix)
