"""Compiling CuPy's common array operations side by side, on a machine that has none cached.

A first Floquet sweep meets about 200 of them, one after another, and NVRTC takes 50 ms for each.
CuPy compiles an operation anew for each combination of types and of layouts in memory.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import cupy
import numpy as np

_FEW_CACHED = 100
_FEWEST_CORES = 6  # with fewer, what is compiled in vain would cost more than the rest saves
_SHAPES = [
    *((a, b) for a, b in product([(3, 4), (3, 1)], [(3, 4), (3, 1), (4,)]) if a != b),
    ((2, 3, 4), (2, 1, 4)),
    ((2, 1, 4), (2, 3, 4)),
    ((2, 1, 4), (3, 4)),
]
_COMPARISONS = ("equal", "less", "less_equal", "greater")
_FOR_BOTH_TYPES = ("add", "subtract", "multiply", "maximum", "remainder", *_COMPARISONS)
_FOR_REALS = ("divide", "minimum", "fmax", "power", "arctan2")
_UNARY = ("cos", "sin", "sqrt", "abs", "negative", "ceil", "floor", "log2", "isfinite", "isnan")


def compile_common_operations(cores: int) -> None:
    cache = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    cached = len(list(islice(cache.glob("*"), _FEW_CACHED)))
    if cores >= _FEWEST_CORES and cached < _FEW_CACHED:
        with ThreadPoolExecutor(cores, initializer=cupy.cuda.Device().use) as pool:
            list(pool.map(lambda operation: operation(), _operations()))


def _ones(dtype: type, shape: tuple[int, ...] = (4,)) -> Any:
    return cupy.asarray(np.ones(shape, dtype))  # a copy from the host needs no kernel


def _operations() -> Iterator[Callable[[], Any]]:
    """The slowest to compile come first."""
    real, whole, number, mask = map(_ones, (float, int, complex, bool))
    for dtype, shape in [
        *product((float, int), [(4,), (4, 4)]),
        (complex, (4, 4)),
        (complex, (4, 4, 4)),
    ]:
        yield partial(_ones(dtype, shape).__getitem__, whole)
        yield partial(_ones(dtype, shape).__setitem__, whole, _ones(dtype, shape))
    yield from (
        partial(cupy.flatnonzero, mask),
        partial(cupy.unique, whole),
        partial(cupy.searchsorted, whole, whole),
    )
    yield from (partial(cupy.add.at, _ones(float), whole, x) for x in (real, 1.0))
    yield partial(cupy.maximum.at, _ones(float), whole, real)
    yield from (partial(getattr(cupy, name), number) for name in ("exp", "conjugate", "abs"))
    broadcast: list[tuple[str, list[tuple[type, type]]]] = [
        ("multiply", [(float, float), (complex, float), (float, complex), (complex, complex)]),
        ("add", [(float, float), (complex, float), (int, int)]),
        ("divide", [(float, float), (complex, float)]),
        ("subtract", [(float, float)]),
    ]
    for name, dtypes in broadcast:
        for types, shapes in product(dtypes, _SHAPES):
            yield partial(getattr(cupy, name), *map(_ones, types, shapes))
    for name, pair in [
        *product(_FOR_BOTH_TYPES, [(whole, whole), (whole, 1)]),
        *product(_FOR_BOTH_TYPES + _FOR_REALS, [(real, real), (real, 1.0)]),
        *product(
            ("add", "subtract", "multiply", "divide"),
            [(1.0, real), (whole, real), (number, number)],
        ),
        *product(("multiply", "divide"), [(real, whole), (whole, 1.0), (1.0, whole), (1, whole)]),
        *product(("bitwise_and", "bitwise_or"), [(mask, mask)]),
        ("floor_divide", (whole, 1)),
    ]:
        yield partial(getattr(cupy, name), *pair)
    for pair in [*product((1.0, real), repeat=2), *product((1, whole), repeat=2)]:
        yield partial(cupy.where, mask, *pair)
    yield from (partial(getattr(cupy, name), real) for name in _UNARY)
    yield from (partial(real.astype, int), partial(whole.astype, float), partial(cupy.invert, mask))
