"""`masked_matmul` and its gradients as operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuflow.linalg.containers import as_tensor, on_callers_stream, plain_array, unwrapped
from gpuflow.linalg.masked import functions, gradients
from gpuflow.linalg.masked.descriptions import MASK_NAMES, frozen_work, mask_shapes
from gpuflow.linalg.masked.functions import Blocks
from gpuflow.linalg.masked.storage import Blocked
from gpuflow.linalg.masked.work import Work, product_shape
from gpuflow.linalg.training.operands import (
    decoded,
    device_of,
    encoded,
    in_one_type,
    masks_leading,
    operator,
    tensor_on,
)


def masked_matmul(
    a: Any, b: Any, masks: Sequence[Any], transpose_b: bool, scale: Any, softmax: bool, layout: str
) -> Any:
    held = a if isinstance(a, Blocks) else None
    a, b = in_one_type(
        device := device_of(a.blocks if held else a, b, scale), a.blocks if held else a, b
    )
    if softmax and a.is_complex():
        raise TypeError(f"softmax needs real numbers, but the product is {a.dtype}")
    is_cast, dtype = torch.is_autocast_enabled(device.type), a.dtype
    if dtype == torch.bfloat16:  # the kernels do not take it
        a, b = a.float(), b.float()
    if isinstance(scale, Tensor):
        a, scale = (a * scale.reshape(())).to(a.dtype), 1.0
    (text, arrays), result = encoded(*masks), None
    if held or layout != "dense" or min(a.ndim, b.ndim) < 2:
        given = held._replace(blocks=a) if held else a
        result = _layout_of(given, b, masks, transpose_b, layout)
    if held:
        arrays += [tensor_on("cpu", np.array(held[1:3]))]
    shapes = list(held.shape) if held else None, list(result.array_shape) if result else None
    found = _product(a, b, arrays, text, *shapes, bool(transpose_b), float(scale), bool(softmax))
    found = found.to(dtype) if is_cast else found
    return Blocks(found, result.block_row, result.block_column, result.shape) if result else found


@torch.compiler.disable
def _layout_of(a: Any, b: Tensor, masks: Any, transpose_b: bool, layout: str) -> Blocked | None:
    """Which blocks there are depends on the masks' contents, so a compiled graph breaks here."""

    def like(x: Tensor) -> np.ndarray:
        return np.broadcast_to(0.0, tuple(x.shape))

    a = a._replace(blocks=like(a.blocks)) if isinstance(a, Blocks) else like(a)
    options = {"a_mask": masks[1], "b_mask": masks[2], "transpose_b": transpose_b, "layout": layout}
    held = functions.work_list(a, like(b), masks[0], **options)._work.result
    return held if isinstance(held, Blocked) else None


def _work(
    a: Tensor,
    b: Tensor,
    arrays: list[Tensor],
    text: str,
    whole: list[int] | None,
    blocks: list[int] | None,
    transpose_b: bool,
) -> Work:
    """`whole` is the shape of a, if it is in blocks, and `blocks` that of the result's."""
    shape = (*a.shape[:-3], *whole) if whole else tuple(a.shape)
    product_shape(shape, tuple(b.shape), transpose_b)
    places = (a.shape[-1], plain_array(arrays[-1]).astype(np.int64).tobytes()) if whole else None
    masks = decoded(text, arrays, MASK_NAMES)
    return frozen_work(shape[-2:], places, tuple(b.shape[-2:]), transpose_b, masks, bool(blocks))


@operator("masked_matmul")
def _product(
    a: Tensor,
    b: Tensor,
    arrays: list[Tensor],
    text: str,
    whole: list[int] | None,
    blocks: list[int] | None,
    transpose_b: bool,
    scale: float,
    softmax: bool,
) -> Tensor:
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, but is {scale}")
    with on_callers_stream(a):
        work = _work(a, b, arrays, text, whole, blocks, transpose_b)
        return as_tensor(functions.unchecked(work, unwrapped(a), unwrapped(b), scale, softmax))


@_product.register_fake
def _(
    a: Tensor, b: Tensor, arrays: Any, text: str, whole: Any, blocks: Any, *options: Any
) -> Tensor:
    shapes = mask_shapes(tuple(whole or a.shape[-2:]), tuple(b.shape[-2:]), options[0])
    of_masks = masks_leading(text, arrays, dict(zip(MASK_NAMES, shapes, strict=True)))
    leading = torch.broadcast_shapes(a.shape[: -3 if whole else -2], b.shape[:-2], of_masks)
    return a.new_empty((*leading, *(blocks or shapes[0])))


@operator("masked_matmul_gradient")
def _gradient(
    gradient: Tensor,
    weights: Tensor | None,
    a: Tensor,
    b: Tensor,
    arrays: list[Tensor],
    text: str,
    whole: list[int] | None,
    blocks: list[int] | None,
    transpose_b: bool,
    scale: float,
    is_of_b: bool,
) -> Tensor:
    """That of one operand. `weights` are the result, if it went through the softmax."""
    with on_callers_stream(a):
        work = _work(a, b, arrays, text, whole, blocks, transpose_b)
        if weights is not None:
            gradient = _before_the_softmax(gradient, weights, work)
        # What meets only hidden entries may be NaN. If it met a kept one, the result was NaN.
        other = unwrapped(torch.nan_to_num(a if is_of_b else b, 0.0, 0.0, 0.0).conj())
        compute = gradients.of_b if is_of_b else gradients.of_a
        found = as_tensor(compute(work, unwrapped(gradient), other, scale))
        return found.sum_to_size((b if is_of_b else a).shape).contiguous()


@_gradient.register_fake
def _(gradient: Tensor, weights: Any, a: Tensor, b: Tensor, *options: Any) -> Tensor:
    return a.new_empty((b if options[-1] else a).shape)


def _before_the_softmax(gradient: Tensor, weights: Tensor, work: Work) -> Tensor:
    wide = torch.promote_types(weights.dtype, torch.float32)
    terms = torch.where(weights == 0, 0, gradient.to(wide) * weights)
    sums = terms.sum(-1, keepdim=True)
    if isinstance(held := work.result, Blocked):
        key = "block rows", weights.device
        rows = work.derived(key, lambda: torch.tensor(held.block_row, device=weights.device))
        shape = *sums.shape[:-3], -(-held.shape[0] // held.block), held.block, 1
        sums = sums.new_zeros(shape).index_add_(-3, rows, sums).index_select(-3, rows)
    return (terms - weights * sums).to(weights.dtype)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    a, b, arrays, *ctx.options, softmax = inputs
    ctx.save_for_backward(output if softmax else None, a, b, *arrays)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    weights, a, b, *arrays = ctx.saved_tensors
    found = (
        _gradient(gradient, weights, a, b, arrays, *ctx.options, bool(k)) if is_wanted else None
        for k, is_wanted in enumerate(ctx.needs_input_grad[:2])
    )
    return *found, [None] * len(arrays), *[None] * (len(ctx.options) + 1)


_product.register_autograd(_gradients, setup_context=_remember)
