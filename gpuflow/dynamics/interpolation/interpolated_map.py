"""Interpolating at batches of points, from patches that are planned and stepped when first met."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.dynamics.interpolation.boxes import Box, Selection, halves, volume
from gpuflow.dynamics.interpolation.costs import NodeStepper, SweepCosts
from gpuflow.dynamics.interpolation.patches import Patch, UnfitError
from gpuflow.dynamics.interpolation.planning import Halves, NodePlan, Planner, Region
from gpuflow.dynamics.period_map import MAP, PeriodMap
from gpuflow.dynamics.propagation import Estimate, Propagation
from gpuflow.expr.points import Points

_MORE_NODES = 1.25  # along an axis, when the inside of a box needs more than its edges did
_TRIES = 3
_WASTE, _FEW_POINTS = 2.5, 64  # a box may hold so many more points than are wanted of it
_TABLES_KEPT = 1.5  # times the most that one row of the grid needs
_BYTES_PER_NUMBER = 32  # with its temporaries


class _Part(NamedTuple):
    rows: Array  # (count,): which of the batch's points these are
    arrays: dict[str, Estimate]
    is_symmetric: Array  # (count,): the map equals its transpose


class InterpolatedMap(PeriodMap):
    """Any other map, by Chebyshev interpolation in the axes. Threads may share it."""

    def __init__(self, stepped: PeriodMap, costs: SweepCosts) -> None:
        super().__init__(stepped.system, stepped.tolerance, stepped.backend, stepped.readouts)
        self._stepper, (grid, self._order, *_) = NodeStepper(stepped, costs), costs
        self._grid = grid
        self._whole = Region(tuple(map(range, grid.shape)), self._stepper.tuning.table_bytes, {})
        self._plans: dict[Box, NodePlan | Halves | None] = {}
        self._patches: OrderedDict[Box, Patch] = OrderedDict()  # the most recently used last
        self._lock = threading.Lock()

    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        """A map that is asked for at all of some points is stepped."""
        return self._stepper.map.at(points, tolerance)

    def batches(self, points: Points) -> Iterator[tuple[np.ndarray, Propagation]]:
        """At those of the points that lie on the grid, in a patch that meets the tolerance."""
        xp = self.backend.xp
        if points.grid.stand_ins or self._resolved(self._whole) is None:
            return
        indices = [points.index(axis) for axis in self._grid.axes]
        parts = list(self._within(self._whole, Selection.of(xp.arange(len(points)), indices, xp)))
        if len(parts) > 1:
            rows, arrays, is_symmetric = zip(*parts, strict=True)
            joined = {
                name: Estimate(*map(xp.concatenate, zip(*(x[name] for x in arrays), strict=True)))
                for name in arrays[0]
            }
            parts = [_Part(xp.concatenate(rows), joined, xp.concatenate(is_symmetric))]
        for part in parts:
            found = self._stepper.map.interpolated(points.take(part.rows), *part[1:])
            yield self.backend.to_host(part.rows), found

    def take_node_count(self) -> int:
        """The nodes that have been stepped since this was last called."""
        with self._lock:
            count, self._stepper.count = self._stepper.count, 0
        return count

    def _within(self, region: Region, wanted: Selection) -> Iterator[_Part]:
        found = self._resolved(region)
        if isinstance(found, Patch):
            yield from self._from(found, wanted)
        elif found is not None:
            for half in found.regions:
                if (some := wanted.within(half.box, found.axis, self.backend.xp)) is not None:
                    yield from self._within(half, some)

    def _from(self, patch: Patch, wanted: Selection) -> Iterator[_Part]:
        """Whole boxes are cheap to interpolate, so the points are cut into nearly full ones."""
        xp, box, count = self.backend.xp, wanted.box, len(wanted.rows)
        is_sparse = volume(box) > _WASTE * count + min(count, _FEW_POINTS)
        is_large = _BYTES_PER_NUMBER * patch.work(box) > self.backend.batch_bytes()
        if is_sparse or (is_large and volume(box) > 1):
            axis = next(k for k in self._order if len(box[k]) > 1)
            for half in halves(box, axis):
                if (some := wanted.within(half, axis, xp)) is not None:
                    yield from self._from(patch, some)
            return
        arrays, places, rows = patch.on(box), wanted.places(), wanted.rows
        is_useful = arrays[MAP].error[places] <= patch.most_allowed
        if count < volume(box) or len(xp.flatnonzero(~is_useful | (places != xp.arange(count)))):
            kept = xp.flatnonzero(is_useful)
            places, rows = places[kept], rows[kept]
            arrays = {k: Estimate(x.values[places], x.error[places]) for k, x in arrays.items()}
        if len(rows):
            yield _Part(rows, arrays, xp.full(len(rows), patch.is_symmetric))

    def _resolved(self, region: Region) -> Patch | Halves | None:
        box = region.box
        with self._lock:
            if box not in self._plans:
                self._plans[box] = self._plan(region)
            if not isinstance(plan := self._plans[box], NodePlan):
                return plan
            if box not in self._patches:
                self._keep(box, Patch(plan, self._stepper, self.backend))
            self._patches.move_to_end(box)
            return self._patches[box]

    def _plan(self, region: Region) -> NodePlan | Halves | None:
        """A design counts only once its patch has been stepped, and has met the tolerance."""
        planner = Planner(region, self._stepper, self._grid, self._order, self.backend)
        plan, tries = planner.plan(), _TRIES
        while isinstance(plan, NodePlan):
            counts, tries = dict(plan.nodes.counts), tries - 1
            try:
                self._keep(region.box, Patch(plan, self._stepper, self.backend))
            except UnfitError as unfit:
                if not unfit.is_local:
                    return None
                if not (tries and unfit.axes):
                    return planner.halved(
                        max(unfit.axes or counts, key=lambda k: len(region.box[k]))
                    )
                more = {axis: math.ceil(_MORE_NODES * counts[axis]) + 1 for axis in unfit.axes}
                plan = planner.with_nodes(counts | more)
            else:
                break
        return plan

    def _keep(self, box: Box, patch: Patch) -> None:
        room = _TABLES_KEPT * self._whole.table_bytes - patch.nbytes
        while self._patches and sum(x.nbytes for x in self._patches.values()) > room:
            self._patches.popitem(last=False)
        self._patches[box] = patch
