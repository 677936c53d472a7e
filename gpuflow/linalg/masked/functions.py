"""`masked_matmul` and its companions in `gpuflow.linalg`."""

import math
import sys
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.linalg.containers import (
    as_tensor,
    is_from,
    is_tensor,
    needs_an_operator,
    on_callers_stream,
    refuse_gradients,
)
from gpuflow.linalg.dispatch import (
    Errors,
    backend_for,
    checked_errors,
    flattened,
    gpu_backend,
    numeric_stack,
    report_invalid,
)
from gpuflow.linalg.masked import patches, product
from gpuflow.linalg.masked.descriptions import frozen_work, remembered_work
from gpuflow.linalg.masked.labelling import labelled_product, require_aligned
from gpuflow.linalg.masked.storage import Blocked
from gpuflow.linalg.masked.work import Work, broadcast_numbers, product_shape, with_masks
from gpuflow.linalg.masks.frozen import Frozen, frozen
from gpuflow.linalg.resident import Ready, Signature, resident

Layout = Literal["dense", "blocks"]


class Blocks(NamedTuple):
    """A stack of matrices of which only some square blocks are held. The rest is 0."""

    blocks: Any  # (..., block, row, column)
    block_row: np.ndarray
    block_column: np.ndarray
    shape: tuple[int, int]  # of each whole matrix


@dataclass(frozen=True, eq=False)
class WorkList:
    """What `work_list` returns.

    Attributes:
        block: The side of the result's blocks.
        blocks_kept: How many of them any matrix keeps.
        blocks_total: How many there are.
        work_saved: The share of the dense product's 16 x 16 x 16 products that is skipped.
    """

    block: int
    blocks_kept: int
    blocks_total: int
    work_saved: float
    _work: Work = field(repr=False)
    _asked: tuple[tuple[Any, Any, Any], bool, Layout] = field(repr=False)  # masks and options


def masked_matmul(
    a: Any,
    b: Any,
    mask: Any = None,
    *,
    a_mask: Any = None,
    b_mask: Any = None,
    transpose_b: bool = False,
    scale: float = 1.0,
    softmax: bool = False,
    layout: Layout = "dense",
    check_finite: bool = True,
    errors: Errors = "raise",
) -> Any:
    """scale * (a @ b) where `mask` is set, and exactly 0 elsewhere, without the work for the rest.

    It is differentiable in any tensor. While that is needed, or under `torch.compile` or autocast,
    it runs as without `check_finite`.

    Args:
        a: An array, DataArray or tensor (..., m, k), or `Blocks` from an earlier call.
        b: An array (..., k, n). Leading dimensions broadcast. A Dask array stays lazy.
        mask: A Boolean array (..., m, n), or a mapping such as ``{"pattern": "window", "width":
            2, "causal": True}`` or ``{"array": kept, "per": "block", "block": 32}``. Or a
            list of those, which keeps what all of them keep. Or a `WorkList`, which also decides
            the next three arguments and `layout`.
        a_mask: Like `mask`. It drops the terms of the entries of `a` that it hides, so those,
            and whatever they would multiply, may be NaN.
        b_mask: The same for `b` as it is given.
        transpose_b: `b` is (..., n, k).
        scale: A real factor.
        softmax: Normalise each row over its kept entries. A row with none stays 0.
        layout: "dense" for an array (..., m, n), or "blocks" for `Blocks`.
        check_finite: Checking waits for the GPU. Without it the call returns at once and raises
            nothing, and only the hidden entries themselves may be NaN, not what they multiply.
        errors: "nan" gives NaN for such a matrix, in place of raising.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix in which a kept entry is NaN or Inf.

    Example:
        >>> a = numpy.ones((2, 3))
        >>> gpuflow.linalg.masked_matmul(a, a.T, numpy.tri(2, dtype=bool))
        array([[3., 0.],
               [3., 3.]])
    """
    given, masks = (a.blocks if isinstance(a, Blocks) else a, b), (mask, a_mask, b_mask)
    if needs_an_operator(*given, scale):
        from gpuflow.linalg.training import products as differentiable

        checked_errors(errors)
        if isinstance(mask, WorkList):
            _require_no_other_choices(mask._work, a_mask, b_mask, transpose_b, layout)
            masks, transpose_b, layout = mask._asked
        return differentiable.masked_matmul(a, b, masks, transpose_b, scale, softmax, layout)
    with on_callers_stream(*given):
        return _checked_product(
            a, b, masks, transpose_b, scale, softmax, layout, check_finite, errors
        )


