"""Counting what has been done."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from gpuflow.engine.workload import Status


@dataclass
class Tally:
    """What one task, or a whole run, has done."""

    statuses: Counter[int] = field(default_factory=Counter)
    kept: int = 0  # points that an earlier run had finished
    reused: int = 0  # points copied from another store
    stepped: int = 0  # points computed in full by a solver that can also interpolate
    interpolated: int = 0
    first_flagged: dict[int, int] = field(default_factory=dict)  # a point for each bad status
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

    def count(self, points: np.ndarray, status: np.ndarray) -> None:
        for value, count in enumerate(np.bincount(status.ravel()).tolist()):
            if count:
                self.statuses[value] += count
                if value != Status.GOOD:
                    self._flag(value, int(points[status == value].min()))

    def add(self, other: "Tally") -> None:
        self.statuses += other.statuses
        self.kept += other.kept
        self.reused += other.reused
        self.stepped += other.stepped
        self.interpolated += other.interpolated
        for status, point in other.first_flagged.items():
            self._flag(status, point)
        self.devices |= other.devices
        self.solvers |= other.solvers
        self.versions |= other.versions

    def _flag(self, status: int, point: int) -> None:
        self.first_flagged[status] = min(point, self.first_flagged.get(status, point))
