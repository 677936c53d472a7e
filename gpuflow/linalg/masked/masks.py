"""One mask: from its description to the entries and blocks that it keeps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow.errors import suggestion

DEFAULT_BLOCK = 16
LARGEST_BLOCK = 1024
MOST_CELLS = 2**31
# Each pattern's settings, with their defaults.
_PATTERNS: dict[str, dict[str, int]] = {
    "full": {},
    "fixed": {"local": 4, "global": 1},
    "window": {"width": 1},
    "bigbird": {"width": 1, "global": 1, "random": 1, "seed": 0},
}


@dataclass(frozen=True, eq=False)
class Mask:
    shape: tuple[int, int]  # of the matrix
    cells: np.ndarray  # Boolean (..., rows, columns); each stands for a square of entries
    unit: int  # that square's side: 1 or `block`
    block: int
    causal: bool = False  # only with whole blocks for cells

    @property
    def leading(self) -> tuple[int, ...]:
        return self.cells.shape[:-2]

    def at(self, index: tuple[np.ndarray, ...], row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Whether those entries are kept. `index` may have more dimensions than the mask."""
        own = index[len(index) - len(self.leading) :]
        own = tuple(i % size for i, size in zip(own, self.leading, strict=True))
        rows, columns = self.shape
        cell = np.minimum(row, rows - 1) // self.unit, np.minimum(column, columns - 1) // self.unit
        kept: np.ndarray = self.cells[*own, *cell] & (row < rows) & (column < columns)
        return kept & (column <= row) if self.causal else kept

    def squares(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """For each square of entries: whether it touches a kept cell, and if it is all kept."""
        step, counts = math.gcd(side, self.unit), block_counts(self.shape, side)
        cells: Any = self.cells
        each = side // step
        if step < self.unit:
            cells = cells.repeat(self.unit // step, -2).repeat(self.unit // step, -1)
        cells = cells[..., : math.ceil(self.shape[0] / step), : math.ceil(self.shape[1] / step)]
        missing = [(0, n * each - size) for n, size in zip(counts, cells.shape[-2:], strict=True)]
        cells = np.pad(cells, [(0, 0)] * len(self.leading) + missing)
        cells = cells.reshape(*self.leading, counts[0], each, counts[1], each)
        touched, whole = cells.any(axis=-3).any(axis=-1), cells.all(axis=-3).all(axis=-1)
        whole[..., self.shape[0] // side :, :] = whole[..., self.shape[1] // side :] = False
        if self.causal:
            return touched & np.tri(*counts, dtype=bool), whole & np.tri(*counts, -1, dtype=bool)
        return touched, whole


def block_counts(shape: tuple[int, int], side: int) -> tuple[int, int]:
    return math.ceil(shape[0] / side), math.ceil(shape[1] / side)


def described(keys: Mapping[str, Any], shape: tuple[int, int]) -> Mask:
    """From the keys that docs/matmul.md lists. Raises ValueError with the cause."""
    block, causal = _whole_number(keys, "block", DEFAULT_BLOCK, 1), keys.get("causal", False)
    if block > LARGEST_BLOCK:
        raise ValueError(f"block must be at most {LARGEST_BLOCK}, but is {block}")
    if not isinstance(causal, bool | np.bool_):
        raise ValueError(f"causal must be true or false, but is {causal!r}")
    if "array" not in keys:
        cells = _pattern(keys, block_counts(shape, block))
        return Mask(shape, cells, block, block, bool(causal))
    _require_only(keys, ["array", "per"], "a mask from an array")
    if (per := keys.get("per", "entry")) not in ("entry", "block"):
        raise ValueError(f"per must be entry or block, but is {per!r}")
    unit = block if per == "block" else 1
    cells = _fitted(keys["array"], shape, unit)
    if causal and unit == 1:
        cells = cells & np.tri(*shape, dtype=bool)
    return Mask(shape, cells, unit, block, bool(causal) and unit > 1)


def _whole_number(keys: Mapping[str, Any], name: str, default: int, least: int) -> int:
    value = keys.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}")
    return int(value)


def _require_only(keys: Mapping[str, Any], own: list[str], what: str) -> None:
    known = [*own, "block", "causal"]
    for key in keys:
        if key not in known:
            hint = suggestion(str(key), known) or f"; it takes {', '.join(known)}"
            raise ValueError(f"{what} has no '{key}'{hint}")


def boolean(array: np.ndarray) -> np.ndarray:
    """Floats are refused: an additive mask has 0 where a Boolean one is set."""
    if array.dtype.kind not in "biu":
        raise ValueError(f"it must be Boolean, but its type is {array.dtype}")
    if array.dtype.kind != "b" and ((array != 0) & (array != 1)).any():
        raise ValueError("it must be Boolean, but holds numbers other than 0 and 1")
    return array.astype(bool, copy=False)


def _fitted(array: np.ndarray, shape: tuple[int, int], unit: int) -> np.ndarray:
    wanted = block_counts(shape, unit)
    pairs = zip(array.shape[-2:], wanted, strict=False)
    if array.ndim < 2 or not array.size or any(size not in (1, n) for size, n in pairs):
        blocks = f", which is {wanted[0]} x {wanted[1]} blocks of {unit}" if unit > 1 else ""
        raise ValueError(
            f"it has shape {array.shape}, but the matrix is {shape[0]} x {shape[1]}{blocks}"
        )
    _require_few(array.shape[:-2] + wanted)
    return np.broadcast_to(boolean(array), array.shape[:-2] + wanted)


def _require_few(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_CELLS:
        raise ValueError(f"it has {math.prod(shape):,} cells, over the limit of {MOST_CELLS:,}")


def _pattern(keys: Mapping[str, Any], counts: tuple[int, int]) -> np.ndarray:
    name = keys.get("pattern", "full")
    if not isinstance(name, str) or name not in _PATTERNS:
        raise ValueError(f"pattern must be one of {', '.join(_PATTERNS)}, but is {name!r}")
    _require_only(keys, ["pattern", *_PATTERNS[name]], f"the pattern {name}")
    _require_few(counts)
    given = {
        key: _whole_number(keys, key, default, int(key == "local"))
        for key, default in _PATTERNS[name].items()
    }
    seed = given.pop("seed", 0)
    if max(given.values(), default=0) > MOST_CELLS:
        raise ValueError(f"its settings must be at most {MOST_CELLS:,}")
    row, column = np.ogrid[: counts[0], : counts[1]]
    if name == "full":
        return np.ones(counts, bool)
    if name == "fixed":
        local, shared = given["local"], given["global"]
        if shared > local:
            raise ValueError(f"global must be at most local, {local}, but is {shared}")
        return np.asarray((row // local == column // local) | (column % local >= local - shared))
    kept: np.ndarray = (column >= row - given["width"]) & (column <= row + given["width"])
    if name == "bigbird":
        kept |= (row < given["global"]) | (column < given["global"])
        for number, line in enumerate(kept):
            draws = np.random.default_rng([seed, number]).random(len(line))
            line[np.argsort(draws + line)[: given["random"]]] = True
    return kept
