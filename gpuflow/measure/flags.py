"""A batch's results on the device, and the status of each point with its cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.dynamics.survey import Fault
from gpuflow.solution import Solution, Status, cause_codes, statuses

_FAULTS = {
    Fault.PERIOD_NOT_POSITIVE: "the period or the duration is not positive and finite",
    Fault.PERIODS_DISAGREE: "T, 2*pi/omega and the durations disagree",
    Fault.NEGATIVE_DURATION: "a duration is negative",
    Fault.NOT_HERMITIAN: "H is not Hermitian, or leaves the sector",
    Fault.NOT_PERIODIC: "the drive does not repeat with the period; see repeat and duration",
    Fault.NOT_FINITE: "an operator or a drive is NaN or Inf, or is cut through a degenerate level",
}
_TOO_MANY_STEPS = "it would need too many steps, and was not attempted"
_INACCURATE = "its error estimate is too large, and more steps do not lower it"


@dataclass
class Measured:
    """A `Solution` that is still on the device, where its levels can be put in order."""

    arrays: dict[str, Array]  # (points, ...)
    status: np.ndarray
    causes: np.ndarray
    vectors: MaybeArray = (
        None  # (points, n, k), in columns; they are needed only for tracking or labels
    )
    # By cause, masks (points, k) or (points, 1) of levels that no further steps would make right.
    # They give a good point status 2 once it is known that the level is kept.
    doubts: dict[str, Array] = field(default_factory=dict)
    stepped: int = 0
    interpolated: int = 0

    def on_host(self, names: Iterable[str], backend: Backend) -> Solution:
        status, causes = self.status, self.causes
        if self.doubts:
            masks = {cause: x.view(np.uint8).max(axis=1) > 0 for cause, x in self.doubts.items()}
            codes = cause_codes(masks, len(status), backend) * (status == Status.GOOD)
            status, causes = np.where(codes, np.uint8(Status.NOT_CONVERGED), status), causes + codes
        found = Solution.of({x: backend.to_host(self.arrays[x]) for x in names}, status, causes)
        found.stepped, found.interpolated = self.stepped, self.interpolated
        return found

    def spread(self, rows: np.ndarray, count: int, backend: Backend) -> "Measured":
        """As these rows of so many points. The others have status 0."""
        if np.array_equal(rows, np.arange(count)):
            return self
        source, (status, causes) = np.zeros(count, int), np.zeros((2, count), np.uint8)
        source[rows], status[rows], causes[rows] = np.arange(len(rows)), self.status, self.causes
        source = backend.xp.asarray(source)
        arrays, doubts = ({k: x[source] for k, x in y.items()} for y in (self.arrays, self.doubts))
        vectors = None if self.vectors is None else self.vectors[source]
        return Measured(arrays, status, causes, vectors, doubts, self.stepped)

    def put(self, rows: np.ndarray, new: "Measured", backend: Backend) -> None:
        """Replace the results at some of the points."""
        xp, on_device = backend.xp, backend.xp.asarray(rows)

        def replaced(old: Array, part: Array) -> Array:
            old = old.astype(np.result_type(old.dtype, part.dtype), copy=False)
            old[on_device] = part
            return old

        self.status[rows], self.causes[rows] = new.status, new.causes
        self.arrays = {name: replaced(x, new.arrays[name]) for name, x in self.arrays.items()}
        self.vectors = None if self.vectors is None else replaced(self.vectors, new.vectors)
        for cause, mask in new.doubts.items():
            self.doubts.setdefault(cause, xp.zeros((len(self.status), mask.shape[1]), bool))
        for cause, mask in self.doubts.items():
            mask[on_device] = new.doubts.get(cause, False)


class Flags:
    """What is found wrong with a batch of points. Each mask is kept under its cause, in words."""

    def __init__(self, error: Array, tolerance: float, backend: Backend) -> None:
        self.error, self._tolerance, self._backend = error, tolerance, backend
        self.converged = error <= tolerance
        self.invalid: dict[str, Array] = {}  # (points,): these give status 3
        self.explanations: dict[str, Array] = {}  # (points,): of an `error` that is too large
        self.doubts: dict[str, Array] = {}  # as `Measured` has them
        self._failures: dict[str, Array] = {}

    def require(self, holds: Array, cause: str) -> None:
        """Give status 2, with this cause, to the points where a result misses the tolerance."""
        self.converged = self.converged & holds
        self._failures[cause] = ~holds | self._failures.get(cause, False)

    def measured(
        self, arrays: dict[str, Array], fault: Array, vectors: MaybeArray = None
    ) -> Measured:
        """The arrays with `error`, and with statuses from these flags and each point's `Fault`."""
        backend, error = self._backend, self.error
        # A result means nothing where the point itself has failed so badly.
        invalid = {cause: mask & (error < 1) for cause, mask in self.invalid.items()}
        is_invalid = reduce(or_, invalid.values(), fault > Fault.UNRESOLVED.value)
        status, masks = statuses(is_invalid, ~self.converged, backend), {}
        if (status != Status.GOOD).any():
            masks = {cause: fault == kind.value for kind, cause in _FAULTS.items()} | invalid
            masks[_TOO_MANY_STEPS] = backend.xp.isinf(error)
            masks |= {
                **self.explanations,
                _INACCURATE: ~(error <= self._tolerance),
                **self._failures,
            }
        causes = cause_codes(masks, len(error), backend)
        return Measured(arrays | {"error": error}, status, causes, vectors, self.doubts)
