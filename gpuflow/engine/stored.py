"""A store as it describes itself, for those who read it without its workflow."""

import json
import math
from typing import Any

import numpy as np

from gpuflow.engine.chunks import Results
from gpuflow.engine.location import Location
from gpuflow.engine.plan import Layout
from gpuflow.engine.workload import STATUS, Identity, Output
from gpuflow.errors import WorkflowError

FORMAT_VERSION = 1
ROOT = "zarr.json"


class Stored:
    def __init__(self, url: str) -> None:
        try:
            self.location = Location(url)
            text = self.location.read(ROOT)
            if text is None and not self.location.exists():
                raise WorkflowError(f"{url} is not a gpuflow store: there is nothing at that path")
        except OSError as error:
            raise WorkflowError(f"{url} cannot be read: {error}") from None
        try:
            root = json.loads(text or b"")
            self.attributes: dict[str, Any] = root["attributes"]
            record = json.loads(self.attributes["gpuflow"])
            require_known_format(url, self.attributes["format_version"])
            if "identity" not in record:
                raise WorkflowError(
                    f"{url} holds nothing yet: it is being made, or that was cut short"
                )
            self.identity = Identity(*record["identity"])
            self._describe(root["consolidated_metadata"]["metadata"], record)
        except WorkflowError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise WorkflowError(f"{url} is not a gpuflow store") from None

    def _describe(self, arrays: dict[str, Any], record: dict[str, Any]) -> None:
        dims = {name: tuple(x.get("dimension_names") or ()) for name, x in arrays.items()}
        axes, attributes = dims[STATUS.name], [x.get("attributes", {}) for x in arrays.values()]
        labels = {name for x in attributes for name in x.get("coordinates", "").split()}
        self.outputs = [
            Output(
                name,
                dict(list(zip(dims[name], arrays[name]["shape"], strict=True))[len(axes) :]),
                np.dtype(arrays[name]["data_type"]).name,
                "",
            )
            for name in record["arrays"]
            if name != STATUS.name and name not in labels and dims[name] != (name,)
        ]
        shape, track = tuple(arrays[STATUS.name]["shape"]), self.identity.decisive.get("track")
        self.layout = Layout(axes, shape, tuple(record["chunk"]), track)

    @property
    def points(self) -> int:
        return math.prod(self.layout.shape)

    def results(self) -> Results:
        try:
            return Results(self.location, self.outputs, self.layout)
        except (OSError, ValueError):
            raise WorkflowError(
                f"{self.location.url} has lost an array's metadata; run its sweep again to mend it"
            ) from None


def require_known_format(url: str, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise WorkflowError(
            f"{url} has store format {version}, from a newer gpuflow; upgrade to use it"
        )
