"""The few plain file operations on a store, local or at a URL, that zarr does not offer."""

import os
import uuid
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore


class Location:
    def __init__(self, url: str) -> None:
        self.url = url
        self.is_local = "://" not in url
        self._fs: Any
        self._root: str
        self._fs, self._root = (LocalFileSystem(), url) if self.is_local else fsspec.url_to_fs(url)

    def zarr_store(self) -> Store:
        return LocalStore(self.url) if self.is_local else FsspecStore.from_url(self.url)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def is_file(self, name: str = "") -> bool:
        return bool(self._fs.isfile(self._path(name)))

    def names(self, folder: str = "") -> list[str]:
        self._fs.invalidate_cache()
        try:
            found = self._fs.ls(self._path(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def modified(self, name: str) -> float:
        return float(self._fs.modified(self._path(name)).timestamp())

    def replace(self, name: str, *parts: bytes | memoryview) -> None:
        """A reader sees the old contents or the new, never a part."""
        if not self.is_local:
            self._fs.pipe_file(self._path(name), b"".join(parts))
            return
        path = Path(self._path(name))
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def make_room_for(self, name: str) -> None:
        self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def create(self, name: str, contents: bytes) -> None:
        """Raises FileExistsError if another process got there first."""
        self.make_room_for(name)
        with self._fs.open(self._path(name), "xb") as file:
            file.write(contents)

    def remove(self, name: str) -> None:
        path = self._path(name)
        if self.is_local and os.path.islink(path):
            os.unlink(path)
        elif self._fs.exists(path):
            self._fs.rm(path, recursive=True)
