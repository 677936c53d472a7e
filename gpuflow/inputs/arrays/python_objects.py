"""Arrays that a program hands over. Those that Dask or xarray hold lazily stay so."""

import io
import pickle
import sys
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays import labelled
from gpuflow.inputs.arrays.found import FoundArray, require_single
from gpuflow.inputs.settings import shown
from gpuflow.linalg.containers import is_data_array, is_from, plain_array, type_with_nan


def of_object(given: Any, variable: str | None) -> FoundArray:
    if is_from("xarray", given) and hasattr(given, "data_vars"):
        found = labelled.of_dataset(given, labelled.variable_name(given, variable))
    elif not hasattr(given, "__array__"):
        raise WorkflowError(f"must be a path or a mapping, but is {shown(given)}")
    else:
        require_single(variable)
        found = labelled.of_array(given) if is_data_array(given) else _of_plain(given)
    if isinstance(found.source, np.ndarray):
        return found
    if found.source.is_in_memory or not _can_travel(found.source):
        values = found.source.at_once()
        return replace(found, source=values, dtype=values.dtype)
    return found


def recorded_array(array: Any) -> str:
    """Stands in for an array in a store's record. It computes nothing."""
    sizes = dict(array.sizes) if is_from("xarray", array) else np.shape(array)
    return f"<{type(array).__name__} of shape {sizes}>"


def _of_plain(given: Any) -> FoundArray:
    if is_from("dask", given) and not np.isnan(given.shape).any():
        dtype = type_with_nan(given.dtype) if np.ma.isMaskedArray(given._meta) else given.dtype
        return FoundArray(labelled.Computed(given), given.shape, dtype, chunks=given.chunksize)
    values = plain_array(given)
    return FoundArray(values, values.shape, values.dtype)


class _TrialPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if "distributed" in sys.modules and isinstance(obj, sys.modules["distributed"].Future):
            raise pickle.PicklingError("only its client can fetch a persisted part")
        return super().reducer_override(obj)


def _can_travel(source: Any) -> bool:
    """Whether a worker can compute it. It cannot if it reads an open file, or was persisted."""
    try:
        _TrialPickler(io.BytesIO(), protocol=5, buffer_callback=lambda buffer: False).dump(source)
    except (TypeError, pickle.PicklingError):
        return False
    return True
