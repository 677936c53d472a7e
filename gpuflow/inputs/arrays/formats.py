"""The table of file formats, and those that take few words to open."""

import gzip
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from gpuflow import limits
from gpuflow.errors import WorkflowError, remote_cause
from gpuflow.inputs.arrays import hdf5, matlab, netcdf, zarr_stores
from gpuflow.inputs.arrays.found import FoundArray, OnDemand, chosen, require_single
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


@contextmanager
def _npy(url: str, variable: str | None) -> Iterator[FoundArray]:
    require_single(variable)
    filesystem, path = filesystem_of(url)
    with filesystem.open(path) as file:
        found = _npy_member(file)
        mapped = OnDemand(lambda index: np.load(url, mmap_mode="r")[index].copy())
        yield replace(found, source=mapped, is_read_whole=False) if is_local(url) else found


@contextmanager
def _npz(url: str, variable: str | None) -> Iterator[FoundArray]:
    with path_or_file(url) as file, zipfile.ZipFile(file) as archive:
        names = (x for x in archive.namelist() if x.endswith(".npy"))
        members = {x.removesuffix(".npy"): _npy_member(archive.open(x)) for x in names}
        if variable or not members.keys() >= {"format", "shape", "data"}:
            likely = [name for name, x in members.items() if len(x.shape) >= 2]
            yield members[chosen(variable, list(members), likely)]
            return
        if sum(member.file_size for member in archive.infolist()) > 24 * limits.ARRAY_ENTRIES:
            raise WorkflowError(f"it is over the limit of {limits.ARRAY_ENTRIES:,} entries")
    with path_or_file(url) as file:
        yield FoundArray.whole(sparse.load_npz(file))


def _npy_member(file: IO[bytes]) -> FoundArray:
    def read(index: Any) -> Any:
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)[index]

    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return FoundArray(OnDemand(read), shape, dtype, is_read_whole=True)


@contextmanager
def _matrix_market(url: str, variable: str | None) -> Iterator[FoundArray]:
    from scipy.io import mmread

    require_single(variable)
    with (gzip.open if url.lower().endswith(".gz") else open)(_local(url), "rb") as file:
        # mmread takes the start of a number that it does not understand, as 1.5 for 1.5D+02.
        _, *entries = (line for line in file if line.strip()[:1] not in (b"", b"%"))
        np.loadtxt(entries or [b"0"])
        file.seek(0)
        yield FoundArray.whole(mmread(file))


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

        yield FoundArray(OnDemand(read), shape, read((slice(1),) * len(shape)).dtype)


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
    ".npy": _npy,
    ".npz": _npz,
    ".zip": _zipped_zarr,
    **dict.fromkeys((".nc", ".nc4", ".cdf", ".netcdf"), netcdf.in_netcdf),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), hdf5.in_hdf5),
    ".mat": matlab.in_matlab,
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
    by_suffix = (x for suffix, x in (_READABLE | _REFUSED).items() if url.lower().endswith(suffix))
    if (opener := next(by_suffix, None)) is None and is_local(url):
        raise WorkflowError(
            f"{Path(_local(url)).name} is no folder, nor named {', '.join(_READABLE)}"
        )
    return opener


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
