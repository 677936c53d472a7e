"""The few plain file operations on a store, local or at a URL, that zarr does not offer."""

import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow.errors import remote_cause
from gpuflow.inputs.paths import filesystem_of, is_local, zarr_store

if TYPE_CHECKING:
    from zarr import Array

PARTIAL = ".partial"


class Location:
    """Whatever goes wrong is an OSError, although remote file systems have errors of their own."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_local = is_local(url)
        with self._as_os_errors():
            self._fs, self._root = filesystem_of(url)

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

    def zarr_array(self, name: str) -> "Array[Any]":
        import zarr

        return zarr.open_array(zarr_store(self.url), path=name, mode="r", zarr_format=3)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def exists(self) -> bool:
        return bool(self._call("exists", ""))

    def names(self, folder: str = "") -> list[str]:
        try:
            found = self._call("ls", folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(filter(None, (path.rstrip("/").rpartition("/")[2] for path in found)))

    def sizes(self, folder: str) -> dict[str, int]:
        """The lengths of the files under a folder, by their names in the store."""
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

    def replace(self, name: str, *parts: bytes | memoryview, durable: bool = False) -> None:
        """A reader sees the old contents or the new, never a part.

        If `durable`, that holds after a power cut too, and later writes cannot overtake this one.
        """
        if not self.is_local:
            self._call("pipe_file", name, b"".join(parts))
            return
        path = Path(self._path(name))
        partial = self._staging_folder(path) / f"{uuid.uuid4().hex}{PARTIAL}"
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            shutil.move(partial, path)  # a rename, unless an array is a link to another disk
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        if durable:
            self.sync_folder(name.rpartition("/")[0])

    def sync(self, name: str) -> None:
        """Wait until a file's contents are on the disk. An object's are once it is written."""
        if self.is_local:
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def sync_folder(self, name: str) -> None:
        """The same for the names in a folder."""
        with suppress(OSError):  # some network file systems cannot, and need not
            self.sync(name)

    def _staging_folder(self, path: Path) -> Path:
        return path.parent

    def make_room_for(self, name: str) -> None:
        # An object store has no folders, and asking for one would create a bucket.
        if not self._fs.async_impl:
            self._call("makedirs", name.rpartition("/")[0], exist_ok=True)

    def create(self, name: str, contents: bytes) -> None:
        """Raises FileExistsError if another process got there first."""
        self.make_room_for(name)
        if self._fs.async_impl:
            try:
                self._call("pipe_file", name, contents, mode="create")
            except OSError as error:
                # Servers word their refusals differently, and s3fs knows only Amazon's.
                if self._call("exists", name):
                    raise FileExistsError(name) from error
                raise
            return
        with self._call("open", name, "xb") as file:
            file.write(contents)

    def remove(self, name: str) -> None:
        """A file, or a folder with all that is in it."""
        if self.is_local:
            remove_path(self._path(name))
            return
        # fsspec's own recursive removal takes [ and * in a name for a pattern.
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.remove_file, self.sizes(name)))

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", name)


def remove_path(path: str | Path) -> None:
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