def unchecked(work: Work, a: Array, b: Array, scale: float, softmax: bool = False) -> Array:
    """For stacks of one type, which are held as the work list says. It waits for nothing."""
    own = np.broadcast_shapes(a.shape[: -len(work.given.array_shape)], b.shape[:-2])
    options = {"scale": scale, "softmax": softmax, "check_finite": False}
    return _now(work, with_masks(own, work), a.dtype, options, "nan", a, b)


def _checked_product(
    a: Any,
    b: Any,
    masks: tuple[Any, Any, Any],
    transpose_b: bool,
    scale: float,
    softmax: bool,
    layout: Layout,
    check_finite: bool,
    errors: Errors,
) -> Any:
    given, (mask, a_mask, b_mask) = (a.blocks if isinstance(a, Blocks) else a, b), masks
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, but is {scale}")
    errors, is_plain = checked_errors(errors), a_mask is None and b_mask is None and not softmax
    on_gpu = (
        resident(a, b) if is_plain and check_finite and not isinstance(mask, WorkList) else None
    )
    ready = on_gpu and _ready(on_gpu.signature, frozen("mask", mask), bool(transpose_b), layout)
    if on_gpu and ready and (found := ready[0].result(on_gpu, float(scale))) is not None:
        held = ready[1].result
        return _as_blocks(found, held) if isinstance(held, Blocked) else found
    a, b = _operands(a, b)
    if isinstance(mask, WorkList):
        _require_no_other_choices(mask._work, a_mask, b_mask, transpose_b, layout)
        work = _matching(mask._work, a, b)
    else:
        work = _work(a, b, (mask, a_mask, b_mask), transpose_b, layout)
    leading = with_masks(product_shape(_whole_shape(a), b.shape, work.transpose_b)[:-2], work)
    stack = a.blocks if isinstance(a, Blocks) else a
    require_aligned(*given, work.transpose_b)
    dtype = product.result_type(stack.dtype, b.dtype)
    if softmax and dtype.kind == "c":
        raise TypeError(f"softmax needs real numbers, but the product is {dtype}")
    options = {"scale": float(scale), "softmax": bool(softmax), "check_finite": bool(check_finite)}
    compute = partial(_now, work, leading, dtype, options, errors)
    if is_from("dask", stack) or is_from("dask", b):
        found = _lazily(compute, work, leading, stack, b, dtype)
    else:
        found = compute(stack, b)
    if any(map(is_tensor, given)) and not is_from("dask", found):
        found = as_tensor(found)
    if isinstance(held := work.result, Blocked):
        return _as_blocks(found, held)
    return labelled_product(found, *given, work.transpose_b)


def _as_blocks(found: Any, held: Blocked) -> Blocks:
    return Blocks(found, held.block_row, held.block_column, held.shape)


@lru_cache(8)
def _ready(
    signature: Signature, mask: Frozen, transpose_b: bool, layout: str
) -> tuple[Ready, Work] | None:
    """None unless one launch makes the whole result."""
    if signature.type_name not in ("float16", "float32", "float64") or layout not in get_args(
        Layout
    ):
        return None
    (a, b), dtype = map(tuple, signature.shapes), np.dtype(signature.type_name)
    backend, stacks_leading = gpu_backend(signature.device), product_shape(a, b, transpose_b)[:-2]
    work = frozen_work(a[-2:], None, b[-2:], transpose_b, (mask, None, None), layout == "blocks")
    leading = with_masks(stacks_leading, work)
    shape, launcher = leading + work.out.array_shape, backend.launcher
    takes_one = product.method(work, dtype, backend) == product.KERNEL and work.out is work.result
    if launcher is None or not takes_one or 0 in shape:
        return None
    picks = backend.xp.asarray(_picks(leading, a[:-2], b[:-2], work.leading))
    kernel = patches.kernels_for(work, dtype, dtype)[0]
    start = patches.product_launch(work, picks, kernel, launcher, backend.xp)
    return Ready(start, launcher, "ab", len(picks), shape), work


