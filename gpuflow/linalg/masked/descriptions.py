"""From a caller's masks to a work list, which is remembered for the next call."""

from functools import lru_cache
from typing import Any

import numpy as np

from gpuflow.linalg.masked.storage import Blocked, Dense, Storage
from gpuflow.linalg.masked.work import Work
from gpuflow.linalg.masks.frozen import Frozen, frozen, thawed

MASK_NAMES = ("mask", "a_mask", "b_mask")
_REMEMBERED = 8


def mask_shapes(a: tuple[int, int], b: tuple[int, int], transpose_b: bool) -> list[tuple[int, int]]:
    return [(a[0], b[not transpose_b]), a, b]


def remembered_work(
    a: tuple[int, int],
    a_blocks: tuple[int, np.ndarray, np.ndarray] | None,
    b: tuple[int, int],
    transpose_b: bool,
    masks: tuple[Any, ...],
    in_blocks: bool,
) -> Work:
    """`a_blocks` is the block size, and the blocks' rows and columns."""
    places = a_blocks and (a_blocks[0], np.array(a_blocks[1:], np.int64).tobytes())
    return frozen_work(a, places, b, transpose_b, tuple(map(frozen, MASK_NAMES, masks)), in_blocks)


@lru_cache(_REMEMBERED)
def frozen_work(
    a: tuple[int, int],
    places: tuple[int, bytes] | None,
    b: tuple[int, int],
    transpose_b: bool,
    masks: tuple[Frozen, ...],
    in_blocks: bool,
) -> Work:
    own, of_a, of_b = map(thawed, MASK_NAMES, masks, mask_shapes(a, b, transpose_b))
    storage: Storage = Dense(a)
    if places is not None:
        storage = Blocked(a, places[0], *np.frombuffer(places[1], np.int64).reshape(2, -1))
    return Work(storage, Dense(b), transpose_b, (own, of_a, of_b), in_blocks)
