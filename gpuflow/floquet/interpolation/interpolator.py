"""Interpolating at batches of points, from patches that are planned and stepped when first met."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuflow.backends.base import Array, Backend
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.floquet.interpolation.boxes import Box, Selection, halves, volume
from gpuflow.floquet.interpolation.patches import Patch, UnfitError
from gpuflow.floquet.interpolation.planning import Design, Halves, Planner, Region
from gpuflow.floquet.interpolation.source import MAP, Costs, Estimate, Source

_MORE_NODES = 1.25  # along an axis, when the inside of a box needs more than its edges did
_TRIES = 3
_WASTE, _FEW_POINTS = 2.5, 64  # a box may hold so many more points than are wanted of it
_TABLES_KEPT = 1.5  # times the most that one row of the grid needs
_BYTES_PER_NUMBER = 32  # with its temporaries


class Interpolated(NamedTuple):
    rows: Array  # (count,): which of the batch's points these are
    arrays: dict[str, Estimate]
    is_symmetric: Array  # (count,): the map equals its transpose


class Interpolator:
    """Built once on each worker. Its threads may use it at the same time."""

    def __init__(self, source: Source, grid: Grid, order: Sequence[int], backend: Backend) -> None:
        """`order` lists the axes from slowest to fastest, as the chunks do."""
        self._source, self._grid, self._backend = source, grid, backend
        self._order = order
        self._whole = Region(tuple(map(range, grid.shape)), Costs.on(backend).table_bytes, {})
        self._plans: dict[Box, Design | Halves | None] = {}
        self._patches: OrderedDict[Box, Patch] = OrderedDict()  # the most recently used last
        self._lock = threading.Lock()

    def at(self, points: Points) -> Interpolated | None:
        """At those of the points that can be interpolated; None if there are none."""
        xp = self._backend.xp
        if self._resolved(self._whole) is None:
            return None
        indices = [points.index(axis) for axis in self._grid.axes]
        parts = list(self._within(self._whole, Selection.of(xp.arange(len(points)), indices, xp)))
        if len(parts) < 2:
            return parts[0] if parts else None
        rows, arrays, is_symmetric = zip(*parts, strict=True)
        joined = {
            name: Estimate(*map(xp.concatenate, zip(*(x[name] for x in arrays), strict=True)))
            for name in arrays[0]
        }
        return Interpolated(xp.concatenate(rows), joined, xp.concatenate(is_symmetric))

    def _within(self, region: Region, wanted: Selection) -> Iterator[Interpolated]:
        found = self._resolved(region)
        if isinstance(found, Patch):
            yield from self._from(found, wanted)
        elif found is not None:
            for half in found.regions:
                if (some := wanted.within(half.box, found.axis, self._backend.xp)) is not None:
                    yield from self._within(half, some)

    def _from(self, patch: Patch, wanted: Selection) -> Iterator[Interpolated]:
        """Whole boxes are cheap to interpolate, so the points are cut into nearly full ones."""
        xp, box, count = self._backend.xp, wanted.box, len(wanted.rows)
        is_sparse = volume(box) > _WASTE * count + min(count, _FEW_POINTS)
        is_large = _BYTES_PER_NUMBER * patch.work(box) > self._backend.batch_bytes()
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
            yield Interpolated(rows, arrays, xp.full(len(rows), patch.is_symmetric))

    def _resolved(self, region: Region) -> Patch | Halves | None:
        box = region.box
        with self._lock:
            if box not in self._plans:
                self._plans[box] = self._plan(region)
            if not isinstance(plan := self._plans[box], Design):
                return plan
            if box not in self._patches:
                self._keep(box, Patch(plan, self._source, self._backend))
            self._patches.move_to_end(box)
            return self._patches[box]

    def _plan(self, region: Region) -> Design | Halves | None:
        """A design counts only once its patch has been stepped, and has met the tolerance."""
        planner = Planner(region, self._source, self._grid, self._order, self._backend)
        plan, tries = planner.plan(), _TRIES
        while isinstance(plan, Design):
            counts, tries = dict(plan.nodes.counts), tries - 1
            try:
                self._keep(region.box, Patch(plan, self._source, self._backend))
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
