"""The table of file formats, and those that take few words to open."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError, remote_cause
from gpuflow.inputs.arrays import hdf5, zarr_stores
from gpuflow.inputs.arrays.found import FoundArray, chosen, require_single
from gpuflow.inputs.paths import filesystem_of, is_local, path_or_file

Opener = Callable[[str, str | None], AbstractContextManager[FoundArray]]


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


@dataclass(frozen=True)
class _OnDemand:
    """An array that is read only when it is indexed, so that its size can be refused first."""

    read: Callable[[Any], Any]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.read(index))


def _whole(array: Any) -> FoundArray:
    return FoundArray(array, array.shape, array.dtype, is_read_whole=True)


@contextmanager
def _numpy(url: str, variable: str | None) -> Iterator[FoundArray]:
    filesystem, path = filesystem_of(url)
    with filesystem.open(path) as file:
        if file.read(2) != b"PK":
            found = _npy(file)
            require_single(variable)
            if is_local(url):
                mapped = _OnDemand(lambda index: np.load(url, mmap_mode="r")[index].copy())
                found = replace(found, source=mapped, is_read_whole=False)
            yield found
            return
        with zipfile.ZipFile(file) as archive:
            names = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
            if variable or not {"format", "shape", "data"} <= set(names):
                with archive.open(f"{chosen(variable, names)}.npy") as member:
                    yield _npy(member)
                return
            if sum(member.file_size for member in archive.infolist()) > 24 * limits.ARRAY_ENTRIES:
                raise WorkflowError(f"it is over the limit of {limits.ARRAY_ENTRIES:,} entries")
        file.seek(0)
        yield _whole(sparse.load_npz(file))


def _npy(file: IO[bytes]) -> FoundArray:
    def read(index: Any) -> Any:
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)[index]

    file.seek(0)
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        suffixes = ", ".join(_READABLE)
        raise WorkflowError(f"it is not a .npy file or a zarr array, nor named {suffixes}")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return FoundArray(_OnDemand(read), shape, dtype, is_read_whole=True)


@contextmanager
def _matlab(url: str, variable: str | None) -> Iterator[FoundArray]:
    from scipy.io import matlab

    with path_or_file(url) as file:
        if matlab.matfile_version(file)[0] < 2:
            name, *fields = (variable or "").split("/")
            name = chosen(name or None, [entry[0] for entry in matlab.whosmat(file)])
            value = matlab.loadmat(file, variable_names=[name], mat_dtype=False)[name]
            for field in fields:
                value = value[chosen(field, value.dtype.names or ())].item()
            yield _whole(value)
            return
    # Version 7.3 is HDF5, with the dimensions reversed and complex numbers as pairs.
    with hdf5.hdf5_dataset(url, variable) as dataset:

        def read(index: tuple[slice, ...]) -> Any:
            values = dataset[index[::-1]].T
            return values["real"] + 1j * values["imag"] if values.dtype.names else values

        dtype = read((slice(0),) * dataset.ndim).dtype
        chunks = dataset.chunks and dataset.chunks[::-1]
        yield FoundArray(_OnDemand(read), dataset.shape[::-1], dtype, chunks=chunks)


@contextmanager
def _matrix_market(url: str, variable: str | None) -> Iterator[FoundArray]:
    from scipy.io import mmread

    require_single(variable)
    yield _whole(mmread(_local(url)))


@contextmanager
def _safetensors(url: str, variable: str | None) -> Iterator[FoundArray]:
    import ml_dtypes
    from safetensors import safe_open

    with safe_open(_local(url), framework="numpy") as file:
        tensor = file.get_slice(name := chosen(variable, file.keys()))
        shape = tuple(tensor.get_shape())

        def read(index: tuple[slice, ...]) -> Any:
            box = tuple(slice(*x.indices(n)[:2]) for x, n in zip(index, shape, strict=True))
            values = tensor[box] if shape and all(shape) else file.get_tensor(name)
            return values.astype(np.float32) if values.dtype == ml_dtypes.bfloat16 else values

        yield FoundArray(_OnDemand(read), shape, read((slice(1),) * len(shape)).dtype)


def _zipped_zarr(url: str, variable: str | None) -> AbstractContextManager[FoundArray]:
    return zarr_stores.in_zip(_local(url), variable)


def _local(url: str) -> str:
    if not is_local(url):
        raise WorkflowError("this format must be a local file; at a URL, use zarr, NetCDF or HDF5")
    Path(url).stat()  # some libraries would report its absence in words of their own
    return url


def _refuse_table(url: str, variable: str | None) -> NoReturn:
    path = PurePosixPath(url)
    delimiter = ', delimiter=","' if path.suffix.lower() == ".csv" else ""
    raise WorkflowError(
        "a text table is not read, since its layout would have to be guessed; convert it with: "
        f"numpy.save({f'{path.stem}.npy'!r}, numpy.loadtxt({path.name!r}{delimiter}))"
    )


def _refuse_pickle(url: str, variable: str | None) -> NoReturn:
    raise WorkflowError(
        "it is a pickle, which is never read because that can run code; if you trust it, load it "
        "yourself and save it with numpy.save or safetensors.torch.save_file"
    )


_READABLE: dict[str, Opener] = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".zip": _zipped_zarr,
    **dict.fromkeys((".nc", ".nc4", ".cdf", ".netcdf"), hdf5.in_netcdf),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), hdf5.in_hdf5),
    ".mat": _matlab,
    **dict.fromkeys((".mtx", ".mtx.gz"), _matrix_market),
    ".safetensors": _safetensors,
}
_REFUSED: dict[str, Opener] = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), _refuse_table),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib"), _refuse_pickle),
}


def _opener(url: str) -> Opener | None:
    """None for a zarr folder."""
    if is_local(url) and Path(url).is_dir():
        return None
    if is_local(url):
        with open(url, "rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:  # whatever it is named
                return _numpy
    by_suffix = (x for suffix, x in (_READABLE | _REFUSED).items() if url.lower().endswith(suffix))
    return next(by_suffix, _numpy if is_local(url) else None)


def is_folder(url: str) -> bool:
    return _opener(url) is None


def open_array(
    url: str, variable: str | None, as_stored: bool = False
) -> AbstractContextManager[FoundArray]:
    """Except in a folder, the array can be read only while this is open."""
    if (opener := _opener(url)) is None:
        return nullcontext(zarr_stores.in_folder(url, variable, as_stored))
    return opener(url, variable)


def entries_of(found: FoundArray, index: tuple[slice, ...] | None = None) -> np.ndarray:
    """A box of it, or all, as a dense array."""
    source = found.source.toarray() if sparse.issparse(found.source) else found.source
    return np.asarray(source[index or (slice(None),) * len(found.shape)])
