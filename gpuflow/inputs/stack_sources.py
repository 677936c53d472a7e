"""Where a stack's entries come from. Each source is indexed by slices, and pickles small."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow.inputs.snapshots import Snapshot, files_fingerprint
from gpuflow.inputs.zarr_arrays import chunk_files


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


@dataclass(frozen=True)
class Watched:
    """A source that fails the run if a file that it reads has changed since the run began."""

    source: Any
    # Each snapshot, with its zarr array, or with None if it is of a single file.
    files: tuple[tuple[Snapshot, Any], ...]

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
