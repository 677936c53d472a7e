"""Taking arrays out of DataArrays and PyTorch tensors, and putting results into the same kind."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np

ROWS, COLUMNS = -2, -1  # stand for the argument's own dimensions, among those of a result


def is_from(package: str, a: Any) -> bool:
    return type(a).__module__.partition(".")[0] == package


def is_tensor(a: Any) -> bool:
    return "torch" in sys.modules and isinstance(a, sys.modules["torch"].Tensor)


def is_data_array(a: Any) -> bool:
    return "xarray" in sys.modules and isinstance(a, sys.modules["xarray"].DataArray)


def is_bfloat16(a: Any) -> bool:
    """PyTorch's, or that of ml_dtypes."""
    dtype = getattr(a, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind == "V" and dtype.name == "bfloat16"
    return is_tensor(a) and dtype == sys.modules["torch"].bfloat16


def refuse_gradients(**arguments: Any) -> None:
    """The result would have no gradient, so a model would train as if without these tensors."""
    for name, a in arguments.items():
        if is_tensor(a) and a.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but this function is not differentiable; "
                f"pass {name}.detach(), or call it under torch.no_grad()"
            )


def needs_an_operator(*arguments: Any) -> bool:
    """Whether PyTorch must see the call: to take a gradient, to compile it, or to cast for it."""
    if not (tensors := [x for x in arguments if is_tensor(x)]):
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(tensors[0].device.type):
        return True
    return bool(torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def on_callers_stream(*arguments: Any) -> AbstractContextManager[Any]:
    """In it CuPy works on PyTorch's current stream, if any of these is a tensor on a GPU."""
    tensor = next((x for x in arguments if is_tensor(x) and x.is_cuda), None)
    if tensor is None:
        return nullcontext()
    import cupy

    if share_a_stream(device := tensor.get_device()):
        return nullcontext()
    with ExitStack() as stack:
        stack.enter_context(cupy.cuda.Device(device))
        stack.enter_context(cupy.cuda.Stream.from_external(_Stream(_torch_stream(device))))
        return stack.pop_all()


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _torch_stream(device: int) -> int:
    """As Triton asks for it. `torch.cuda.current_stream` takes as long as a launch."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))


def bits_of(a: Any) -> Any:
    """The bits of bfloat16, as an array of uint16."""
    if is_tensor(a):
        return unwrapped(a.detach().view(sys.modules["torch"].int16)).view(np.uint16)
    return (a.data if is_data_array(a) else a).view(np.uint16)


def unwrapped(a: Any) -> Any:
    """The NumPy, CuPy or Dask array inside. Only bfloat16 is copied, to float32."""
    a = a.data if is_data_array(a) else a
    if not is_tensor(a):
        return a.astype(np.float32) if is_bfloat16(a) else a
    if a.requires_grad or a.is_conj() or a.is_neg():
        a = a.detach().resolve_conj().resolve_neg()
    a = a.float() if is_bfloat16(a) else a
    if not a.is_cuda:
        return a.cpu().numpy()
    import cupy

    if share_a_stream(device := a.get_device()):
        return cupy.from_dlpack(sys.modules["torch"].to_dlpack(a))
    with cupy.cuda.Device(device):
        return cupy.from_dlpack(a)


def share_a_stream(device: int) -> bool:
    """Then CuPy and PyTorch need not agree on an order, which takes longer than many a kernel."""
    return bool(_torch_stream(device) == sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def plain_array(a: Any) -> np.ndarray:
    """Convert to a NumPy array, with NaN for the entries that a NumPy mask hides."""
    a = unwrapped(a)
    a = a.compute() if is_from("dask", a) else a
    masked = np.ma.masked_array(a.get() if is_from("cupy", a) else a, subok=False)
    if not np.ma.is_masked(masked) or masked.dtype.kind not in "biufc":
        return np.asarray(masked)
    return np.asarray(np.ma.filled(masked.astype(type_with_nan(masked.dtype)), math.nan))


def type_with_nan(dtype: np.dtype) -> np.dtype:
    return np.dtype(float) if dtype.kind in "biu" else dtype


def as_tensor(result: Any) -> Any:
    is_reversed = min(result.strides, default=0) < 0  # PyTorch has no negative strides
    result = result.copy() if is_reversed else result
    if is_from("cupy", result) and share_a_stream(result.data.device_id):
        result = result.__dlpack__(stream=-1)
    return sys.modules["torch"].from_dlpack(result)


def like(a: Any, result: Any, name: str, dims: Sequence[str | int]) -> Any:
    """A result as the kind of array that `a` is. `dims` are those after the leading ones."""
    if is_tensor(a):
        return as_tensor(result)
    if not is_data_array(a):
        return result
    dropped = set(a.dims[-2:]) - {a.dims[dim] for dim in dims if isinstance(dim, int)}
    taken = {*a.dims, *(k for k, x in a.coords.items() if dropped.isdisjoint(x.dims))} - dropped
    own = [a.dims[dim] if isinstance(dim, int) else free_name(dim, taken) for dim in dims]
    return (
        sys.modules["xarray"]
        .apply_ufunc(
            lambda _: result,
            a,
            input_core_dims=[a.dims[-2:]],
            output_core_dims=[own],
            exclude_dims=dropped,
            dask="allowed",
            keep_attrs=False,
        )
        .rename(name)
    )


def free_name(name: str, taken: set[Any]) -> str:
    while name in taken:
        name += "_"
    return name
