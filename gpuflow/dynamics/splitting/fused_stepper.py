"""All the splitting steps of a slice in one CUDA kernel, which keeps the columns on the chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.kernels import BLOCK_THREADS, WARP, Kernel, Launcher, Struct
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.splitting.schemes import Scheme
from gpuflow.dynamics.splitting.splitter import Split
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import STATIC
from gpuflow.operators.kronecker import merged

_MOST_ROWS = 48  # their drives' values must fit in shared memory
_LARGEST_FOR_A_THREAD = 4

_LARGEST_FOR_A_WARP = 128
_TILE = 8  # columns, and levels, in a tensor-core tile
_TILES_IN_REGISTERS = 9

_ENTRIES_IN_A_BLOCK = 2048
_MERGED_FACTOR, _LARGEST_FACTOR = 4, 16

_ARGUMENTS = Struct(
    points="const long long*",  # these four have an entry for each slice
    starts="const double*",
    widths="const double*",
    steps="const long long*",
    inputs="const double*",  # (points, INPUTS)
    levels="const double*",  # (points, ROWS, N)
    links="const Number*",  # (distinct, hops, ...)
    link_rows="const long long*",  # (points,): each one's place among those
    link_stride="long long",  # between those; 0 if all share their links, and have no link_rows
    initial="const Complex*",  # (slices, N, COLUMNS)
    initial_stride="long long",  # between slices; 0 if all share their columns
    results="Complex*",  # (slices, N, COLUMNS)
)


@dataclass(frozen=True)
class Structure:
    """What a kernel is compiled for."""

    scheme: Scheme
    size: int
    rows: Sequence[tuple[int, int]]  # (part, drive)
    drives: Drives
    complex_links: bool
    factor_sizes: Sequence[int] = ()

    @classmethod
    def of(cls, scheme: Scheme, split: Split, drives: Drives) -> "Structure":
        rows = [(row.part, row.drive) for row in split.rows]
        if not split.is_factored:
            is_complex = any(x.dtype.kind == "c" for x in split.links)
            return cls(scheme, split.size, rows, drives, is_complex)
        is_complex = any(np.iscomplexobj(factor) for link in split.links for factor in link)
        sizes = [len(factor) for factor in merged(split.links[0], _MERGED_FACTOR)]
        return cls(scheme, split.size, rows, drives, is_complex, sizes)

    def has_kernel(self, capability: int) -> bool:
        if len(self.rows) > _MOST_ROWS:
            return False
        if self.factor_sizes:
            return self.size <= _ENTRIES_IN_A_BLOCK and max(self.factor_sizes) <= _LARGEST_FACTOR
        has_tensor_cores = capability >= 80
        return self.size <= (_LARGEST_FOR_A_WARP if has_tensor_cores else _LARGEST_FOR_A_THREAD)

    def kernel(self, columns: int, capability: int) -> Kernel:
        parts, drives = zip(*self.rows, strict=True)
        macros: dict[str, Any] = {
            "ARGUMENTS": _ARGUMENTS,
            "N": self.size,
            "COLUMNS": columns,
            "PARTS": parts[-1] + 1,
            "ROWS": len(self.rows),
            "ROW_PARTS": parts,
            "ROW_DRIVES": drives,
            "STATIC": STATIC,
            "COMPLEX": self.complex_links,
            **self.drives.cuda_macros(),
            "STAGES": self.scheme.stages,
            "STAGE_NODES": self.scheme.nodes,
            "STAGE_OUTWARD": self.scheme.outward,
        }
        folder = Path(__file__).parent
        if self.factor_sizes:
            width = next(w for w in (8, 4, 2, 1) if w * self.size <= _ENTRIES_IN_A_BLOCK)
            macros |= {"BLOCK_COLUMNS": width, "FACTOR_SIZES": tuple(self.factor_sizes)}
            macros["BLOCKS_PER_SLICE"] = blocks = math.ceil(columns / width)
            return Kernel(folder / "splitting_block.cu", macros, blocks * BLOCK_THREADS)
        if self.size <= _LARGEST_FOR_A_THREAD:
            return Kernel(folder / "splitting_thread.cu", macros)
        level_tiles = math.ceil(self.size / _TILE)
        tiles = min(math.ceil(columns / _TILE), max(1, _TILES_IN_REGISTERS // level_tiles))
        macros |= {
            "LEVEL_TILES": level_tiles,
            "COLUMN_TILES": tiles,
            "WIDE_TILES": capability >= 90,
        }
        macros["WARPS_PER_SLICE"] = warps = math.ceil(columns / (tiles * _TILE))
        return Kernel(folder / "splitting_warp.cu", macros, warps * WARP)


class FusedStepper:
    def __init__(
        self,
        structure: Structure,
        split: Split,
        inputs: Array,
        backend: Backend,
        launcher: Launcher,
    ) -> None:
        xp = self._xp = backend.xp
        self._launcher = launcher
        self._kernel = cache(partial(structure.kernel, capability=launcher.capability))
        self._levels = xp.stack([row.levels for row in split.rows], axis=1)
        self._inputs = structure.drives.cuda_inputs(inputs, xp)
        self._links = _packed_links(split, complex if structure.complex_links else float, xp)
        self._link_stride = self._links[0].size if len(self._links) > 1 else 0
        self._link_rows = split.link_rows if self._link_stride else 0

    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        """U x (slices, n, k) for columns x (n, k) or (slices, n, k), in `steps` (slices,)."""
        xp, count = self._xp, len(steps)
        result = xp.empty((count, *columns.shape[-2:]), complex)
        self._launcher.run(
            self._kernel(columns.shape[-1]),
            count,
            points=xp.ascontiguousarray(slices.point),
            starts=xp.ascontiguousarray(slices.start),
            widths=xp.ascontiguousarray(slices.width),
            steps=xp.ascontiguousarray(steps),
            inputs=self._inputs,
            levels=self._levels,
            links=self._links,
            link_rows=self._link_rows,
            link_stride=self._link_stride,
            initial=xp.ascontiguousarray(columns),
            initial_stride=result[0].size if columns.ndim == 3 else 0,
            results=result,
        )
        return result


def _packed_links(split: Split, dtype: type, xp: ArrayModule) -> Array:
    """(distinct or 1, hops, ...), in the order in which a stage crosses them."""
    if split.is_factored:
        outward = [merged(link, _MERGED_FACTOR) for link in split.links]
        inward = [[dagger(factor) for factor in link] for link in reversed(outward)]
        entries = [factor.ravel() for link in outward + inward for factor in link]
        return xp.asarray(np.concatenate(entries).astype(dtype)[None])
    size = split.size
    hops = [*split.links, *map(dagger, reversed(split.links))] or [xp.eye(size)]
    owners = max(len(link) if link.ndim == 3 else 1 for link in hops)
    padded = size if size <= _LARGEST_FOR_A_THREAD else math.ceil(size / _TILE) * _TILE
    links = xp.zeros((owners, len(hops), padded, padded), dtype)
    for hop, link in enumerate(hops):
        links[:, hop, :size, :size] = link
    return links if size <= _LARGEST_FOR_A_THREAD else _as_fragments(links, xp)


def _as_fragments(links: Array, xp: ArrayModule) -> Array:
    """Reorder entries so that a warp reads each tensor-core operand in one contiguous load.

    Row 8j + 4e + q and column 4s + t go to [j, s, lane] with lane = 8q + 4e + t.
    """
    owners, hops, padded, _ = links.shape
    split = links.reshape(owners, hops, padded // _TILE, 2, 4, padded // 4, 4)
    return xp.ascontiguousarray(split.transpose(0, 1, 2, 5, 4, 3, 6))