def work_list(
    a: Any,
    b: Any,
    mask: Any = None,
    *,
    a_mask: Any = None,
    b_mask: Any = None,
    transpose_b: bool = False,
    layout: Layout = "dense",
) -> WorkList:
    """Split the masks as `masked_matmul` would. It may be given to that as `mask`, many times.

    Example:
        >>> a = numpy.ones((64, 64))
        >>> work = gpuflow.linalg.work_list(a, a, {"pattern": "window", "width": 0})
        >>> work.blocks_kept, work.blocks_total
        (4, 16)
    """
    asked = deepcopy((mask, a_mask, b_mask)), transpose_b, layout  # the caller may change its own
    a, b = _operands(a, b)
    work = _work(a, b, *asked)
    counts = work.block, work.blocks_kept, work.blocks_total
    return WorkList(*counts, 1 - work.kept_share, work, asked)


def to_dense(blocks: Any) -> Any:
    """Expand `Blocks` to an array (..., m, n), or a sweep's result in blocks to a DataArray.

    Example:
        >>> a, diagonal = numpy.ones((32, 32)), {"pattern": "window", "width": 0}
        >>> blocks = gpuflow.linalg.masked_matmul(a, a, diagonal, layout="blocks")
        >>> blocks.blocks.shape, gpuflow.linalg.to_dense(blocks).shape
        ((2, 16, 16), (32, 32))
    """
    if is_from("xarray", blocks):
        array = blocks["blocks"] if hasattr(blocks, "data_vars") else blocks
        shape = array.attrs["rows"], array.attrs["columns"]
        held = Blocks(array.data, array.block_row.values, array.block_column.values, shape)
        dense = to_dense(held)
        dims = array.dims[:-3]
        labels = {name: x for name, x in array.coords.items() if set(x.dims) <= set(dims)}
        return type(array)(dense, labels, (*dims, "row", "column"), "product")
    stack, rows, columns, shape = _checked(blocks)
    refuse_gradients(blocks=blocks.blocks)
    storage = Blocked(shape, stack.shape[-1], rows, columns)
    if not is_from("dask", stack):
        dense = _expanded(storage, stack)
        return as_tensor(dense) if is_tensor(blocks.blocks) else dense
    stack = stack.rechunk((*stack.chunks[:-3], -1, -1, -1))
    meta = np.empty_like(stack._meta, shape=(0,) * (stack.ndim - 1))
    chunks = (*stack.chunks[:-3], *shape)
    expand = partial(_expanded, storage)
    return stack.map_blocks(expand, drop_axis=stack.ndim - 3, chunks=chunks, meta=meta)


def _expanded(storage: Blocked, stack: Array) -> Array:
    with backend_for(stack) as backend:
        return storage.expanded(stack, backend.xp)


def _checked(given: Any) -> Blocks:
    if not isinstance(given, Blocks):
        raise TypeError(f"Blocks or a result in blocks is needed, not {type(given).__name__}")
    stack, rows, columns = numeric_stack(given.blocks, "blocks"), *map(np.asarray, given[1:3])
    side = stack.shape[-1]
    if rows.shape != columns.shape or stack.shape[-3:] != (*rows.shape, side, side) or not side:
        raise ValueError(
            f"blocks has shape {stack.shape}, but must end in one square for each of "
            f"block_row {rows.shape} and block_column {columns.shape}"
        )
    return Blocks(stack, rows, columns, (int(given.shape[0]), int(given.shape[1])))


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    return _checked(a) if isinstance(a, Blocks) else numeric_stack(a, "a"), numeric_stack(b, "b")


def _whole_shape(a: Any) -> tuple[int, ...]:
    return tuple(a.blocks.shape[:-3] + a.shape if isinstance(a, Blocks) else a.shape)


def _work(a: Any, b: Any, masks: tuple[Any, ...], transpose_b: bool, layout: str) -> Work:
    if layout not in ("dense", "blocks"):
        raise ValueError(f"layout must be 'dense' or 'blocks', but is {layout!r}")
    product_shape(_whole_shape(a), b.shape, transpose_b)
    if 0 in (*a.shape[-2:], *b.shape[-2:]):
        raise ValueError(f"a has shape {_whole_shape(a)} and b has shape {b.shape}: one is empty")
    places = (a.blocks.shape[-1], a.block_row, a.block_column) if isinstance(a, Blocks) else None
    shapes = a.shape[-2:], places, b.shape[-2:]
    return remembered_work(*shapes, bool(transpose_b), masks, layout == "blocks")


