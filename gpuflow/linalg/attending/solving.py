"""Attention and its gradients on any back end."""

from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel
from gpuflow.backends.operations import aligned
from gpuflow.linalg.attending import kernel, panels
from gpuflow.linalg.attending.launches import Pass, launch_for
from gpuflow.linalg.attending.problem import AttentionOperands, Gradients, summed_in

KERNEL, PANELS = "one pass on the tensor cores", "products of gathered tiles"
HOPPER = "one pass with warpgroup products and bulk tensor copies"


class Attended(NamedTuple):
    result: Array  # (count, rows, value size); rubbish where invalid
    invalid: np.ndarray  # (count,), on the host: NaN or Inf has reached a kept entry
    method: str


def attend(operands: AttentionOperands, backend: Backend) -> Attended:
    """The stacks need not be contiguous yet, nor the bias of its type."""
    xp, problem, bias = backend.xp, operands.problem, operands.bias
    q, k, v = (aligned(x, xp) for x in (operands.q, operands.k, operands.v))
    bias = None if bias is None else xp.ascontiguousarray(bias, summed_in(q.dtype))
    slopes = None if operands.slopes is None else xp.asarray(operands.slopes)
    operands = operands._replace(q=q, k=k, v=v, bias=bias, slopes=slopes)
    out = xp.empty((len(operands.picks), problem.rows, problem.value_size), q.dtype)
    if not len(out):
        return Attended(out, np.zeros(0, bool), PANELS)
    return Attended(out, *fill(operands, out, backend))


def fill(operands: AttentionOperands, out: Array, backend: Backend) -> tuple[np.ndarray, str]:
    if (chosen := _kernel(operands, Pass.CHECKED, backend)) is None:
        return backend.to_host(panels.attend(operands, out, backend)), PANELS
    assert backend.launcher is not None
    invalid = backend.launcher.host_flags(len(out))
    _launch(operands, Pass.CHECKED, chosen, backend, out=out, invalid=invalid)
    backend.launcher.wait()
    if (operands.bias is not None or chosen.architecture) and invalid.any():
        # A kernel gives a value that only the bias hides the weight 0, and 0 times NaN is NaN. That
        # of compute capability 9.0 also flags a score that is only very large.
        rows = np.flatnonzero(invalid)
        some, again = operands._replace(picks=operands.picks[rows]), out[rows]
        invalid[rows] = backend.to_host(panels.attend(some, again, backend))
        out[rows] = again
    return invalid, HOPPER if chosen.architecture else KERNEL


def fill_for_training(
    operands: AttentionOperands, out: Array, statistics: Array, backend: Backend
) -> None:
    """It checks nothing, and so waits for nothing. `statistics` are (count, 2, padded rows)."""
    if (chosen := _kernel(operands, Pass.FOR_TRAINING, backend)) is None:
        panels.attend(operands, out, backend)
        statistics.fill(0)
        return
    if operands.bias is not None:
        # A value that is not finite is passed on by its key, since only a score can be hidden.
        xp, k, v = backend.xp, panels.widened(operands.k), panels.widened(operands.v)
        is_lost = (~xp.isfinite(v)).view(np.uint8).max(axis=2, keepdims=True) > 0
        picks = operands.picks
        if not np.array_equal(picks["k"], picks["v"]):
            k, is_lost, picks = (
                k[xp.asarray(picks["k"])],
                is_lost[xp.asarray(picks["v"])],
                picks.copy(),
            )
            picks["k"] = np.arange(len(picks))
        k = panels.narrowed(xp.where(is_lost, np.nan, k), operands.k.dtype).astype(operands.k.dtype)
        operands = operands._replace(k=k, v=_finite(operands.v, backend), picks=picks)
    _launch(operands, Pass.FOR_TRAINING, chosen, backend, out=out, statistics=statistics)


def fill_gradients(
    operands: AttentionOperands,
    out: Array,
    statistics: Array,
    gradient: Array,
    found: Gradients,
    backend: Backend,
) -> None:
    """From the gradient of the result, and what `fill_for_training` gave."""
    passes = Pass.FOR_TRAINING, Pass.BY_QUERIES, Pass.BY_KEYS
    forward, by_queries, by_keys = (_kernel(operands, x, backend) for x in passes)
    if forward is None or by_queries is None or by_keys is None:
        panels.fill_gradients(operands, gradient, found, backend)
        return
    stacks = {"q": operands.q, "k": operands.k, "v": operands.v}
    if operands.bias is not None:  # a kept entry that is not finite has left its row's result NaN
        stacks = {name: _finite(x, backend) for name, x in stacks.items()}
        keeps_nothing = statistics[:, 1, : gradient.shape[1], None] == 0
        gradient = backend.xp.where(keeps_nothing, gradient.dtype.type(0), gradient)
    size = max(operands.problem.key_size, operands.problem.value_size)
    stacks |= {"out": out, "gradient": gradient}
    stacks |= {f"{name}_gradient": x for name, x in zip("qkv", found[:3], strict=True)}
    fields: dict[str, Any] = {name: _padded(x, size, backend) for name, x in stacks.items()}
    fields["deltas"] = backend.xp.empty((len(out), statistics.shape[2]), statistics.dtype)
    sums = {"bias_gradient": found.bias, "slopes_gradient": found.slopes}
    fields |= {"statistics": statistics} | {k: x for k, x in sums.items() if x is not None}
    _launch(operands, Pass.BY_QUERIES, by_queries, backend, **fields)
    _launch(operands, Pass.BY_KEYS, by_keys, backend, **fields)
    for name, own in zip("qkv", found[:3], strict=True):
        if (padded := fields[f"{name}_gradient"]) is not own:
            own[...] = padded[..., : own.shape[2]]


def _finite(stack: Array, backend: Backend) -> Array:
    return backend.xp.where(backend.xp.isfinite(panels.widened(stack)), stack, stack.dtype.type(0))


def _padded(stack: Array, size: int, backend: Backend) -> Array:
    if stack.shape[2] == size:
        return stack
    padded = backend.xp.zeros((*stack.shape[:2], size), stack.dtype)
    padded[..., : stack.shape[2]] = stack
    return padded


def _kernel(operands: AttentionOperands, which: Pass, backend: Backend) -> Kernel | None:
    extras = operands.bias is not None, operands.slopes is not None
    given = operands.problem, operands.q.dtype, backend.launcher, operands.scale
    return kernel.suitable_kernel(*given, *extras, which)


def _launch(
    operands: AttentionOperands, which: Pass, chosen: Kernel, backend: Backend, **fields: Any
) -> None:
    fields = {"q": operands.q, "k": operands.k, "v": operands.v, "scale": operands.scale} | fields
    if operands.bias is not None:
        _, rows, columns = operands.bias.shape
        fields |= {"bias": operands.bias, "bias_size": rows * columns}
        fields |= {"bias_row_stride": columns * (rows > 1), "bias_column_stride": int(columns > 1)}
    if operands.slopes is not None:
        fields["slopes"] = operands.slopes
    assert backend.launcher is not None
    launch_for(operands.problem, operands.picks, which, chosen, backend.launcher, backend.xp)(
        **fields
    )
