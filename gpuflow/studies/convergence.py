"""`converge`: raising a truncation at each point until the results stay."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.dynamics.truncation import AT_THE_CUT
from gpuflow.engine.workload import Batch, Identity, Workload
from gpuflow.errors import WorkflowError, blame, listed, suggestion
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import as_count, as_real
from gpuflow.expr.operators import Operator, subsystems_of
from gpuflow.expr.real import Real
from gpuflow.expr.subsystems import Raising, of_kind
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import Convergence, SweepSettings
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import Solution, Status, cause_code
from gpuflow.studies.inner import (
    Build,
    InnerSolver,
    merged_provenance,
    stepping_tolerance,
    widest,
    with_outputs,
)

_GROWTH = math.sqrt(2)
_LEAST_RISE = 2  # one more level may have the other parity, and so change nothing
# A faint resonance or a second stable state can lie beyond a last level that looks empty. So the
# results must stay over so many rises in a row, which together double the size.
_AGREEMENTS = 2
_SHARE_FOR_THE_SOLVER = 0.1  # of `within`
_OVER_A_BASIS = {"basis", "row", "column"}
_CHANGE = Output("truncation_error", {}, "float64", "change from the size before", is_estimate=True)
_NOT_REACHED = "the results still change at up_to, or the last level is still full; raise it"


class _Rung(NamedTuple):
    sizes: dict[str, int]
    workload: Workload


@dataclass(frozen=True)
class _Ladder:
    rungs: Sequence[_Rung]
    outputs: tuple[Output, ...]
    within: float
    grid: Grid
    period: Real | None  # which makes a quasienergy an eigenphase


def converged(wanted: Convergence, build: Build, settings: SweepSettings) -> Workload:
    given = build(settings)
    if (names := given.names) is None:
        raise WorkflowError("it goes with matrix, not with input", ("converge",))
    _require_chosen_levels(settings, given)
    steps = list(_steps(_starts(settings, names, wanted), wanted.up_to))
    # The solver's own error must not pass for a change.
    finest = _SHARE_FOR_THE_SOLVER * wanted.within
    if tolerance := stepping_tolerance(settings, given):
        settings = settings.varied({"tolerance": min(tolerance, finest)})
    if search := settings.find:
        within = min(search.within, finest)
        settings = settings.varied({"find": search.model_copy(update={"within": within})})
    rungs = _rungs(settings, build, steps, finest, _ladders(names))
    sizes = [Output(name, {}, "int64", "size at which the results stayed") for name in steps[0]]
    largest = replace(given, outputs=tuple(widest([x.workload for x in rungs])))
    outputs = with_outputs(largest, "parameters", [*sizes, _CHANGE])
    period = as_real(names.values["T"], "T") if settings.workflow == "floquet" else None
    ladder = _Ladder(rungs, outputs, wanted.within, names.grid, period)
    limit = listed(f"{name} = {size}" for name, size in wanted.up_to.items())
    provenance = merged_provenance(given, [x.workload for x in rungs])
    decisive = {**provenance.identity.decisive, "converge": f"{wanted.within:.14g} up to {limit}"}
    # Most points are taken to stop halfway, and each size cuts a batch down to its own memory.
    halfway = rungs[: max(2, (len(rungs) + 1) // 2)]
    seconds = sum(x.workload.cost.core_seconds for x in halfway)
    return replace(
        given,
        summary=f"{given.summary}, converged up to {limit}",
        outputs=outputs,
        coordinates=tuple(
            x for x in given.coordinates if names.needed_for(x.name).isdisjoint(wanted.up_to)
        ),
        solver=partial(ConvergingSolver, ladder),
        cost=rungs[1].workload.cost._replace(core_seconds=seconds),
        provenance=replace(
            provenance, identity=Identity(decisive, provenance.identity.explanatory)
        ),
    )


def _require_chosen_levels(settings: SweepSettings, given: Workload) -> None:
    key = {"floquet": "states", "eig": "lowest"}.get(settings.workflow)
    if key and getattr(settings, key) is None:
        cause = f"it needs {key}, since the highest levels of a truncation never converge"
        raise WorkflowError(cause, ("converge",))
    for output in (x for x in given.outputs if _OVER_A_BASIS & x.sizes.keys()):
        cause = f"{output.name} runs over the basis, which changes with the size; leave it out"
        raise WorkflowError(cause, ("converge",))


def _starts(settings: SweepSettings, names: Namespace, wanted: Convergence) -> dict[str, int]:
    starts = {}
    for name, most in wanted.up_to.items():
        with blame("converge", "up_to", name):
            if name not in settings.parameters:
                hint = suggestion(name, settings.parameters)
                raise WorkflowError(f"it must be one of the parameters{hint}")
            if not names.is_used(name):
                raise WorkflowError("the workflow does not use this name")
            starts[name] = as_count(names.values[name], "the parameter", 1, 2**31)
            if most <= starts[name]:
                raise WorkflowError(f"it must be over the parameter's value of {starts[name]}")
    return starts


def _steps(starts: dict[str, int], ends: dict[str, int]) -> Iterator[dict[str, int]]:
    """Sizes that rise geometrically. Each rises at every step, so that no change goes unseen."""
    count = max(math.ceil(math.log(ends[k] / x, _GROWTH) - 0.25) for k, x in starts.items())
    count = max(1, min(count, *((ends[k] - x) // _LEAST_RISE for k, x in starts.items())))
    sizes = starts
    for left in range(count, 0, -1):
        yield sizes
        geometric = {k: round(x * (ends[k] / x) ** (1 / left)) for k, x in sizes.items()}
        sizes = {
            k: min(max(x, sizes[k] + _LEAST_RISE), ends[k] - _LEAST_RISE * (left - 1))
            for k, x in geometric.items()
        }
    yield ends


def _ladders(names: Namespace | None) -> set[int]:
    """The sizes of its oscillators and circuits."""
    assert names is not None
    operators = [x for k, x in names.values.items() if isinstance(x, Operator) and "<" in k]
    return {x.size for x in of_kind("ladder", subsystems_of(operators))}


def _rungs(
    settings: SweepSettings,
    build: Build,
    steps: Sequence[dict[str, int]],
    within: float,
    first_ladders: set[int],
) -> list[_Rung]:
    def rung(sizes: dict[str, int], raising: Raising | None) -> _Rung:
        keys = {"parameters": settings.parameters | sizes}
        try:
            found = build(settings.varied(keys, raising=raising))
        except WorkflowError as error:
            place = listed(f"{name} = {size}" for name, size in sizes.items())
            error._cause += f" (where converge has {place})"
            raise
        return _Rung(sizes, found)

    last = rung(steps[-1], None)  # no larger size could show what its last level hides
    kept = frozenset(first_ladders & _ladders(last.workload.names))
    rungs = [*(rung(x, Raising(within, kept)) for x in steps[:-1]), last]
    for small, large in zip(rungs[0].workload.outputs, last.workload.outputs, strict=True):
        if small.sizes != large.sizes:
            raise WorkflowError(f"the shape of {small.name} changes with the size", ("converge",))
    if rungs[0].workload.sizes != last.workload.sizes:
        raise WorkflowError("an axis changes with the size", ("converge",))
    return rungs


class ConvergingSolver:
    def __init__(self, ladder: _Ladder, backend: Backend) -> None:
        self._ladder = ladder
        self._solvers = [InnerSolver(x.workload, backend) for x in ladder.rungs]
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Solution:
        return self._climbed(batch, lambda k, rows: self._solvers[k].compute(batch.take(rows)))

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """Each size tracks its own levels, and first catches up with the stretches that it left."""
        earlier, reached = state or ([], {})
        stretches, reached = [*earlier, lines], dict(reached)

        def followed(k: int, rows: np.ndarray) -> Solution:
            done, own = reached.get(k, (0, None))
            for stretch in stretches[done:]:
                found, own = self._solvers[k].follow(stretch, own)
            reached[k] = len(stretches), own
            return found.take(rows)

        return self._climbed(lines.flat(), followed), (stretches, reached)

    def state_after(self, points: np.ndarray, stored: Arrays) -> None:
        """A store does not hold the order of the levels at the other sizes."""

    def _climbed(self, batch: Batch, solve: Callable[[int, np.ndarray], Solution]) -> Solution:
        ladder, count = self._ladder, len(batch.points)
        found, rows = Solution.blank(ladder.outputs, count), np.arange(count)
        streak, groups = np.zeros(count, int), ladder.rungs[0].workload.groups(batch.points)
        for k, rung in enumerate(ladder.rungs):
            new = solve(k, rows)
            change = self._change(found.take(rows), new, batch.take(rows))
            new.results |= {name: np.full(len(rows), size) for name, size in rung.sizes.items()}
            new.results[_CHANGE.name] = change
            was_invalid = found.status[rows] == Status.INVALID
            found.put(rows, new)
            found.add_effort(new)
            has_stayed = (change <= ladder.within) & (new.causes != cause_code(AT_THE_CUT))
            streak[rows] = (streak[rows] + 1) * has_stayed
            is_open = streak[rows] < (1 if rung is ladder.rungs[-1] else _AGREEMENTS)
            is_open &= ~(was_invalid & (new.status == Status.INVALID))
            if ladder.rungs[0].workload.joint_axes:
                is_open = np.isin(groups[rows], groups[rows][is_open])
            if not len(rows := rows[is_open]):
                break
        self.methods = set().union(*(x.methods for x in self._solvers))
        is_cut = found.causes[rows] == cause_code(AT_THE_CUT)
        found.flag(rows[(found.status[rows] == Status.GOOD) | is_cut], _NOT_REACHED)
        return found

    def _change(self, old: Solution, new: Solution, batch: Batch) -> np.ndarray:
        """The largest in any result. It is NaN if there was no result before."""
        ladder, count = self._ladder, len(batch.points)
        largest = np.where(old.status == Status.NOT_COMPUTED, math.nan, 0.0)
        for output in (x for x in ladder.rungs[0].workload.outputs if not x.is_estimate):
            before, now = (x.results[output.name].reshape(count, -1) for x in (old, new))
            if output.name == "quasienergy":
                period = batch.value(cast(Real, ladder.period), ladder.grid)[:, None]
                change = abs(np.angle(np.exp(1j * period * (now - before))))
            else:
                change = abs(now - before) / np.maximum(1, abs(now))
            change[(before == now) | (np.isnan(before) & np.isnan(now))] = 0
            largest = np.maximum(largest, change.max(axis=1, initial=0))
        return largest
