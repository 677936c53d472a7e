"""Arrays that a workflow reads: from files, or from Python objects."""

import hashlib
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError, remote_cause
from gpuflow.expr.operators import check_space
from gpuflow.inputs import zarr_arrays
from gpuflow.inputs.paths import filesystem_of, resolve
from gpuflow.linalg.dispatch import plain_array


@contextmanager
def reading(path: str, url: str) -> Iterator[None]:
    """Turn whatever a file's libraries raise into a message that names it."""
    try:
        yield
    except WorkflowError as error:
        raise WorkflowError(f"{path}: {error}") from None
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not Path(url).exists():
            raise WorkflowError(f"{path} does not exist (looked for {url})") from None
        raise WorkflowError(f"{path} cannot be read: {remote_cause(url, error)}") from None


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
    if ("://" in location and not location.endswith((".npy", ".npz"))) or Path(location).is_dir():
        return _read_zarr(location, key)
    with _open(location) as file:
        if file.read(2) == b"PK":
            return _read_archive(file, key)
        if key:
            raise WorkflowError(f"it holds a single array, so there is no key '{key}'")
        return _read_npy(file)


def _open(location: str) -> IO[bytes]:
    filesystem, path = filesystem_of(location)
    file: IO[bytes] = filesystem.open(path)
    return file


def _read_npy(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise WorkflowError("it is not a .npy file, a .npz file or a zarr array")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = (read_header)(file)
    _check_header(shape, dtype)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_archive(file: IO[bytes], key: str) -> Any:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if key or not {"format", "shape", "data"} <= set(names):
            with archive.open(f"{_choose(key, names)}.npy") as member:
                return _read_npy(member)
        if sum(member.file_size for member in archive.infolist()) > 24 * limits.ARRAY_ENTRIES:
            raise WorkflowError(f"it is over the limit of {limits.ARRAY_ENTRIES:,} entries")
    file.seek(0)
    return sparse.load_npz(file)


def _read_zarr(location: str, key: str) -> np.ndarray:
    import zarr

    node = zarr_arrays.open_node(location)
    if isinstance(node, zarr.Group):
        name = _choose(key, sorted(node.array_keys()))
        node, location = node[name], f"{location}/{name}"
    elif key:
        raise WorkflowError(f"it is a single array, so there is no key '{key}'")
    assert isinstance(node, zarr.Array)
    _check_header(node.shape, node.dtype)
    zarr_arrays.require_readable(node, location)
    return zarr_arrays.Unpacked.of(node)[...]


def _choose(key: str, names: list[str]) -> str:
    if key in names or (not key and len(names) == 1):
        return key or names[0]
    wanted = f"has no array '{key}'" if key else "needs a key as the second argument of load"
    raise WorkflowError(f"it {wanted}; it holds {', '.join(names) or 'no arrays'}")
