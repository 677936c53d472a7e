"""A store as it describes itself, for those who read it without its workflow."""

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.engine.plan import Layout
from gpuflow.engine.store.chunks import Results, array_metadata, is_laid_out_alike
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.record import METADATA, Record, read_document, read_record
from gpuflow.errors import WorkflowError
from gpuflow.inputs.paths import zarr_store
from gpuflow.outputs import Output
from gpuflow.solution import STATUS

if TYPE_CHECKING:
    import xarray


def open_result(url: str) -> "xarray.Dataset":
    import xarray

    # Given as text, a path with :: in it would be taken for a chain of URLs.
    result: xarray.Dataset = xarray.open_zarr(zarr_store(url) if "::" in url else url)
    return result


def open_record(url: str) -> tuple[Location, Record]:
    try:
        location = Location(url)
        record = read_record(location)
        if record is None and not location.exists():
            raise WorkflowError(f"{url} is not a gpuflow store: there is nothing at that path")
    except OSError as error:
        raise WorkflowError(f"{url} cannot be read: {error}") from None
    if record is None:
        raise WorkflowError(f"{url} is not a gpuflow store")
    if record.chunk is None:
        raise WorkflowError(f"{url} holds nothing yet: it is being made, or that was cut short")
    if record.has_other_copy:
        raise WorkflowError(f"{url} has had the attributes of another run written over its own")
    return location, record


class Stored:
    def __init__(self, url: str, line_axis: str | None = None) -> None:
        """The line axis only decides in which order the chunks are numbered."""
        self._line_axis = line_axis
        self.location, self.record = open_record(url)
        try:
            arrays = {
                x: read_document(self.location, f"{x}/{METADATA}") for x in self.record.arrays
            }
            self._describe(arrays)
            self.workflow: dict[str, Any] = json.loads(self.record.attributes["workflow"])
        except OSError as error:
            raise WorkflowError(f"{url} cannot be read: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise WorkflowError(
                f"{url} has lost an array's metadata; run its sweep again to mend it"
            ) from None

    def _describe(self, arrays: dict[str, Any]) -> None:
        sizes = {
            name: dict(zip(x.get("dimension_names") or (), x["shape"], strict=True))
            for name, x in arrays.items()
        }
        axes, chunk = sizes[STATUS.name], self.record.chunk or ()
        if len(axes) != len(chunk):
            raise ValueError("the status has other axes than the record")
        self.layout = Layout(tuple(axes), tuple(axes.values()), chunk, self._line_axis)
        attributes = [x.get("attributes", {}) for x in arrays.values()]
        labels = {name for x in attributes for name in x.get("coordinates", "").split()}
        self.outputs, copied = [], []
        for name, metadata in arrays.items():
            if name != STATUS.name and (name in labels or list(sizes[name]) == [name]):
                continue
            dims, without = (
                list(sizes[name].items()),
                tuple(x for x in axes if x not in sizes[name]),
            )
            layout, dtype = self.layout.without(without), np.dtype(metadata["data_type"]).name
            if dims[: len(layout.names)] != list(zip(layout.names, layout.shape, strict=True)):
                raise ValueError("a result has other axes than the status")
            output = Output(name, dict(dims[len(layout.names) :]), dtype, "", without=without)
            own = array_metadata(sizes[name], layout.chunk + output.shape, dtype, {})
            copied += [] if is_laid_out_alike(metadata, own) else [name]
            self.outputs += [] if name == STATUS.name else [output]
        self.results = Results(self.location, self.outputs, self.layout, copied)

    @property
    def points(self) -> int:
        return math.prod(self.layout.shape)
