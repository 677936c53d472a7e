"""Choosing among attention's CUDA kernels, and the shape of those that run on any card."""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np

from gpuflow.backends.kernels import WARP, Kernel, Launcher
from gpuflow.linalg.attending import hopper
from gpuflow.linalg.attending.launches import ARGUMENTS, Pass
from gpuflow.linalg.attending.problem import BFLOAT16, PICK, AttentionProblem
from gpuflow.linalg.attending.spans import span_struct
from gpuflow.linalg.masked.patches import LEAST_CAPABILITY, TILE_MACROS
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import GROUP

LARGEST_HEAD = 256
# By an entry's bytes: the most columns in a patch. With more, a thread runs out of registers.
_WIDEST, _WIDEST_FOR_GRADIENTS = {2: 4, 4: 2, 8: 2}, 2
_CHUNK_BYTES = 16


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


@lru_cache(64)
def kernel_for(
    dtype: np.dtype,
    key_size: int,
    value_size: int,
    shared_limit: int,
    has_bias: bool,
    has_alibi: bool,
    which: Pass = Pass.CHECKED,
) -> Kernel | None:
    """None if the heads are too large. For gradients, keys and values must have one size."""
    per_chunk, is_forward = _CHUNK_BYTES // dtype.itemsize, which < Pass.BY_QUERIES
    key_chunks, width = _rounded_up(key_size, TILE) // per_chunk, _rounded_up(value_size, TILE)
    value_chunks, spare = width // per_chunk, int(dtype.itemsize == 2)
    # Wide rows must start in different quarters of the banks, unless their chunks are permuted.
    stride = value_chunks + (spare or 2 * (value_chunks % 8 == 4))
    scored, summed = 2 - is_forward, 1 + (which == Pass.BY_KEYS)

    def shared_bytes(side: int, stages: int) -> int:
        chunks = scored * (GROUP + side * stages) * (key_chunks + spare)
        return TILE * _CHUNK_BYTES * (chunks + summed * side * stages * stride)

    # A second block on the multiprocessor is worth more than a wider patch.
    widest = _WIDEST[dtype.itemsize] if is_forward else _WIDEST_FOR_GRADIENTS
    shapes = [(side, 2) for side in (4, 2, 1) if side <= widest] + [(1, 1)]
    fitting = [x for share in (2, 1) for x in shapes if share * shared_bytes(*x) <= shared_limit]
    if not fitting or max(key_size, value_size) > LARGEST_HEAD:
        return None
    side, stages = fitting[0]
    sum_registers = summed * width // 2 * (2 if dtype.itemsize == 8 else 1)
    macros = {
        **TILE_MACROS,
        "BITS": 8 * dtype.itemsize,
        "BFLOAT": dtype == BFLOAT16,
        "ALIGNED": key_size % per_chunk == value_size % per_chunk == 0,
        "GROUP": GROUP,
        "SIDE": side,
        "STAGES": stages,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEY_CHUNKS": key_chunks,
        "VALUE_CHUNKS": value_chunks,
        "VALUE_STRIDE": stride,
        "WIDE": math.gcd(per_chunk, width // 8),
        "HAS_BIAS": has_bias,
        "HAS_ALIBI": has_alibi,
        "BY_KEYS": which == Pass.BY_KEYS,
        "BLOCKS": min(_blocks(dtype, sum_registers), shared_limit // shared_bytes(side, stages)),
        "PICK": PICK,
        "SPAN": span_struct(GROUP),
        "ARGUMENTS": ARGUMENTS,
    }
    path = Path(__file__).with_name("attention.cu" if is_forward else "attention_gradients.cu")
    return Kernel(path, macros, GROUP * WARP, GROUP * WARP)


def _blocks(dtype: np.dtype, sum_registers: int) -> int:
    """As many as leave a thread its registers, of a multiprocessor's 65,536."""
    others = {2: 96, 4: 128, 8: 192}[dtype.itemsize]
    return max(1, 65536 // (GROUP * WARP * (sum_registers + others)))


def suitable_kernel(
    problem: AttentionProblem,
    dtype: np.dtype,
    launcher: Launcher | None,
    scale: float,
    has_bias: bool = False,
    has_alibi: bool = False,
    which: Pass = Pass.CHECKED,
) -> Kernel | None:
    if launcher is None or launcher.capability < LEAST_CAPABILITY:
        return None
    # That kernel finds a row's highest score before it is scaled.
    if scale > 0 and not (has_bias or has_alibi) and hopper.takes(problem, dtype, launcher):
        return hopper.suitable_kernel(problem, dtype, which)
    sizes = [problem.key_size, problem.value_size]
    sizes = sizes if which < Pass.BY_QUERIES else [max(sizes)] * 2
    return kernel_for(dtype, *sizes, launcher.shared_limit, has_bias, has_alibi, which)
