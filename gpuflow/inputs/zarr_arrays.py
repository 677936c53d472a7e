"""What the numbers in a zarr array mean, by the CF conventions that xarray follows."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.paths import filesystem_of, zarr_store

_SCALING = ("scale_factor", "add_offset")
_MISSING = ("_FillValue", "missing_value")


def open_node(url: str) -> Any:
    """A zarr array or group."""
    import zarr

    return zarr.open(zarr_store(url), mode="r")


def dimension_names(array: Any) -> list[str] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [] if not array.ndim else list(names) if names and all(names) else None


def require_readable(array: Any, url: str) -> None:
    """Refuse an array that zarr or xarray would read wrongly, or fail on only later."""
    name = url.rstrip("/").rpartition("/")[2]
    for key, value in _packing(array).items():
        if key != "_Unsigned" and np.asarray(value).dtype.kind not in "biufc":
            raise WorkflowError(f"the {key} of {name} must be a number, but is {value!r}")
        if key in _SCALING and np.size(value) != 1:
            raise WorkflowError(f"the {key} of {name} must be a single number, but is {value}")
    if array.ndim > 1 and getattr(array.metadata, "dimension_separator", None) == ".":
        filesystem, path = filesystem_of(url)
        entries = (x.rstrip("/").rpartition("/")[2] for x in filesystem.ls(path, detail=False))
        if any(map(str.isdecimal, entries)):
            raise WorkflowError(
                f"{name} keeps its chunks in folders without saying so, as zarr did before 2.8; "
                'set "dimension_separator": "/" in its .zarray'
            )


def _packing(array: Any) -> dict[str, Any]:
    """The attributes that change its values."""
    from xarray.backends.zarr import FillValueCoder

    found = {k: array.attrs[k] for k in (*_SCALING, *_MISSING, "_Unsigned") if k in array.attrs}
    if array.dtype.kind not in "biufc":
        return {}
    if array.metadata.zarr_format == 2:
        # Only in xarray's format 2 does the value of an absent chunk also mark missing entries.
        if "_ARRAY_DIMENSIONS" in array.attrs and array.fill_value is not None:
            found["_FillValue"] = array.fill_value
    elif isinstance(found.get("_FillValue"), str | list):
        found["_FillValue"] = FillValueCoder.decode(found["_FillValue"], array.dtype)
    return {key: x for key, x in found.items() if x is not None and x == x}


@dataclass(frozen=True)
class Unpacked:
    """An array with its scale and offset applied, and NaN for its missing values."""

    array: Any
    packing: dict[str, Any]

    @classmethod
    def of(cls, array: Any) -> "Unpacked":
        return cls(array, _packing(array))

    @property
    def dtype(self) -> np.dtype:
        return self._decoded(np.zeros(0, self.array.dtype)).dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._decoded(np.asarray(self.array[index]))

    def _decoded(self, raw: np.ndarray) -> np.ndarray:
        if not self.packing:
            return raw
        values = decoded(raw, self.packing)
        if self.packing.keys() & _SCALING:
            return values
        # Marking missing values leaves the precision as it is without them.
        return values.astype(raw.dtype.newbyteorder("=") if raw.dtype.kind in "fc" else float)

    def changes_nothing(self) -> bool:
        """Whether every value is as it is stored. This reads the whole array."""
        blocks = (self.array.get_block_selection(k) for k in np.ndindex(self.array.cdata_shape))
        return all(np.array_equal(raw, self._decoded(raw), equal_nan=True) for raw in blocks)


def decoded(raw: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    import xarray

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xarray.SerializationWarning)
        variables = {"values": ("entry", raw.ravel(), attributes)}
        data = xarray.decode_cf(xarray.Dataset(variables), decode_timedelta=False)
        return np.asarray(data["values"].values).reshape(raw.shape)


def coordinates_of(array: Any, group: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of its group that label it."""
    own = dimension_names(array) or []
    for name in dict.fromkeys([*own, *str(array.attrs.get("coordinates", "")).split()]):
        found = group.get(name)
        if hasattr(found, "dtype") and set(dimension_names(found) or [""]) <= set(own):
            yield name, found


def coordinate_values(array: Any) -> np.ndarray:
    """With dates decoded, since two stores may count them from different days."""
    calendar = {key: array.attrs[key] for key in ("units", "calendar") if key in array.attrs}
    values = Unpacked.of(array)[...]
    try:
        return decoded(values, calendar)
    except (ValueError, ImportError):  # a calendar that xarray does not know stays as numbers
        return values


def chunk_files(array: Any, index: Sequence[slice]) -> list[str]:
    """The names, within the array's folder, of the files that hold a box of it."""
    ranges = []
    for part, size, length in zip(index, array.shape, array.shards or array.chunks, strict=False):
        start, stop, _ = part.indices(size)
        ranges.append(range(start // length, math.ceil(stop / length)))
    return [array.metadata.encode_chunk_key(position) for position in product(*ranges)]
