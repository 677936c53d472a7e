"""The key `nearest`: what it cannot be used with, and whether a matrix is formed for it."""

from gpuflow import limits
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_count, as_real
from gpuflow.floquet.nearest import Nearest
from gpuflow.inputs.names import Namespace
from gpuflow.workloads.common.swept import name_of
from gpuflow.workloads.floquet.settings import FloquetSettings

_ALWAYS_DENSE = 512  # so few states are diagonalised in batches, in less time than a filter takes
_LEAST_STATES_PER_LEVEL = 8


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


def is_filtered(nearest: Nearest | None, size: int) -> bool:
    """If not, all the levels are found, and the nearest are selected."""
    return nearest is not None and size > max(
        _ALWAYS_DENSE, _LEAST_STATES_PER_LEVEL * nearest.levels - 1
    )


def _refuse_unsupported(settings: FloquetSettings) -> None:
    for key, reason in (
        ("track", "levels enter and leave the window along an axis"),
        ("states", "labels are matched with all the levels"),
    ):
        if getattr(settings, key) is not None:
            raise WorkflowError(f"this key cannot be used with nearest: {reason}", (key,))
    if settings.method != "propagator":
        raise WorkflowError("sambe cannot be used with nearest: it forms a matrix", ("method",))
    for result in (x for x in settings.results() if not x.fits_a_window):
        raise WorkflowError(
            f"{result.name} cannot be used with nearest: it is computed from all the levels",
            ("save" if result.is_saved else result.name,),
        )
