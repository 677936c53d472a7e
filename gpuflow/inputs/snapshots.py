"""The files of an input as they were when the run began."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpuflow.errors import RunError
from gpuflow.inputs.paths import filesystem_of, is_local

# More than this is not read just to be recognised, and nor is anything remote.
_MOST_BYTES_HASHED = 2**32
_STAMPS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified")
# These are no part of an array: a file being written, and a result store's records of itself.
_IGNORED = (".partial", "/gpuflow.json", ".crc32c")


class FileStamps:
    """A mark of the file at a URL, or of each file under it, by the rest of its path."""

    def __init__(self, url: str) -> None:
        self._url = url
        found = _listing(url)
        total_bytes = sum(x["size"] for x in found.values())
        self._is_hashed = is_local(url) and total_bytes <= _MOST_BYTES_HASHED
        self.marks = {name: _stamp(details) for name, details in found.items()}
        self._stamps: dict[str, Any] = (
            {name: self._stamp_now(name) for name in found} if is_local(url) else self.marks
        )
        if self._is_hashed:
            with ThreadPoolExecutor() as pool:
                digests = pool.map(_digest, (url + name for name in found))
                self.marks = dict(zip(found, digests, strict=True))

    def require_unchanged(self, names: Iterable[str]) -> None:
        """Call it after reading these files. One that was absent must still be."""
        if not self.marks:  # a server that lists nothing gives nothing to compare with
            return
        for name in names:
            stamp = self._stamp_now(name)
            if stamp == self._stamps.get(name):
                continue
            # A file that was only touched or copied has another stamp, but the same contents.
            is_comparable = self._is_hashed and stamp is not None and name in self.marks
            if not (is_comparable and _digest(self._url + name) == self.marks[name]):
                raise RunError(
                    f"{self._url}{name} has changed since the run began. Put the input back to "
                    "resume, or start again with --overwrite"
                )
            self._stamps[name] = stamp

    def _stamp_now(self, name: str) -> str | None:
        try:
            if not is_local(self._url):
                filesystem, root = filesystem_of(self._url)
                return _stamp(filesystem.info(root + name))
            status = os.stat(self._url + name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # The last two differ between a worker's copy and this one, unless contents can decide.
        strict = (status.st_ctime_ns, status.st_ino) if self._is_hashed else ()
        return repr((status.st_size, status.st_mtime_ns, *strict))


def files_fingerprint(snapshots: Sequence[FileStamps]) -> str:
    """Stores hold these, so the recipe must not change."""
    hasher = hashlib.sha256()
    for snapshot in snapshots:
        for name_and_mark in sorted(snapshot.marks.items()):
            hasher.update(repr(name_and_mark).encode())
    return hasher.hexdigest()[:32]


def _listing(url: str, ancestors: frozenset[str] = frozenset()) -> dict[str, dict[str, Any]]:
    """Links to folders are followed, except those that lead back to one on the way here."""
    filesystem, root = filesystem_of(url)
    found = {}
    for path, details in filesystem.find(root, detail=True).items():
        name = path.removeprefix(root)
        if not (details.get("islink") and os.path.isdir(path)):
            found[name] = details
        elif (target := os.path.realpath(path)) not in ancestors:
            found |= {name + x: d for x, d in _listing(target, ancestors | {target}).items()}
    return {name: details for name, details in found.items() if not name.endswith(_IGNORED)}


def _stamp(details: dict[str, Any]) -> str:
    return f"{details['size']} {next((details[key] for key in _STAMPS if key in details), '')}"


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
