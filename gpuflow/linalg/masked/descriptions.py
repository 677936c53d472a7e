"""From a caller's masks to a work list, which is remembered for the next call."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpuflow.linalg.containers import plain_array
from gpuflow.linalg.masked.masks import Mask, boolean, described
from gpuflow.linalg.masked.storage import Blocked, Dense, Storage
from gpuflow.linalg.masked.work import Work

MASK_NAMES = ("mask", "a_mask", "b_mask")
_REMEMBERED = 8


class _Bits(NamedTuple):
    shape: tuple[int, ...]
    packed: bytes

    def array(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self.packed, np.uint8), count=int(np.prod(self.shape)))
        return bits.view(bool).reshape(self.shape)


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
    frozen = tuple(map(_frozen, MASK_NAMES, masks))
    return _work(a, places, b, transpose_b, frozen, in_blocks)


def _frozen(name: str, mask: Any) -> Any:
    if mask is None:
        return None
    keys = dict(mask) if isinstance(mask, Mapping) else {"array": mask}
    if "array" in keys:
        array = plain_array(keys["array"])
        try:
            keys["array"] = _Bits(array.shape, np.packbits(boolean(array)).tobytes())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    # With the types, so that 1.0 is not taken for a valid 1.
    return tuple(
        (key, value if isinstance(value, Hashable) else repr(value), type(value))
        for key, value in keys.items()
    )


def _thawed(name: str, frozen: Any, shape: tuple[int, int]) -> Mask | None:
    if frozen is None:
        return None
    keys = {key: value.array() if isinstance(value, _Bits) else value for key, value, _ in frozen}
    try:
        return described(keys, shape)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@lru_cache(_REMEMBERED)
def _work(
    a: tuple[int, int],
    places: tuple[int, bytes] | None,
    b: tuple[int, int],
    transpose_b: bool,
    frozen: tuple[Hashable, ...],
    in_blocks: bool,
) -> Work:
    own, of_a, of_b = map(_thawed, MASK_NAMES, frozen, mask_shapes(a, b, transpose_b))
    storage: Storage = Dense(a)
    if places is not None:
        storage = Blocked(a, places[0], *np.frombuffer(places[1], np.int64).reshape(2, -1))
    return Work(storage, Dense(b), transpose_b, (own, of_a, of_b), in_blocks)
