"""A result as plots and analyses read it: from a store's path, or as the user holds it."""

import json
import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray

from gpuflow.engine.store.reader import Stored, open_record
from gpuflow.errors import WorkflowError, remote_cause
from gpuflow.inputs.paths import resolve, zarr_store
from gpuflow.measure import offered
from gpuflow.measure.measurement import Picture

ResultOrPath: TypeAlias = xarray.Dataset | str | os.PathLike[str]


@contextmanager
def opened(result: ResultOrPath) -> Iterator[xarray.Dataset]:
    """A lazy dataset. A damaged chunk that is met in this block is bad input."""
    if isinstance(result, str | os.PathLike):
        result = _open_store(resolve(os.fspath(result), Path.cwd()))
    elif not isinstance(result, xarray.Dataset):
        raise WorkflowError(f"a result is a dataset or a path, not {type(result).__name__}")
    try:
        yield result
    except ValueError as error:
        store = result.encoding.get("source")
        if isinstance(error, WorkflowError) or not store or not Stored(store).results.is_damaged():
            raise
        cause = f"{store} has a damaged chunk; run its sweep again to mend it"
        raise WorkflowError(cause) from None


def _open_store(url: str) -> xarray.Dataset:
    """With gpuflow's attributes, even if xarray has replaced them."""
    _, record = open_record(url)
    try:
        data: xarray.Dataset = xarray.open_zarr(zarr_store(url))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        data = xarray.Dataset()
    except Exception as error:
        raise WorkflowError(f"{url} cannot be read: {remote_cause(url, error)}") from None
    if "status" not in data:
        raise WorkflowError(f"{url} has lost some metadata; run its sweep again to mend it")
    data = data.assign_attrs(record.attributes)
    data.encoding["source"] = url
    return data


def workflow_of(data: xarray.Dataset) -> dict[str, Any]:
    """Empty if xarray has dropped the attributes on the way."""
    return dict(json.loads(data.attrs.get("workflow", "{}")))


def result_pictures(data: xarray.Dataset) -> dict[str, Picture]:
    """For each optional result in the store, how it is shown."""
    workflow = workflow_of(data)
    return {name: x.picture for x in offered("hamiltonian", "steady") for name in x.names(workflow)}


def own_outputs(data: xarray.Dataset) -> list[str]:
    """Those of a user's function, in its order. Empty for a built-in workload."""
    return list(workflow_of(data).get("function", {}).get("outputs", ()))


def standard_results(data: xarray.Dataset) -> set[str]:
    """Those that the workload itself names. A user's may have any name, and mean something else."""
    written, workflow = set(map(str, data.data_vars)), workflow_of(data)
    if own_outputs(data):
        return set()
    if "gpuflow" in data.attrs:
        written.intersection_update(json.loads(data.attrs["gpuflow"])["arrays"])
    return written.difference(
        *(x.names(workflow) for x in offered("hamiltonian", "steady") if not x.is_saved)
    )


def omega_of(data: xarray.Dataset) -> xarray.DataArray:
    """The width of the zone at each point; NaN for levels that have no zone."""
    found: Any = math.nan
    if "quasienergy" in standard_results(data):
        found = data.get("omega", data.quasienergy.attrs.get("omega", found))
    omega: xarray.DataArray = xarray.ones_like(data.status, dtype=float) * found
    return omega


def level_positions(levels: Sequence[int] | int, count: int, what: str) -> list[int]:
    """A user's choice among so many levels. As in Python, -1 is the last."""
    try:
        chosen = [operator.index(x) for x in np.atleast_1d(levels).tolist()]
    except TypeError:
        chosen = []
    is_valid = all(-count <= x < count for x in chosen)
    if not (chosen and is_valid and len({x % count for x in chosen}) == len(chosen)):
        raise WorkflowError(f"{what} must be different whole numbers from 0 to {count - 1}")
    return [x % count for x in chosen]
