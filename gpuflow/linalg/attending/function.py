"""`gpuflow.linalg.attention`"""

import math
import sys
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, MaybeArray
from gpuflow.linalg.attending import solving
from gpuflow.linalg.attending.launches import Pass
from gpuflow.linalg.attending.problem import (
    BFLOAT16,
    AttentionOperands,
    AttentionProblem,
    remembered_problem,
)
from gpuflow.linalg.attending.ready import ready_for
from gpuflow.linalg.containers import (
    as_tensor,
    bits_of,
    free_name,
    is_bfloat16,
    is_data_array,
    is_from,
    is_tensor,
    needs_an_operator,
    on_callers_stream,
    plain_array,
    unwrapped,
)
from gpuflow.linalg.dispatch import (
    Errors,
    backend_for,
    checked_errors,
    flattened,
    numeric_stack,
    report_invalid,
)
from gpuflow.linalg.masked.labelling import require_aligned
from gpuflow.linalg.masked.product import result_type
from gpuflow.linalg.masks.frozen import frozen
from gpuflow.linalg.resident import resident

_BFLOAT16_NAN = 0x7FC0


class _AttentionCall(NamedTuple):
    problem: AttentionProblem
    dtype: np.dtype
    scale: float
    slopes: np.ndarray | None
    errors: Errors


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: float | None = None,
    bias: Any = None,
    alibi: Any = None,
    *,
    errors: Errors = "raise",
) -> Any:
    """softmax(scale q kᵀ + bias) v over the entries that `mask` keeps.

    The weights are never stored. A row that keeps nothing is 0, and a key or value that no row
    keeps may be NaN. It is differentiable in any tensor. While that is needed, or under
    `torch.compile` or autocast, it does not wait for the device: NaN is passed on, and not raised.

    Args:
        q: An array, DataArray or tensor (..., heads, m, d). A Dask array stays lazy.
        k: (..., groups, n, d). Head h uses group h // (heads / groups).
        v: (..., groups, n, e).
        mask: As for `masked_matmul`, for a matrix (m, n): a Boolean array, a mapping such as
            ``{"pattern": "band", "before": 255, "after": 0}``, or a list of those.
        scale: A real factor. Default: 1 / √d.
        bias: An array that broadcasts to (..., heads, m, n). An entry of -inf hides.
        alibi: A slope for each head; slope × |column - (row + n - m)| is subtracted.
        errors: "nan" gives NaN for a bad matrix, in place of raising.

    Returns:
        The result (..., heads, m, e), of the inputs' kind and type.

    Raises:
        numpy.linalg.LinAlgError: With the index of a matrix in which NaN or Inf reaches a kept
            entry.

    Example:
        >>> q = k = numpy.ones((3, 8))  # all scores are equal, so each row is a running mean
        >>> v = numpy.array([[2.0], [4], [6]])
        >>> gpuflow.linalg.attention(q, k, v, {"pattern": "band", "after": 0}).ravel()
        array([2., 3., 4.])
    """
    if needs_an_operator(q, k, v, scale, bias, alibi):
        from gpuflow.linalg.training import attention as differentiable

        checked_errors(errors)
        return differentiable.attention(q, k, v, mask, scale, bias, alibi)
    with on_callers_stream(q, k, v):
        return _checked(q, k, v, mask, scale, bias, alibi, errors)


def _checked(
    q: Any, k: Any, v: Any, mask: Any, scale: float | None, bias: Any, alibi: Any, errors: Errors
) -> Any:
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, but is {scale}")
    errors, masks = checked_errors(errors), frozen("mask", mask)
    on_gpu = resident(q, k, v) if bias is None and alibi is None else None
    is_positive = scale is None or scale > 0
    if on_gpu and (ready := ready_for(on_gpu.signature, masks, is_positive, Pass.CHECKED)):
        found = ready.result(on_gpu, q.shape[-1] ** -0.5 if scale is None else float(scale))
        if found is not None:
            return found
    given, is_bfloat = (q, k, v), all(map(is_bfloat16, (q, k, v)))
    q, k, v = map(numeric_stack, map(bits_of, given) if is_bfloat else given, "qkv")
    dtype = BFLOAT16 if is_bfloat else reduce(result_type, (q.dtype, k.dtype, v.dtype))
    if dtype.kind == "c":
        raise TypeError(f"attention needs real numbers, not {dtype}")
    problem = remembered_problem(q.shape, k.shape, v.shape, masks)
    _require_aligned(*given)
    scale = problem.key_size**-0.5 if scale is None else float(scale)
    slopes = None if alibi is None else problem.checked_slopes(plain_array(alibi))
    call = _AttentionCall(problem, dtype, scale, slopes, errors)
    stacks = (q, k, v) if bias is None else (q, k, v, _checked_bias(bias, problem))
    is_lazy = any(is_from("dask", x) for x in stacks)
    found = _lazily(call, *stacks) if is_lazy else _now(call, None, *stacks)
    return _like(given, found, is_bfloat)


