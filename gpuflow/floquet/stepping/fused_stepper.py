"""All the splitting steps of a slice in one CUDA kernel, which keeps the columns on the chip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import BLOCK_THREADS, WARP, Array, ArrayModule, Backend, Launcher
from gpuflow.backends.stacks import dagger
from gpuflow.expr.drives import Drives
from gpuflow.floquet.slices import Slices
from gpuflow.floquet.stepping import scheme
from gpuflow.floquet.stepping.sites import merged
from gpuflow.floquet.stepping.splitting import Split

_MOST_ROWS = 48  # their drives' values must fit in shared memory
_LARGEST_FOR_A_THREAD = 4

_LARGEST_FOR_A_WARP = 64
_TILE = 8  # columns, and levels, in a tensor-core tile
_TILES_IN_REGISTERS = 9

_ENTRIES_IN_A_BLOCK = 2048
_MERGED_FACTOR, _LARGEST_FACTOR = 4, 16


class Variant(NamedTuple):
    file: str
    definitions: dict[str, str]
    threads_per_slice: int


@dataclass(frozen=True)
class Structure:
    """What a kernel is compiled for."""

    size: int
    rows: Sequence[tuple[int, int]]  # (part, drive)
    drives: Drives
    complex_links: bool
    factor_sizes: Sequence[int] = ()

    @classmethod
    def of(cls, split: Split, drives: Drives) -> "Structure":
        rows = [(row.part, row.drive) for row in split.rows]
        if not split.is_factored:
            return cls(split.size, rows, drives, any(x.dtype.kind == "c" for x in split.links))
        is_complex = any(np.iscomplexobj(factor) for link in split.links for factor in link)
        sizes = [len(factor) for factor in merged(split.links[0], _MERGED_FACTOR)]
        return cls(split.size, rows, drives, is_complex, sizes)

    def has_kernel(self, capability: int) -> bool:
        if len(self.rows) > _MOST_ROWS:
            return False
        if self.factor_sizes:
            return self.size <= _ENTRIES_IN_A_BLOCK and max(self.factor_sizes) <= _LARGEST_FACTOR
        has_tensor_cores = capability >= 80
        return self.size <= (_LARGEST_FOR_A_WARP if has_tensor_cores else _LARGEST_FOR_A_THREAD)

    def variant(self, columns: int, capability: int) -> Variant:
        macros = {
            "N": str(self.size),
            "COLUMNS": str(columns),
            "THREADS": str(BLOCK_THREADS),
            "PARTS": str(self.rows[-1][0] + 1),
            "ROWS": str(len(self.rows)),
            "ROW_PARTS": _braced([part for part, _ in self.rows]),
            "ROW_DRIVES": _braced([drive for _, drive in self.rows]),
            "COMPLEX_LINKS": str(int(self.complex_links)),
            "DRIVES": str(len(self.drives)),
            "INPUTS": str(self.drives.input_count),
            "DRIVE_CODE": self.drives.cuda(),
            "STAGE_NODES": _braced(scheme.NODES),
            "STAGE_OUTWARD": _braced(scheme.OUTWARD),
            "STAGE_INWARD": _braced(scheme.INWARD),
        }
        if self.factor_sizes:
            width = next(w for w in (8, 4, 2, 1) if w * self.size <= _ENTRIES_IN_A_BLOCK)
            macros |= {
                "BLOCK_COLUMNS": str(width),
                "FACTOR_SIZES": _braced(self.factor_sizes)[1:-1],
            }
            return Variant("splitting_block.cu", macros, _parts(columns, width) * BLOCK_THREADS)
        if self.size <= _LARGEST_FOR_A_THREAD:
            return Variant("splitting_thread.cu", macros, 1)
        tiles = min(_parts(columns, _TILE), max(1, _TILES_IN_REGISTERS // _parts(self.size, _TILE)))
        macros |= {"COLUMN_TILES": str(tiles), "WIDE_TILES": str(int(capability >= 90))}
        return Variant("splitting_warp.cu", macros, _parts(columns, tiles * _TILE) * WARP)


def _braced(numbers: Sequence[float]) -> str:
    return "{" + ", ".join(map(repr, numbers)) + "}"


def _parts(count: int, length: int) -> int:
    return -(-count // length)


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
        self._structure, self._launcher = structure, launcher
        self._levels = xp.stack([row.levels for row in split.rows], axis=1)
        self._inputs = xp.ascontiguousarray(inputs.T)
        self._links = _packed_links(split, complex if structure.complex_links else float, xp)
        self._link_stride = self._links[0].size if len(self._links) > 1 else 0

    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        xp, count = self._xp, len(steps)
        variant = self._structure.variant(columns.shape[-1], self._launcher.capability)
        result = xp.empty((count, *columns.shape[-2:]), complex)
        self._launcher.kernel(variant.file, "advance", variant.definitions)(
            count * variant.threads_per_slice,
            np.int64(count),
            *map(xp.ascontiguousarray, (*slices, steps)),
            self._inputs,
            self._levels,
            self._links,
            np.int64(self._link_stride),
            xp.ascontiguousarray(columns),
            np.int64(result[0].size if columns.ndim == 3 else 0),
            result,
        )
        return result


def _packed_links(split: Split, dtype: type, xp: ArrayModule) -> Array:
    """(points or 1, hops, ...), in the order in which a stage crosses them."""
    if split.is_factored:
        outward = [merged(link, _MERGED_FACTOR) for link in split.links]
        inward = [[dagger(factor) for factor in link] for link in reversed(outward)]
        entries = [factor.ravel() for link in outward + inward for factor in link]
        return xp.asarray(np.concatenate(entries).astype(dtype)[None])
    size = split.size
    hops = [*split.links, *map(dagger, reversed(split.links))] or [xp.eye(size)]
    owners = max(len(link) if link.ndim == 3 else 1 for link in hops)
    padded = size if size <= _LARGEST_FOR_A_THREAD else _parts(size, _TILE) * _TILE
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
