"""The axes of a sweep and their outer product."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuflow.backends.base import Array, ArrayModule


@dataclass(frozen=True)
class Axis:
    """Listed values, or a range whose values are computed on demand, however long it is."""

    name: str
    size: int
    first: float
    last: float
    step: float = 0.0  # of the values, or of their decimal logarithms
    log: bool = False
    listed: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, name: str, values: Array | Sequence[float]) -> "Axis":
        listed = np.array(values, dtype=float)
        return cls(name, len(listed), float(listed[0]), float(listed[-1]), listed=listed)

    def at(self, index: Array, xp: ArrayModule = np) -> Array:
        if self.listed is not None:
            return xp.asarray(self.listed)[index]
        values = index * self.step
        if self.log:
            exponent = math.log10(abs(self.first)) + values
            values = xp.where(index == 0, self.first, math.copysign(1, self.first) * 10.0**exponent)
        else:
            values += self.first
        return xp.where(index == self.size - 1, self.last, values)

    @property
    def bounds(self) -> tuple[float, float]:
        if self.listed is not None:
            return float(self.listed.min()), float(self.listed.max())
        return min(self.first, self.last), max(self.first, self.last)

    @property
    def whole(self) -> bool:
        known = [self.first, self.step] if self.listed is None else self.listed
        return not self.log and bool(np.all(np.round(known) == known))


# It counts through the values that a study gives some names, in place of the workflow's own.
FREE = Axis("a name that is varied", 1, 0.5, 0.5)


@dataclass(frozen=True)
class Grid:
    """Points are numbered in row-major order. With no axes there is one point."""

    axes: tuple[Axis, ...]
    # Values within the axes' bounds that stand in for their own, such as interpolation nodes.
    stand_ins: Mapping[Axis, np.ndarray] = field(default_factory=dict, compare=False)
    free: Mapping[str, Array] = field(default_factory=dict, compare=False)  # along FREE

    def length(self, axis: Axis) -> int:
        return len(self.stand_ins[axis]) if axis in self.stand_ins else axis.size

    def at(self, axis: Axis, index: Array, xp: ArrayModule) -> Array:
        if axis in self.stand_ins:
            return xp.asarray(self.stand_ins[axis])[index]
        return axis.at(index, xp)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(self.length, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: Axis) -> int:
        return math.prod(self.shape[self.axes.index(axis) + 1 :])

    def along(self, axes: Iterable[Axis]) -> "Grid":
        """The grid of only these axes."""
        kept = set(axes)
        return Grid(tuple(axis for axis in self.axes if axis in kept), self.stand_ins, self.free)

    def sample(self, count: int) -> np.ndarray:
        """At most `count` points: all of a small grid, else its corners and a fixed random draw."""
        if self.size <= count:
            return np.arange(self.size)
        ends = [(0, (self.length(axis) - 1) * self.stride(axis)) for axis in self.axes]
        corners = [sum(corner) for corner in itertools.islice(itertools.product(*ends), count // 2)]
        drawn = np.random.default_rng(0).integers(self.size, size=count - len(corners))
        return np.unique(np.concatenate([np.array(corners, dtype=np.int64), drawn]))

    def describe(self, point: int) -> str:
        indices = np.unravel_index(point, self.shape) if self.axes else ()
        return ", ".join(
            f"{axis.name} = {self.at(axis, np.array([index]), np)[0]:.10g}"
            for axis, index in zip(self.axes, indices, strict=True)
        )
