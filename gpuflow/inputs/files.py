"""Arrays that a workflow reads: from files, or from Python objects."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError
from gpuflow.expr.operators import check_space
from gpuflow.inputs.arrays.formats import entries_of, open_array, reading
from gpuflow.inputs.paths import resolve
from gpuflow.linalg.containers import plain_array


class Files:
    """Reads each file once, and remembers what it read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arrays: dict[tuple[str, str], Any] = {}
        self.paths: list[str] = []

    def load(self, path: str, key: str) -> Any:
        if (path, key) not in self._arrays:
            location = resolve(path, self._folder)
            with reading(path, location):
                self._arrays[path, key] = checked_array(_read(location, key))
            self.paths.append(location)
        return self._arrays[path, key]

    def fingerprints(self) -> dict[str, str]:
        return {
            f"{path}[{key}]" if key else path: fingerprint(array)
            for (path, key), array in self._arrays.items()
        }


def fingerprint(array: Any) -> str:
    """A hash of a checked array's contents. Stores hold these, so the recipe must not change."""
    hasher = hashlib.sha256(repr(tuple(map(int, array.shape))).encode())
    parts = [array]
    if sparse.issparse(array):
        parts = [array.data, array.indices.astype("<i8"), array.indptr.astype("<i8")]
    for part in parts:
        hasher.update(np.ascontiguousarray(part).reshape(-1).data)
    return hasher.hexdigest()[:32]


def from_python(value: Any) -> Any | None:
    """The array in a NumPy, SciPy sparse or QuTiP object; None for anything else."""
    if type(value).__module__.startswith("qutip") and hasattr(value, "data_as"):
        # QuTiP's own conversion would drop entries below 1e-14, whatever their unit.
        is_ket, value = value.isket and value.shape[0] > 1, sparse.csr_array(value.data_as())
        value = value.toarray().ravel() if is_ket else value
    elif not sparse.issparse(value) and not hasattr(value, "__array__"):
        return None
    return checked_array(value if sparse.issparse(value) else plain_array(value))


def checked_array(array: Any) -> Any:
    """Convert to float64 or complex128, if it is numeric, finite and within the limits."""
    if sparse.issparse(array):
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise WorkflowError(f"a sparse matrix must be square, but has shape {array.shape}")
        check_space(array.shape[0], is_local=False)
        array = sparse.csr_array(array, copy=True)
        array.check_format()
        array.sum_duplicates()
    _check_header((array.nnz,) if sparse.issparse(array) else array.shape, array.dtype)
    array = array.astype(complex if array.dtype.kind == "c" else float, copy=False)
    if not np.isfinite(array.data if sparse.issparse(array) else array).all():
        raise WorkflowError("the array holds NaN or Inf, or has missing values")
    return array


def _check_header(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biufc":
        raise WorkflowError(f"the array must hold numbers, but its type is {dtype}")
    if math.prod(shape) > limits.ARRAY_ENTRIES:
        raise WorkflowError(
            f"an array of shape {shape} is over the limit of {limits.ARRAY_ENTRIES:,} entries"
        )


def _read(location: str, key: str) -> Any:
    with open_array(location, key or None, as_stored=True) as found:
        if sparse.issparse(found.source) and len(set(found.shape)) == 1:
            return found.source
        _check_header(found.shape, found.dtype)
        return entries_of(found)
