"""Where a stack's entries come from. Each source is indexed by slices, and pickles small."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow.inputs.arrays.formats import entries_of, open_array
from gpuflow.inputs.arrays.zarr_stores import chunk_files
from gpuflow.inputs.snapshots import FileStamps, files_fingerprint

# Not every library that reads these files may be used by two threads at once.
_reading = threading.Lock()


class FileArray:
    """The file is opened for each read, so that neither a lock nor mapped pages outlast it."""

    def __init__(self, url: str, variable: str | None) -> None:
        self._url, self._variable = url, variable
        self._whole: np.ndarray | None = None  # kept where the format cannot be read in parts

    def __reduce__(self) -> tuple[Any, ...]:
        return FileArray, (self._url, self._variable)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with _reading:
            if self._whole is None:
                with open_array(self._url, self._variable) as found:
                    if not found.is_read_whole:
                        return entries_of(found, index)
                    self._whole = entries_of(found)
        return self._whole[index].copy()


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
class GuardedSource:
    """A source that fails the run if a file that it reads has changed since the run began."""

    source: Any
    # Each snapshot, with its zarr array, or with None if it is of a single file.
    files: tuple[tuple[FileStamps, Any], ...]

    @property
    def fingerprint(self) -> str:
        return files_fingerprint([snapshot for snapshot, _ in self.files])

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        try:
            return np.asarray(self.source[index])
        finally:  # if the read failed, a change is the likely cause
            for snapshot, array in self.files:
                names = [""] if array is None else [f"/{x}" for x in chunk_files(array, index)]
                snapshot.require_unchanged(names)
