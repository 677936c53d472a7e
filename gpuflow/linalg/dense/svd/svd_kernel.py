"""The package's own batched SVD in double precision (`kernels/svd.cu`)."""

from gpuflow.backends.base import WARP, Array, ArrayModule, Factors, Launcher
from gpuflow.backends.cuda.teams import TeamKernel

_LARGEST = 512
_MOST_LANES = 512
_TALL = 4  # times as many rows as columns, from which a warp shares each column
_ROTATION_BYTES = 16


def is_fastest(count: int, rows: int, size: int, vectors: bool) -> bool:
    """Against cuSOLVER, by a fit to seconds on an H200 (docs/method.md has them)."""
    passes = rows * size**2 * (3 if vectors else 1)
    own = 3.1e-7 * size**2 + passes * (3e-10 + 4.5e-12 * count)
    return size <= _LARGEST and own <= count * (2e-3 + 2.2e-5 * size + 1e-11 * rows * size**2)


def variant(
    rows: int, size: int, is_complex: bool, vectors: bool, shared_limit: int
) -> tuple[TeamKernel, int]:
    """The kernel, and the entries of workspace that it needs for each matrix."""
    entry, all_rows = 16 if is_complex else 8, rows + size * vectors
    lanes = min(_MOST_LANES, all_rows if rows > WARP // 2 else rows)
    # A team has fewer than twice the lanes that it needs.
    small_things = max(2 * size * _ROTATION_BYTES, 16 * lanes) + size * (entry + 32) + 192
    is_shared = size * (all_rows | 1) * entry + small_things <= shared_limit
    width = WARP if not is_shared or rows >= max(_TALL * size, 2 * WARP) else 1
    macros = {
        "ROWS": rows,
        "N": size,
        "WIDTH": width,
        "COMPLEX": is_complex,
        "VECTORS": vectors,
        "IS_SHARED": is_shared,
    }
    shared = small_things + is_shared * size * (all_rows | 1) * entry
    return TeamKernel("svd.cu", macros, lanes, shared), (not is_shared) * size * all_rows


def svd(matrices: Array, vectors: bool, launcher: Launcher, xp: ArrayModule) -> Factors:
    (count, rows, size), dtype = matrices.shape, matrices.dtype
    kernel, spare = variant(rows, size, dtype.kind == "c", vectors, launcher.shared_limit)
    values = xp.empty((count, size))
    u, vh = (xp.empty((count * vectors, length, size), dtype) for length in (rows, size))
    workspace = xp.empty(count * spare, dtype)
    kernel.run(launcher, count, xp.ascontiguousarray(matrices), workspace, values, u, vh)
    return Factors(values, u, vh) if vectors else Factors(values)
