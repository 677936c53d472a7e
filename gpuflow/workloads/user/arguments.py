"""Filling a function's arguments by their names."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch
from gpuflow.errors import WorkflowError, blame, listed, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.language.values import LARGEST_EXACT_WHOLE, Value
from gpuflow.expr.matrices import Matrix
from gpuflow.expr.operators import Operator, check_size
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import Range
from gpuflow.plugin import UserFunction

XP, INPUT = "xp", "input"
Evaluator = Callable[[Points], Array]  # gives (points, ...), which may be a broadcast view


def names_wanted(definition: UserFunction, offered: Collection[str]) -> list[str]:
    """The arguments to pass. One with a default may be left out; **keywords takes all but xp."""
    try:
        parameters = inspect.signature(definition.function).parameters.values()
    except (TypeError, ValueError):
        raise WorkflowError(f"the arguments of {definition.name} have no names") from None
    known, wanted = [*offered, XP], []
    for parameter in parameters:
        name, is_optional = parameter.name, parameter.default is not parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted += [x for x in offered if x not in wanted]
        elif parameter.kind is parameter.VAR_POSITIONAL or (name not in known and is_optional):
            continue
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise WorkflowError(f"'{name}' is filled by its name, so it cannot be positional-only")
        elif name not in known:
            hint = suggestion(name, known) or f"; it may be {listed(known, 'or')}"
            raise WorkflowError(
                f"the argument '{name}' of {definition.name} names no axis, parameter, operator "
                f"or input{hint}"
            )
        else:
            wanted.append(name)
    return wanted


def filled(
    names: Namespace, written: Mapping[str, Any], texts: Mapping[str, np.ndarray], takes_xp: bool
) -> "Arguments":
    """For the names that the function takes, as they are written. `texts` are the axes of text."""
    for name, (key, tree) in names.definitions.items():
        if name.isidentifier() and (misused := sorted(tree.free_names() & texts.keys())):
            raise WorkflowError(
                f"the axis '{misused[0]}' holds text, so only the function can use it", key
            )
    evaluators = {}
    for name in written:
        with blame(*names.definitions[name].key), np.errstate(all="ignore"):
            found = _evaluator(names.values[name])
            found(Points(names.grid, np.zeros(1, int), CPU))  # a ragged list is refused now
        evaluators[name] = partial(_text, texts[name], found) if name in texts else found
    whole = (
        k for k, x in written.items() if k not in texts and _is_written_whole(x, names.values[k])
    )
    return Arguments(names.grid, evaluators, frozenset(whole), takes_xp)


def _evaluator(value: Value) -> Evaluator:
    if isinstance(value, Scalar | Operator) and value.timed:
        raise WorkflowError("a function's argument cannot depend on the time t")
    if isinstance(value, Scalar):
        return partial(_number, value)
    if isinstance(value, Operator):
        check_size(value.size)
        return partial(_matrix, value.as_matrix("a function's argument"))
    if isinstance(value, str):
        return partial(_text, np.array([value]), partial(_table, np.array(0)))
    if isinstance(value, np.ndarray) or not value:
        return partial(_table, np.asarray(value))
    return partial(_stacked, [_evaluator(x) for x in value])


def _text(texts: np.ndarray, position: Evaluator, points: Points) -> Array:
    """Text stays on the host."""
    return texts[points.backend.to_host(position(points)).astype(int)]


def _number(number: Scalar, points: Points) -> Array:
    real = points.value(number.re)
    return real if number.im == ZERO else real + 1j * points.value(number.im)


def _matrix(matrix: Matrix, points: Points) -> Array:
    found = points.matrix(matrix)
    return points.backend.xp.broadcast_to(found, (len(points), *found.shape[-2:]))


def _table(table: np.ndarray, points: Points) -> Array:
    xp = points.backend.xp
    return xp.broadcast_to(xp.asarray(table), (len(points), *table.shape))


def _stacked(entries: Sequence[Evaluator], points: Points) -> Array:
    found = [entry(points) for entry in entries]
    if len({x.shape for x in found}) > 1:
        raise WorkflowError("the entries of a list must all have the same shape")
    return points.backend.xp.stack(found, axis=1)


def texts_of(axis: Any, defined: Set[str], files: Files) -> np.ndarray | None:
    """The values of an axis that lists only text, of which none is an expression for a number."""
    if not isinstance(axis, list | tuple | np.ndarray) or {type(x) for x in axis} - {str, np.str_}:
        return None
    texts = list(map(str, axis))
    for k, text in enumerate(texts):
        with suppress(WorkflowError):
            if (tree := parse(text)).free_names() & defined:
                return None
            if isinstance(value := interpret(tree, {}, files.load), Scalar) and not value.timed:
                return None
            texts[k] = value if isinstance(value, str) else text
    return np.array(texts) if texts else None


def _is_written_whole(written: Any, value: Value) -> bool:
    """Whether a programmer would expect an int: it is whole, and written without a point."""

    def has_fraction(raw: Any) -> bool:
        if isinstance(raw, Range):
            return raw.step is None or has_fraction([raw.start, raw.step])
        if isinstance(raw, str):
            return any(mark in raw for mark in (".", "/"))
        if isinstance(raw, list):
            return any(map(has_fraction, raw))
        return np.asarray(raw).dtype.kind not in "iu"

    if not isinstance(value, Scalar) or value.im != ZERO or not value.re.whole:
        return False
    return max(-value.re.low, value.re.high) <= LARGEST_EXACT_WHOLE and not has_fraction(written)


@dataclass(frozen=True)
class Arguments:
    grid: Grid  # the sweep's; its axes are the last of the workload's
    evaluators: Mapping[str, Evaluator]
    whole: frozenset[str]  # numbers that a function of one point gets as int
    takes_xp: bool

    def at(self, batch: Batch, backend: Backend) -> dict[str, Array]:
        """Each is the function's own contiguous copy, which it may overwrite."""
        points = batch.on(self.grid, backend)
        found = {name: evaluate(points) for name, evaluate in self.evaluators.items()}
        return {
            k: (np if x.dtype.kind == "U" else backend.xp).array(x, order="C")
            for k, x in (found | batch.inputs).items()
        }

    def one_by_one(self, batch: Batch) -> Iterator[dict[str, Any]]:
        columns = {}
        for name, values in self.at(batch, CPU).items():
            values = values.astype(np.int64) if name in self.whole else values
            columns[name] = values.tolist() if values.ndim == 1 else values
        for k in range(len(batch.points)):
            yield {name: column[k] for name, column in columns.items()}
