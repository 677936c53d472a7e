"""Computing a chunk that breaks the GPU, so as to find the points at fault and keep the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.workload import Batch
from gpuflow.outputs import Output
from gpuflow.solution import Raised, Solution

_PARTS = 32  # each fault costs a new process, so the suspects are cut finely


class FaultSearch(NamedTuple):
    suspects: tuple[int, ...] = ()  # the points of the last batch that broke the device
    culprits: tuple[tuple[int, str], ...] = ()  # the points that do so alone, with a traceback

    def after(self, error: DeviceLostError) -> "FaultSearch":
        points = tuple(map(int, error.points))
        if len(points) > 1:
            return self._replace(suspects=points)
        return FaultSearch(culprits=(*self.culprits, (points[0], error.traceback_text)))

    def computed(
        self, batch: Batch, compute: Callable[[Batch], Solution], outputs: Sequence[Output]
    ) -> Solution:
        """The suspects come first, a few at a time. A culprit is left with status 0."""
        solution, points = Solution.blank(outputs, len(batch.points)), batch.points
        solution.raised = {point: Raised("the GPU", text) for point, text in self.culprits}
        is_suspect = np.isin(points, self.suspects)
        is_other = ~is_suspect & ~np.isin(points, list(solution.raised))
        parts = [*np.array_split(np.flatnonzero(is_suspect), _PARTS), np.flatnonzero(is_other)]
        for rows in filter(len, parts):
            solution.put(rows, found := compute(batch.take(rows)))
            solution.origin[rows] = found.origin
        return solution
