"""Rough times on one core, from which chunks are sized and methods are chosen."""

import numpy as np

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.matrix_free.gates import Generators
from gpuflow.dynamics.matrix_free.terms import Terms
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.grid import Grid
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points

EIGENPROBLEM_PRODUCTS = 10
_PRODUCTS_PER_STEP = 20  # and as many rows of phases
_PRODUCTS_PER_ROUGH_STEP = 150  # with generator or collapse: several runs, each with more steps
_ACTIONS_PER_STEP, _ACTIONS_OF_A_LAYER = 10, 0.5  # an action is a product of H with a state
_LEAST_SERIES, _TAYLOR_TERMS_PER_RADIAN = 10, 8
_NORM_OVER_MEAN = 3  # of H, over the root mean square of its levels
_SAMPLED_POINTS = 3
_SECONDS_PER_ENTRY = 4e-8  # of a state, in an action
_SECONDS_PER_CALL = 5e-5  # with a drive, each point takes its own calls


def product_seconds(size: int) -> float:
    return 1.3e-10 * size**3 + 1e-7 * size


def map_seconds(system: System, steps: float) -> float:
    """To form the one-period map in so many steps."""
    products = _PRODUCTS_PER_STEP * steps + len(system.segments)
    if not system.segments[0].is_hermitian:
        products = _PRODUCTS_PER_ROUGH_STEP * (steps + len(system.segments))
    return product_seconds(system.size) * products


def carrying_seconds(system: System, grid: Grid, steps: float) -> float:
    """To carry one state through a period, with no matrix."""
    actions = _ACTIONS_PER_STEP * steps
    for segment in system.segments:
        *driven, static = Terms.by_drive(segment.hamiltonian, CPU)
        if not driven and (not (static.local or static.others) or Generators.of(static)):
            actions += _ACTIONS_OF_A_LAYER
        else:
            radians = _typical_radians(segment, grid)
            actions += _LEAST_SERIES + radians * (_TAYLOR_TERMS_PER_RADIAN if driven else 1)
    return actions * (action_seconds(system.size) + _SECONDS_PER_CALL * (steps > 0))


def action_seconds(size: int) -> float:
    return _SECONDS_PER_ENTRY * size + 1e-6


def _typical_radians(segment: Segment, grid: Grid) -> float:
    points = Points(grid, grid.sample(_SAMPLED_POINTS), CPU)
    with np.errstate(all="ignore"):
        start, duration = points.value(segment.start), points.value(segment.duration)
        sizes = mean_size(Observable(segment.hamiltonian), start, duration, points) * duration
    return _NORM_OVER_MEAN * float(np.median(np.nan_to_num(sizes, posinf=0)))
