"""What stored numbers mean, by the CF conventions that xarray follows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow.errors import WorkflowError

SCALING = ("scale_factor", "add_offset")
_MISSING = ("_FillValue", "missing_value")


def packing_of(attributes: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The attributes that change an array's values. xarray would fail late on a wrong one."""
    keys = (*SCALING, *_MISSING, "_Unsigned")
    found = {key: np.asarray(attributes[key]) for key in keys if attributes.get(key) is not None}
    for key, value in found.items():
        if key != "_Unsigned" and value.dtype.kind not in "biufc":
            raise WorkflowError(f"the {key} of {name} must be a number, but is {attributes[key]!r}")
        if key in SCALING and value.size != 1:
            raise WorkflowError(f"the {key} of {name} must be a single number, but is {value}")
    # HDF5 gives text as bytes, and a number as an array of one entry. NaN stands for itself.
    found = {
        k: x.astype(str) if k == "_Unsigned" else x for k, x in found.items() if np.any(x == x)
    }
    return {key: x.flat[0] if x.size == 1 else x for key, x in found.items()}


@dataclass(frozen=True)
class Unpacked:
    """An array with its scale and offset applied, and NaN for its missing values."""

    array: Any
    packing: dict[str, Any]

    @property
    def dtype(self) -> np.dtype:
        return self._decoded(np.zeros(0, self.array.dtype)).dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._decoded(np.asarray(self.array[index]))

    def _decoded(self, raw: np.ndarray) -> np.ndarray:
        if not self.packing:
            return raw
        values = decoded(raw, self.packing)
        if self.packing.keys() & SCALING:
            return values
        # Marking missing values leaves the precision as it is without them.
        return values.astype(raw.dtype.newbyteorder("=") if raw.dtype.kind in "fc" else float)


def decoded(raw: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    import xarray

    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        variables = {"values": ("entry", raw.ravel(), attributes)}
        data = xarray.decode_cf(xarray.Dataset(variables), decode_timedelta=False)
        return np.asarray(data["values"].values).reshape(raw.shape)
