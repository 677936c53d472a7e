"""Reading, verifying and writing a store's chunks."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from gpuflow.engine.plan import Layout
from gpuflow.engine.store.location import Location
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import STATUS

_CHECKSUM_BYTES = 4
_MOST_BYTES_VERIFIED = 2**28


def array_metadata(
    sizes: Mapping[str, int], chunk: Sequence[int], dtype: str, attributes: Mapping[str, Any]
) -> dict[str, Any]:
    """The zarr.json of one of a store's arrays."""
    fill = {"f": "NaN", "c": ["NaN", "NaN"], "b": False, "U": ""}.get(np.dtype(dtype).kind, 0)
    serializer: dict[str, Any] = {"name": "bytes"}
    if dtype == "str":
        serializer = {"name": "vlen-utf8", "configuration": {}}
    elif np.dtype(dtype).itemsize > 1:
        serializer["configuration"] = {"endian": "little"}
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(sizes.values()),
        "data_type": "string" if dtype == "str" else dtype,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [max(1, length) for length in chunk]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        # Compression would halve the speed, save little and hide flipped bits.
        "codecs": [serializer, {"name": "crc32c"}],
        "attributes": dict(attributes),
    }
    return metadata | ({"dimension_names": list(sizes)} if sizes else {})


def is_laid_out_alike(found: Any, expected: Mapping[str, Any]) -> bool:
    """Whether two arrays' metadata give the same bytes in the same files the same meaning."""

    def essentials(metadata: Any) -> list[Any]:
        codecs = [
            (codec["name"], (codec.get("configuration") or {}).get("endian", "little"))
            for codec in metadata["codecs"]
        ]
        keys = ("shape", "data_type", "chunk_grid", "chunk_key_encoding")
        return [*(metadata[key] for key in keys), metadata.get("dimension_names") or [], codecs]

    try:
        return essentials(found) == essentials(expected)
    except (KeyError, TypeError, AttributeError):
        return False


