"""`gpuflow.workload`: a user's function as a workload."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuflow.errors import WorkflowError

_Function = Callable[..., Mapping[str, Any]]


class UserFunction:
    """A function with what `workload` was told about it. Calling it calls the function."""

    def __init__(
        self,
        function: _Function,
        outputs: dict[str, tuple[str, ...]],
        batched: bool,
        version: str | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.function, self.outputs = function, outputs
        self.batched, self.version = batched, version
        self._files_read: dict[str, str] = {}  # while its plug-in was loaded

    def __call__(self, *arguments: Any, **named: Any) -> Mapping[str, Any]:
        return self.function(*arguments, **named)

    def __repr__(self) -> str:
        return f"<gpuflow workload {self.name}>"


def workload(
    outputs: Mapping[str, Sequence[str]], *, batched: bool = True, version: str | int | None = None
) -> Callable[[_Function], UserFunction]:
    """Make a function into a workload, to be given as "workflow" to `gpuflow.sweep`.

    Each of its arguments is filled by its name: an axis, a parameter, an operator, an input
    stack, or `xp` (NumPy or CuPy). It returns a mapping with each output, and
    optionally "status": 1 for good, 2 for not converged and 3 for invalid.

    Args:
        outputs: For each result, the names of its dimensions after the axes. Sizes and types are
            taken from a trial at the first point.
        batched: If true, arguments and results are (batch, ...), on the device. If false, the
            function gets one point at a time, as Python numbers and NumPy arrays.
        version: Identifies the function in a store, in place of its code and the values that it
            uses. Change it whenever the results would change.

    Example:
        >>> @gpuflow.workload(outputs={"energy": ["level"], "gap": []})
        ... def ising(H, xp):
        ...     w = xp.linalg.eigvalsh(H)
        ...     return {"energy": w, "gap": w[:, 1] - w[:, 0]}
    """
    dims = _checked(outputs)
    if not isinstance(version, str | int | None):
        raise WorkflowError(f"must be text or a whole number, but is {version!r}", ("version",))

    def decorate(function: _Function) -> UserFunction:
        if not callable(function):
            raise WorkflowError(f"a workload must be a function, not {type(function).__name__}")
        return UserFunction(
            function, dims, bool(batched), None if version is None else str(version)
        )

    return decorate


def _checked(outputs: Any) -> dict[str, tuple[str, ...]]:
    example = 'as in @gpuflow.workload(outputs={"energy": ["level"], "gap": []})'
    if not isinstance(outputs, Mapping) or not outputs.keys() - {"status"}:
        raise WorkflowError(f"must give each result's dimensions, {example}", ("outputs",))
    for name, dims in outputs.items():
        key = ("outputs", str(name))
        if not isinstance(dims, list | tuple) or not all(isinstance(dim, str) for dim in dims):
            raise WorkflowError(f"must be a list of names of dimensions, {example}", key)
        if not all(
            isinstance(x, str) and x.isidentifier() and x[:2] != "__" for x in (name, *dims)
        ):
            cause = "a name must be letters, digits and _, and not start with a digit or __"
            raise WorkflowError(cause, key)
        if len(set(dims)) < len(dims):
            raise WorkflowError("its dimensions must have different names", key)
        if clash := [dim for dim in dims if dim in (*outputs, "status")]:
            raise WorkflowError(f"'{clash[0]}' is both a dimension and a result; rename one", key)
        if name == "status" and dims:
            raise WorkflowError("the status is one number for each point", key)
    return {name: tuple(dims) for name, dims in outputs.items() if name != "status"}
