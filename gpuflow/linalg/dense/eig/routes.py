"""Which solver takes a batch of general eigenproblems."""

import math

from gpuflow.backends.base import Array, Backend, Eigensystem
from gpuflow.backends.cpu import geev
from gpuflow.backends.stacks import in_double, on_device
from gpuflow.linalg.dense.eig import eig_kernel

KERNEL, XGEEV, LAPACK = "shifted QR in a CUDA kernel", "cuSOLVER", "LAPACK"
_ALWAYS_KERNEL = 128


def fastest(count: int, size: int, left: bool, cores: int) -> str:
    """By power laws fitted to seconds on an H200 (docs/method.md has them)."""
    if size <= _ALWAYS_KERNEL:
        return KERNEL
    relative = size / 256
    rounds = 0.5 if count == 1 < cores else math.ceil(count / cores)
    seconds = {LAPACK: 0.24 * relative**2.1 * rounds}
    if size <= eig_kernel.LARGEST:
        seconds[KERNEL] = 0.105 * relative**2.65 * (1 + count / 100)
    if not left:  # Xgeev has no left vectors
        seconds[XGEEV] = 0.07 * relative**1.27 * count
    return min(seconds, key=seconds.__getitem__)


def solver_for(count: int, size: int, left: bool, backend: Backend) -> str:
    return fastest(count, size, left, backend.cores) if backend.dense_launcher else backend.library


def eig(matrices: Array, left: bool, right: bool, backend: Backend) -> Eigensystem:
    """Solve A v = w v and u† A = w u† for A (batch, n, n), as `Backend.eig` does, but fastest."""
    solver = solver_for(len(matrices), matrices.shape[1], left, backend)
    if solver == backend.library:
        return backend.eig(matrices, left, right)
    if solver == KERNEL and backend.dense_launcher:
        return eig_kernel.eig(matrices, left, right, backend.dense_launcher, backend.xp)
    on_host = backend.to_host(in_double(matrices))
    found = geev.eig(geev.LAPACK, on_host, left, right, backend.cores)
    return Eigensystem(*on_device(found, backend.xp))
