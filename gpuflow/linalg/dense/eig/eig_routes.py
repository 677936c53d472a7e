"""Which solver takes a batch of general eigenproblems on a GPU worker."""

import math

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
