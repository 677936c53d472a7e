"""The DataArrays and Dask arrays in a workflow: how a store records them, and dropping labels.

Stores of format 1 may come from a release that took them for plain arrays. So may programs, which
then name the leading dimensions `batch`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuflow.linalg.containers import is_data_array, is_from, plain_array

_PLAIN = "<array of shape"


def recorded_array(array: Any) -> str:
    """Stands in for an array in a store's record. It computes nothing."""
    if hasattr(array, "data_vars"):
        return f"<Dataset of sizes {dict(array.sizes)}>"
    if is_data_array(array) or is_from("dask", array):
        return f"<{'DataArray' if is_data_array(array) else 'Dask array'} of shape {array.shape}>"
    return f"{_PLAIN} {tuple(np.shape(array))}>"


def _entries(keys: dict[str, Any], recorded: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each value's mapping and key, and what the recorded workflow has in the same place."""
    for key, value in keys.items():
        earlier = recorded.get(key) if isinstance(recorded, dict) else recorded
        if isinstance(value, dict):
            yield from _entries(value, earlier)
        else:
            yield keys, key, earlier


def has_any(keys: dict[str, Any]) -> bool:
    values = (mapping[key] for mapping, key, _ in _entries(keys, None))
    return any(is_data_array(x) or is_from("dask", x) for x in values)


def take_as_recorded(keys: dict[str, Any], recorded_workflow: dict[str, Any]) -> None:
    """Make plain the arrays that a store has recorded as plain, so that it is the same run."""
    for mapping, key, earlier in _entries(keys, recorded_workflow):
        is_plain_there = isinstance(earlier, str) and earlier.startswith(_PLAIN)
        if is_plain_there and (is_data_array(mapping[key]) or is_from("dask", mapping[key])):
            mapping[key] = plain_array(mapping[key])


def drop_labels(keys: dict[str, Any]) -> bool:
    """Replace each DataArray by the array inside it. Returns whether there were any."""
    found = [(x, key) for x, key, _ in _entries(keys, None) if is_data_array(x[key])]
    for mapping, key in found:
        mapping[key] = mapping[key].data
    return bool(found)
