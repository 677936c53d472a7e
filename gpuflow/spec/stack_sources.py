"""Where a stack's entries come from. Each source is indexed by slices, and pickles small."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np

# More than this is not read just to be recognised, and nor is anything remote.
_MOST_BYTES_HASHED = 2**32
_STAMPS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified")


@dataclass(frozen=True)
class NpyFile:
    path: str

    def mapped(self) -> Any:
        return np.load(self.path, mmap_mode="r", allow_pickle=False)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        # Mapped anew each time, so that pages already read do not stay in the process.
        return np.array(self.mapped()[index])


@dataclass(frozen=True)
class RandomStack:
    """Matrix i, in row-major order, has its own stream, so any part can be drawn alone."""

    shape: tuple[int, ...]
    dtype: np.dtype
    seed: int

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        numbers, matrix = np.zeros((), np.int64), self.shape[-2:]
        for part, size in zip(index[:-2], self.shape, strict=False):
            numbers = numbers[..., None] * size + np.arange(*part.indices(size))
        stack = np.empty((numbers.size, *matrix), self.dtype)
        for drawn, number in zip(stack, numbers.ravel().tolist(), strict=True):
            generator = np.random.default_rng([self.seed, number])
            drawn.real = generator.standard_normal(matrix)
            if self.dtype.kind == "c":
                drawn.imag = generator.standard_normal(matrix)
        return stack.reshape(numbers.shape + matrix)


@dataclass(frozen=True)
class GoodPoints:
    """A variable of a gpuflow store, with NaN wherever the store does not vouch for it."""

    variable: Any
    status: Any  # its dimensions are the variable's first

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        # The status is written last, so it is read first.
        is_good = np.asarray(self.status[index[: self.status.ndim]]) == 1
        values = np.array(self.variable[index])
        if not is_good.all():
            values[~is_good] = math.nan
        return values


def files_fingerprint(*urls: str) -> str:
    """Of the files at or under each URL. Stores hold these, so the recipe must not change."""
    hasher = hashlib.sha256()
    for url in urls:
        filesystem, root = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        found = filesystem.find(root, detail=True)
        paths = sorted(path for path in found if not path.endswith(".partial"))
        if "://" in url or sum(found[path]["size"] for path in paths) > _MOST_BYTES_HASHED:
            marks = [_stamp(found[path]) for path in paths]
        else:
            with ThreadPoolExecutor() as pool:
                marks = list(pool.map(_digest, paths))
        for path, mark in zip(paths, marks, strict=True):
            hasher.update(repr((path.removeprefix(root), mark)).encode())
    return hasher.hexdigest()[:32]


def _stamp(details: dict[str, Any]) -> str:
    return f"{details['size']} {next((details[key] for key in _STAMPS if key in details), '')}"


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
