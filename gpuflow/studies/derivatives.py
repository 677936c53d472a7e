"""`derivatives`: slopes and curvatures of any result, each with its error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, LineSolver, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.free import Free
from gpuflow.expr.language.values import as_constant
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.inputs.settings import SweepSettings
from gpuflow.outputs import Arrays, Output, index_of
from gpuflow.solution import Solution, Status
from gpuflow.studies import stencils
from gpuflow.studies.gradients import ADJOINT_EVALUATIONS, Gradient, gradients, is_worth_an_adjoint
from gpuflow.studies.inner import with_outputs
from gpuflow.studies.readings import Reading
from gpuflow.studies.stencils import OFFSETS, Round

_ALLOWED_OVER_TOLERANCE = 100
_USUAL_TOLERANCES = {"double": 1e-6, "single": 1e-3}  # for a workflow that states none
_UNRESOLVED = (
    "a derivative's error is too large: there is a kink, a degeneracy or a narrow crossing, "
    "or the points beside this one are flagged"
)


class _AskedFor(NamedTuple):
    output: Output
    reading: Reading
    order: int


class _Variable(NamedTuple):
    """A name, and all the derivatives by it, which share their points."""

    node: Free
    least_scale: float  # and 0 if each value is its own scale
    by_differences: list[_AskedFor]
    by_adjoint: list[_AskedFor]


@dataclass(frozen=True)
class _Differentiation:
    inner: Workload
    variables: Sequence[_Variable]
    allowed: float  # the relative error of a first derivative
    has_levels: bool


def differentiated(settings: SweepSettings, inner: Workload) -> tuple[Workload, set[int]]:
    """Also the levels that the derivatives use. `inner` has their names free."""
    names, outputs = inner.names, inner.outputs
    variables: dict[str, _Variable] = {}
    assert names is not None
    if not settings.derivatives:
        return inner, set()
    for name, given in settings.derivatives.items():
        node = names.free[given.by]
        variable = variables.setdefault(given.by, _Variable(node, _scale(names, given.by), [], []))
        with blame("derivatives", name, "of"):
            tree = names.studied["derivatives", name, "of"]
            reading = Reading.of(
                tree, inner, as_entries=inner.adjoint is not None and node.size > 1
            )
            output = _output(name, reading, given.by, given.order, names)
        error = output._replace(
            name=f"{name}_error", dtype="float64", description=f"error of {name}", is_estimate=True
        )
        outputs = with_outputs(replace(inner, outputs=outputs), "derivatives", (output, error))
        is_served = is_worth_an_adjoint(inner.adjoint, reading, given.by, node.size)
        own_list = (
            variable.by_adjoint if is_served and given.order == 1 else variable.by_differences
        )
        own_list.append(_AskedFor(output, reading, given.order))
    readings = [y.reading for x in variables.values() for y in x.by_differences + x.by_adjoint]
    levels = set().union(*(x.levels for x in readings))
    allowed = _ALLOWED_OVER_TOLERANCE * _tolerance(inner, names)
    plan = _Differentiation(inner, list(variables.values()), allowed, bool(levels))
    neighbours = [(len(OFFSETS) - 1) * x.node.size * bool(x.by_differences) for x in plan.variables]
    evaluations = 1 + sum(neighbours)
    evaluations += ADJOINT_EVALUATIONS * sum(len(x.by_adjoint) for x in plan.variables)
    cost = inner.cost._replace(
        core_seconds=evaluations * inner.cost.core_seconds,
        working_bytes=inner.cost.working_bytes + max(neighbours) * held_bytes(inner, bool(levels)),
    )
    solver = partial(DerivativeSolver, plan)
    summary = f"{inner.summary}, with derivatives"
    return replace(inner, summary=summary, outputs=outputs, solver=solver, cost=cost), levels


def held_bytes(inner: Workload, has_levels: bool) -> int:
    """What a study keeps of one point. The modes are a small part of what it takes to find them."""
    assert inner.names is not None
    free = sum(x.size for x in inner.names.free.values())
    return 4 * inner.bytes_per_point + 32 * free + has_levels * inner.cost.working_bytes // 4


def _tolerance(inner: Workload, names: Namespace) -> float:
    if TOLERANCE in names.values:
        return as_constant(names.values[TOLERANCE], "it")
    is_single = any(x.dtype in ("float32", "complex64") for x in inner.outputs)
    return _USUAL_TOLERANCES["single" if is_single else "double"]


def _scale(names: Namespace, name: str) -> float:
    """Near 0 a value says nothing of its scale, so that is taken from the range that it has."""
    bounds = [
        names.value_of(x) for key, x in names.studied.items() if key[:3] == ("find", "vary", name)
    ]
    defaults = [x.re for x in bounds if isinstance(x, Scalar)] or names.free[name].defaults
    axis = names.axes.get(name)
    low, high = min(x.low for x in defaults), max(x.high for x in defaults)
    is_even = axis is not None and axis.listed is None and not axis.log
    has_own_scale = (low > 0 or high < 0) and low != high and not is_even
    return 0.0 if has_own_scale or math.isinf(high - low) else max(-low, high) or 1.0


def _output(name: str, reading: Reading, by: str, order: int, names: Namespace) -> Output:
    alike = (x.output for x in reading.results.values() if x.output.shape == reading.shape)
    like = next(alike, None)
    if like is None and len(reading.shape) > 1:
        raise WorkflowError("a list of lists must have the shape of a result that it uses")
    sizes = dict(like.sizes) if like else {f"{name}_entry": n for n in reading.shape}
    sizes |= {index_of(name): names.free[by].size} if by in names.free_lists else {}
    description = f"{'second ' * (order == 2)}derivative by {by}"
    dtype = "complex128" if reading.is_complex else "float64"
    return Output(name, sizes, dtype, description, level_dims=like.level_dims if like else ())


class DerivativeSolver:
    def __init__(self, plan: _Differentiation, backend: Backend) -> None:
        self._plan, self._backend = plan, backend
        self._inner = cast(LineSolver, plan.inner.solver(backend))
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Solution:
        plan = self._plan
        if plan.has_levels and batch.guide is None:
            batch = batch._replace(guide={})
        centre = self._inner.compute(batch)
        rows = np.flatnonzero(centre.status == Status.GOOD)
        guide = centre.guide if plan.has_levels else None
        good, solved = batch._replace(guide=guide).take(rows), centre.take(rows)
        for variable in plan.variables:
            found = self._by(variable, good, solved) if len(rows) else {}
            for output, *_ in variable.by_differences + variable.by_adjoint:
                for name, dtype in ((output.name, output.dtype), (f"{output.name}_error", "d")):
                    whole = np.full((len(batch.points), *output.shape), math.nan, dtype)
                    whole[rows] = found[name].reshape(-1, *output.shape) if found else 0
                    centre.results[name] = whole
            centre.flag(rows[found.get("", [])], _UNRESOLVED)
        self.methods = self._inner.methods
        return centre

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        tracked, state = self._inner.follow(lines._replace(guide={}), state)
        return self.compute(lines.flat()._replace(guide=tracked.guide)), state

    def state_after(self, points: np.ndarray, stored: Arrays) -> None:
        """Its lines are computed again from their start."""

    def _by(self, variable: _Variable, batch: Batch, centre: Solution) -> Arrays:
        """Each derivative and error (points, entries, list), and under "" the points to flag."""
        grid = (variable.by_differences + variable.by_adjoint)[0].reading.grid
        values, adjoint = batch.value(variable.node, grid), self._plan.inner.adjoint
        scale = np.maximum(abs(values).max(axis=1), variable.least_scale)
        scale[scale == 0] = 1
        found = self._by_differences(variable, batch, centre, values, scale)
        for wanted in variable.by_adjoint:
            assert adjoint is not None
            asked = {variable.node: scale}, self._plan.allowed / 10, self._backend
            found += gradients(adjoint, wanted.reading, batch, centre, *asked)
        arrays = {"": np.zeros(len(values), bool)}
        for (output, reading, order), (derivative, error, nearby) in zip(
            variable.by_differences + variable.by_adjoint, found, strict=True
        ):
            result, noise = reading.read(batch, centre)
            size = np.fmax(abs(result), noise / (2 * reading.relative_error(centre)))
            size = np.fmax(size[:, :, None], nearby) / scale[:, None, None] ** order
            size = np.maximum(abs(derivative), size)
            is_known = error <= self._plan.allowed ** (1 / order) * size
            # A whole result may have entries that are NaN on purpose.
            is_known |= np.isnan(result)[:, :, None] & (not reading.parts)
            arrays |= {output.name: derivative, f"{output.name}_error": error}
            arrays[""] |= ~is_known.all(axis=(1, 2))
        return arrays

    def _by_differences(
        self,
        variable: _Variable,
        batch: Batch,
        centre: Solution,
        values: np.ndarray,
        scale: np.ndarray,
    ) -> list[Gradient]:
        """An item is one entry of the variable at one point."""
        (count, length), wanted = values.shape, variable.by_differences
        at_centre = [x.reading.read(batch, centre) for x in wanted]
        rounds: list[list[Round]] = [[] for _ in wanted]
        items = np.arange(count * length if wanted else 0)
        for number in range(stencils.MOST_ROUNDS):
            if not len(items):
                break
            (point, entry), is_resolved = divmod(items, length), np.ones(len(items), bool)
            reach = scale[point] * stencils.FIRST_REACH / stencils.SHRINKING**number
            moved = np.tile(values[point], (len(OFFSETS) - 1, 1, 1))
            moved[:, np.arange(len(items)), entry] += OFFSETS[1:, None] * reach
            around = batch.take(np.tile(point, len(moved)))
            around = around.with_free({variable.node.name: moved.reshape(-1, length)})
            solved = self._inner.compute(around)
            for (_, reading, order), own, earlier in zip(wanted, at_centre, rounds, strict=True):
                found, noise = reading.read(around, solved, with_crossings=True)
                found = np.where(solved.status[:, None] == Status.GOOD, found, math.nan)
                found, noise = np.vstack([own[0][point], found]), np.vstack([own[1][point], noise])
                latest = Round.of(found, noise, reach, order)
                earlier.append(latest.spread(items, count * length))
                is_resolved &= (latest.is_resolved | np.isnan(own[0][point])).all(1)
            items = items[~is_resolved]
        by_item = ((*stencils.best_of(x), x[0].largest) for x in rounds)
        return [
            Gradient(*(x.reshape(count, length, -1).swapaxes(1, 2) for x in y)) for y in by_item
        ]
