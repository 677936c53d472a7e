"""One call's operands, as the ways of running a work list take them."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.linalg.masked.work import Work


class Job(NamedTuple):
    work: Work
    a: Array  # (count of a, ...), contiguous and held as `work.a`
    b: Array
    picks: np.ndarray  # (count, 3) of int32: each result's matrix of a, matrix of b, and variant
    scale: float
    softmax: bool
    out: Array  # (count, ...), held as `work.out`; of the operands' type
    invalid: Array  # (count,), False at first: a kept entry is NaN or Inf


def accumulated_in(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float32)
