"""From the keys that docs/masks.md lists to masks. What is wrong raises a ValueError."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuflow.errors import suggestion
from gpuflow.linalg.masks import runs
from gpuflow.linalg.masks.kinds import Cells, Intervals, Mask, Scattered, Segments, block_counts

DEFAULT_BLOCK = 16
LARGEST_BLOCK = 1024
MOST_CELLS = 2**31
# The patterns that count blocks, with their settings and defaults.
_IN_BLOCKS: dict[str, dict[str, int]] = {
    "full": {},
    "fixed": {"local": 4, "global": 1},
    "window": {"width": 1},
    "bigbird": {"width": 1, "global": 1, "random": 1, "seed": 0},
}
IN_ENTRIES = {
    "band": ["before", "after", "align"],
    "lengths": ["array"],
    "segments": ["array", "align"],
}
_FAR = 2**40  # beyond any matrix, and far from overflow


class Described(NamedTuple):
    """It keeps what all its members keep."""

    members: Sequence[Mask]
    block: int | None = None  # if it gives the side of its blocks


def described(keys: Mapping[str, Any], shape: tuple[int, int]) -> Described:
    return Described(_members(keys, shape), _block(keys) if "block" in keys else None)


def combined(listed: Sequence[Described]) -> Described:
    members = [mask for one in listed for mask in one.members]
    return Described(members, next((one.block for one in listed if one.block), None))


def _block(keys: Mapping[str, Any]) -> int:
    if (block := _whole_number(keys, "block", DEFAULT_BLOCK, 1)) > LARGEST_BLOCK:
        raise ValueError(f"block must be at most {LARGEST_BLOCK}, but is {block}")
    return block


def _members(keys: Mapping[str, Any], shape: tuple[int, int]) -> list[Mask]:
    block, causal, name = _block(keys), keys.get("causal", False), keys.get("pattern", "full")
    if not isinstance(causal, bool | np.bool_):
        raise ValueError(f"causal must be true or false, but is {causal!r}")
    if not isinstance(name, str) or name not in _IN_BLOCKS | IN_ENTRIES:
        names = [*_IN_BLOCKS, *IN_ENTRIES]
        raise ValueError(f"pattern must be one of {', '.join(names)}, but is {name!r}")
    found: list[Mask] = [_band({"after": 0}, shape)] if causal else []
    if name in IN_ENTRIES:
        _require_only(keys, ["pattern", *IN_ENTRIES[name]], f"the pattern {name}")
        make = {"band": _band, "lengths": _lengths, "segments": _segments}[name]
        return [*found, make(keys, shape)]
    if "array" in keys:
        _require_only(keys, ["array", "per"], "a mask from an array")
        if (per := keys.get("per", "entry")) not in ("entry", "block"):
            raise ValueError(f"per must be entry or block, but is {per!r}")
        return [*found, _cells(keys["array"], shape, block if per == "block" else 1)]
    _require_only(keys, ["pattern", *_IN_BLOCKS[name]], f"the pattern {name}")
    given = {
        key: _whole_number(keys, key, default, int(key == "local"))
        for key, default in _IN_BLOCKS[name].items()
    }
    if max((x for key, x in given.items() if key != "seed"), default=0) > MOST_CELLS:
        raise ValueError(f"its settings must be at most {MOST_CELLS:,}")
    if name == "full":
        return found
    return [
        *found,
        {"window": _window, "fixed": _fixed, "bigbird": _bigbird}[name](given, shape, block),
    ]


def _whole_number(keys: Mapping[str, Any], name: str, default: int, least: int | None) -> int:
    value = keys.get(name, default)
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be a whole number{bound}, but is {value!r}")
    return int(value)


def _require_only(keys: Mapping[str, Any], own: list[str], what: str) -> None:
    known = [*own, "block", "causal"]
    for key in keys:
        if key not in known:
            hint = suggestion(str(key), known) or f"; it takes {', '.join(known)}"
            raise ValueError(f"{what} has no '{key}'{hint}")


def _positions(keys: Mapping[str, Any], shape: tuple[int, int]) -> np.ndarray:
    """Of the rows, among the columns."""
    if (align := keys.get("align", "start")) not in ("start", "end"):
        raise ValueError(f"align must be start or end, but is {align!r}")
    return np.arange(shape[0]) + (shape[1] - shape[0] if align == "end" else 0)


def _band(keys: Mapping[str, Any], shape: tuple[int, int]) -> Mask:
    bounded = {key: x for key, x in keys.items() if x is not None}
    before, after = (_whole_number(bounded, key, _FAR, None) for key in ("before", "after"))
    if before + after < 0:
        raise ValueError(f"a band with before {before} and after {after} keeps nothing")
    before, after = (max(-_FAR, min(x, _FAR)) for x in (before, after))
    position = _positions(keys, shape)
    return Intervals(shape, position - before, position + after + 1)


def _numbers(keys: Mapping[str, Any]) -> np.ndarray:
    if "array" not in keys:
        raise ValueError(f"the pattern {keys['pattern']} needs path, or from Python array")
    array: np.ndarray = keys["array"]
    # MATLAB and NetCDF hand whole numbers over as floats.
    is_whole = array.dtype.kind == "f" and (abs(array) < 2**53).all() and not (array % 1).any()
    if not (array.dtype.kind in "iu" or is_whole) or not array.size:
        raise ValueError(
            f"{keys['pattern']} must be whole numbers, but are {array.dtype} of shape {array.shape}"
        )
    return array.astype(np.int64)


def _lengths(keys: Mapping[str, Any], shape: tuple[int, int]) -> Mask:
    lengths = _numbers(keys)
    if lengths.min() < 0:
        raise ValueError(f"lengths cannot be negative, but one is {lengths.min()}")
    return Intervals(shape, np.zeros(1, np.int64), np.minimum(lengths, shape[1])[..., None])


def _segments(keys: Mapping[str, Any], shape: tuple[int, int]) -> Mask:
    numbers = _numbers(keys)
    if numbers.shape[-1:] != shape[1:] or shape[0] > shape[1]:
        raise ValueError(
            f"segments has shape {numbers.shape}, but the matrix is {shape[0]} x {shape[1]}; it "
            "needs a number for each column, and no more rows than that"
        )
    return Segments(shape, numbers[..., _positions(keys, shape)], numbers)


def boolean(array: np.ndarray) -> np.ndarray:
    """Floats are refused: an additive mask has 0 where a Boolean one is set."""
    if array.dtype.kind not in "biu":
        raise ValueError(f"it must be Boolean, but its type is {array.dtype}")
    if array.dtype.kind != "b" and ((array != 0) & (array != 1)).any():
        raise ValueError("it must be Boolean, but holds numbers other than 0 and 1")
    return array.astype(bool, copy=False)


def _cells(array: np.ndarray, shape: tuple[int, int], unit: int) -> Cells:
    wanted = block_counts(shape, unit)
    pairs = zip(array.shape[-2:], wanted, strict=False)
    if array.ndim < 2 or not array.size or any(size not in (1, n) for size, n in pairs):
        blocks = f", which is {wanted[0]} x {wanted[1]} blocks of {unit}" if unit > 1 else ""
        raise ValueError(
            f"it has shape {array.shape}, but the matrix is {shape[0]} x {shape[1]}{blocks}"
        )
    _require_few(array.shape)
    return Cells(shape, boolean(array), unit)


def _require_few(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_CELLS:
        raise ValueError(f"it has {math.prod(shape):,} cells, over the limit of {MOST_CELLS:,}")


def _window(given: dict[str, int], shape: tuple[int, int], block: int) -> Mask:
    row = np.arange(shape[0]) // block
    return Intervals(shape, (row - given["width"]) * block, (row + given["width"] + 1) * block)


def _fixed(given: dict[str, int], shape: tuple[int, int], block: int) -> Mask:
    local, shared, (down, across) = given["local"], given["global"], block_counts(shape, block)
    if shared > local:
        raise ValueError(f"global must be at most local, {local}, but is {shared}")
    if not shared:
        return _window({"width": 0}, shape, local * block)
    _require_few((down, across))  # a fixed share of them is kept
    row, column = np.ogrid[:down, :across]
    cells = row // local == column // local
    cells |= column % local >= local - shared
    return Cells(shape, cells, block)


def _bigbird(given: dict[str, int], shape: tuple[int, int], block: int) -> Mask:
    width, shared, (down, across) = given["width"], given["global"], block_counts(shape, block)
    _require_few((down, across))  # there is a draw for each
    rows, count = np.arange(down), min(given["random"], across)
    picks = np.zeros((down, count), np.int64)
    for row in range(down if count else 0):
        draws = np.random.default_rng([given["seed"], row]).random(across)
        draws[:shared] = draws[max(0, row - width) : row + width + 1] = 1
        picks[row] = np.argpartition(draws, count - 1)[:count]
    sets = [
        runs.along_lines(rows, rows - width, rows + width + 1, across),
        runs.along_lines(rows, np.array(0), np.where(rows < shared, across, shared), across),
        runs.along_lines(rows[:, None], picks, picks + 1, across),
    ]
    return Scattered(shape, block, runs.covered(sets))
