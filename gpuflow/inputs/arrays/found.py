"""An array as every format describes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import WorkflowError, suggestion

if TYPE_CHECKING:
    from xarray import Variable

_MOST_NAMES_SHOWN = 20


@dataclass(frozen=True)
class FoundArray:
    source: Any  # indexed by a tuple of slices, or else a SciPy sparse matrix
    shape: tuple[int, ...]
    dtype: np.dtype  # after decoding
    dims: Sequence[str] | None = None
    chunks: Sequence[int] | None = None
    coordinates: Mapping[str, "Variable"] = field(default_factory=dict)
    keeps_coordinates: bool = True  # if not, they are only compared with another input's
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_read_whole: bool = False  # its library cannot read a part
    # Files other than the one that was opened, or for a zarr folder each array's URL and the array.
    files: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def whole(cls, array: Any) -> "FoundArray":
        return cls(array, array.shape, array.dtype, is_read_whole=True)


@dataclass(frozen=True)
class OnDemand:
    """An array that is read only when it is indexed, so that its size can be refused first."""

    read: Callable[[Any], Any]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.read(index))


def chosen(variable: str | None, names: Sequence[str], likely: Sequence[str] = ()) -> str:
    """The member that was named. If none was, the only one, or else the only likely one."""
    if variable in names:
        return str(variable)
    if variable is None and 1 in (len(names), len(likely)):
        return names[0] if len(names) == 1 else likely[0]
    listed = ", ".join(sorted(names)[:_MOST_NAMES_SHOWN]) or "no variables"
    if len(names) > _MOST_NAMES_SHOWN:
        listed += f" and {len(names) - _MOST_NAMES_SHOWN:,} more"
    if variable is None:
        raise WorkflowError(
            f"it holds {listed}; name one with variable, or as the second argument of load"
        )
    hint = suggestion(variable, names) or f"; it holds {listed}"
    raise WorkflowError(f"it has no variable '{variable}'{hint}")


def require_single(variable: str | None) -> None:
    if variable is not None:
        raise WorkflowError(f"it is a single array, so there is no variable '{variable}'")
