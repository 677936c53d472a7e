"""Counting what has been done."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuflow.outputs import Output
from gpuflow.solution import Solution, Status, cause_text


class Flagged(NamedTuple):
    points: int
    first: int


class Failed(NamedTuple):
    """Points at which a user's function raised."""

    points: int
    first: int
    traceback: str  # at the first

    def joined(self, other: "Failed") -> "Failed":
        earlier = self if self.first <= other.first else other
        return earlier._replace(points=self.points + other.points)


class Doubt(NamedTuple):
    """The smallest value that a result has at a good point, if that is a cause for doubt."""

    value: float
    point: int
    entry: int


class Share(NamedTuple):
    """What one GPU has computed, between two times on its machine's clock."""

    points: int
    first: float
    last: float

    def joined(self, other: "Share") -> "Share":
        points = self.points + other.points
        return Share(points, min(self.first, other.first), max(self.last, other.last))


@dataclass
class Tally:
    """What one task, or a whole run, has done."""

    statuses: Counter[int] = field(default_factory=Counter)
    kept: int = 0  # points that an earlier run had finished
    reused: int = 0  # points copied from another store
    changed: int = 0  # points that were neither kept nor reused, since their input differs
    stepped: int = 0  # points computed in full by a solver that can also interpolate
    interpolated: int = 0
    flags: dict[tuple[int, str], Flagged] = field(default_factory=dict)  # by status and cause
    remarks: Counter[str] = field(default_factory=Counter)  # on searches that ended well
    failed: dict[str, Failed] = field(default_factory=dict)  # by the exception's place
    doubts: dict[str, Doubt] = field(default_factory=dict)  # by the result's name
    shares: dict[str, Share] = field(default_factory=dict)  # by the GPU's name
    devices: set[str] = field(default_factory=set)
    solvers: set[str] = field(default_factory=set)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def done(self) -> int:
        return self.statuses.total()

    @property
    def computed(self) -> int:
        return self.done - self.kept - self.reused

    @property
    def flagged(self) -> int:
        return self.done - self.statuses[Status.GOOD]

    @property
    def interpolation(self) -> str | None:
        """How it was used, in words, if it was."""
        if not self.interpolated:
            return None
        return f"{self.stepped:,} points stepped, {self.interpolated:,} interpolated"

    @classmethod
    def of(cls, points: np.ndarray, chunk: Solution, outputs: Sequence[Output]) -> "Tally":
        """Count one chunk, whose points have these numbers."""
        tally, status = cls(), chunk.status
        counts = {x.value: int(np.count_nonzero(status == x.value)) for x in Status if x}
        tally.statuses = +Counter(counts)
        if chunk.origin.any():
            _, tally.kept, tally.reused, tally.changed = np.bincount(
                chunk.origin.ravel(), minlength=4
            ).tolist()
        for point in points[status == 0].tolist() if tally.done < status.size else ():
            place, traceback = chunk.raised[point]
            tally._add_failed(place, Failed(1, point, traceback))
        if tally.flagged:
            codes, is_flagged = chunk.causes, status > Status.GOOD
            for value, code in np.unique([status[is_flagged], codes[is_flagged]], axis=1).T:
                found = points[(status == value) & (codes == code)]
                tally.flags[int(value), cause_text(code)] = Flagged(len(found), int(found.min()))
        if chunk.causes.any():
            tally.remarks.update(map(cause_text, chunk.causes[(status == 1) & (chunk.causes > 0)]))
        for output in (x for x in outputs if x.doubtful_below is not None):
            values = chunk.results[output.name].reshape(points.size, -1)
            if tally.flagged:
                values = np.where(status.reshape(-1, 1) == Status.GOOD, values, np.inf)
            row, entry = divmod(int(values.argmin()), values.shape[1])
            if values[row, entry] < output.doubtful_below:
                tally.doubts[output.name] = Doubt(
                    float(values[row, entry]), int(points.flat[row]), entry
                )
        return tally

    def _add_failed(self, place: str, failed: Failed) -> None:
        self.failed[place] = failed.joined(self.failed[place]) if place in self.failed else failed

    def add(self, other: "Tally") -> None:
        self.statuses += other.statuses
        self.remarks += other.remarks
        self.kept += other.kept
        self.reused += other.reused
        self.changed += other.changed
        self.stepped += other.stepped
        self.interpolated += other.interpolated
        for kind, flagged in other.flags.items():
            earlier = self.flags.get(kind, Flagged(0, flagged.first))
            self.flags[kind] = Flagged(
                earlier.points + flagged.points, min(earlier.first, flagged.first)
            )
        for place, failed in other.failed.items():
            self._add_failed(place, failed)
        for name, doubt in other.doubts.items():
            self.doubts[name] = min(doubt, self.doubts.get(name, doubt))
        for gpu, share in other.shares.items():
            self.shares[gpu] = share.joined(self.shares[gpu]) if gpu in self.shares else share
        self.devices |= other.devices
        self.solvers |= other.solvers
        self.versions |= other.versions
