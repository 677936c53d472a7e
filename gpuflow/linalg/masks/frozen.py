"""A caller's masks as keys of a cache, so that their plan is remembered for the next call."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuflow.linalg.containers import plain_array
from gpuflow.linalg.masks.keys import IN_ENTRIES, Described, boolean, combined, described

Frozen = tuple[tuple[tuple[str, Hashable, type], ...], ...] | None


class _FrozenArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    contents: bytes  # a bit for each entry, if they are Boolean

    @classmethod
    def of(cls, array: np.ndarray) -> "_FrozenArray":
        contents = np.packbits(array) if array.dtype == bool else array
        return cls(array.shape, array.dtype, contents.tobytes())

    def thawed(self) -> np.ndarray:
        if self.dtype != bool:
            return np.frombuffer(self.contents, self.dtype).reshape(self.shape)
        bits = np.unpackbits(np.frombuffer(self.contents, np.uint8), count=math.prod(self.shape))
        return bits.view(bool).reshape(self.shape)


def members_of(mask: Any) -> list[Any]:
    """A list of lists of Booleans is one mask, and not several."""
    is_list = isinstance(mask, list | tuple) and all(
        isinstance(x, Mapping | str) or getattr(x, "ndim", 0) >= 2 for x in mask
    )
    return list(mask) if is_list else [mask]


def frozen(name: str, mask: Any) -> Frozen:
    try:
        return None if mask is None else tuple(map(_frozen_member, members_of(mask)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _frozen_member(mask: Any) -> tuple[tuple[str, Hashable, type], ...]:
    keys = dict(mask) if isinstance(mask, Mapping) else {"array": mask}
    if "array" in keys:
        array, is_numbers = plain_array(keys["array"]), keys.get("pattern") in [*IN_ENTRIES]
        if array.dtype.hasobject:
            raise ValueError("it must hold numbers or Booleans, but holds objects")
        keys["array"] = _FrozenArray.of(array if is_numbers else boolean(array))
    # With the types, so that 1.0 is not taken for a valid 1.
    return tuple(
        (key, value if isinstance(value, Hashable) else repr(value), type(value))
        for key, value in keys.items()
    )


def thawed(name: str, mask: Frozen, shape: tuple[int, int]) -> Described | None:
    if mask is None:
        return None
    listed = [
        {key: x.thawed() if isinstance(x, _FrozenArray) else x for key, x, _ in member}
        for member in mask
    ]
    try:
        return combined([described(keys, shape) for keys in listed])
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
