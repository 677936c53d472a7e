"""The package's own batched solver for general matrices (`kernels/eig.cu`)."""

from gpuflow.backends.base import Array, ArrayModule, Eigensystem, Launcher, in_double
from gpuflow.backends.cuda.teams import TeamKernel

LARGEST = 1024  # the most threads in a block
# Above this, keeping the Schur vectors in shared memory would leave a multiprocessor too few teams.
_LARGEST_SHARED_BASIS = 8
_ENTRY_BYTES = 16
_BYTES_PER_LANE = 44  # a rotation and three integers


def variant(
    size: int, is_real: bool, left: bool, right: bool, shared_limit: int
) -> tuple[TeamKernel, int]:
    """The kernel, and the entries of workspace that it needs for each matrix."""
    matrix, basis = size * (size | 1), size * size * (left or right)
    small_things = size * _BYTES_PER_LANE + _ENTRY_BYTES
    matrix_is_shared = matrix * _ENTRY_BYTES + small_things <= shared_limit
    basis_is_shared = size <= _LARGEST_SHARED_BASIS
    shared = matrix * matrix_is_shared + basis * basis_is_shared
    macros = {
        "N": size,
        "REAL": is_real,
        "LEFT": left,
        "RIGHT": right,
        "MATRIX_IS_SHARED": matrix_is_shared,
        "BASIS_IS_SHARED": basis_is_shared,
    }
    kernel = TeamKernel("eig.cu", macros, size, shared * _ENTRY_BYTES + small_things)
    return kernel, matrix + basis - shared


def eig(
    matrices: Array, left: bool, right: bool, launcher: Launcher, xp: ArrayModule
) -> Eigensystem:
    count, size, _ = matrices.shape
    is_real = matrices.dtype.kind == "f"
    kernel, spare = variant(size, is_real, left, right, launcher.shared_limit)
    values = xp.empty((count, size), complex)
    vectors = [xp.empty((count * wanted, size, size), complex) for wanted in (left, right)]
    doubles = xp.ascontiguousarray(in_double(matrices))
    kernel.run(launcher, count, doubles, xp.empty(count * spare, complex), values, *vectors)
    return Eigensystem(values, vectors[0] if left else None, vectors[1] if right else None)
