"""Keeping the state of a batch that takes long, so that a kill does not lose it."""

import io
import json
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Self

import numpy as np

from gpuflow.engine.store.location import Location
from gpuflow.engine.workload import Batch, Workload
from gpuflow.expr.real import digest
from gpuflow.outputs import Arrays
from gpuflow.solution import STATUS

SECONDS_BETWEEN_SAVES = 5.0
_MOST_SHARE_OF_TIME = 0.05
_store: ContextVar[Location | None] = ContextVar("store", default=None)


@contextmanager
def kept_in(location: Location | None) -> Iterator[None]:
    """In this block, and thread, checkpoints go into this store."""
    token = _store.set(location)
    try:
        yield
    finally:
        _store.reset(token)


class Checkpoint:
    """On entry, the arrays take the values that an earlier try of the same batch had saved."""

    def __init__(self, workload: Workload, batch: Batch, arrays: Arrays) -> None:
        self._arrays, self._store, self._exists = arrays, _store.get(), False
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
        if self._store is not None:
            # The parts of a run with several sizes have one identity, and differ in those sizes.
            axes = [x for x in workload.coordinates if x.name in workload.sizes]
            part = [workload.provenance.identity, [str(x.values(np.zeros(1, int))) for x in axes]]
            key = digest(json.dumps(part).encode(), batch.points, *batch.inputs.values())
            self._name = f"{STATUS.name}/searches/{key.hex()}.npz"  # zarr ignores it there

    def __enter__(self) -> Self:
        if self._store is not None and (contents := self._store.read(self._name)):
            self._exists = True
            with suppress(zipfile.BadZipFile, ValueError, EOFError):  # then it starts afresh
                saved = dict(np.load(io.BytesIO(contents)))
                if _shapes(saved) == _shapes(self._arrays):
                    for name, x in self._arrays.items():
                        x[...] = saved[name]
        return self

    def offer(self) -> None:
        """Save the arrays as they are now, if that is due."""
        if self._store is None or (started := time.monotonic()) < self._due:
            return
        np.savez(contents := io.BytesIO(), **self._arrays)  # type: ignore[arg-type]
        self._store.make_room_for(self._name)
        self._store.replace(self._name, contents.getbuffer())
        self._exists, seconds = True, time.monotonic() - started
        self._due = started + max(SECONDS_BETWEEN_SAVES, seconds / _MOST_SHARE_OF_TIME)

    def __exit__(self, error: object, *_: object) -> None:
        if self._store is not None and self._exists and error is None:
            self._store.remove_file(self._name)


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in arrays.items()}
