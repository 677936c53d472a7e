"""The few plain file operations on a store, local or at a URL, that zarr does not offer."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuflow.errors import remote_cause

if TYPE_CHECKING:
    from zarr import Array
    from zarr.abc.store import Store

PARTIAL = ".partial"


class Location:
    """Whatever goes wrong is an OSError, although remote file systems have errors of their own."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_local = "://" not in url
        self._fs: Any = LocalFileSystem()
        self._root = url
        if not self.is_local:
            with self._as_os_errors():
                # Other processes write here too, so no listing may be remembered.
                self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise OSError(remote_cause(self.url, error)) from None

    def _call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        with self._as_os_errors():
            return getattr(self._fs, method)(self._path(name), *arguments, **options)

    def zarr_store(self) -> "Store":
        # zarr imports CuPy, which takes a second. A run does that while its cluster starts.
        from zarr.storage import FsspecStore, LocalStore

        return LocalStore(self.url) if self.is_local else FsspecStore.from_url(self.url)

    def zarr_array(self, name: str, mode: Literal["r", "r+"] = "r") -> "Array[Any]":
        import zarr

        return zarr.open_array(self.zarr_store(), path=name, mode=mode, zarr_format=3)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def exists(self) -> bool:
        return bool(self._call("exists", ""))

    def is_file(self, name: str = "") -> bool:
        return bool(self._call("isfile", name))

    def names(self, folder: str = "") -> list[str]:
        try:
            found = self._call("ls", folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(filter(None, (path.rstrip("/").rpartition("/")[2] for path in found)))

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files under a folder, by their names in the store."""
        if not self.is_local:
            found, root = self._call("find", folder, detail=True), self._path("").rstrip("/") + "/"
            return {path.removeprefix(root): x["size"] for path, x in found.items()}
        sizes = {}
        for parent, _, files in os.walk(self._path(folder)):
            prefix = Path(parent).relative_to(self._root).as_posix()
            for file in files:
                with suppress(FileNotFoundError):  # a run may be renaming it
                    sizes[f"{prefix}/{file}"] = os.path.getsize(f"{parent}/{file}")
        return sizes

    def free_bytes(self) -> int | None:
        """None if that cannot be known."""
        if not self.is_local:
            return None
        path = Path(self.url)
        return shutil.disk_usage(next(x for x in (path, *path.parents) if x.exists())).free

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._call("cat_file", name))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def modified(self, name: str) -> float:
        return float(self._call("modified", name).timestamp())

    def replace(self, name: str, *parts: bytes | memoryview) -> None:
        """A reader sees the old contents or the new, never a part."""
        if not self.is_local:
            self._call("pipe_file", name, b"".join(parts))
            return
        path = Path(self._path(name))
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def make_room_for(self, name: str) -> None:
        # An object store has no folders, and asking for one would create a bucket.
        if not self._fs.async_impl:
            self._call("makedirs", name.rpartition("/")[0], exist_ok=True)

    def create(self, name: str, contents: bytes) -> None:
        """Raises FileExistsError if another process got there first."""
        self.make_room_for(name)
        if self._fs.async_impl:
            self._call("pipe_file", name, contents, mode="create")
            return
        with self._call("open", name, "xb") as file:
            file.write(contents)

    def remove(self, name: str) -> None:
        path = self._path(name)
        with suppress(FileNotFoundError):
            if not self.is_local:
                self._call("rm", name, recursive=True)
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)
