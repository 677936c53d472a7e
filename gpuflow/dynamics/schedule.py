"""The times at which an evolution is looked at."""

import math
from typing import NamedTuple

import numpy as np

_WATCHED_PERIODS, _WATCHED_TIMES = 32, 8  # the times are in each of those periods
_STEPS_BETWEEN_WATCHES = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and in step with no revival


class Schedule(NamedTuple):
    """The same times in each of some periods. An evolution that does not repeat is one period."""

    periods: np.ndarray  # rising
    fractions: np.ndarray  # of a period, rising from 0 to at most 1
    stored_periods: np.ndarray  # some of the periods
    stored_times: np.ndarray  # places among the fractions

    @classmethod
    def storing(cls, periods: np.ndarray, fractions: np.ndarray) -> "Schedule":
        from_the_start = np.union1d([0.0], fractions)
        return cls(periods, from_the_start, periods, np.searchsorted(from_the_start, fractions))

    def watching(self, steps: float) -> "Schedule":
        """With times in between, since a state can reach a ladder's cut and leave it again.

        A single period of so many steps gets as many looks as many short ones would.
        """
        last, count = int(self.periods[-1]), _WATCHED_TIMES
        more = np.arange(min(last, _WATCHED_PERIODS))
        if last > _WATCHED_PERIODS:
            more = (more * _GOLDEN % 1 * last).astype(int)
        if last <= 1:
            count = int(np.clip(steps / _STEPS_BETWEEN_WATCHES, count, count * _WATCHED_PERIODS))
        ends = np.union1d(self.fractions, [1.0]) if last else self.fractions
        parts = np.ceil(np.diff(ends) * count - 1e-9).astype(int)
        between = [
            np.linspace(start, end, number, endpoint=False)
            for start, end, number in zip(ends, ends[1:], parts, strict=False)
        ]
        fractions = np.unique(np.concatenate([self.fractions, *between]))
        stored = np.searchsorted(fractions, self.fractions[self.stored_times])
        return Schedule(np.union1d(self.periods, more), fractions, self.stored_periods, stored)

    @property
    def times(self) -> int:
        """In each period."""
        return len(self.fractions)

    @property
    def stores_inside(self) -> bool:
        """Whether a stored time is not the start of a period."""
        return bool(self.stored_times[-1])

    @property
    def length(self) -> float:
        """Up to the last stored time, in periods."""
        return int(self.periods[-1]) + float(self.fractions[self.stored_times[-1]])

    def periods_with(self, time: int) -> int:
        """How many of the periods have this time. Nothing after the last stored one counts."""
        return len(self.periods) - int(time > self.stored_times[-1])
