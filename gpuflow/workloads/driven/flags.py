"""The status of each solved point, and its cause."""

from gpuflow.backends.base import Array
from gpuflow.engine.causes import cause_codes
from gpuflow.engine.workload import Status, statuses
from gpuflow.floquet.results.base import Solution
from gpuflow.floquet.survey import Fault
from gpuflow.workloads.common.levels import Levels

_FAULTS = {
    Fault.PERIOD_NOT_POSITIVE: "the period is not positive and finite",
    Fault.PERIODS_DISAGREE: "T, 2*pi/omega and the durations disagree",
    Fault.NEGATIVE_DURATION: "a duration is negative",
    Fault.NOT_HERMITIAN: "H is not Hermitian, or leaves the sector",
    Fault.NOT_PERIODIC: "the drive does not repeat with the period; see the key repeat",
    Fault.NOT_FINITE: "an operator or a drive is NaN or Inf, or is cut through a degenerate level",
}
_TOO_MANY_STEPS = "it would need too many steps, and was not attempted"
_INACCURATE = "its error estimate is too large, and more steps do not lower it"


def flagged(arrays: dict[str, Array], solution: Solution, fault: Array, tolerance: float) -> Levels:
    """The arrays with their statuses and causes, from each point's `Fault` and the results."""
    backend, count = solution.points.backend, len(solution.points)
    # A result means nothing where the point itself has failed so badly.
    faults = {cause: mask & (solution.error < 1) for cause, mask in solution.faults.items()}
    invalid = fault > Fault.UNRESOLVED.value
    for mask in faults.values():
        invalid |= mask
    status = statuses(invalid, ~solution.converged, backend)
    masks = {}
    if (status != Status.GOOD).any():
        masks = {cause: fault == kind.value for kind, cause in _FAULTS.items()} | faults
        masks[_TOO_MANY_STEPS] = backend.xp.isinf(solution.error)
        masks |= {**solution.explanations, _INACCURATE: ~(solution.error <= tolerance)}
        masks |= solution.failures
    return Levels(
        arrays, status, solution.modes, cause_codes(masks, count, backend), solution.doubts
    )
