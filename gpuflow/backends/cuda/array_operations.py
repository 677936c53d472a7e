"""Filling an empty kernel cache with the array operations of a sweep, on all cores at once.

CuPy compiles an operation when it first meets it, once for each combination of types and layouts.
A sweep meets some hundreds, one after another. They are nearly the same for every system, so a
table lists them, and helper processes try each on tiny arrays while the sweep starts. An operation
that the table lacks is only compiled later. `scripts/list_array_operations.py` writes the table.

A line has a name and its operands, of which the result is last. An operand is a Python type, or
an array's type and number of dimensions, such as `float64:2`. A final `s` says that it is strided.
"""

import hashlib
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy

TABLE = Path(__file__).with_suffix(".txt")
# NVRTC lets one thread at a time into each stage, so more threads gain nothing and processes must
# share the table. Each holds some of the GPU's memory for a few seconds.
_COMPILER_STAGES, _MOST_HELPERS = 3, 5
_SCALARS = {"bool": True, "int": 1, "float": 1.0, "complex": 1j}

# How to reach the kernels that are not plain ufuncs, by CuPy's names for them.
_CALLS: dict[str, Any] = {
    "arange": lambda *given: cupy.arange(2, dtype=given[-1].dtype),
    "argmax": lambda x, _: x.argmax(axis=0),
    "clip": lambda x, low, high, _: x.clip(low, high),
    "copy": lambda *given: _copy(*given),
    "fill": lambda result: result.fill(1),
    "getitem_mask": lambda x, *_: x[cupy.ones(len(x), bool)],
    "inclusive_batch_scan_kernel": lambda x, _: x.cumsum(axis=1),
    "mat_ptrs": lambda _: cupy.linalg.solve(*[cupy.eye(2)[None].repeat(2, axis=0)] * 2),
    "max": lambda x, _: x.max(axis=_first_axis(x)),
    "mean": lambda x, _: x.mean(axis=_first_axis(x)),
    "min": lambda x, _: x.min(axis=_first_axis(x)),
    "nonzero_kernel": lambda x, *_: cupy.nonzero(cupy.ones((2**10,) * x.ndim, bool)),
    "nonzero_kernel_incomplete_scan": lambda x, *_: cupy.nonzero(~x),
    "prepare_array_indexing": lambda index, _: cupy.ones((2, 2))[index, index],
    "scatter_add": lambda x, index, result: cupy.add.at(result, index, x),
    "scatter_max": lambda x, index, result: cupy.maximum.at(result, index, x),
    "scatter_update": lambda x, index, result: result.__setitem__(index, x),
    "searchsorted_kernel": lambda x, ends, _: cupy.searchsorted(ends, x),
    "sum": lambda x, _: x.sum(axis=_first_axis(x)),
    "take": lambda x, index, _: x.take(index, axis=0),
    "where": lambda mask, x, y, _: cupy.where(mask, x, y),
}


def kernel_cache() -> Path:
    """The folder in which CuPy keeps what it has compiled."""
    return Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()


def can_try(name: str) -> bool:
    return name in _CALLS or isinstance(getattr(cupy, name, None), cupy.ufunc)


def try_out(line: str) -> None:
    name, *operands = line.split()
    (_CALLS.get(name) or getattr(cupy, name))(*map(_operand, operands))


def compile_side_by_side(cores: int) -> None:
    """In the background, unless a mark in the cache says that some process has begun it."""
    device, table = cupy.cuda.Device(), TABLE.read_text(encoding="utf-8")
    versions = cupy.__version__, cupy.cuda.nvrtc.getVersion(), device.compute_capability
    cache = kernel_cache()
    mark = cache / f"gpuflow-{hashlib.sha256(f'{versions}{table}'.encode()).hexdigest()[:16]}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        mark.touch(exist_ok=False)
    except OSError:
        return
    count = min(_MOST_HELPERS, math.ceil(cores / _COMPILER_STAGES))
    pool = ThreadPoolExecutor(count)
    for helper in range(count):
        # A helper that fails only costs the time of compiling its share later.
        command = [sys.executable, "-P", __file__, str(device.id)]
        share = "\n".join(table.splitlines()[helper::count])
        pool.submit(subprocess.run, command, input=share, text=True, capture_output=True)
    pool.shutdown(wait=False)


def _help_to_compile(device: int, lines: list[str]) -> None:
    with ThreadPoolExecutor(_COMPILER_STAGES, initializer=cupy.cuda.Device(device).use) as pool:
        for line in lines:
            pool.submit(try_out, line)


def _operand(text: str) -> Any:
    dtype, _, layout = text.partition(":")
    if not layout:
        return _SCALARS[dtype]
    dimensions, step = int(layout[0]), 2 if layout.endswith("s") else 1
    return cupy.zeros((2 * step,) * dimensions, dtype)[..., *[slice(None, None, step)] * dimensions]


def _copy(x: Any, result: Any) -> None:
    if isinstance(x, cupy.ndarray) and result.flags.c_contiguous:
        x.astype(result.dtype, order="C")
    else:
        cupy.copyto(result, x, casting="unsafe")


def _first_axis(x: Any) -> int | tuple[()]:
    """A whole vector would be reduced by a kernel that CuPy ships compiled."""
    return 0 if x.ndim > 1 else ()


if __name__ == "__main__":
    _help_to_compile(int(sys.argv[1]), sys.stdin.read().splitlines())
