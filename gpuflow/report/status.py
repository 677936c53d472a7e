"""How far a store has got, from the store alone."""

from typing import Any

from gpuflow.engine.store import lease
from gpuflow.engine.store.reader import Stored
from gpuflow.engine.workload import Status
from gpuflow.errors import WorkflowError


def status_of(url: str) -> dict[str, Any]:
    """`docs/commands.md` lists the keys. A damaged chunk's points count as missing."""
    store = Stored(url)
    layout = store.layout
    try:
        writer, counts = lease.holder(store.location), store.results.status_counts()
    except OSError as error:
        raise WorkflowError(f"{url} cannot be read: {error}") from None
    return {
        "workflow": store.workflow["workflow"],
        "axes": dict(zip(layout.names, layout.shape, strict=True)),
        "points": store.points,
        "done": counts.total(),
        "good": counts[Status.GOOD],
        "flagged": counts[Status.NOT_CONVERGED] + counts[Status.INVALID],
        "not_converged": counts[Status.NOT_CONVERGED],
        "invalid": counts[Status.INVALID],
        "missing": store.points - counts.total(),
        "running": writer is not None,
        "checksums_verified": store.results.counts_are_verified,
    }


def status_lines(status: dict[str, Any]) -> list[str]:
    axes = " x ".join(f"{name} {length:,}" for name, length in status["axes"].items())
    state = "stopped; run the sweep again to resume" if status["missing"] else "finished"
    flagged = "{flagged:,} ({not_converged:,} not converged, {invalid:,} invalid)".format(**status)
    lines = {
        "Workflow": status["workflow"],
        "Points": f"{status['points']:,}" + (f" ({axes})" if axes else ""),
        "Done": f"{status['done']:,} ({1000 * status['done'] // status['points'] / 10:g}%)",
        "Flagged": flagged if status["flagged"] else "0",
        "Missing": f"{status['missing']:,}",
        "State": "running" if status["running"] else state,
    }
    return [f"{label:<10} {text}" for label, text in lines.items()]
