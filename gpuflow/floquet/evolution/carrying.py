"""States carried from period to period, with no matrix."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.progress import Progress
from gpuflow.floquet.evolution.pieces import Pieces
from gpuflow.floquet.large.stretch import Motion, Stretch

_KEPT_ENTRIES = 2**24  # of the pieces' diagonals; more are made anew in each period


class Carrier:
    def __init__(
        self, motion: Motion, periods: np.ndarray, pieces: Pieces | None, tolerance: float
    ) -> None:
        self._motion, self._periods, self._tolerance = motion, periods.tolist(), tolerance
        last, self._count = self._periods[-1], pieces.count if pieces else 0
        self._period = motion.stretch(motion.period, tolerance / 2 / max(last, 1))
        self.error = last * self._period.error if last else np.zeros(len(motion.points))
        if pieces is not None:
            value, shape = pieces.of(motion.points).value, (len(motion.points), pieces.count)
            self._spans = [
                (k, value(x.start).reshape(shape), value(x.duration).reshape(shape))
                for k, x in enumerate(pieces.system.segments)
            ]

    def _piece(self, number: int) -> Stretch:
        spans = [(k, start[:, number], duration[:, number]) for k, start, duration in self._spans]
        return self._motion.stretch(spans, self._tolerance / 4 / self._count)

    def follow(self, states: Array) -> Iterator[Array]:
        """The states (points, 1, n) at each stored time. `error` is whole after the last."""
        periods, count, period = self._periods, self._count, self._period
        piece = cache(self._piece) if count * states.size <= _KEPT_ENTRIES else self._piece
        work = period.work * (periods[-1] + len(periods) * bool(count))
        progress, now = Progress(len(states), work, self._motion.backend), 0
        for stored in periods:
            for _ in range(stored - now):
                states = period.apply(states, progress)
            yield (inner := states)
            for stretch in map(piece, range(count)):
                self.error = self.error + stretch.error * (stored == periods[0])
                yield (inner := stretch.apply(inner, progress))
            now = stored