class ChunkedArray:
    """An array as `array_metadata` describes it. Its chunks' bytes are handled here.

    zarr would copy them several times while it holds the GIL, which stalls the thread that feeds
    the GPU. And it takes a missing chunk for one of NaN, whereas here that means damage.
    """

    def __init__(
        self, location: Location, name: str, layout: Layout, trailing: tuple[int, ...], dtype: str
    ) -> None:
        self._location, self._name, self._layout = location, name, layout
        self._trailing, self._dtype = trailing, np.dtype(dtype).newbyteorder("<")
        self._shape = layout.chunk + trailing

    def key(self, number: int) -> str:
        position = self._layout.position(number) + (0,) * len(self._trailing)
        return "/".join([self._name, "c", *map(str, position)])

    @property
    def _length(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize + _CHECKSUM_BYTES

    def read(self, number: int) -> np.ndarray | None:
        """None if the chunk is missing or damaged. If the store does not answer, it raises."""
        contents = self._location.read(self.key(number)) or b""
        is_text = self._dtype.kind == "U"
        if len(contents) <= _CHECKSUM_BYTES or not (is_text or len(contents) == self._length):
            return None
        data = np.frombuffer(contents, np.uint8)[:-_CHECKSUM_BYTES]
        if _checksum(data) != contents[-_CHECKSUM_BYTES:]:
            return None
        values = np.array(_text_codec().decode(data), str) if is_text else data.view(self._dtype)
        if values.size != math.prod(self._shape):
            return None
        box: list[Any] = [slice(part.stop - part.start) for part in self._layout.region(number)]
        return np.asarray(values.reshape(self._shape)[tuple(box)])

    def present(self) -> set[int]:
        """The chunks whose files have the right length."""
        sizes, numbers = self._location.sizes(self._name), range(self._layout.chunk_count)
        return {number for number in numbers if sizes.get(self.key(number)) == self._length}

    def write(self, number: int, values: np.ndarray) -> None:
        is_text = self._dtype.kind == "U"
        if values.shape != self._shape:
            fills = {"f": math.nan, "c": complex(math.nan, math.nan), "U": ""}
            fill = fills.get(self._dtype.kind, 0)
            padded = np.full(self._shape, fill, values.dtype if is_text else self._dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        if is_text:
            data = np.frombuffer(_text_codec().encode(values.astype(object).ravel()), np.uint8)
        else:
            data = np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8)
        self._location.make_room_for(key := self.key(number))
        self._location.replace(key, data.data, _checksum(data))

    def discard(self, number: int) -> None:
        self._location.remove_file(self.key(number))


def _checksum(data: np.ndarray) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")


def input_checksum(inputs: Mapping[str, np.ndarray], axes: int) -> np.ndarray:
    """Of what was read for a box along so many axes. Stores hold these, so it must not change."""
    checksum = 0
    for name, values in sorted(inputs.items()):
        # An input that is only repeated along an axis counts once, however long that axis is.
        once = tuple(slice(None if stride else 1) for stride in values.strides[:axes])
        layout = repr((name, values.dtype.str, values.shape[axes:])).encode()
        entries = np.ascontiguousarray(values[once]).reshape(-1).view(np.uint8)
        checksum = google_crc32c.extend(google_crc32c.extend(checksum, layout), entries)
    return np.array(checksum, "<u4")


def _text_codec() -> Any:
    from numcodecs import VLenUTF8

    return VLenUTF8()


class CopiedArray(ChunkedArray):
    """One that another program has written again, with other codecs or chunks. It is only read."""

    def read(self, number: int) -> np.ndarray | None:
        try:
            return np.asarray(self._location.zarr_array(self._name)[self._layout.region(number)])
        except (ValueError, RuntimeError):  # each codec reports damage in its own way
            return None

    def present(self) -> set[int]:
        return set(range(self._layout.chunk_count))


def written_chunks(location: Location) -> int:
    """A quick measure of a store's progress, which needs no layout and verifies nothing."""
    return len(location.sizes(f"{STATUS.name}/c"))


class Results:
    """A chunk is finished when its status, written last, and all its other arrays are intact."""

    def __init__(
        self,
        location: Location,
        outputs: Sequence[Output],
        layout: Layout,
        copied: Collection[str] = (),
    ) -> None:
        def opened(output: Output) -> ChunkedArray:
            kind = CopiedArray if output.name in copied else ChunkedArray
            own = layout.without(output.without)
            return kind(location, output.name, own, output.shape, output.dtype)

        self._location, self._layout, self._status = location, layout, opened(STATUS)
        # An output without entries has no chunks.
        self._outputs = {x.name: opened(x) for x in outputs if x.bytes_per_point}
        self._shared = {x.name: x for x in outputs if x.without}
        total = math.prod(layout.shape) * sum(x.bytes_per_point for x in outputs)
        self.counts_are_verified = total <= _MOST_BYTES_VERIFIED

    def stored(self, number: int) -> dict[str, np.ndarray] | None:
        """A chunk's arrays, if they are intact. Some of its points may still have status 0."""
        found: Arrays = {}
        for name, array in {STATUS.name: self._status, **self._outputs}.items():
            values = array.read(number)
            if values is None or (array is self._status and not values.any()):
                return None
            if output := self._shared.get(name):
                places = [k for k, x in enumerate(self._layout.names) if x in output.without]
                shape = found[STATUS.name].shape + output.shape
                values = np.broadcast_to(np.expand_dims(values, places), shape)
            found[name] = values
        return found

    def finished(self, number: int) -> dict[str, np.ndarray] | None:
        found = self.stored(number)
        return found if found is not None and found[STATUS.name].all() else None

    def has_status(self, number: int) -> bool:
        """Whether the last of a chunk's arrays was written. The others are not verified."""
        return self._status.read(number) is not None

    def begun(self) -> set[int]:
        """The chunks that have a status. None of their files is verified."""
        return self._status.present()

    def is_damaged(self) -> bool:
        """Whether any file that is there fails its checksum. This reads them all."""
        arrays = (self._status, *self._outputs.values())
        return any(x.read(number) is None for x in arrays for number in self.begun() | x.present())

    def status_counts(self) -> Counter[int]:
        """Count the points that are computed. In a large store, results are judged by length."""
        counts: Counter[int] = Counter()
        for number in self.begun().intersection(*(x.present() for x in self._outputs.values())):
            if self.counts_are_verified:
                status = (self.stored(number) or {}).get(STATUS.name)
            else:
                status = self._status.read(number)
            if status is not None:
                counts.update(dict(enumerate(np.bincount(status.ravel()).tolist()[1:], 1)))
        return counts

    def input_checksum(self, number: int) -> int | None:
        """Of the input from which a chunk was computed, if that is recorded."""
        contents = self._location.read(self._input_key(number)) or b""
        return int.from_bytes(contents, "little") if len(contents) == _CHECKSUM_BYTES else None

    def _input_key(self, number: int) -> str:
        # zarr ignores what lies beside an array's chunks.
        name = ".".join(["c", *map(str, self._layout.position(number))])
        return f"{STATUS.name}/inputs/{name}.crc32c"

    def files(self, number: int) -> list[str]:
        """All that a chunk can have."""
        arrays = (*self._outputs.values(), self._status)
        return [*(array.key(number) for array in arrays), self._input_key(number)]

    def discard(self, number: int) -> None:
        for array in (self._status, *self._outputs.values()):
            array.discard(number)

    def write(self, number: int, arrays: Arrays, of_input: np.ndarray | None = None) -> None:
        """`of_input` is the checksum of the input from which the chunk was computed."""
        for name, array in self._outputs.items():
            without = self._shared[name].without if name in self._shared else ()
            array.write(number, np.asarray(arrays[name][self._layout.first_along(without)]))
        if of_input is not None:
            self._location.make_room_for(key := self._input_key(number))
            self._location.replace(key, of_input.tobytes())
        self._status.write(number, arrays[STATUS.name])
