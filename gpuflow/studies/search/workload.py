"""From the key `find` to a workload whose every point is a search."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from gpuflow import limits
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Cost, Workload
from gpuflow.errors import WorkflowError, blame, listed, suggestion
from gpuflow.expr.free import free_names
from gpuflow.expr.language.values import as_constant, as_real
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import Find, SweepSettings
from gpuflow.outputs import Output, index_of
from gpuflow.studies.derivatives import held_bytes
from gpuflow.studies.gradients import ADJOINT_EVALUATIONS, is_worth_an_adjoint
from gpuflow.studies.inner import with_outputs
from gpuflow.studies.readings import Reading
from gpuflow.studies.search.fitted import readings_of_a_fit
from gpuflow.studies.search.landscape import Goal, Quest, Varied
from gpuflow.studies.search.newton import MOST_FOR_A_HESSIAN
from gpuflow.studies.search.solver import OBJECTIVE, SearchSolver

_USUAL_STEPS, _USUAL_STEPS_FOR_EACH_OF_MANY = 12, 4
_SAMPLED_STARTS = 256
_OBJECTIVES = {"minimize": "the least value", "zero": "what is left", "fit": "sum of squares"}


def searching(settings: SweepSettings, inner: Workload, levels: set[int]) -> Workload:
    """`inner` has the varied names free, and its own derivatives use these levels."""
    if (search := settings.find) is None:
        return inner
    names = inner.names
    assert names is not None
    goal, count = _goal(search), sum(names.free[x].size for x in search.vary)
    limits.require_within(count, limits.VARIED_NUMBERS, f"{count:,} numbers are", ("find", "vary"))
    for axis in (x for x in search.over if x not in inner.sizes):
        cause = f"it must name axes, but has '{axis}'{suggestion(axis, inner.sizes)}"
        raise WorkflowError(cause, ("find", "over"))
    joint = tuple(x for x in inner.sizes if x in search.over)
    tree = names.studied["find", goal]
    with blame("find", goal):
        reading = Reading.of(tree, inner, as_entries=True)
        _require_fitting(goal, reading, count)
    varied = [
        Varied(
            names.free[name],
            *_bounds(names, name, search),
            is_worth_an_adjoint(inner.adjoint, reading, name, count),
        )
        for name in search.vary
    ]
    below = -math.inf
    if search.below is not None:
        with blame("find", "below"):
            if goal == "zero":
                raise WorkflowError("it goes with minimize or fit, not with zero")
            below = as_constant(names.value_of(names.studied["find", "below"]), "it")
    followed = sorted(levels | reading.levels)
    stored = readings_of_a_fit(tree, inner, set(search.vary)) if goal == "fit" else {}
    quest = Quest(inner, goal, reading, varied, followed, search.within, below, stored)
    whole = replace(
        inner,
        summary=f"{inner.summary}, varying {listed(search.vary)}",
        outputs=_outputs(quest, names, joint),
        line_axis=None if inner.line_axis in joint else inner.line_axis,
        joint_axes=joint,
    )
    whole = replace(whole, cost=_cost(quest, math.prod(inner.sizes[x] for x in joint)))
    return replace(whole, solver=partial(SearchSolver, quest, whole))


def _goal(search: Find) -> Goal:
    given: list[Goal] = [x for x in get_args(Goal) if getattr(search, x) is not None]
    if len(given) != 1:
        raise WorkflowError("it needs exactly one of minimize, zero and fit", ("find", *given[1:2]))
    return given[0]


def _require_fitting(goal: Goal, reading: Reading, count: int) -> None:
    numbers = len(reading.parts) * (1 + reading.is_complex)
    if goal == "minimize" and numbers > 1:
        found = "complex" if reading.is_complex else f"a list of {numbers}"
        raise WorkflowError(f"it must be one real number, but is {found}")
    if goal == "zero" and numbers != count:
        raise WorkflowError(
            f"it must have one real number for each of the {count} that are varied, but has "
            f"{numbers}; fit takes any count"
        )


def _bounds(names: Namespace, name: str, search: Find) -> tuple[Real, Real]:
    with blame("find", "vary", name):
        trees = (names.studied["find", "vary", name, k] for k in range(2))
        low, high = (as_real(names.value_of(x), "a bound") for x in trees)
        given = [low, high, *names.free[name].defaults]
        if not free_names([low, high]).isdisjoint(search.vary):
            raise WorkflowError("a bound cannot depend on a name that is varied")
        for axis in (y.name for x in given for y in x.axes if y.name in search.over):
            cause = f"its start and bounds cannot depend on {axis}, along which it is shared"
            raise WorkflowError(cause)
        points = Points(names.grid, names.grid.sample(_SAMPLED_STARTS), CPU)
        with np.errstate(all="ignore"):
            lows, highs, *starts = map(points.value, given)
        if not (lows < highs).any():
            raise WorkflowError(f"the bounds must rise, but are {lows[0]:g} and {highs[0]:g}")
        for start in (x for x in starts if not ((lows <= x) & (x <= highs)).any()):
            raise WorkflowError(
                f"the start, {name} = {start[0]:g} under parameters, is outside the bounds "
                f"{lows[0]:g} and {highs[0]:g}"
            )
    return low, high


def _outputs(quest: Quest, names: Namespace, joint: tuple[str, ...]) -> tuple[Output, ...]:
    added = [Output(OBJECTIVE, {}, "float64", _OBJECTIVES[quest.goal])]
    for name, size in ((x.node.name, x.node.size) for x in quest.varied):
        sizes = {index_of(name): size} if name in names.free_lists else {}
        added.append(Output(name, sizes, "float64", name))
        if quest.goal == "fit":
            description = f"standard error of {name}"
            added.append(Output(f"{name}_error", sizes, "float64", description, is_estimate=True))
    added = [x._replace(without=joint) for x in added]
    count = len(quest.reading.parts)
    for name, reading in quest.stored.items():
        sizes, dtype = (
            {"fit_entry": count} if count > 1 else {},
            "complex128" if reading.is_complex else "float64",
        )
        added.append(Output(name, sizes, dtype, name.replace("_", "'s "), is_estimate=True))
    return with_outputs(quest.inner, "find", added)


def _cost(quest: Quest, members: int) -> Cost:
    inner, count = quest.inner, quest.count
    around = 1 + 2 * sum(x.node.size for x in quest.varied if not x.has_adjoint)
    evaluations = around + ADJOINT_EVALUATIONS * any(x.has_adjoint for x in quest.varied)
    if quest.goal == "minimize" and count > MOST_FOR_A_HESSIAN:
        evaluations *= _USUAL_STEPS_FOR_EACH_OF_MANY * count
    else:
        evaluations, around = _USUAL_STEPS * (evaluations + count**2 // 2), max(around, 6 * count)
    held = around * held_bytes(inner, bool(quest.levels)) + 32 * count**2 // members
    return inner.cost._replace(
        core_seconds=evaluations * inner.cost.core_seconds,
        working_bytes=inner.cost.working_bytes + held,
        # Every step pays a batch's fixed cost, so a GPU's tasks are made that much longer.
        gpu_as_cores=inner.cost.gpu_as_cores * (_USUAL_STEPS if inner.cost.gpu_as_cores > 1 else 1),
    )
