"""The package's own batched solver for general matrices."""

from functools import cache
from pathlib import Path

from gpuflow.backends.base import Array, ArrayModule, Eigensystem
from gpuflow.backends.kernels import Kernel, Launcher, team_kernel
from gpuflow.backends.stacks import NEARLY_LARGEST, in_double

LARGEST = 1024  # the most threads in a block


@cache
def kernel_for(size: int, is_complex: bool, left: bool, right: bool) -> Kernel:
    macros = {"N": size, "COMPLEX": is_complex, "LEFT": left, "RIGHT": right}
    path = Path(__file__).with_name("eig.cu")
    return team_kernel(path, size, NEARLY_LARGEST=NEARLY_LARGEST, **macros)


def eig(
    matrices: Array, left: bool, right: bool, launcher: Launcher, xp: ArrayModule
) -> Eigensystem:
    """Solve A v = w v and u† A = w u† for A (batch, n, n), as `Backend.eig` does."""
    count, size, _ = matrices.shape
    kernel = kernel_for(size, matrices.dtype.kind == "c", left, right)
    values = xp.empty((count, size), complex)
    u, v = (xp.empty((count if wanted else 0, size, size), complex) for wanted in (left, right))
    doubles = xp.ascontiguousarray(in_double(matrices))
    launcher.run(kernel, count, doubles, launcher.workspace(kernel, count, xp), values, u, v)
    return Eigensystem(values, u if left else None, v if right else None)
