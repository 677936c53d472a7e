"""The work list: which products of tiles can contribute to a masked product."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from gpuflow.linalg.masked.storage import Blocked, Dense, Storage
from gpuflow.linalg.masks.keys import DEFAULT_BLOCK, Described
from gpuflow.linalg.masks.kinds import TILE, block_counts
from gpuflow.linalg.masks.tiles import NONE, Tiles, leading_of, tiled

MOST_ENTRIES = 2**31 - 1  # that are held of one matrix; the kernel's offsets have 32 bits
T = TypeVar("T")


@lru_cache(64)
def product_shape(a: tuple[int, ...], b: tuple[int, ...], transpose_b: bool) -> tuple[int, ...]:
    """The dense result's shape. Raises ValueError with both shapes if they do not fit."""
    inner, columns = b[:-3:-1] if transpose_b else b[-2:]
    both = f"a has shape {a} and b has shape {b}"
    if a[-1] != inner:
        hint = f"; {'without' if transpose_b else 'with'} transpose_b they would"
        hint = hint if a[-1] == columns else ""
        raise ValueError(f"{both}: their inner sizes {a[-1]} and {inner} do not agree{hint}")
    try:
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], columns)
    except ValueError:
        raise ValueError(f"{both}: their leading dimensions do not broadcast") from None


class Work:
    """The work list for one shape and set of masks.

    A variant is one index of the masks' leading dimensions.
    """

    def __init__(
        self,
        a: Storage,
        b: Dense,
        transpose_b: bool,
        masks: tuple[Described | None, ...],  # of the result, a and b
        in_blocks: bool,
    ) -> None:
        shape = a.shape[0], b.shape[not transpose_b]
        self.sizes = shape[0], a.shape[1], shape[1]
        self.transpose_b = transpose_b
        own, of_a, of_b = ([] if mask is None else [*mask.members] for mask in masks)
        of_a += [a.mask()] if isinstance(a, Blocked) else []
        self.hides_inputs = bool(of_a or of_b)
        self.leading = leading_of([*own, *of_a, *of_b])
        self.kept, self.a_kept = tiled(own, shape), tiled(of_a, a.shape)
        self.b_kept = tiled(of_b, b.shape)
        self.block = (masks[0] and masks[0].block) or DEFAULT_BLOCK
        if not in_blocks or self.block % TILE:  # then it is held dense, if only on the way
            _require_within(math.prod(shape), MOST_ENTRIES, "entries in a matrix")
        blocks, (down, across) = self.kept.kept_blocks(self.block), block_counts(shape, self.block)
        self.blocks_kept, self.blocks_total = (
            int((blocks.ends - blocks.starts).sum()),
            down * across,
        )
        self.given: Storage = a
        self.result: Storage = Dense(shape)
        if in_blocks:
            _require_within(self.blocks_kept * self.block**2, MOST_ENTRIES, "entries in a matrix")
            places = np.array(divmod(blocks.positions(), across + 1))
            places.flags.writeable = False  # every result shares them
            self.result = Blocked(shape, self.block, *places)
        # Blocks that are not made of whole tiles pass through a dense matrix.
        self.a, self.b, self.out = _in_tiles(a), b, _in_tiles(self.result)
        for storage in (self.a, self.b, self.out, self.result):
            _require_within(math.prod(storage.array_shape), MOST_ENTRIES, "entries in a matrix")
        self._derived: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_derived": {}}

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """What a way of running the list makes of it, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        found: T = self._derived[key]
        return found

    @cached_property
    def tiles(self) -> list[Tiles]:
        """Those of the result, a and b, each with all the variants."""
        return [x.broadcast(self.leading) for x in (self.kept, self.a_kept, self.b_kept)]

    def b_table(self) -> np.ndarray:
        """The patterns (variants, inner tiles, columns of tiles), however b is held."""
        table = self.tiles[2].table()
        return table.swapaxes(1, 2) if self.transpose_b else table

    def variants(self, numbers: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        """The variants of the matrices at these row-major numbers in a stack."""
        return broadcast_numbers(numbers, leading, self.leading)

    @cached_property
    def kept_share(self) -> float:
        """The share of the dense product's products of tiles that is kept."""
        own, a, b = self.tiles
        lines = own.variants * own.counts[0]
        if b.kept_count == b.variants * math.prod(b.counts):
            count = _row_counts(own) @ _row_counts(a)
        else:
            pairs = (_live(a).T @ _live(own)).tocoo()
            variant, inner = divmod(pairs.row, a.counts[1])
            count = pairs.data @ (self.b_table()[variant, inner, pairs.col % own.counts[1]] > NONE)
        return float(count / lines / own.counts[1] / a.counts[1])


def _row_counts(tiles: Tiles) -> np.ndarray:
    starts, ends = tiles.runs
    lines = tiles.variants * tiles.counts[0]
    return np.bincount(starts // (tiles.counts[1] + 1), ends - starts, lines)


def _live(tiles: Tiles) -> sparse.csr_array:
    """The kept tiles of each variant, as a block of a block-diagonal matrix."""
    down, across = tiles.counts
    line, column = divmod(tiles.runs.positions(), across + 1)
    shape = tiles.variants * down, tiles.variants * across
    places = line, line // down * across + column
    return sparse.csr_array((np.ones(len(line)), places), shape)


def with_masks(leading: tuple[int, ...], work: Work) -> tuple[int, ...]:
    """The result's leading dimensions, from the operands'."""
    try:
        return np.broadcast_shapes(leading, work.leading) if work.leading else leading
    except ValueError:
        raise ValueError(
            f"the leading dimensions {work.leading} of the masks and {leading} of a and b do not "
            "broadcast"
        ) from None


def broadcast_numbers(
    numbers: np.ndarray, shape: tuple[int, ...], own: tuple[int, ...]
) -> np.ndarray:
    """From row-major numbers in `shape` to those in a shape that broadcasts to it."""
    found, stride = np.zeros_like(numbers), 1
    for size, own_size in zip(reversed(shape), reversed(own), strict=False):
        numbers, index = divmod(numbers, size)
        found += index % own_size * stride
        stride *= own_size
    return found


def _in_tiles(storage: Storage) -> Storage:
    splits_tiles = isinstance(storage, Blocked) and storage.block % TILE
    return Dense(storage.shape) if splits_tiles else storage


def _require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are over the limit of {limit:,}")
