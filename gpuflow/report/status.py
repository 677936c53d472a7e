"""How far a store has got, from the store alone."""

import json
from collections import Counter
from typing import Any

import numpy as np

from gpuflow.engine import lease
from gpuflow.engine.stored import Stored
from gpuflow.engine.workload import Status
from gpuflow.errors import WorkflowError

_MOST_BYTES_VERIFIED = 2**28


def status_of(url: str) -> dict[str, Any]:
    """`docs/running.md` lists the keys. A damaged chunk's points count as missing."""
    store = Stored(url)
    layout, results = store.layout, store.results()
    verified = store.points * sum(x.bytes_per_point for x in store.outputs) <= _MOST_BYTES_VERIFIED
    counts: Counter[int] = Counter()
    try:
        writer = lease.holder(store.location)
        for status in results.statuses(verified):
            counts.update(dict(enumerate(np.bincount(status.ravel()).tolist())))
    except OSError as error:
        raise WorkflowError(f"{url} cannot be read: {error}") from None
    return {
        "workflow": json.loads(store.attributes["workflow"])["workflow"],
        "axes": dict(zip(layout.names, layout.shape, strict=True)),
        "points": store.points,
        "done": counts.total(),
        "good": counts[Status.GOOD],
        "flagged": counts[Status.NOT_CONVERGED] + counts[Status.INVALID],
        "not_converged": counts[Status.NOT_CONVERGED],
        "invalid": counts[Status.INVALID],
        "missing": store.points - counts.total(),
        "running": writer is not None,
        "checksums_verified": verified,
    }


def status_lines(status: dict[str, Any]) -> list[str]:
    axes = " x ".join(f"{name} {length:,}" for name, length in status["axes"].items())
    state = "stopped; run the sweep again to resume" if status["missing"] else "finished"
    flagged = "{flagged:,} ({not_converged:,} not converged, {invalid:,} invalid)".format(**status)
    lines = {
        "Workflow": status["workflow"],
        "Points": f"{status['points']:,}" + f" ({axes})" * bool(axes),
        "Done": f"{status['done']:,} ({1000 * status['done'] // status['points'] / 10:g}%)",
        "Flagged": flagged if status["flagged"] else "0",
        "Missing": f"{status['missing']:,}",
        "State": "running" if status["running"] else state,
    }
    return [f"{label:<10} {text}" for label, text in lines.items()]
