"""One call's operands, as the ways of running a work list take them."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.kernels import Struct
from gpuflow.linalg.masked.work import Work

# For one result: its matrix of a, its matrix of b, and its variant of the masks.
PICK = Struct(a="int", b="int", variant="int")


class Operands(NamedTuple):
    work: Work
    a: Array  # (count of a, ...), contiguous and held as `work.a`
    b: Array
    picks: np.ndarray  # (count, 3) of int32, with the fields of PICK
    scale: float
    softmax: bool
    out: Array  # (count, ...), held as `work.out`; of the operands' type
    is_checked: bool  # whether to wait, and say which matrices have NaN or Inf in a kept entry


def accumulated_in(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float32)
