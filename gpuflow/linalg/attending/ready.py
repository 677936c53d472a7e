"""Attention's launches for stacks that lie on the GPU, prepared once for their signature."""

from functools import lru_cache

import numpy as np

from gpuflow.linalg.attending import kernel
from gpuflow.linalg.attending.launches import Pass, launch_for
from gpuflow.linalg.attending.problem import BFLOAT16, REMEMBERED, remembered_problem
from gpuflow.linalg.dispatch import gpu_backend
from gpuflow.linalg.masks.frozen import Frozen
from gpuflow.linalg.resident import Ready, Signature

_KERNEL_TYPES = {"bfloat16": BFLOAT16} | {f"float{x}": np.dtype(f"float{x}") for x in (16, 32, 64)}


@lru_cache(len(Pass) * REMEMBERED)
def ready_for(
    signature: Signature, mask: Frozen, has_positive_scale: bool, which: Pass
) -> Ready | None:
    """For a call without `bias` and `alibi`. None if no kernel takes it."""
    if (dtype := _KERNEL_TYPES.get(signature.type_name)) is None:
        return None
    q, k, v = map(tuple, signature.shapes)
    problem, backend = remembered_problem(q, k, v, mask), gpu_backend(signature.device)
    picks, launcher = problem.picks(()), backend.launcher
    scale = float(has_positive_scale)
    chosen = kernel.suitable_kernel(problem, dtype, launcher, scale, which=which)
    if launcher is None or chosen is None or not len(picks):
        return None
    start = launch_for(problem, picks, which, chosen, launcher, backend.xp)
    shape = (*problem.leading, problem.rows, problem.value_size)
    return Ready(start, launcher, "qkv", len(picks), shape)
