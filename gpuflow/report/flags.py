"""What a run's summary says about points that cannot be taken at face value."""

import numpy as np

from gpuflow.engine.tally import Tally
from gpuflow.engine.workload import Workload
from gpuflow.solution import Status
from gpuflow.text import counted

_MEANINGS = {
    Status.NOT_CONVERGED: "did not reach the tolerance (status 2)",
    Status.INVALID: "invalid (status 3)",
}
_USUAL_CAUSES = {
    Status.NOT_CONVERGED: "the solver did not converge",
    Status.INVALID: "an input is NaN or Inf, or is not what the workflow says it is",
}
_NOT_RECORDED = (
    "a store does not record why; --reuse into a new output computes these again and says"
)


def flag_lines(tally: Tally, workload: Workload) -> list[str]:
    """One for each cause."""
    lines = []
    for (value, cause), (count, point) in sorted(tally.flags.items()):
        status, where = Status(value), workload.describe(point)
        cause = cause or (_NOT_RECORDED if tally.kept else _USUAL_CAUSES[status])
        first = f", first at {where}" if where else ""
        lines.append(f"{counted(count, 'point')} {_MEANINGS[status]}{first}: {cause}")
    return lines


def doubt_lines(tally: Tally, workload: Workload) -> list[str]:
    lines = [f"{n:,} search{'es' * (n > 1)} {remark}" for remark, n in tally.remarks.items()]
    for output in (x for x in workload.outputs if x.name in tally.doubts):
        value, point, entry = tally.doubts[output.name]
        indices = dict(zip(output.sizes, np.unravel_index(entry, output.shape), strict=True))
        place = [f"{dim} {index}" for dim, index in indices.items()]
        for label in (x for x in workload.coordinates if x.dims and x.dims[0] in indices):
            place.append(f"({label.name} {label.values(np.array([indices[label.dims[0]]]))[0]})")
        where = workload.describe(point)
        lines.append(
            f"the smallest {output.name} is {value:.2g}, for {' '.join(place)}"
            + (f" at {where}" if where else "")
        )
    return lines
