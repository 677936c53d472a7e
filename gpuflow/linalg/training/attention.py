"""`attention` and its gradients as operators."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuflow.backends.base import Array
from gpuflow.linalg.attending import solving
from gpuflow.linalg.attending.problem import (
    AttentionOperands,
    Gradients,
    remembered_problem,
)
from gpuflow.linalg.containers import bits_of, on_callers_stream, unwrapped
from gpuflow.linalg.dispatch import backend_for
from gpuflow.linalg.masks.frozen import Frozen, frozen
from gpuflow.linalg.training.launching import (
    TrainingStep,
    aligned,
    blank_gradients,
    blank_results,
    step_for,
    summed_in,
)
from gpuflow.linalg.training.operands import (
    decoded,
    device_of,
    encoded,
    in_one_type,
    is_traced,
    masks_leading,
    operator,
    refuse_second_derivatives,
    tensor_on,
)


def attention(q: Any, k: Any, v: Any, mask: Any, scale: Any, bias: Any, alibi: Any) -> Tensor:
    q, k, v = in_one_type(device := device_of(q, k, v, bias, alibi, scale), q, k, v)
    if q.is_complex():
        raise TypeError(f"attention needs real numbers, not {q.dtype}")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim < 2:
            raise ValueError(f"{name} must have at least two dimensions, but has shape {x.shape}")
    if isinstance(scale, Tensor):
        q, scale = (q * scale.reshape(())).to(q.dtype), 1.0
    if bias is not None:
        bias = tensor_on(device, bias)
        if bias.dtype == torch.bool or bias.is_complex():
            cause = f"bias must hold real numbers, not {bias.dtype}; a Boolean array is a mask"
            raise TypeError(cause)
        if not bias.requires_grad:  # what is only repeated must not be written out
            bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
        bias = torch.atleast_2d(bias).to(summed_in(q)).contiguous()
    slopes = None if alibi is None else tensor_on(device, alibi).double().contiguous()
    scale = float(q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is None and slopes is None and not is_traced():
        with on_callers_stream(q):
            if math.isfinite(scale) and (step := step_for(q, k, v, frozen("mask", mask), scale)):
                return _Untraced.apply(q, k, v, step)
    text, arrays = encoded(mask)
    return _forward(q, k, v, bias, slopes, arrays, text, scale)[0]


class _Untraced(torch.autograd.Function):  # type: ignore[misc]
    """It does what the operators do, without their dispatch, which costs half a millisecond."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, step: TrainingStep) -> Tensor:
        out, statistics = step.results(q, k, v)
        ctx.save_for_backward(out, statistics, q, k, v)
        ctx.step = step
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        refuse_second_derivatives()
        with on_callers_stream(gradient):
            found = ctx.step.gradients(gradient, *(saved := ctx.saved_tensors))
        return *map(_summed_like, found, saved[2:]), None


def _stack(x: Tensor) -> Array:
    """Its matrices, with one leading dimension."""
    x = aligned(x).view(math.prod(x.shape[:-2]), *x.shape[-2:])
    return bits_of(x) if x.dtype == torch.bfloat16 else unwrapped(x)


def _operands(
    stacks: Sequence[Tensor], bias: Any, slopes: Any, mask: Frozen, scale: float
) -> AttentionOperands:
    problem = remembered_problem(*(tuple(x.shape) for x in stacks), mask)
    bias_leading = () if bias is None else tuple(bias.shape[:-2])
    if bias is not None:
        problem.require_bias(tuple(bias.shape))
    if slopes is not None:
        problem.require_slopes(tuple(slopes.shape))
    picks = problem.derived(("picks", bias_leading), partial(problem.picks, bias_leading))
    q, k, v = map(_stack, stacks)
    bias = None if bias is None else _stack(bias)
    slopes = None if slopes is None else unwrapped(slopes.contiguous().view(-1))
    return AttentionOperands(problem, q, k, v, bias, slopes, scale, picks)


