"""Paths and URLs as a user gives them, and the file systems and zarr stores at them."""

import errno
import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuflow.errors import WorkflowError

_SECRET = re.compile(r"://[^/@]*:[^@]*@|\?")


def resolve(path: str, folder: Path) -> str:
    """A URL as it is; a path made absolute, since workers may run in another folder."""
    path = path.removeprefix("file://")
    if "://" not in path:
        return os.path.realpath(folder / usable_path(path, folder))
    if _SECRET.search(path):
        raise WorkflowError(
            "a URL cannot hold a password or a query, since the workflow is recorded in its store; "
            "give credentials in the environment or in fsspec's configuration"
        )
    if not path.isprintable():
        raise WorkflowError(f"the URL {path} holds a character that is not allowed")
    return path


def usable_path(path: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """With `~` expanded. It need not exist, but must be a name that a file could have."""
    if "\0" in os.fspath(path):
        raise WorkflowError("a path cannot hold a null character")
    try:
        expanded = Path(path).expanduser()
        os.stat(folder / expanded)
    except RuntimeError:
        raise WorkflowError(f"{path} starts with the home of a user who does not exist") from None
    except UnicodeError:
        raise WorkflowError(f"the path {path} holds a character that is not allowed") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise WorkflowError(f"the path {path} cannot be used: {error.strerror}") from None
    return expanded


def is_local(url: str) -> bool:
    return "://" not in url


def filesystem_of(url: str) -> tuple[Any, str]:
    """The file system, and the path in it. fsspec alone would split a local path at `::`."""
    if is_local(url):
        return LocalFileSystem(), url
    # Other processes may write there, so no listing may be remembered.
    return fsspec.url_to_fs(url, use_listings_cache=False)


def zarr_store(url: str) -> Any:
    """To read what is there with zarr or xarray."""
    # zarr imports CuPy, which takes a second. A run does that while its cluster starts.
    from zarr.storage import FsspecStore, LocalStore

    if is_local(url):
        return LocalStore(url, read_only=True)
    return FsspecStore.from_url(url, read_only=True)


def path_or_file(url: str) -> AbstractContextManager[Any]:
    """For a library that takes either: a local path as it is, and else the opened file."""
    if is_local(url):
        return nullcontext(url)
    filesystem, path = filesystem_of(url)
    return filesystem.open(path)
