"""`svdvals` and `eigvalsh` as operators. A value's gradient is the outer product of its vectors."""

from typing import Any

import torch
from torch import Tensor

from gpuflow.linalg.containers import on_callers_stream
from gpuflow.linalg.dense import functions
from gpuflow.linalg.dispatch import checked_errors
from gpuflow.linalg.training.operands import (
    device_of,
    operator,
    refuse_second_derivatives,
    tensor_on,
)


def _in_a_working_type(*given: Any) -> list[Tensor]:
    """Autocast is not heeded, as PyTorch's own decompositions do not heed it."""
    tensors, dtype = [tensor_on(device_of(*given), x) for x in given], torch.float32
    for x in tensors:
        is_whole = not (x.is_floating_point() or x.is_complex())
        dtype = torch.promote_types(dtype, torch.float64 if is_whole else x.dtype)
    return [x.to(dtype) for x in tensors]


def svdvals(a: Any, rank: int | None, errors: str) -> Tensor:
    return _svd(*_in_a_working_type(a), rank, errors)[1]


def eigvalsh(a: Any, b: Any, lowest: int | None, errors: str) -> Tensor:
    a, b = (*_in_a_working_type(a), None) if b is None else _in_a_working_type(a, b)
    return _eigh(a, b, lowest, errors)[0]


@operator("svd")
def _svd(a: Tensor, rank: int | None, errors: str) -> tuple[Tensor, Tensor, Tensor]:
    with on_callers_stream(a):
        u, s, vh = functions.svd(a.detach(), rank=rank, errors=checked_errors(errors))
        return _own(u), _own(s), _own(vh)


@_svd.register_fake
def _(a: Tensor, rank: int | None, errors: str) -> tuple[Tensor, Tensor, Tensor]:
    *leading, rows, columns = a.shape
    count = torch.sym_min(rows, columns) if rank is None else rank
    values = a.new_empty((*leading, count), dtype=a.dtype.to_real())
    return a.new_empty((*leading, rows, count)), values, a.new_empty((*leading, count, columns))


@operator("eigh")
def _eigh(a: Tensor, b: Tensor | None, lowest: int | None, errors: str) -> tuple[Tensor, Tensor]:
    with on_callers_stream(a):
        b = None if b is None else b.detach()
        values, vectors = functions.eigh(a.detach(), b, lowest, errors=checked_errors(errors))
        return _own(values), _own(vectors)


@_eigh.register_fake
def _(a: Tensor, b: Tensor | None, lowest: int | None, errors: str) -> tuple[Tensor, Tensor]:
    *leading, size, _ = a.shape if b is None else torch.broadcast_shapes(a.shape, b.shape)
    count = size if lowest is None else lowest
    values = a.new_empty((*leading, count), dtype=a.dtype.to_real())
    return values, a.new_empty((*leading, size, count))


def _own(x: Tensor) -> Tensor:
    """An operator's results may share no memory, and must have the strides that it promised."""
    return x.clone(memory_format=torch.contiguous_format)


def _remember_svd(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[0], output[2])
    ctx.mark_non_differentiable(output[0], output[2])


def _gradient_of_svd(ctx: Any, _: Any, gradient: Tensor, __: Any) -> tuple[Any, ...]:
    u, vh = ctx.saved_tensors
    return _outer_products(u, gradient, vh), None, None


def _remember_eigh(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output)
    ctx.mark_non_differentiable(output[1])
    ctx.shapes = [None if x is None else x.shape for x in inputs[:2]]


def _gradients_of_eigh(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    (values, vectors), (a, b) = ctx.saved_tensors, ctx.shapes
    of_a = _outer_products(vectors, gradient, vectors.mH).sum_to_size(a)
    of_b = b and _outer_products(vectors, -gradient * values, vectors.mH).sum_to_size(b)
    return of_a, of_b, None, None


def _outer_products(left: Tensor, weights: Tensor, right: Tensor) -> Tensor:
    refuse_second_derivatives()
    with torch.autocast(left.device.type, enabled=False):
        return (left * weights[..., None, :]) @ right


_svd.register_autograd(_gradient_of_svd, setup_context=_remember_svd)
_eigh.register_autograd(_gradients_of_eigh, setup_context=_remember_eigh)
