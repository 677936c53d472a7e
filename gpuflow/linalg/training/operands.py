"""What an operator takes and gives: tensors, and masks as text beside their arrays."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuflow.linalg.containers import plain_array
from gpuflow.linalg.masks.frozen import Frozen, frozen, members_of, thawed
from gpuflow.linalg.masks.tiles import leading_of


def operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """A CUDA graph cannot replay it, since its scratch memory is CuPy's."""
    tags = (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(f"gpuflow::{name}", mutates_args=(), tags=tags)


def is_traced() -> bool:
    """Whether a compiler, or a mode such as that of `make_fx`, must see each operator."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


def refuse_second_derivatives() -> None:
    """For a backward pass that autograd cannot follow. They would be wrong without a word."""
    if torch.is_grad_enabled():
        raise RuntimeError("gpuflow.linalg has no second derivatives, so leave out create_graph")


def device_of(*arguments: Any) -> Any:
    devices = [x.device for x in arguments if isinstance(x, Tensor)]
    return next((x for x in devices if x.type != "cpu"), devices[0])


def tensor_on(device: Any, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        is_plain = isinstance(given, np.ndarray | list | tuple)
        given = torch.as_tensor(np.asarray(given) if is_plain else plain_array(given))
    return given if given.device == device else given.to(device)


def in_one_type(device: Any, *given: Any) -> list[Tensor]:
    """That of autocast, or else the promoted one, in which integers count as float64."""
    tensors = [tensor_on(device, x) for x in given]
    types = [x.dtype if x.is_floating_point() or x.is_complex() else torch.float64 for x in tensors]
    dtype = reduce(torch.promote_types, types)
    if (
        torch.is_autocast_enabled(device.type)
        and dtype.is_floating_point
        and dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(device.type)
    return [(x if x.dtype == dtype else x.to(dtype)).contiguous() for x in tensors]


def encoded(*masks: Any) -> tuple[str, list[Tensor]]:
    """A compiled graph holds the text as a constant, and takes the arrays anew at each call."""
    texts, arrays = [], []
    for mask in masks:
        members = []
        for member in [] if mask is None else members_of(mask):
            entries = []
            for key, x in (member if isinstance(member, Mapping) else {"array": member}).items():
                if key == "array":
                    arrays.append(x.detach() if isinstance(x, Tensor) else tensor_on("cpu", x))
                    x = None
                entries.append(f"{key!r}: {x.item() if isinstance(x, np.generic) else x!r}")
            members.append("{" + ", ".join(entries) + "}")
        texts.append("None" if mask is None else "[" + ", ".join(members) + "]")
    return "[" + ", ".join(texts) + "]", arrays


@lru_cache(64)
def _parsed(text: str) -> list[list[dict[str, Any]] | None]:
    try:
        return list(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        raise ValueError(
            f"a mask's keys must be numbers, Booleans or text, but are {text}"
        ) from None


def decoded(text: str, arrays: Sequence[Any], names: Sequence[str]) -> tuple[Frozen, ...]:
    """Any arrays beyond those of the masks are left alone."""
    given = iter(arrays)
    masks = (
        mask and [x | {"array": next(given)} if "array" in x else x for x in mask]
        for mask in _parsed(text)
    )
    return tuple(map(frozen, names, masks))


def masks_leading(
    text: str, arrays: Sequence[Tensor], shapes: Mapping[str, Sequence[int]]
) -> tuple[int, ...]:
    """The leading dimensions that the masks bring, from the shapes of their arrays alone."""
    if not arrays:
        return ()
    blanks = [
        np.zeros(tuple(map(int, x.shape)), bool if x.dtype == torch.bool else int) for x in arrays
    ]
    masks = zip(shapes.items(), decoded(text, blanks, list(shapes)), strict=True)
    found = (thawed(name, mask, (int(m), int(n))) for (name, (m, n)), mask in masks)
    return leading_of([member for x in found if x for member in x.members])
