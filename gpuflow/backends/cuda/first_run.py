"""Filling CuPy's cache of kernels on all cores, while a first run on a machine goes on.

CuPy compiles each array operation anew for each combination of types and of layouts in memory. A
Floquet sweep meets about 200 of those, one after another, and NVRTC takes 60 ms for each.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.backends.cpu.cores import cpu_cores

_FEW_CACHED = 100
_FEWEST_CORES = 6  # with fewer, what is compiled in vain would delay the run itself
_REAL, _WHOLE, _COMPLEX = (float, float), (int, int), (complex, complex)
_MIXED, _WIDENED = [(int, float), (float, int)], [(complex, float), (float, complex)]
_FLAT = [((4,), (4,)), ((4,), ()), ((), (4,))]  # an empty shape stands for a Python number
_BROADCAST = [
    ((3, 4), (3, 1)),
    ((3, 1), (3, 4)),
    ((3, 1), (4,)),
    ((2, 3, 4), (2, 1, 4)),
    ((2, 1, 4), (2, 3, 4)),
    ((2, 1, 4), (3, 4)),
]
# Each row is every combination of its functions, types and shapes.
_BINARY: list[tuple[str, list[tuple[type, type]], list[Any]]] = [
    ("add multiply", [_REAL, _WHOLE, _COMPLEX, *_WIDENED], _FLAT + _BROADCAST),
    ("divide", [_REAL, (complex, float)], _FLAT + _BROADCAST[:4]),
    ("multiply divide", _MIXED, _FLAT),
    ("subtract", [_REAL, _WHOLE, _COMPLEX], _FLAT + _BROADCAST[:1]),
    ("maximum remainder equal less less_equal greater", [_REAL, _WHOLE], _FLAT[:2]),
    ("minimum fmax power arctan2", [_REAL], _FLAT[:2]),
    ("less_equal greater_equal", [_REAL], _BROADCAST[:1]),
    ("floor_divide", [_WHOLE], _FLAT[1:2]),
    ("bitwise_and bitwise_or", [(bool, bool)], _FLAT[:1]),
]
_UNARY = {
    complex: "exp conjugate abs",
    float: "cos sin sqrt abs negative ceil floor log2 isfinite isnan",
    int: "unique cumsum",
    bool: "invert flatnonzero",
}


def start(devices: str | None) -> None:
    """In a child process, if the cache is nearly empty. It may be killed at any time."""
    cache = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    cached = len(list(islice(cache.glob("*"), _FEW_CACHED)))
    if cpu_cores() >= _FEWEST_CORES and cached < _FEW_CACHED:
        # With precompiled headers, NVRTC takes only one program at a time.
        environment = os.environ | {"CUPY_NVRTC_USE_PCH": "0"}
        if devices is not None:
            environment["CUDA_VISIBLE_DEVICES"] = devices
        command = [sys.executable, "-P", "-m", __name__]
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )


def operations(xp: Any) -> Iterator[Callable[[], Any]]:
    """On tiny arrays."""

    def ones(dtype: type, shape: tuple[int, ...] = (4,)) -> Any:
        return xp.asarray(np.ones(shape, dtype)) if shape else dtype(1)  # this needs no kernel

    for functions, all_types, all_shapes in _BINARY:
        for name, types, shapes in product(functions.split(), all_types, all_shapes):
            yield partial(getattr(xp, name), *map(ones, types, shapes))
    for dtype, functions in _UNARY.items():
        yield from (partial(getattr(xp, name), ones(dtype)) for name in functions.split())
    for dtype, shapes in product((float, int), [*_FLAT, ((), ())]):
        yield partial(xp.where, ones(bool), *(ones(dtype, shape) for shape in shapes))
    for dtype, shape in product((float, int, complex), [(4,), (4, 4), (4, 4, 4)]):
        yield partial(ones(dtype, shape).__getitem__, ones(int))
        yield partial(ones(dtype, shape).__setitem__, ones(int), ones(dtype, shape))
        yield partial(xp.ascontiguousarray, ones(dtype, shape).T)
        yield partial(xp.conjugate, ones(dtype, shape).T)
    for name, shape in product(("sum", "max", "argmax"), [(4, 4), (4, 4, 4)]):
        yield from (partial(getattr(xp, name), ones(float, shape), axis) for axis in (0, 1))
    yield from (partial(ones(old).astype, new) for old, new in _MIXED)
    yield partial(xp.searchsorted, ones(int), ones(int))
    yield from (partial(x.at, ones(float), ones(int), ones(float)) for x in (xp.add, xp.maximum))


if __name__ == "__main__":
    import cupy

    with ThreadPoolExecutor(cpu_cores() - 2) as pool:
        list(pool.map(lambda operation: operation(), operations(cupy)))
