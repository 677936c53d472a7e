"""The package's own batched solver for general matrices."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuflow.backends.base import Array, ArrayModule, Eigensystem
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel
from gpuflow.backends.stacks import NEARLY_LARGEST, in_double

LARGEST = 1024  # the most threads in a block


class EigRequest(NamedTuple):
    """What is wanted besides the values."""

    left: bool
    right: bool
    conditions: bool = False
    balances: bool = True  # the condition numbers may be those of the balanced matrix


@cache
def kernel_for(size: int, is_complex: bool, job: EigRequest) -> Kernel:
    macros = {"N": size, "COMPLEX": is_complex} | {k.upper(): x for k, x in job._asdict().items()}
    path = Path(__file__).with_name("eig.cu")
    return team_kernel(path, size, NEARLY_LARGEST=NEARLY_LARGEST, **macros)


def eig(matrices: Array, job: EigRequest, launcher: Launcher, xp: ArrayModule) -> Eigensystem:
    """Solve A v = w v and u† A = w u† for A (batch, n, n), as `Backend.eig` does."""
    count, size, _ = matrices.shape
    kernel = kernel_for(size, matrices.dtype.kind == "c", job)
    values, conditions = xp.empty((count, size), complex), xp.empty((count * job.conditions, size))
    u, v = (xp.empty((count * wanted, size, size), complex) for wanted in (job.left, job.right))
    doubles, workspace = (
        xp.ascontiguousarray(in_double(matrices)),
        launcher.workspace(kernel, count, xp),
    )
    launcher.run(kernel, count, doubles, workspace, values, u, v, conditions)
    return Eigensystem(values, *(x if x.size else None for x in (u, v, conditions)))
