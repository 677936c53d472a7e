"""The key `initial`, and the check of it or of a `gate` before a run."""

from collections.abc import Callable

import numpy as np

from gpuflow import limits
from gpuflow.dynamics.initial_states import (
    OUTSIDE_THE_SECTOR,
    InitialKet,
    InitialState,
    MixedState,
    ProductState,
)
from gpuflow.dynamics.system import System
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import is_list, kind
from gpuflow.expr.points import few_points
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.names import Namespace
from gpuflow.measure.measurement import Problem, WorkflowValues
from gpuflow.workloads.common.factors import levels_of
from gpuflow.workloads.common.swept import name_of
from gpuflow.workloads.evolve.gate import TargetGate
from gpuflow.workloads.evolve.settings import GATE_STATES, GATE_TARGET, SITES


def initial_of(
    names: Namespace, system: System, dims: Callable[[], tuple[int, ...]], is_open: bool
) -> InitialState:
    """It is refused if it is wrong at a sample of the grid."""
    initial: InitialState
    if (sites := names.values.get(name_of(SITES))) is not None:
        factors = dims()
        with blame(*SITES):
            initial = ProductState(levels_of(sites, factors), factors, system)
    else:
        with blame("initial"):
            if is_list(value := names.values[name_of(("initial",))]):
                initial = InitialKet(value, system)
            elif is_open and not isinstance(value, Scalar):
                initial = MixedState(value, system)
            else:
                hint = "" if isinstance(value, Scalar) else "; a density matrix needs collapse"
                raise WorkflowError(
                    f"it must be a flat list or {{sites: [...]}}, but is {kind(value)}{hint}"
                )
    _check(initial, names.grid, system, ("initial",))
    return initial


def gate_of(problem: Problem, given: WorkflowValues) -> TargetGate:
    gate = TargetGate(problem, given)
    _check(gate, problem.grid, problem.system, GATE_TARGET)
    for k, state in enumerate(gate.subspace.states):
        _check(state, Grid(()), problem.system, (*GATE_STATES, k))
    return gate


def _check(initial: InitialState | TargetGate, grid: Grid, system: System, key: Key) -> None:
    with np.errstate(all="ignore"):
        for point in few_points(grid, min(system.size, limits.SUPEROPERATOR_LEVELS) ** 2):
            for cause in (cause for cause, mask in initial.faults(point).items() if mask[0]):
                sizes = f", which has {system.size:,} of the {system.users_size:,} states" * (
                    cause == OUTSIDE_THE_SECTOR
                )
                where = f", at {grid.describe(point.numbers[0])}" if grid.axes else ""
                raise WorkflowError(cause + sizes + where, key)
