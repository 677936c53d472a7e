"""Reading, verifying and writing a store's chunks."""

import math
from collections.abc import Iterator, Mapping, Sequence

import google_crc32c
import numpy as np

from gpuflow.engine.location import Location
from gpuflow.engine.plan import Layout
from gpuflow.engine.workload import STATUS, Output

_CHECKSUM_BYTES = 4


class ChunkedArray:
    def __init__(self, location: Location, name: str, layout: Layout) -> None:
        self._location, self._name, self._layout = location, name, layout
        self._array = location.zarr_array(name)

    def key(self, number: int) -> str:
        position = self._layout.position(number)
        position += (0,) * (self._array.ndim - len(position))
        return f"{self._name}/{self._array.metadata.encode_chunk_key(position)}"

    def read(self, number: int) -> np.ndarray | None:
        """None if the chunk is missing or its checksum does not hold."""
        if not self._location.is_file(self.key(number)):
            return None
        try:
            return np.asarray(self._array[self._layout.region(number)])
        except ValueError:
            return None

    def present(self) -> set[str]:
        """The keys of the chunks whose files have the right length."""
        length = math.prod(self._array.chunks) * self._array.dtype.itemsize + _CHECKSUM_BYTES
        return {key for key, size in self._location.sizes(self._name).items() if size == length}

    def write(self, number: int, values: np.ndarray) -> None:
        """Writes the bytes and their checksum itself.

        zarr would copy them several times while it holds the GIL, which stalls the thread that
        feeds the GPU. And it would skip a chunk of NaN, whereas here a missing one means damage.
        """
        array, key = self._array, self.key(number)
        if values.dtype.kind == "U":  # text has a codec of its own
            writable = self._location.zarr_array(self._name, "r+")
            writable.with_config({"write_empty_chunks": True})[self._layout.region(number)] = values
            return
        if values.shape != array.chunks:
            padded = np.full(array.chunks, array.fill_value, array.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        data = (
            np.ascontiguousarray(values, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        )
        self._location.make_room_for(key)
        self._location.replace(
            key, data.data, google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")
        )

    def discard(self, number: int) -> None:
        self._location.remove(self.key(number))


class Results:
    """A chunk is finished when its status, written last, and all its other arrays are intact."""

    def __init__(self, location: Location, outputs: Sequence[Output], layout: Layout) -> None:
        self._layout = layout
        self._status = ChunkedArray(location, STATUS.name, layout)
        stored = (o.name for o in outputs if o.bytes_per_point)  # else it has no chunks
        self._outputs = {name: ChunkedArray(location, name, layout) for name in stored}

    def finished(self, number: int) -> dict[str, np.ndarray] | None:
        """A chunk's arrays, if it is finished."""
        found = {}
        for name, array in {STATUS.name: self._status, **self._outputs}.items():
            values = array.read(number)
            if values is None or (array is self._status and not values.all()):
                return None
            found[name] = values
        return found

    def statuses(self, verified: bool) -> Iterator[np.ndarray]:
        """Of the finished chunks. Unless `verified`, results are judged by their files' lengths."""
        listed = [(array, array.present()) for array in (self._status, *self._outputs.values())]
        for number in range(self._layout.chunk_count):
            if not all(array.key(number) in keys for array, keys in listed):
                continue
            if verified and (arrays := self.finished(number)) is not None:
                yield arrays[STATUS.name]
            elif (
                not verified and (status := self._status.read(number)) is not None and status.all()
            ):
                yield status

    def discard(self, number: int) -> None:
        for array in (self._status, *self._outputs.values()):
            array.discard(number)

    def write(self, number: int, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._outputs.items():
            array.write(number, arrays[name])
        self._status.write(number, arrays[STATUS.name])
