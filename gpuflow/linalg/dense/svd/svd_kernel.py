"""The package's own batched SVD in double precision."""

from functools import cache
from pathlib import Path

from gpuflow.backends.base import Array, ArrayModule, Factors
from gpuflow.backends.kernels import WARP, Kernel, Launcher, team_kernel

_LARGEST = 512
_MOST_LANES = 512


def is_fastest(count: int, rows: int, size: int, vectors: bool) -> bool:
    """Against cuSOLVER, by a fit to seconds on an H200 (docs/method.md has them)."""
    passes = rows * size**2 * (3 if vectors else 1)
    own = 3.1e-7 * size**2 + passes * (3e-10 + 4.5e-12 * count)
    return size <= _LARGEST and own <= count * (2e-3 + 2.2e-5 * size + 1e-11 * rows * size**2)


@cache
def kernel_for(rows: int, size: int, is_complex: bool, vectors: bool) -> Kernel:
    lanes = min(_MOST_LANES, rows + size if vectors and rows > WARP // 2 else rows)
    path = Path(__file__).with_name("svd.cu")
    return team_kernel(path, lanes, ROWS=rows, N=size, COMPLEX=is_complex, VECTORS=vectors)


def svd(matrices: Array, vectors: bool, launcher: Launcher, xp: ArrayModule) -> Factors:
    """Factor each A of (batch, rows, n) as U diag(s) Vh, as `Backend.svd` does."""
    (count, rows, size), dtype = matrices.shape, matrices.dtype
    kernel, values = kernel_for(rows, size, dtype.kind == "c", vectors), xp.empty((count, size))
    u, vh = (xp.empty((count if vectors else 0, length, size), dtype) for length in (rows, size))
    workspace = launcher.workspace(kernel, count, xp)
    launcher.run(kernel, count, xp.ascontiguousarray(matrices), workspace, values, u, vh)
    return Factors(values, u, vh) if vectors else Factors(values)
