"""The way in which a steady state is found, with its rough time on one core and its memory."""

from typing import NamedTuple

from gpuflow.backends.tuning import OF_A_CPU
from gpuflow.dynamics.density import costs as density
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.expr.grid import Grid
from gpuflow.steady.bands import Bands
from gpuflow.steady.equations import DIRECT_BASIS, basis_length
from gpuflow.steady.state import DIRECT_PROBES, PROBES

_ITERATIONS = 200  # in all rounds and columns
_DOUBLINGS = 24
_COPIES_OF_A_COLUMN = 10
_MOST_KEPT_ENTRIES = 2**27  # of an elimination


class Method(NamedTuple):
    bands: Bands | None  # then it is by elimination, and else by GMRES
    seconds: float
    working_bytes: int


def method_for(system: OpenSystem, is_static: bool, grid: Grid) -> Method:
    size, stepping = system.size, density.stepping_entries(system)
    actions = 1 if is_static else density.period_actions(system, grid)
    seconds = actions * density.action_seconds(system, OF_A_CPU, min(grid.size, 100))
    seconds += 2 * _DOUBLINGS * size**3 * OF_A_CPU.product_seconds
    seconds *= min(_ITERATIONS, 4 * size**2)
    if is_static:
        bands = Bands(system.entries[0])
        direct = bands.products * OF_A_CPU.product_seconds
        if direct < seconds and bands.kept_entries <= _MOST_KEPT_ENTRIES:
            columns = DIRECT_PROBES * (DIRECT_BASIS + _COPIES_OF_A_COLUMN) * size**2
            return Method(bands, direct, 16 * (2 * bands.kept_entries + columns + stepping))
    basis = basis_length(size)
    held = PROBES * ((basis + _COPIES_OF_A_COLUMN) * size**2 + basis**2 + stepping)
    return Method(None, seconds, 16 * (held + 2 * _DOUBLINGS * size**2))
