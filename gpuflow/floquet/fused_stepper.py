"""Splitting steps in one CUDA kernel that keeps the columns in registers."""

from collections.abc import Sequence

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend, Launcher
from gpuflow.expr.drives import Drives
from gpuflow.floquet import scheme
from gpuflow.floquet.slices import Slices
from gpuflow.floquet.splitting import Split
from gpuflow.linalg.stacks import dagger

LARGEST_FOR_A_THREAD = 4
LARGEST = 64
_MOST_ROWS = 48  # their drives' values must fit in shared memory
_THREADS = 128
_WARP = 32
_TILE = 8  # columns, and levels, in a tensor-core tile
_TILES_IN_REGISTERS = 9


def fits(split: Split, launcher: Launcher) -> bool:
    has_tensor_cores = launcher.capability >= 80
    largest = LARGEST if has_tensor_cores else LARGEST_FOR_A_THREAD
    return split.rows[0].levels.shape[1] <= largest and len(split.rows) <= _MOST_ROWS


def definitions(
    size: int,
    columns: int,
    rows: Sequence[tuple[int, int]],
    complex_links: bool,
    drives: Drives,
    capability: int,
) -> dict[str, str]:
    """The macros of `splitting.cuh`, for rows given as (part, drive)."""
    return {
        "N": str(size),
        "COLUMNS": str(columns),
        "COLUMN_TILES": str(_column_tiles(size, columns)),
        "WIDE_TILES": str(int(capability >= 90)),
        "THREADS": str(_THREADS),
        "PARTS": str(rows[-1][0] + 1),
        "ROWS": str(len(rows)),
        "ROW_PARTS": _braced([part for part, _ in rows]),
        "ROW_DRIVES": _braced([drive for _, drive in rows]),
        "COMPLEX_LINKS": str(int(complex_links)),
        "DRIVES": str(len(drives)),
        "INPUTS": str(drives.input_count),
        "DRIVE_CODE": drives.cuda(),
        "STAGE_NODES": _braced(scheme.NODES),
        "STAGE_OUTWARD": _braced(scheme.OUTWARD),
        "STAGE_INWARD": _braced(scheme.INWARD),
    }


def _braced(numbers: Sequence[float]) -> str:
    return "{" + ", ".join(map(repr, numbers)) + "}"


def _tiles(count: int) -> int:
    return -(-count // _TILE)


def _column_tiles(size: int, columns: int) -> int:
    """How many tiles of columns one warp takes."""
    return min(_tiles(columns), max(1, _TILES_IN_REGISTERS // _tiles(size)))


class FusedStepper:
    def __init__(
        self, split: Split, drives: Drives, inputs: Array, backend: Backend, launcher: Launcher
    ) -> None:
        xp = self._xp = backend.xp
        self._launcher, self._drives = launcher, drives
        self._rows = [(row.part, row.drive) for row in split.rows]
        self._levels = xp.stack([row.levels for row in split.rows], axis=1)
        self._inputs = xp.ascontiguousarray(inputs.T)
        self.size = self._levels.shape[2]
        self._complex = any(link.dtype.kind == "c" for link in split.links)
        # (points or 1, hops, ...), in the order in which a stage crosses them
        hops = [*split.links, *map(dagger, reversed(split.links))] or [xp.eye(self.size)]
        owners = max(len(link) if link.ndim == 3 else 1 for link in hops)
        padded = self.size if self.size <= LARGEST_FOR_A_THREAD else _tiles(self.size) * _TILE
        links = xp.zeros((owners, len(hops), padded, padded), complex if self._complex else float)
        for hop, link in enumerate(hops):
            links[:, hop, : self.size, : self.size] = link
        self._links = links if self.size <= LARGEST_FOR_A_THREAD else _as_fragments(links, xp)
        self._link_stride = self._links[0].size if owners > 1 else 0

    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        xp, count, width = self._xp, len(steps), columns.shape[1]
        macros = definitions(
            self.size, width, self._rows, self._complex, self._drives, self._launcher.capability
        )
        if self.size <= LARGEST_FOR_A_THREAD:
            file, threads = "splitting_thread.cu", count
        else:
            warps = -(-_tiles(width) // _column_tiles(self.size, width))
            file, threads = "splitting_warp.cu", count * warps * _WARP
        result = xp.empty((count, *columns.shape), complex)
        self._launcher.kernel(file, "advance", macros)(
            -(-threads // _THREADS),
            _THREADS,
            np.int64(count),
            *map(xp.ascontiguousarray, (*slices, steps)),
            self._inputs,
            self._levels,
            self._links,
            np.int64(self._link_stride),
            xp.ascontiguousarray(columns),
            result,
        )
        return result


def _as_fragments(links: Array, xp: ArrayModule) -> Array:
    """Reorder entries so that a warp reads each tensor-core operand in one contiguous load.

    Row 8j + 4e + q and column 4s + t go to [j, s, lane] with lane = 8q + 4e + t.
    """
    owners, hops, padded, _ = links.shape
    split = links.reshape(owners, hops, padded // _TILE, 2, 4, padded // 4, 4)
    return xp.ascontiguousarray(split.transpose(0, 1, 2, 5, 4, 3, 6))
