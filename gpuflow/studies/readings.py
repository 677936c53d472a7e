"""An expression in a workload's results, and how far its value can be trusted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuflow import limits
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch, ResultEntry, Workload
from gpuflow.errors import WorkflowError
from gpuflow.expr.free import Free, free_nodes
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import Syntax
from gpuflow.expr.language.values import Value, as_list, as_real, kind
from gpuflow.expr.observables import Observable
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.names import Namespace
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import Solution
from gpuflow.workloads.common import guides
from gpuflow.workloads.common.swept import name_of

_ROUNDINGS = 64  # that any result is taken to have had
_MOST_TRIED_SINGLY = 16  # more entries are moved together, in as many random ways


class _Result(NamedTuple):
    output: Output
    scale: float  # errors are relative to this, or to its largest entry if that is more
    estimate: str | None  # the result that holds its own absolute error


@dataclass(frozen=True)
class Reading:
    """Its values are (points, entries), whatever shape the expression has."""

    grid: Grid
    parts: tuple[Scalar, ...]  # empty if it is just one whole result
    shape: tuple[int, ...]
    results: dict[str, _Result]
    entries: tuple[ResultEntry, ...]  # of the results, that the parts use
    has_error: bool  # whether the workload estimates its relative error
    period: Real | None  # which makes a quasienergy's error that of an eigenphase

    @classmethod
    def of(cls, tree: Syntax, workload: Workload, as_entries: bool = False) -> "Reading":
        """With `as_entries`, even a whole result is taken apart, so that `entries` lists them."""
        names = workload.names
        assert names is not None
        outputs = {x.name: x for x in workload.outputs}
        used = {k: x for k, x in outputs.items() if k in tree.free_names()}
        estimates = {x.name for x in workload.outputs if x.is_estimate}
        results = {
            k: _Result(x, _scale(x, names), f"{k}_error" if f"{k}_error" in estimates else None)
            for k, x in used.items()
        }
        has_error = "error" in estimates
        period = as_real(names.values["T"], "T") if has_error and "quasienergy" in used else None
        if tree.kind == "name" and used and not as_entries:
            return cls(names.grid, (), used[tree.value].shape, results, (), has_error, period)
        known = dict.fromkeys(outputs, "") | names.values | {k: _value(x) for k, x in used.items()}
        names.require_numbers(tree.free_names())
        parts, shape = _flattened(interpret(tree, known, names.files.load))
        leaves = free_nodes(x for part in parts for x in (part.re, part.im))
        found = (x.data for x in leaves if isinstance(x, Real) and x.op == "entry")
        entries = sorted(
            ResultEntry(array.name[1:-1], index, part)
            for array, (index, *_), part in found
            if isinstance(array, Free) and not array.defaults
        )
        return cls(names.grid, tuple(parts), shape, results, tuple(entries), has_error, period)

    @property
    def is_complex(self) -> bool:
        if self.parts:
            return any(x.im != ZERO for x in self.parts)
        return any(np.dtype(x.output.dtype).kind == "c" for x in self.results.values())

    @property
    def levels(self) -> set[int]:
        """Those whose results it uses."""
        found: set[int] = set()
        for name, (output, *_) in self.results.items():
            own = [x.place for x in self.entries if x.name == name]
            flat = np.array(own if self.parts else range(math.prod(output.shape)), int)
            for dim in output.level_dims:
                found.update(np.unravel_index(flat, output.shape)[list(output.sizes).index(dim)])
        return found

    def arrays(self, solution: Solution) -> Arrays:
        """The results that it uses, as (points, entries). A level keeps to its own zone."""
        found = {}
        for name, (output, *_) in self.results.items():
            values = solution.results[name]
            if name == guides.QUASIENERGY and name in solution.guide:
                values = solution.guide[name][:, : output.shape[0]]
            found[name] = values.reshape(len(values), -1).astype(np.result_type(values, float))
        return found

    def values(self, batch: Batch, arrays: Arrays) -> np.ndarray:
        if not self.parts:
            return next(iter(arrays.values()))
        given = {**(batch.free or {}), **{f"<{name}>": x for name, x in arrays.items()}}
        points = batch._replace(free=given).on(self.grid, CPU)
        found = np.stack([points.value(x.re) for x in self.parts], axis=1)
        if self.is_complex:
            return found + 1j * np.stack([points.value(x.im) for x in self.parts], axis=1)
        return found

    def relative_error(self, solution: Solution) -> np.ndarray:
        """Of the results (points, 1)."""
        types = (np.dtype(x.output.dtype) for x in self.results.values())
        precision = max((np.finfo(x).eps for x in types if x.kind in "fc"), default=2.0**-52)
        error = solution.results["error"] if self.has_error else np.zeros(len(solution.status))
        return np.fmax(error, _ROUNDINGS * float(precision))[:, None]

    def read(
        self, batch: Batch, solution: Solution, with_crossings: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values and their errors.

        `with_crossings` adds what a level may have lost by passing another since its guide.
        """
        arrays, relative = self.arrays(solution), self.relative_error(solution)
        errors = {}
        for name, (output, scale, estimate) in self.results.items():
            size = np.fmax.reduce(abs(arrays[name]), axis=1, keepdims=True, initial=scale)
            if name == guides.QUASIENERGY and self.period is not None:
                size = 1 / batch.value(self.period, self.grid)[:, None]
            error = relative * size + np.zeros(arrays[name].shape)
            if estimate is not None:
                error = solution.results[estimate].reshape(error.shape)
            if with_crossings and output.level_dims and solution.guide:
                error += guides.crossing_errors(output, size, solution.guide)
            errors[name] = error
        return self._with_errors(batch, arrays, errors)

    def _with_errors(
        self, batch: Batch, arrays: Arrays, errors: Arrays
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.parts:
            return self.values(batch, arrays), self.values(batch, errors)
        count, ways = len(batch.points), np.eye(len(self.entries), dtype=float)
        if len(ways) > _MOST_TRIED_SINGLY:
            shape = _MOST_TRIED_SINGLY, len(ways)
            ways = np.random.default_rng(0).normal(0, _MOST_TRIED_SINGLY**-0.5, shape)
        moved = {name: np.tile(x, (1 + len(ways), 1, 1)) for name, x in arrays.items()}
        for (name, index, part), shares in zip(self.entries, ways.T, strict=True):
            getattr(moved[name], part)[1:, :, index] += shares[:, None] * errors[name][:, index]
        repeated = batch._replace(inputs={}, guide=None).take(np.tile(range(count), 1 + len(ways)))
        found = self.values(repeated, {k: x.reshape(-1, x.shape[2]) for k, x in moved.items()})
        values, *others = found.reshape(1 + len(ways), count, -1)
        squares = sum((abs(x - values) ** 2 for x in others), (2.0**-50 * abs(values)) ** 2)
        return values, 2 * np.sqrt(squares)


def _value(output: Output) -> Value:
    """A result as the expression sees it: a number, or nested lists of them."""
    count = math.prod(output.shape)
    limits.require_within(count, limits.LIST_LENGTH, f"the {count:,} entries of {output.name} are")
    array = Free.of(f"<{output.name}>", size=count)
    imaginary = array.entries("imag") if np.dtype(output.dtype).kind == "c" else [ZERO] * count
    items: list[Value] = list(map(Scalar, array.entries(), imaginary))
    for length in reversed(output.shape):
        items = [tuple(items[k : k + length]) for k in range(0, len(items), length or 1)]
    return items[0] if items else ()


def _flattened(value: Value) -> tuple[list[Scalar], tuple[int, ...]]:
    if isinstance(value, Scalar):
        if value.timed:
            raise WorkflowError("it cannot depend on the time t")
        return [value], ()
    if isinstance(value, Operator | str) or not len(value):
        raise WorkflowError(f"it must be a number or a list of numbers, but is {kind(value)}")
    parts, shapes = zip(*map(_flattened, as_list(value, "it")), strict=True)
    flat = [x for part in parts for x in part]
    return flat, (len(parts), *shapes[0]) if len(set(shapes)) == 1 else (len(flat),)


def _scale(output: Output, names: Namespace) -> float:
    """An expectation value that is near 0 still has the error of its operator's size."""
    given = (names.values.get(name_of((key, output.name))) for key in ("expect", "average"))
    listed = (x for value in given for x in (value if isinstance(value, tuple) else [value]))
    first = Points(names.grid, np.zeros(1, int), CPU)
    with np.errstate(all="ignore"):
        sizes = [Observable(x).initial_size(first)[0] for x in listed if isinstance(x, Operator)]
    return max([output.scale, *filter(math.isfinite, sizes)])
