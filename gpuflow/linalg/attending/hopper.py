"""Attention's kernel for compute capability 9.0."""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np

from gpuflow.backends.kernels import WARP, Kernel, Launcher
from gpuflow.linalg.attending.launches import ARGUMENTS, Pass, spans_for
from gpuflow.linalg.attending.problem import BFLOAT16, PICK, AttentionProblem
from gpuflow.linalg.attending.spans import span_struct
from gpuflow.linalg.masked.patches import TILE_MACROS
from gpuflow.linalg.masks.tiles import GROUP

ARCHITECTURE, SIDE = "90a", 4
_HEAD_SIZES = (64, 128)
_REGISTERS, _SHARED_BYTES = 2**16, 227 * 2**10  # of a multiprocessor
_LEAST_SHARED = 1.5  # two warpgroups make a block if a patch serves so many of them on average
# What a thread needs, by the head's size and the pass. The compiler spills nothing with these.
_THREAD_REGISTERS = {64: (96, 96, 128, 168), 128: (128, 128, 168, 255)}


def takes(problem: AttentionProblem, dtype: np.dtype, launcher: Launcher) -> bool:
    is_sized = problem.key_size == problem.value_size and problem.key_size in _HEAD_SIZES
    return launcher.architecture == ARCHITECTURE and dtype.itemsize == 2 and is_sized


def suitable_kernel(problem: AttentionProblem, dtype: np.dtype, which: Pass) -> Kernel:
    def group() -> int:
        narrow, wide = (
            spans_for(problem, which, SIDE, x).patches.sum() for x in (GROUP, 2 * GROUP)
        )
        # A small head has too few products in a patch for its copies to hold it up.
        return 2 * GROUP if narrow >= _LEAST_SHARED * wide and problem.key_size > 64 else GROUP

    return kernel_for(dtype, problem.key_size, which, problem.derived(("group", which), group))


@lru_cache(64)
def kernel_for(dtype: np.dtype, size: int, which: Pass, group: int) -> Kernel:
    threads, tile_bytes = group * WARP, 64 * size * dtype.itemsize
    own_bytes = (1 + (which >= Pass.BY_QUERIES)) * group // GROUP * tile_bytes + 2048
    by_registers = _REGISTERS // (threads * _THREAD_REGISTERS[size][which])
    blocks = min(by_registers, _SHARED_BYTES // (own_bytes + 4 * tile_bytes))
    stages = min(4, math.floor((_SHARED_BYTES / blocks - own_bytes) / (2 * tile_bytes)))
    macros = {
        **TILE_MACROS,
        "BITS": 16,
        "BFLOAT": dtype == BFLOAT16,
        "ALIGNED": True,
        "PASS": int(which),
        "SIZE": size,
        "GROUP": group,
        "SIDE": SIDE,
        "STAGES": stages,
        "BLOCKS": blocks,
        "PICK": PICK,
        "SPAN": span_struct(group),
        "ARGUMENTS": ARGUMENTS,
    }
    path = Path(__file__).with_name("attention_hopper.cu")
    return Kernel(path, macros, threads, threads, architecture=ARCHITECTURE)
