"""The key `nearest`: what it cannot be used with, and whether a matrix is formed for it."""

from gpuflow import limits
from gpuflow.dynamics.costs import (
    EIGENPROBLEM_PRODUCTS,
    carrying_seconds,
    map_seconds,
    product_seconds,
)
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_count, as_real
from gpuflow.floquet.nearest import Nearest
from gpuflow.inputs.names import Namespace
from gpuflow.measure.measurement import Problem
from gpuflow.workloads.common.swept import name_of
from gpuflow.workloads.floquet.settings import FloquetSettings

_ALWAYS_DENSE = 512  # so few states are diagonalised in batches, in less time than a filter takes
_DENSE_IF_CHEAPER = 4096  # as it is where H has a large norm
_LEAST_STATES_PER_LEVEL = 8
_PERIODS_PER_STATE = 2  # for which a filter carries one vector, whatever the number of levels


def nearest_of(settings: FloquetSettings, names: Namespace, size: int) -> Nearest:
    _refuse_unsupported(settings)
    with blame("nearest", "count"):
        count = as_count(names.values[name_of(("nearest", "count"))], "it", 1, limits.VECTOR_SIZE)
        subject = "the sector" if settings.sector else "the system"
        if count > size:
            raise WorkflowError(f"it is {count:,}, but {subject} has only {size:,} states")
        if size > limits.MATRIX_SIZE and count > (
            most := min(size // _LEAST_STATES_PER_LEVEL, limits.WINDOW_LEVELS)
        ):
            raise WorkflowError(f"it is {count:,}, but at most {most:,} of {size:,} can be found")
    with blame("nearest", "to"):
        return Nearest(count, as_real(names.values[name_of(("nearest", "to"))], "it"))


def filter_seconds(problem: Problem, steps: float) -> float | None:
    """A point's time on one core; None if all the levels are to be found, and some selected."""
    system, grid, nearest = problem.system, problem.grid, problem.nearest
    size = system.size
    if nearest is None or size <= _ALWAYS_DENSE or size < _LEAST_STATES_PER_LEVEL * nearest.levels:
        return None
    seconds = _PERIODS_PER_STATE * size * carrying_seconds(system, grid, steps)
    dense = map_seconds(system, steps) + EIGENPROBLEM_PRODUCTS * product_seconds(size)
    return None if size <= _DENSE_IF_CHEAPER and dense < seconds else seconds


def _refuse_unsupported(settings: FloquetSettings) -> None:
    for key, reason in (
        ("track", "levels enter and leave the window along an axis"),
        ("states", "labels are matched with all the levels"),
    ):
        if getattr(settings, key) is not None:
            raise WorkflowError(f"this key cannot be used with nearest: {reason}", (key,))
    if settings.method != "propagator":
        raise WorkflowError("sambe cannot be used with nearest: it forms a matrix", ("method",))
    for result in (x for x in settings.requested() if not x.fits_a_window):
        raise WorkflowError(
            f"{result.name} cannot be used with nearest: it is computed from all the levels",
            ("save" if result.is_saved else result.name,),
        )
