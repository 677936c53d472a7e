"""The times at which an evolution is looked at."""

import math
from typing import NamedTuple

import numpy as np

_WATCHED_PERIODS, _WATCHED_TIMES = 32, 8  # the times are in each of those periods
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and in step with no revival


class Schedule(NamedTuple):
    """Evenly spaced times in some periods. In the `stored` ones, every `stride`-th is stored."""

    periods: np.ndarray  # rising
    times: int
    stored: np.ndarray  # places among the periods
    stride: int = 1

    @classmethod
    def storing(cls, periods: np.ndarray, times: int) -> "Schedule":
        return cls(periods, times, np.arange(len(periods)))

    def watching(self) -> "Schedule":
        """With times in between, since a state can reach a ladder's cut and leave it again."""
        last, stride = int(self.periods[-1]), math.ceil(_WATCHED_TIMES / self.times)
        more = np.arange(min(last, _WATCHED_PERIODS))
        if last > _WATCHED_PERIODS:
            more = (more * _GOLDEN % 1 * last).astype(int)
        periods = np.union1d(self.periods, more)
        return Schedule(
            periods, self.times * stride, np.searchsorted(periods, self.periods), stride
        )

    @property
    def stored_times(self) -> int:
        """In each stored period."""
        return self.times // self.stride

    def periods_with(self, time: int) -> int:
        """How many of the periods have this time. Nothing after the last stored one counts."""
        return len(self.periods) - (time > self.times - self.stride)
