"""An attention's shapes and masks, and one call's operands."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuflow.backends.base import Array, MaybeArray
from gpuflow.backends.kernels import Struct
from gpuflow.linalg.masked.work import broadcast_numbers
from gpuflow.linalg.masks.frozen import Frozen, thawed
from gpuflow.linalg.masks.keys import Described
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.masks.tiles import tiled

Shape = tuple[int, ...]
T = TypeVar("T")
# For one result: which of each stack it takes, its variant of the masks, and its head.
PICK = Struct(**dict.fromkeys(("q", "k", "v", "bias", "variant", "head"), "int"))
REMEMBERED = 8
BFLOAT16 = np.dtype(np.uint16)  # only its bits, since NumPy and CuPy cannot compute with it


def leading_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    """That of the result, before any mask. Raises ValueError with the shapes if they do not fit."""
    shapes = f"q has shape {q}, k has shape {k} and v has shape {v}"
    heads, groups, value_groups = (x[-3] if len(x) > 2 else 1 for x in (q, k, v))
    if 0 in (*q[-2:], *k[-2:], *v[-2:]):
        raise ValueError(f"{shapes}: a matrix is empty")
    if q[-1] != k[-1]:
        raise ValueError(f"{shapes}: the head sizes {q[-1]} of q and {k[-1]} of k differ")
    if k[-2] != v[-2]:
        raise ValueError(f"{shapes}: there are {k[-2]} keys but {v[-2]} values")
    if groups != value_groups:
        raise ValueError(f"{shapes}: k has {groups} groups of heads but v has {value_groups}")
    if heads % groups if groups else heads:
        raise ValueError(f"{shapes}: {heads} heads cannot be shared among {groups} groups")
    try:
        outer = np.broadcast_shapes(q[:-3], k[:-3], v[:-3])
    except ValueError:
        raise ValueError(f"{shapes}: their leading dimensions do not broadcast") from None
    return (*outer, heads) if max(map(len, (q, k, v))) > 2 else ()


class AttentionProblem:
    """All that does not change from call to call."""

    def __init__(self, q: Shape, k: Shape, v: Shape, mask: Described | None) -> None:
        own = leading_shape(q, k, v)
        self.shapes, self.heads = (q, k, v), own[-1] if own else 1
        self.heads_in_group = self.heads // k[-3] if len(k) > 2 and k[-3] else max(1, self.heads)
        self.rows, self.key_size, self.columns, self.value_size = *q[-2:], *v[-2:]
        self.tiles = tiled(mask.members if mask else [], (self.rows, self.columns))
        try:
            self.leading: Shape = np.broadcast_shapes(own, self.tiles.leading)
        except ValueError:
            raise ValueError(
                f"the mask's leading dimensions {self.tiles.leading} do not broadcast with {own}, "
                "which end in the heads; one for each batch needs a last dimension of 1"
            ) from None
        self._derived: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_derived": {}}

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """What a way of computing it makes of it, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        found: T = self._derived[key]
        return found

    @property
    def padded_rows(self) -> int:
        return TILE * self.tiles.counts[0]

    @property
    def kept_share(self) -> float:
        return self.tiles.kept_count / (self.tiles.variants * math.prod(self.tiles.counts))

    def require_bias(self, shape: Shape) -> None:
        whole = (*self.leading, self.rows, self.columns)
        pairs = zip(reversed(shape), reversed(whole), strict=False)
        if len(shape) > len(whole) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(f"bias has shape {shape}, which does not broadcast to {whole}")

    def checked_slopes(self, slopes: np.ndarray) -> np.ndarray:
        if slopes.dtype.kind not in "iuf" or not np.isfinite(slopes).all():
            raise ValueError("alibi must be finite real numbers")
        self.require_slopes(slopes.shape)
        return slopes.astype(float).reshape(-1)

    def require_slopes(self, shape: Shape) -> None:
        if len(shape) > 1 or math.prod(shape) != self.heads:
            raise ValueError(
                f"alibi needs a slope for each of {self.heads} heads, but has shape {shape}"
            )

    def picks(self, bias: Shape) -> np.ndarray:
        """For the whole stacks, of which that of the bias has these leading dimensions."""
        numbers, leading = np.arange(math.prod(self.leading)), self.leading
        picks = self.picks_among_own(numbers)
        q, k, v = (x[:-2] for x in self.shapes)
        picks["q"], picks["bias"] = (broadcast_numbers(numbers, leading, x) for x in (q, bias))
        for name, own in (("k", k), ("v", v)):
            outer = broadcast_numbers(numbers, leading, (*own[:-1], 1))
            picks[name] = outer * (own[-1] if own else 1) + picks["head"] // self.heads_in_group
        return picks

    def picks_among_own(self, numbers: np.ndarray) -> np.ndarray:
        """For the results with these row-major numbers, each with its own copy of the operands."""
        picks = np.zeros(len(numbers), PICK.dtype)
        picks["q"] = picks["k"] = picks["v"] = picks["bias"] = np.arange(len(numbers))
        picks["variant"] = broadcast_numbers(numbers, self.leading, self.tiles.leading)
        picks["head"] = numbers % max(1, self.heads)
        return picks


@lru_cache(REMEMBERED)
def remembered_problem(q: Shape, k: Shape, v: Shape, mask: Frozen) -> AttentionProblem:
    leading_shape(q, k, v)  # wrong shapes would make a mask seem wrong
    return AttentionProblem(q, k, v, thawed("mask", mask, (q[-2], k[-2])))


class AttentionOperands(NamedTuple):
    problem: AttentionProblem
    q: Array  # (count of q, rows, key size), contiguous
    k: Array  # of the same type, as v is
    v: Array
    bias: MaybeArray  # (count, rows or 1, columns or 1) of the type that is summed in; or None
    slopes: MaybeArray  # (heads,) of float64
    scale: float
    picks: np.ndarray  # (count,) of PICK


class Gradients(NamedTuple):
    """To be filled. Each result has its own for q, k and v, whichever operands it shares."""

    q: Array  # (count, rows, key size)
    k: Array
    v: Array
    bias: MaybeArray  # this and the next are like their operands and are added to, if wanted
    slopes: MaybeArray


def summed_in(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