@operator("attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    slopes: Tensor | None,
    arrays: list[Tensor],
    text: str,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The result, and what each row needs for its weights to be worked out again."""
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, but is {scale}")
    (mask,) = decoded(text, arrays, ["mask"])
    with on_callers_stream(q):
        if bias is None and slopes is None and (step := step_for(q, k, v, mask, scale)):
            return step.results(q, k, v)
        operands = _operands((q, k, v), bias, slopes, mask, scale)
        out, statistics = blank_results(q, v, operands.problem.leading)
        if out.numel():
            with backend_for(operands.q) as backend:
                solving.fill_for_training(operands, _stack(out), _stack(statistics), backend)
        else:
            statistics.zero_()
    return out, statistics


@_forward.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, slopes: Any, arrays: Any, text: str, scale: float
) -> tuple[Tensor, Tensor]:
    own = (*torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))), *q.shape[-3:-2])
    own = own if q.ndim > 2 or max(k.ndim, v.ndim) == 2 else (*own, 1)
    of_masks = masks_leading(text, arrays, {"mask": (q.shape[-2], k.shape[-2])})
    return blank_results(q, v, torch.broadcast_shapes(own, of_masks))


def _blank_gradients(
    gradient: Tensor, stacks: Sequence[Tensor], summed: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor]:
    found = blank_gradients(gradient, stacks)
    return found + [x.new_zeros(x.shape) for x, wants in zip(summed, wanted, strict=True) if wants]


@operator("attention_gradients")
def _backward(
    gradient: Tensor,
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    slopes: Tensor | None,
    arrays: list[Tensor],
    text: str,
    scale: float,
    wanted: list[bool],
) -> list[Tensor]:
    """Those of q, k and v for each result, and then of the bias and the slopes if wanted."""
    (mask,) = decoded(text, arrays, ["mask"])
    with on_callers_stream(q):
        if bias is None and slopes is None and (step := step_for(q, k, v, mask, scale)):
            return step.gradients(gradient, out, statistics, q, k, v)
        found = _blank_gradients(gradient, (q, k, v), (bias, slopes), wanted)
        if not out.numel():
            return found
        operands = _operands((q, k, v), bias, slopes, mask, scale)
        of_bias = _stack(found[3]) if wanted[0] else None
        of_slopes = unwrapped(found[-1].view(-1)) if wanted[1] else None
        of_q, of_k, of_v, *given = map(_stack, (*found[:3], out, statistics, gradient))
        with backend_for(operands.q) as backend:
            gradients = Gradients(of_q, of_k, of_v, of_bias, of_slopes)
            solving.fill_gradients(operands, given[0], given[1], given[2], gradients, backend)
    return found


@_backward.register_fake
def _(gradient: Tensor, out: Tensor, statistics: Tensor, *given: Any) -> list[Tensor]:
    return _blank_gradients(gradient, given[:3], given[3:5], given[-1])


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, arrays, ctx.text, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors, *arrays)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[3:5])
    arrays = list(saved[7:])
    gradient = torch.zeros_like(saved[0]) if gradient is None else gradient
    found = _backward(gradient, *saved[:7], arrays, ctx.text, ctx.scale, wanted)
    of_stacks = map(_summed_like, found[:3], saved[2:5])
    of_bias, of_slopes = found[3] if wanted[0] else None, found[-1] if wanted[1] else None
    return *of_stacks, of_bias, of_slopes, [None] * len(arrays), None, None


def _summed_like(gradients: Tensor, stack: Tensor) -> Tensor:
    """Over the results that share a matrix, by broadcasting or as the heads of a group."""
    if gradients.shape == stack.shape:
        return gradients
    if stack.ndim > 2 and 1 < stack.shape[-3] < gradients.shape[-3]:
        gradients = gradients.unflatten(-3, (stack.shape[-3], -1)).sum(-3)
    return gradients.sum_to_size(stack.shape)


_forward.register_autograd(_gradients, setup_context=_remember)