def _require_no_other_choices(
    work: Work, a_mask: Any, b_mask: Any, transpose_b: bool, layout: str
) -> None:
    layouts = ("dense", "blocks") if isinstance(work.result, Blocked) else ("dense",)
    disagrees = (transpose_b and not work.transpose_b) or layout not in layouts
    if a_mask is not None or b_mask is not None or disagrees:
        raise ValueError("a work list decides a_mask, b_mask, transpose_b and layout itself")


def _matching(work: Work, a: Any, b: Any) -> Work:
    given = work.given
    fits = (a.shape[-2:], b.shape[-2:]) == (given.shape, work.b.shape)
    if isinstance(a, Blocks) and isinstance(given, Blocked):
        fits &= a.blocks.shape[-3:] == given.array_shape
        fits = fits and np.array_equal(a[1:3], (given.block_row, given.block_column))
    elif isinstance(a, Blocks) or isinstance(given, Blocked):
        fits = False
    if not fits:
        raise ValueError(
            f"a has shape {_whole_shape(a)} and b has shape {b.shape}, but the work list is for "
            f"{given.shape} and {work.b.shape}, or for other blocks of a"
        )
    return work


@lru_cache(8)
def _picks(shape: tuple[int, ...], *own: tuple[int, ...]) -> np.ndarray:
    numbers = np.arange(math.prod(shape), dtype=np.int32)
    return np.stack([broadcast_numbers(numbers, shape, x) for x in own], axis=1)


def _now(
    work: Work,
    leading: tuple[int, ...],
    dtype: np.dtype,
    options: dict[str, Any],
    errors: Errors,
    a: Array,
    b: Array,
    numbers: np.ndarray | None = None,
) -> Array:
    """`numbers` are the matrices' row-major numbers, if these are a block of larger stacks."""
    shape = leading if numbers is None else numbers.shape
    own = a.shape[: -len(work.given.array_shape)], b.shape[:-2]
    picks = _picks(shape, *own, work.leading)
    if numbers is not None:
        picks = picks.copy()
        picks[:, 2] = work.variants(numbers.ravel(), leading)
    with backend_for(a if is_from("cupy", a) else b) as backend:
        a, b = flattened(a, own[0], dtype, backend), flattened(b, own[1], dtype, backend)
        found, invalid = product.multiply(work, a, b, picks, backend, **options)
        report_invalid(found, invalid, errors, leading, numbers)
    return found if len(shape) == 1 else found.reshape(shape + found.shape[1:])


def _lazily(compute: Any, work: Work, leading: tuple[int, ...], a: Any, b: Any, dtype: Any) -> Any:
    """Chunked along the leading dimensions as the first of the operands that is a Dask array."""
    dask_array, axes = sys.modules["dask.array"], tuple(range(len(leading)))
    cores, first = (work.given.array_shape, work.b.shape), int(not is_from("dask", a))
    stacks = [
        dask_array.broadcast_to(
            x if is_from("dask", x) else dask_array.from_array(x), leading + core
        )
        for x, core in zip((a, b), cores, strict=True)
    ]
    chunks = stacks[first].chunks[: len(leading)]
    arguments: list[Any] = []
    for label, stack, core in zip((-10, -20), stacks, cores, strict=True):
        arguments += [stack.rechunk(chunks + core), (*axes, *range(label, label + len(core)))]
    numbers = dask_array.from_array(np.arange(math.prod(leading)).reshape(leading), chunks)
    new_axes = dict(enumerate(work.result.array_shape, len(leading)))
    like = next((x._meta for x in stacks if is_from("cupy", x._meta)), stacks[0]._meta)
    meta = np.empty_like(like, dtype, shape=(0,) * (len(axes) + len(new_axes)))
    options = {"new_axes": new_axes, "meta": meta, "concatenate": True, "token": "masked_matmul"}
    return dask_array.blockwise(compute, (*axes, *new_axes), *arguments, numbers, axes, **options)
