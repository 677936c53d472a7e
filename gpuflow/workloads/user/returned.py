"""Checking what a user's function returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import all_of
from gpuflow.errors import listed
from gpuflow.linalg.containers import is_from, plain_array, unwrapped
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import STATUS, Status

_OWN_STATUSES = (Status.GOOD, Status.NOT_CONVERGED, Status.INVALID)


class WrongResultError(Exception):
    """The function returned, but not what its outputs say."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(cause)
        self.name = name  # of the output


def finite_on_the_gpu(returned: Mapping[str, Any]) -> set[str]:
    """The host would take longer to look through these than the GPU took to compute them."""
    on_gpu = {name: x for name, x in returned.items() if is_from("cupy", x)}
    return {name for name, x in on_gpu.items() if all_of(np.isfinite(x))}


def on_host(
    returned: Any, declared: Mapping[str, Sequence[str]], count: int | None, backend: Backend
) -> Arrays:
    """Its outputs and status as (count, ...). `count` is None for a function of one point."""
    if not isinstance(returned, Mapping):
        found = "None" if returned is None else f"a {type(returned).__name__}"
        raise WrongResultError(
            "", f"it must return a mapping with {listed(declared)}, but returned {found}"
        )
    if missing := [name for name in declared if name not in returned]:
        raise WrongResultError(
            missing[0],
            f"it returned {listed(map(str, returned))}, but no '{missing[0]}'; its outputs are "
            f"{listed(declared)}",
        )
    arrays = {}
    for name, value in returned.items():
        if name not in declared and name != STATUS.name:
            cause = f"it returned '{name}', which would be lost: its outputs are {listed(declared)}"
            raise WrongResultError(str(name), cause)
        dims = declared.get(name, ())
        array = _numbers(name, _in_order(name, value, dims), backend)
        leading = () if count is None else (count,)
        if array.ndim != len(leading) + len(dims) or array.shape[: len(leading)] != leading:
            expected = ", ".join(["batch"] * len(leading) + list(dims))
            expected = f"have shape ({expected})" if expected else "be a single number"
            batch = "" if count is None else f" for a batch of {count}"
            raise WrongResultError(
                name, f"'{name}' must {expected}, but has shape {array.shape}{batch}"
            )
        arrays[name] = array[None] if count is None else array
    status = arrays.get(STATUS.name)
    if status is not None and (
        status.dtype.kind not in "iuf" or not np.isin(status, _OWN_STATUSES).all()
    ):
        raise WrongResultError(
            STATUS.name, "'status' must be 1 for good, 2 for not converged or 3 for invalid"
        )
    return arrays


def _in_order(name: str, value: Any, dims: Sequence[str]) -> Any:
    """A DataArray by its dimensions' names, with the batch first. Other names go by position."""
    if not is_from("xarray", value) or set(dims).isdisjoint(value.dims):
        return value
    if not set(dims) <= set(value.dims):
        raise WrongResultError(name, f"'{name}' has the dimensions {value.dims}, not {tuple(dims)}")
    return value.transpose(..., *dims)


def _numbers(name: str, value: Any, backend: Backend) -> np.ndarray:
    """A copy, since the function may use its own array again."""
    array: Array = value.full() if is_from("qutip", value) else unwrapped(value)
    try:
        if is_from("cupy", array) and isinstance(array, backend.xp.ndarray):
            array = backend.to_host(array)
        else:
            array = np.array(
                array if type(array) in (np.ndarray, float, int) else plain_array(array)
            )
    except (ValueError, TypeError) as error:
        raise WrongResultError(name, f"'{name}' must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        found = "is None" if value is None else f"has the type {array.dtype}"
        cause = f"'{name}' must be numbers of at most double precision, but {found}"
        raise WrongResultError(name, cause)
    # Python writes 0 for 0.0, so its whole numbers do not promise that the next one will be whole.
    is_python = isinstance(value, int | list | tuple) and array.dtype == np.int64
    return np.asarray(array, float if is_python and (abs(array) < 2**53).all() else None)


def outputs_of(arrays: Arrays, declared: Mapping[str, Sequence[str]]) -> tuple[Output, ...]:
    """With the sizes and types that the trial gave."""
    sizes: dict[str, tuple[int, str]] = {}
    outputs = []
    for name, dims in declared.items():
        own = dict(zip(dims, arrays[name].shape[1:], strict=True))
        for dim, size in own.items():
            earlier, other = sizes.setdefault(dim, (size, name))
            if size != earlier:
                cause = f"'{dim}' has length {earlier} in '{other}', but {size} in '{name}'"
                raise WrongResultError(name, cause)
        dtype = arrays[name].dtype
        outputs.append(
            Output(name, own, dtype.name, name, integer_fill=-1 if dtype.kind == "i" else 0)
        )
    return tuple(outputs)


def conformed(arrays: Arrays, outputs: Sequence[Output]) -> Arrays:
    """In the sizes and types of the trial. No value is cut off to make it fit."""
    found = dict(arrays)
    for output in outputs:
        name, values, dtype = output.name, arrays[output.name], np.dtype(output.dtype)
        if values.shape[1:] != output.shape:
            cause = (
                f"'{name}' has shape {values.shape[1:]} here, but had {output.shape} in the trial"
            )
            raise WrongResultError(name, cause)
        if values.dtype == dtype:
            continue
        found[name] = (values if dtype.kind == "c" else values.real).astype(dtype)
        is_finite = np.isfinite(values)
        restored = (found[name] if values.dtype.kind == "c" else found[name].real).astype(
            values.dtype
        )
        if not ((found[name] == values) & (restored == values))[is_finite].all():
            raise WrongResultError(
                name,
                f"'{name}' is {values.dtype} here, but was {dtype} in the trial, which cannot hold "
                "it; return the same type at every point",
            )
        if not is_finite.all():  # an integer cannot say so itself
            is_invalid = ~is_finite.reshape(len(values), -1).all(axis=1)
            found[STATUS.name] = np.where(
                is_invalid, Status.INVALID, found.get(STATUS.name, Status.GOOD)
            )
    return found
