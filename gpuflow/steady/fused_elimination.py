"""The same elimination in two CUDA kernels, for blocks of modest size."""

import math
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.kernels import WARP, Kernel, Struct, team_kernel
from gpuflow.dynamics.density.flow import Flow
from gpuflow.steady.bands import Bands
from gpuflow.steady.elimination import LEAST_DAMPING

LARGEST_BLOCK = 256
_SIZES_APART, _MOST_THREADS = 16, 1024
_ARGUMENTS = Struct(
    firsts="const int*",  # (blocks + 1,): each block's first unknown
    squares="const int*",  # (blocks + 1,): where each block's inverse starts
    places="const int*",  # (unknowns,): in ρ
    transposed="const int*",
    mirrors="const int*",  # (central unknowns,)
    rows="const int*",  # (entries,)
    columns="const int*",
    by_column="const int*",  # the entries' numbers in that order
    row_starts="const int*",  # (unknowns + 1,)
    column_starts="const int*",
    values="const Complex*",  # (points, entries)
    exponents="const Complex*",  # (points,)
    rates="const double*",
    inverses="Complex*",  # (points, sides, squares[blocks])
    given="Complex*",  # (points, matrices_each, n, n)
    found="Complex*",
    size="int",
    blocks="int",
    entries="int",
    sides="int",
    matrices_each="int",
)


def kernels_for(largest: int, shared_limit: int) -> tuple[Kernel, Kernel]:
    """Those that factor and that solve."""
    largest, folder = _SIZES_APART * math.ceil(largest / _SIZES_APART), Path(__file__).parent
    macros = {"LARGEST": largest, "COMPLEX": 1, "ARGUMENTS": _ARGUMENTS}
    own = {
        "IN_SHARED": 16 * largest * (largest + 3) <= shared_limit,
        "LEAST_DAMPING": LEAST_DAMPING,
    }
    threads = min(_MOST_THREADS, max(WARP, largest**2 // 8))
    return (
        team_kernel(folder / "factor_blocks.cu", threads, **macros, **own),
        team_kernel(folder / "solve_blocks.cu", min(threads, _MOST_THREADS // 4), **macros),
    )


class FusedElimination:
    def __init__(self, bands: Bands, flow: Flow, rate: np.ndarray, exponent: np.ndarray) -> None:
        launcher, xp, pattern = flow.backend.launcher, flow.backend.xp, bands.pattern
        assert launcher is not None
        factor, self._solve = kernels_for(int(bands.sizes.max()), launcher.shared_limit)
        launcher.compile_ahead([self._solve])
        unknowns, sides = np.arange(len(bands.places) + 1), 1 + bool(exponent.imag.any())
        squares = np.append(0, np.cumsum(bands.sizes**2))
        tables = {
            "firsts": bands.firsts,
            "squares": squares,
            "places": bands.places,
            "transposed": bands.transposed,
            "mirrors": bands.mirrored_centre,
            "rows": pattern.rows,
            "columns": pattern.columns,
            "by_column": pattern.by_column,
            "row_starts": np.searchsorted(pattern.rows, unknowns),
            "column_starts": np.searchsorted(pattern.columns[pattern.by_column], unknowns),
        }
        self._launcher, self._xp = launcher, xp
        self._fields = {name: xp.asarray(x.astype(np.int32)) for name, x in tables.items()} | {
            "values": xp.ascontiguousarray(bands.values(flow)),
            "exponents": xp.asarray(exponent.astype(complex)),
            "rates": xp.asarray(rate.copy()),
            "inverses": xp.empty((len(flow), sides, int(squares[-1])), complex),
            "size": flow.size,
            "blocks": len(bands.sizes),
            "entries": len(pattern.rows),
            "sides": sides,
        }
        launcher.prepared(factor, len(flow), **self._fields)()

    def __call__(self, states: Array) -> Array:
        """X for R, each (points, columns, n, n)."""
        given, found = self._xp.ascontiguousarray(states), self._xp.empty(states.shape, complex)
        count, each = states.shape[:2]
        own = {"given": given, "found": found, "matrices_each": each}
        self._launcher.run(self._solve, count * each, **self._fields, **own)
        return found
