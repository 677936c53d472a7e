"""An open system on a back end, with the cheapest action for each segment."""

from collections.abc import Sequence

from gpuflow.backends.base import Backend
from gpuflow.dynamics.density.actions import GATHER_COST, Action, DenseAction, SparseAction
from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.density.fused import FusedAction
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.density.stages import STAGES
from gpuflow.expr.drives import Drives
from gpuflow.expr.real import Real

_OF_ANY_MATRIX = 2**13  # what it costs to take up one more of a batch, in dense products
_CALLS = 2**14  # the dense products that are done in the time of a few more calls


def _products(entries: Entries) -> dict[type[Action], float]:
    """The work of each action on one ρ, in the multiplications of a dense matrix product."""
    size, drift = entries.size, GATHER_COST * entries.of_operator(0).stop / entries.size
    jumps = GATHER_COST * entries.jump_products
    return {
        DenseAction: 2.0 * (entries.jumps + 2) * size**3,
        SparseAction: (min(drift, size) + jumps) * size**2 + _CALLS,
        FusedAction: (2 * drift + jumps) * size**2 - _CALLS,
    }


def action_for(entries: Entries, has_kernels: bool) -> type[Action]:
    other = FusedAction if has_kernels else SparseAction
    return min(DenseAction, other, key=_products(entries).__getitem__)


def action_products(system: OpenSystem, has_kernels: bool) -> float:
    """The most in any segment, with the sums of the stages."""
    chosen = (_products(x)[action_for(x, has_kernels)] for x in system.entries)
    return max(0, *chosen) + _OF_ANY_MATRIX + GATHER_COST * STAGES / 2 * system.size**2


class Lindbladian:
    """It is built once on a worker."""

    def __init__(self, system: OpenSystem, backend: Backend, measured: Sequence[Real] = ()) -> None:
        """Steps also follow the `measured` functions of t, so that they can integrate those."""
        self.system, self.backend, has_kernels = system, backend, backend.launcher is not None
        self.actions = [action_for(x, has_kernels)(x, backend) for x in system.entries]
        self.followed = [
            Drives(list(dict.fromkeys([*x.drives.functions, *(() if own.is_kick else measured)])))
            for x, own in zip(system.entries, system.closed.segments, strict=True)
        ]
        self.is_static = system.is_static and not measured
        self.methods = {f"the Lindblad equation on ρ by {x.method}" for x in self.actions}
