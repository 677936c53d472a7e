"""Recognising an earlier run's input by the checksums that its chunks keep of what they read."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.engine.plan import Layout
from gpuflow.engine.store.chunks import Results, input_checksum
from gpuflow.engine.workload import Reader
from gpuflow.errors import RunError, WorkflowError

# The driver compares about this much, to refuse early. The tasks compare all that they keep.
_MOST_BYTES_COMPARED = 2**28
_MOST_CHUNKS_COMPARED = 32
_MOST_CHUNKS_SOUGHT = 256


class EarlierInput(NamedTuple):
    """An earlier run's chunks, and where their input lies in this run's."""

    results: Results
    layout: Layout
    reader: Reader
    offsets: Sequence[int]  # along each axis

    def is_same(self, number: int) -> bool:
        """Whether this run reads the same entries for one of those chunks."""
        if (recorded := self.results.input_checksum(number)) is None:
            return False
        places = zip(self.layout.region(number), self.offsets, strict=True)
        region = tuple(slice(x.start + offset, x.stop + offset) for x, offset in places)
        return recorded == input_checksum(self.reader.read(region), len(region))

    def sample(self) -> list[int]:
        """Some chunks that have a checksum, from the first to the last."""
        count = self.layout.chunk_count
        chunk_bytes = math.prod(self.layout.chunk) * max(1, self.reader.bytes_per_point)
        most = min(_MOST_CHUNKS_COMPARED, max(1, _MOST_BYTES_COMPARED // chunk_bytes))
        sought = _spread(count, _MOST_CHUNKS_SOUGHT)
        found = [x for x in sought if self.results.input_checksum(x) is not None]
        return [found[k] for k in _spread(len(found), most)]

    def first_change(self) -> str | None:
        """Where a sample of the chunks first shows other entries."""
        try:
            changed = next((x for x in self.sample() if not self.is_same(x)), None)
        except (RunError, WorkflowError):
            raise
        except Exception as error:  # a lazy array may run any code
            raise WorkflowError(f"the input cannot be read: {error!r}") from error
        return None if changed is None else self.layout.label(range(changed, changed + 1))


def _spread(count: int, most: int) -> list[int]:
    return list(map(int, np.linspace(0, count - 1, min(count, most)).round()))


def offsets_in_grown(
    results: Results, old: Layout, reader: Reader, shape: Sequence[int]
) -> tuple[int, ...]:
    """Where the old input lies in one of this shape. Each axis may have grown at either end."""
    choices = list(_possible_offsets(old, reader, shape))
    candidates = [EarlierInput(results, old, reader, x) for x in itertools.product(*choices)]
    if not candidates[0].sample():
        raise WorkflowError(
            "it keeps no checksums of its input, so it can be reused only with the very same one: "
            "it is a copy, has no finished chunk, or was written by an earlier gpuflow"
        )
    changes = []
    for candidate in candidates:
        if (change := candidate.first_change()) is None:
            return tuple(candidate.offsets)
        changes.append(change)
    raise WorkflowError(
        f"its input had other entries at {changes[0]}; an input may only grow, at the start or the "
        "end of a leading dimension"
    )


def _possible_offsets(old: Layout, reader: Reader, shape: Sequence[int]) -> Iterator[list[int]]:
    for name, before, now in zip(old.names, old.shape, shape, strict=True):
        if name in reader.chunks and now < before:
            raise WorkflowError(
                f"the input has shrunk along {name}, from {before:,} to {now:,}; select from the "
                "old result with xarray instead"
            )
        yield [0, now - before] if name in reader.chunks and now > before else [0]
