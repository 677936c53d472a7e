"""Which solver takes a batch of general eigenproblems."""

import math

from gpuflow.backends.base import Array, Backend, Eigensystem
from gpuflow.backends.cpu import geev
from gpuflow.backends.stacks import in_double, on_device, solved_or_nan, squared_modulus
from gpuflow.linalg.dense.eig import eig_kernel
from gpuflow.linalg.dense.eig.eig_kernel import EigRequest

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


def eig(matrices: Array, job: EigRequest, backend: Backend) -> Eigensystem:
    """Solve A v = w v and u† A = w u† for A (batch, n, n), as `Backend.eig` does, but fastest.

    A library's condition numbers come from its right vectors, which are then returned too.
    """
    xp, solver = backend.xp, solver_for(len(matrices), matrices.shape[1], job.left, backend)
    if solver == KERNEL and backend.dense_launcher:
        return eig_kernel.eig(matrices, job, backend.dense_launcher, xp)
    sides = job.left, job.right or job.conditions
    if solver == backend.library:
        found = backend.eig(matrices, *sides)
    else:
        on_host = backend.to_host(in_double(matrices))
        found = Eigensystem(*on_device(geev.eig(geev.LAPACK, on_host, *sides, backend.cores), xp))
    if not job.conditions:
        return found
    vectors = in_double(found.right)
    duals = solved_or_nan(vectors, xp.zeros_like(vectors) + xp.eye(vectors.shape[1]), xp)
    return found._replace(conditions=xp.sqrt(squared_modulus(duals).sum(axis=2)))
