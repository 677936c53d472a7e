"""Rough times and memory of the Lindblad equation on ρ. A GPU's are in `Tuning`'s units."""

import numpy as np

from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.tuning import Tuning
from gpuflow.dynamics.density.flow import Flow
from gpuflow.dynamics.density.lindbladian import Lindbladian, action_for, action_products
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.density.period_map import RUNS
from gpuflow.dynamics.density.stages import STAGES
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points

_SAMPLED_POINTS = 3
_MOST_STEPS = 1e7
_COPIES_OF_A_TABLE = 4  # while it is being made
_LARGEST_IN_A_KERNEL = 32  # levels, of a superoperator
_OPERATIONS_IN_THAT_KERNEL = 0.5  # for each entry of the map and each action


def period_actions(system: OpenSystem, grid: Grid) -> float:
    """To take a state through a period, with its error."""
    count = _SAMPLED_POINTS if system.size <= 1024 else 1
    with np.errstate(all="ignore"):
        flow = Flow(Lindbladian(system, CPU), Points(grid, grid.sample(count), CPU))
        steps = sum(np.nansum(x.steps_per_time * x.slices.width + 1) for x in flow.segments)
    return RUNS * STAGES * float(np.clip(steps / len(flow), 1, _MOST_STEPS))


def action_seconds(system: OpenSystem, tuning: Tuning, points: int) -> float:
    """For each of so many points in a batch."""
    products = action_products(system, has_kernels=not tuning.computes_on_the_host)
    return tuning.call_seconds / points + products * tuning.product_seconds


def superoperator_seconds(system: OpenSystem, actions: float, tuning: Tuning) -> float | None:
    """To form the map, if a kernel steps all its columns."""
    if tuning.computes_on_the_host or system.size > _LARGEST_IN_A_KERNEL:
        return None
    return _OPERATIONS_IN_THAT_KERNEL * actions * system.size**4 * tuning.entry_seconds


def stepping_entries(system: OpenSystem) -> int:
    """The complex numbers that it takes to step one ρ."""
    tables = (action_for(x, has_kernels=False).table_entries(x) for x in system.entries)
    coefficients = sum((len(x.drives) + 1) * len(x) for x in system.entries)
    return coefficients + _COPIES_OF_A_TABLE * max(tables) + (STAGES + 4) * system.size**2
