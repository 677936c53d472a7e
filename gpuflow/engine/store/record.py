"""A store's record of itself: the root's attributes, and a copy that outlives them.

xarray replaces the root's attributes when it adds a variable, and a crash can empty the file.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from gpuflow._version import __version__
from gpuflow.engine.store.location import Location
from gpuflow.engine.tally import Tally
from gpuflow.engine.workload import Identity, Provenance, Workload
from gpuflow.errors import WorkflowError
from gpuflow.solution import STATUS

FORMAT_VERSION = 1
REVISION = 3  # it rises with each release that has a new `Correction`
METADATA = "zarr.json"
# zarr ignores it there. In the root's folder it would be taken for a broken array.
_COPY = f"{STATUS.name}/gpuflow.json"
_MOST_DIFFERENCES = 6


class Record(NamedTuple):
    attributes: dict[str, Any]
    arrays: list[str]  # those that gpuflow made
    chunk: tuple[int, ...] | None  # along the axes; None if making the store was cut short
    identity: Identity
    revision: int
    is_only_in_copy: bool = False
    has_other_copy: bool = False  # the root's attributes are those of another run

    def faults(self, run: Provenance) -> str:
        """What may have spoilt its points, if they are those of this run. Empty if nothing."""
        found = dict.fromkeys(x.fault for x in run.corrections if x.revision > self.revision)
        return f"is from an earlier gpuflow, in which {'; '.join(found)}" if found else ""

    def differences(
        self, run: Provenance, is_ignored: Callable[[str], bool] = lambda key: False
    ) -> str:
        """How its run differs from this one. Empty if it does not."""
        old, new = (
            {key: x for key, x in identity.decisive.items() if not is_ignored(key)}
            for identity in (self.identity, run.identity)
        )
        recorded_run = Identity(old, self.identity.explanatory)
        found = _differences(recorded_run, Identity(new, run.identity.explanatory))
        if not found and run.still_holds:
            observed = self.identity.explanatory.items()
            changed = [k for k, x in observed if not is_ignored(k) and not run.still_holds(k, x)]
            return f"{changed[0]} differs{self.remedies(run)}" if changed else ""
        is_remedied = any(key in old and old[key] != new.get(key) for key in run.remedies)
        return found + self.remedies(run) * is_remedied

    def remedies(self, run: Provenance) -> str:
        """Sentences that say how its points could be kept nonetheless."""
        recorded = self.identity.decisive
        return "".join(
            f". {x.format(recorded[k])}" for k, x in run.remedies.items() if k in recorded
        )


def read_document(location: Location, name: str) -> dict[str, Any]:
    """Empty if the file is absent, or holds no JSON object."""
    try:
        found = json.loads(location.read(name) or b"")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def read_record(location: Location) -> Record | None:
    """None if this is no gpuflow store."""
    own = _parsed(location, read_document(location, METADATA).get("attributes"))
    if own is not None and own.chunk is None:
        return own
    copy = _parsed(location, read_document(location, _COPY))
    if own is None:
        return copy and copy._replace(is_only_in_copy=True)
    is_other = copy is not None and (copy.identity, copy.chunk) != (own.identity, own.chunk)
    return own._replace(has_other_copy=is_other)


def _parsed(location: Location, attributes: Any) -> Record | None:
    try:
        version, record = attributes["format_version"], json.loads(attributes["gpuflow"])
        arrays = [name for name in record["arrays"] if _is_plain(name)]
        chunk = tuple(record["chunk"]) if "identity" in record else None
        identity = Identity(*record.get("identity", ({}, {})))
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    if version != FORMAT_VERSION:
        raise WorkflowError(
            f"{location.url} has store format {version}, from a newer gpuflow; upgrade to use it"
        )
    return Record(attributes, arrays, chunk, identity, record.get("revision", 1))


def _is_plain(name: str) -> bool:
    """Whether it can only mean an entry of the store's own folder."""
    return name[:1] not in ("", ".") and not {"/", "\\"} & set(name)


def write_root(
    location: Location, attributes: Mapping[str, Any], members: Mapping[str, Any]
) -> None:
    """One write, so the attributes and the members' consolidated metadata appear together."""
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
    }
    location.replace(METADATA, json.dumps(root, indent=1).encode(), durable=True)


def write_copy(location: Location, attributes: Mapping[str, Any]) -> None:
    location.replace(_COPY, json.dumps(attributes, indent=1).encode(), durable=True)


def update_attributes(
    location: Location, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> None:
    """Edits the document itself: zarr would drop the consolidated metadata beside them."""
    root, record = read_document(location, METADATA), read_record(location)
    if record is None:
        return
    attributes = change({**root.get("attributes", {}), **record.attributes})
    write_copy(location, attributes)
    write_root(location, attributes, consolidated(root))


def consolidated(root: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of the root's members, as the root has it."""
    return dict((root.get("consolidated_metadata") or {}).get("metadata") or {})


def recorded(**record: Any) -> dict[str, Any]:
    """The attributes that make a group a gpuflow store."""
    return {"format_version": FORMAT_VERSION, "gpuflow": json.dumps(record)}


@cache
def _zarr_version() -> str:
    """Finding it takes a tenth of a small call."""
    return version("zarr")


def first_attributes(workload: Workload) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "workflow": workload.provenance.resolved,
        "versions": json.dumps({"gpuflow": __version__, "zarr": _zarr_version()}),
        "devices": [],
        "solvers": [],
        "seconds": 0.0,
    }


def with_run(attributes: dict[str, Any], tally: Tally, seconds: float) -> dict[str, Any]:
    """The attributes with one more run's share."""
    interpolation = (
        [f"Chebyshev interpolation: {tally.interpolation}"] if tally.interpolated else []
    )
    return attributes | {
        "versions": json.dumps(json.loads(attributes["versions"]) | tally.versions),
        "devices": sorted({*attributes["devices"], *tally.devices}),
        "solvers": sorted({*attributes["solvers"], *tally.solvers, *interpolation}),
        "seconds": attributes["seconds"] + seconds,
    }


def _differences(old: Identity, new: Identity) -> str:
    if old.decisive == new.decisive:
        return ""
    shared = [name for name in new.explanatory if name in old.explanatory]
    pairs = [(name, old.explanatory[name], new.explanatory[name]) for name in shared]
    for name in {**new.decisive, **old.decisive}:
        pairs.append((name, old.decisive.get(name, "absent"), new.decisive.get(name, "absent")))
    found = []
    for name, before, after in pairs:
        was, now = (text.partition("#")[0].strip() for text in (before, after))
        if before != after:
            is_readable = was != now and "#" not in (before[:1], after[:1])
            change = f"was {was or 'empty'} and is {now or 'empty'}" if is_readable else "differs"
            found.append(f"{name} {change}")
    more = len(found) - _MOST_DIFFERENCES
    return "; ".join(found[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
