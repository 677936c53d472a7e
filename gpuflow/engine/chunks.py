"""Reading, verifying and writing a store's chunks."""

from collections.abc import Mapping

import numpy as np
import zarr

from gpuflow.engine.location import Location
from gpuflow.engine.plan import Layout
from gpuflow.engine.workload import STATUS, Workload


class ChunkedArray:
    def __init__(self, location: Location, name: str, layout: Layout) -> None:
        self._location, self._name, self._layout = location, name, layout
        array = zarr.open_array(location.zarr_store(), path=name, mode="r+", zarr_format=3)
        # With every chunk stored, even one that is all NaN, a missing chunk means damage.
        self._array = array.with_config({"write_empty_chunks": True})

    def _key(self, number: int) -> str:
        position = self._layout.position(number)
        position += (0,) * (self._array.ndim - len(position))
        return f"{self._name}/{self._array.metadata.encode_chunk_key(position)}"

    def read(self, number: int) -> np.ndarray | None:
        """None if the chunk is missing or its checksum does not hold."""
        if not self._location.is_file(self._key(number)):
            return None
        try:
            return np.asarray(self._array[self._layout.region(number)])
        except ValueError:
            return None

    def write(self, number: int, values: np.ndarray) -> None:
        self._array[self._layout.region(number)] = values

    def discard(self, number: int) -> None:
        self._location.remove(self._key(number))


class Results:
    """A chunk is finished when its status, written last, and all its other arrays are intact."""

    def __init__(self, location: Location, workload: Workload, layout: Layout) -> None:
        self._status = ChunkedArray(location, STATUS.name, layout)
        self._outputs = {o.name: ChunkedArray(location, o.name, layout) for o in workload.outputs}

    def finished(self, number: int) -> dict[str, np.ndarray] | None:
        """A chunk's arrays, if it is finished."""
        found = {}
        for name, array in {STATUS.name: self._status, **self._outputs}.items():
            values = array.read(number)
            if values is None or (array is self._status and not values.all()):
                return None
            found[name] = values
        return found

    def discard(self, number: int) -> None:
        for array in (self._status, *self._outputs.values()):
            array.discard(number)

    def write(self, number: int, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._outputs.items():
            array.write(number, arrays[name])
        self._status.write(number, arrays[STATUS.name])
