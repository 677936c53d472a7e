"""Computing a chunk that breaks the GPU, so as to find the points at fault and keep the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.engine.causes import RAISED, Raised
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.workload import STATUS
from gpuflow.outputs import Arrays, Output

_PARTS = 32  # each fault costs a new process, so the suspects are cut finely


class Caution(NamedTuple):
    suspects: tuple[int, ...] = ()  # the points of the last batch that broke the device
    culprits: tuple[tuple[int, str], ...] = ()  # the points that do so alone, with a traceback

    def after(self, error: DeviceLostError) -> "Caution":
        points = tuple(map(int, error.points))
        if len(points) > 1:
            return self._replace(suspects=points)
        return Caution(culprits=(*self.culprits, (points[0], error.traceback_text)))

    def computed(
        self, points: np.ndarray, compute: Callable[[np.ndarray], Arrays], outputs: Sequence[Output]
    ) -> Arrays:
        """`compute` takes positions among the points. A culprit is left with status 0."""
        arrays = {
            x.name: np.full((len(points), *x.shape), x.fill_value, x.dtype) for x in outputs
        } | {
            STATUS.name: np.zeros(len(points), STATUS.dtype),
            RAISED: np.empty(len(points), object),
        }
        is_suspect = np.isin(points, self.suspects)
        is_other = ~is_suspect
        for point, traceback in self.culprits:
            for position in np.flatnonzero(points == point):
                arrays[RAISED][position] = Raised("the GPU", traceback)
            is_other &= points != point
        parts = [*np.array_split(np.flatnonzero(is_suspect), _PARTS), np.flatnonzero(is_other)]
        for part in filter(len, parts):
            for name, values in compute(part).items():
                blank = np.zeros((len(points), *values.shape[1:]), values.dtype)
                arrays.setdefault(name, blank)[part] = values
        return arrays