def _require_aligned(q: Any, k: Any, v: Any) -> None:
    if is_data_array(k):
        require_aligned(q, k, transpose_b=True, names=("q", "k"))
        require_aligned(k.transpose(..., *k.dims[:-3:-1]), v, transpose_b=False, names=("k", "v"))


def _checked_bias(given: Any, problem: AttentionProblem) -> Any:
    bias = unwrapped(given)
    bias = bias if hasattr(bias, "ndim") else np.asarray(bias)
    problem.require_bias(bias.shape)
    if bias.dtype.kind not in "iuf":
        raise TypeError(f"bias must hold real numbers, not {bias.dtype}; a Boolean array is a mask")
    bias = numeric_stack(bias[(None,) * (2 - bias.ndim)] if bias.ndim < 2 else bias, "bias")
    if is_from("dask", bias):
        return bias
    # What is only repeated, as by broadcast_to, must not be written out.
    return bias[tuple(slice(None if stride else 1) for stride in bias.strides)]


def _now(
    call: _AttentionCall,
    numbers: np.ndarray | None,
    q: Array,
    k: Array,
    v: Array,
    bias: MaybeArray = None,
) -> Array:
    """With `numbers`, these are blocks of stacks that are broadcast to the result's."""
    problem, bias_leading = call.problem, () if bias is None else bias.shape[:-2]
    if numbers is None:
        picks = problem.derived(("picks", bias_leading), partial(problem.picks, bias_leading))
    else:
        picks = problem.picks_among_own(numbers.ravel())
    with backend_for(next((x for x in (q, k, v) if is_from("cupy", x)), q)) as backend:
        q, k, v = (flattened(x, x.shape[:-2], call.dtype, backend) for x in (q, k, v))
        bias = None if bias is None else flattened(bias, bias_leading, bias.dtype, backend)
        operands = AttentionOperands(problem, q, k, v, bias, call.slopes, call.scale, picks)
        found, invalid, _ = solving.attend(operands, backend)
        if call.errors == "nan" and call.dtype == BFLOAT16:
            found[np.flatnonzero(invalid)] = _BFLOAT16_NAN
        else:
            report_invalid(found, invalid, call.errors, problem.leading, numbers)
    return found.reshape((problem.leading if numbers is None else numbers.shape) + found.shape[1:])


def _lazily(call: _AttentionCall, *given: Any) -> Any:
    """Chunked along the leading dimensions as q is."""
    dask_array, problem = sys.modules["dask.array"], call.problem
    stacks = [x if is_from("dask", x) else dask_array.from_array(x) for x in given]
    for number in (1, 2):
        if stacks[number].ndim > 2 and 1 < stacks[number].shape[-3] < problem.heads:
            stacks[number] = stacks[number].repeat(
                problem.heads_in_group, axis=stacks[number].ndim - 3
            )
    stacks = [dask_array.broadcast_to(x, problem.leading + x.shape[-2:]) for x in stacks]
    axes, chunks = tuple(range(len(problem.leading))), stacks[0].chunks[:-2]
    numbers = np.arange(math.prod(problem.leading)).reshape(problem.leading)
    arguments = [dask_array.from_array(numbers, chunks), axes]
    for number, stack in enumerate(stacks):
        arguments += [stack.rechunk((*chunks, -1, -1)), (*axes, -2 * number - 1, -2 * number - 2)]
    new_axes = dict(enumerate((problem.rows, problem.value_size), len(axes)))
    like = next((x._meta for x in stacks if is_from("cupy", x._meta)), stacks[0]._meta)
    meta = np.empty_like(like, call.dtype, shape=(0,) * (len(axes) + 2))
    options = {"new_axes": new_axes, "meta": meta, "concatenate": True, "token": "attention"}
    return dask_array.blockwise(partial(_now, call), (*axes, *new_axes), *arguments, **options)


def _like(given: tuple[Any, Any, Any], found: Any, is_bfloat: bool) -> Any:
    q, _, v = given
    if any(map(is_tensor, given)) and not is_from("dask", found):
        if is_bfloat:
            return as_tensor(found.view(np.int16)).view(sys.modules["torch"].bfloat16)
        return as_tensor(found)
    if is_bfloat:
        found = found.view(next(x.dtype for x in given if not is_tensor(x)))
    if not is_data_array(q) or q.shape[:-1] != found.shape[:-1]:
        return found
    coordinates = {name: x for name, x in q.coords.items() if q.dims[-1] not in x.dims}
    own = v.dims[-1] if is_data_array(v) else "column"
    column = free_name(own, {*q.dims[:-1], *coordinates})
    if is_data_array(v) and own in v.indexes:
        coordinates[column] = v[own].values
    return q.__class__(found, coordinates, (*q.dims[:-1], column), "attention")
