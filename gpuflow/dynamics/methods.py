"""The ways of forming a one-period matrix, and the choice among them."""

from collections.abc import Sequence
from pkgutil import resolve_name

from gpuflow.backends.base import Backend
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.system import System

# The first that takes a system is used.
_TABLE = (
    "splitting.unitary_map:UnitaryMap",
    "dissipative.linear_maps:LindbladMap",
)
METHODS: tuple[type[PeriodMap], ...] = tuple(resolve_name(f"{__package__}.{x}") for x in _TABLE)


def matrix_map(
    system: System, tolerance: float, backend: Backend, readouts: Sequence[Readout] = ()
) -> PeriodMap:
    """A map whose matrix is within the tolerance."""
    method = next(x for x in METHODS if x.takes(system, readouts))
    return method(system, tolerance, backend, readouts)
