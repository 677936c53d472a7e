"""A short way from arrays that already lie on the GPU to a kernel.

A checked call waits for its kernel, so the time that Python takes is added to it in full. Here all
that follows from the shapes, the type and the masks is decided once, and a call only launches.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.kernels import Launcher
from gpuflow.linalg.containers import share_a_stream

ALIGNMENT = 16  # the kernels load so many bytes at a time


class Signature(NamedTuple):
    device: int
    dtype: Any  # CuPy's or PyTorch's
    shapes: tuple[tuple[int, ...], ...]

    @property
    def type_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Resident(NamedTuple):
    signature: Signature
    addresses: list[int]
    tensor: Any  # one of them, if they are PyTorch's


def resident(*stacks: Any) -> Resident | None:
    """None unless they are contiguous, of one kind and type, and on the current GPU and stream."""
    if (cupy := sys.modules.get("cupy")) is None:
        return None
    kind, addresses, shapes = type(first := stacks[0]), [], []
    is_cupy = kind is cupy.ndarray
    if not is_cupy and not (
        kind is getattr(sys.modules.get("torch"), "Tensor", None) and first.is_cuda
    ):
        return None
    device, dtype = cupy.cuda.runtime.getDevice(), first.dtype
    for x in stacks:
        if type(x) is not kind or x.dtype != dtype or len(shape := x.shape) < 2 or 0 in shape:
            return None
        if is_cupy:
            fits, address = x.flags.c_contiguous and x.data.device_id == device, x.data.ptr
        else:
            fits = x.is_contiguous() and x.get_device() == device and not x.is_neg()
            address = x.data_ptr()
        if not fits or address % ALIGNMENT:
            return None
        addresses.append(address)
        shapes.append(shape)
    if not is_cupy and not share_a_stream(device):
        return None
    return Resident(Signature(device, dtype, tuple(shapes)), addresses, None if is_cupy else first)


class Ready(NamedTuple):
    """A launch that lacks only its stacks and its scale."""

    start: Callable[..., None]
    launcher: Launcher
    names: str  # a letter for each stack
    matrices: int
    shape: tuple[int, ...]  # of the result

    def result(self, given: Resident, scale: float) -> Any:
        """None if a matrix was flagged. The general way then finds out what is to be done."""
        if given.tensor is None:
            out = sys.modules["cupy"].ndarray(self.shape, given.signature.dtype)
            address = out.data.ptr
        else:
            address = (out := given.tensor.new_empty(self.shape)).data_ptr()
        invalid = self.launcher.host_flags(self.matrices)
        stacks = dict(zip(self.names, given.addresses, strict=True))
        self.start(out=address, invalid=invalid, scale=scale, **stacks)
        self.launcher.wait()
        return None if np.count_nonzero(invalid) else out
