"""Descriptions of the arrays that a run writes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
SETS_A_SIZE = "sets_a_size"  # an attribute of the coordinate of such an axis


class Output(NamedTuple):
    name: str
    sizes: Mapping[str, int]  # the dimensions after the axes
    dtype: str
    description: str
    details: tuple[tuple[str, str | float], ...] = ()  # more attributes, for whoever reads it
    level_dims: tuple[str, ...] = ()  # those that run over the levels, which tracking reorders
    integer_fill: int = -1  # what an invalid point holds if the type has no NaN
    doubtful_below: float | None = None  # the summary names the smallest value if it is below this
    is_estimate: bool = False  # it says how far other results can be trusted
    scale: float = 0.0  # its error is relative to this, if its own values are smaller
    without: tuple[str, ...] = ()  # axes that it does not vary along, and is stored without

    @property
    def fill_value(self) -> Any:
        with_nan = {"f": math.nan, "c": complex(math.nan, math.nan)}
        fill = with_nan.get(np.dtype(self.dtype).kind, self.integer_fill)
        return np.array(fill).astype(self.dtype).item()

    @property
    def attributes(self) -> dict[str, Any]:
        return {"long_name": self.description, **dict(self.details)}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def bytes_per_point(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def error_output(description: str) -> Output:
    return Output("error", {}, "float64", description, is_estimate=True)


def index_of(name: str) -> str:
    """The last dimension of a result that a list of operators gives."""
    return f"{name}_index"


def per_level(name: str, sizes: Mapping[str, int], dtype: str, description: str) -> Output:
    """An output whose dimension `level`, if it has one, runs over the levels."""
    level_dims = ("level",) if "level" in sizes else ()
    return Output(name, sizes, dtype, description, level_dims=level_dims)


class Coordinate(NamedTuple):
    name: str
    dims: tuple[str, ...]
    dtype: str
    values: Callable[[np.ndarray], np.ndarray]  # at row-major positions in its own dimensions
    attributes: Mapping[str, Any] | None = None
