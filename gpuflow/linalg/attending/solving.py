"""Attention on any back end."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.operations import aligned
from gpuflow.linalg.attending import kernel, panels
from gpuflow.linalg.attending.problem import AttentionOperands, summed_in

KERNEL, PANELS = "one pass on the tensor cores", "products of gathered tiles"


class Attended(NamedTuple):
    result: Array  # (count, rows, value size); rubbish where invalid
    invalid: np.ndarray  # (count,), on the host: NaN or Inf has reached a kept entry
    method: str


def attend(operands: AttentionOperands, backend: Backend) -> Attended:
    """The stacks need not be contiguous yet, nor the bias of its type."""
    xp, problem, q = backend.xp, operands.problem, aligned(operands.q, backend.xp)
    bias = (
        None if operands.bias is None else xp.ascontiguousarray(operands.bias, summed_in(q.dtype))
    )
    k, v = aligned(operands.k, backend.xp), aligned(operands.v, backend.xp)
    operands = AttentionOperands(
        problem, q, k, v, bias, operands.slopes, operands.scale, operands.picks
    )
    out = xp.empty((len(operands.picks), problem.rows, problem.value_size), q.dtype)
    if not len(out):
        return Attended(out, np.zeros(0, bool), PANELS)
    return Attended(out, *fill(operands, out, backend))


def fill(operands: AttentionOperands, out: Array, backend: Backend) -> tuple[np.ndarray, str]:
    extras = operands.bias is not None, operands.slopes is not None
    chosen = kernel.suitable_kernel(operands.problem, operands.q.dtype, backend.launcher, *extras)
    if chosen is None:
        return panels.attend(operands, out, backend), PANELS
    assert backend.launcher is not None
    invalid = kernel.attend(operands, out, chosen, backend.launcher, backend.xp)
    if operands.bias is not None and invalid.any():
        # The kernel gives a value that only the bias hides the weight 0, and 0 times NaN is NaN.
        rows = np.flatnonzero(invalid)
        again = out[rows]
        invalid[rows] = panels.attend(operands._replace(picks=operands.picks[rows]), again, backend)
        out[rows] = again
    return invalid, KERNEL
