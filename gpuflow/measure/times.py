"""`times`: evenly spaced times in a period, for a Floquet mode or an evolving state."""

from functools import partial

import numpy as np

from gpuflow import limits
from gpuflow.errors import blame
from gpuflow.expr.language.values import Value, as_count
from gpuflow.outputs import Coordinate

KEY = ("times",)


def time_count(value: Value) -> int:
    with blame(*KEY):
        return as_count(value, "it", 1, limits.TIMES)


def time_coordinate(count: int) -> Coordinate:
    fractions = partial(np.take, np.arange(count) / count)
    return Coordinate("time", ("time",), "float64", fractions, {"long_name": "t / T"})
