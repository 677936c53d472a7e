"""The map of x' = A(t) x across one segment, at a batch of points and a chosen resolution."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, any_of
from gpuflow.expr.drives import Drives
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Real
from gpuflow.floquet.linear_steps import RADAU_STAGES, Scaled, magnus, norms, radau
from gpuflow.floquet.slices import cut, time_ordered_products
from gpuflow.floquet.step_control import EPSILON
from gpuflow.floquet.system import Segment
from gpuflow.linalg import eigen

MOST_FIRST_STEPS = 2**18  # for one point in one segment
_FEWEST_STEPS = 4
_SAMPLES: Sequence[float] = (np.sqrt([2, 3, 5, 15]) % 1).tolist()  # as fractions of a slice
_DAMPED = 40  # a mode that falls behind by this many e-folds in a slice leaves no trace
_RADAU_COST = 25  # in Magnus steps, which also need finer steps for the same error
_COPIES = 40  # of a step's matrix that exist at once, generously


class Flow:
    """`terms` holds each drive's matrices (points, m, m), with the static ones under ONE.

    A proper is the leading `size` rows and columns. Any rows below only integrate over x.
    """

    def __init__(
        self,
        segment: Segment,
        terms: Mapping[Real, Array],
        size: int,
        usable: Array,
        points: Points,
    ) -> None:
        backend = self._backend = points.backend
        xp, self._count, self._size = backend.xp, len(points), size
        self._static = terms[ONE]
        self._drives = Drives([drive for drive in terms if drive != ONE])
        self._driven = [terms[drive] for drive in self._drives.functions]
        self._inputs = self._drives.inputs(points)
        start, duration = points.value(segment.start), points.value(segment.duration)
        slices, unresolved = cut(self._drives, self._inputs, start, duration, backend)
        slices = self._slices = slices.take(usable[slices.point])
        room = min(backend.block_bytes, backend.batch_bytes() // _COPIES)
        self._block = max(1, room // self._static[0].nbytes)

        tones = xp.zeros(len(slices.point))
        if self._drives.bandwidth is not None:
            tones = 2 * points.value(self._drives.bandwidth)[slices.point] * slices.width
        radians, self._stiff, self._shift = self._rates(tones)
        steps = xp.maximum(xp.ceil(radians + tones), _FEWEST_STEPS)
        self._exact = ~self._stiff & (not self._driven)
        self._first_steps = xp.where(self._exact, 1.0, steps)
        self.first_steps = slices.total(self._first_steps, self._count, xp)
        self.radians = slices.total(radians, self._count, xp)
        self.unresolved = unresolved | ~(self.first_steps <= MOST_FIRST_STEPS)

    def methods(self) -> set[str]:
        if not len(self._stiff):
            return set()
        used = {"sixth-order Magnus steps": ~self._stiff, "Radau IIA steps": self._stiff}
        return {name for name, slices in used.items() if any_of(slices)}

    def _at(self, point: Array, time: Array) -> Array:
        total = self._static[point]
        if not self._driven:
            return total
        values = self._drives.values(self._inputs[:, point], time, self._backend.xp)
        for f, matrices in zip(values, self._driven, strict=True):
            total += f[:, None, None] * matrices[point]
        return total

    def _over_slice(self, rows: Array, fraction: float) -> Array:
        """A proper at that fraction of some slices, times their widths."""
        point, start, width = self._slices.take(rows)
        found = self._at(point, start + fraction * width)[:, : self._size, : self._size]
        return found * width[:, None, None]

    def _rates(self, tones: Array) -> tuple[Array, Array, Array]:
        """For each slice: the radians that its steps must follow, if it is stiff, and its shift."""
        xp, count = self._backend.xp, len(tones)
        radians, stiff, shift = xp.zeros(count), xp.zeros(count, bool), xp.zeros(count)
        samples = _SAMPLES if self._driven else _SAMPLES[:1]
        for first in range(0, count, self._block):
            rows = xp.arange(first, min(first + self._block, count))
            for fraction in samples:
                a = self._over_slice(rows, fraction)
                a -= a.trace(0, 1, 2)[:, None, None] * (xp.eye(self._size) / self._size)
                a = a @ a
                radians[rows] = xp.maximum(radians[rows], norms(a @ a) ** 0.25)
            least = _RADAU_COST * (tones[rows] + _FEWEST_STEPS)
            if len(rows := rows[radians[rows] > least]):
                slow, shift[rows] = self._lasting_modes(rows, samples)
                stiff[rows] = radians[rows] > _RADAU_COST * (slow + tones[rows] + _FEWEST_STEPS)
                radians[rows] = xp.where(stiff[rows], slow, radians[rows])
        return radians, stiff, shift

    def _lasting_modes(self, rows: Array, samples: Sequence[float]) -> tuple[Array, Array]:
        """The radians of the modes that outlast these slices, and the mean growth of the first.

        An implicit method with too few steps would damp these, the same at any two resolutions.
        """
        xp = self._backend.xp
        stacks = (self._over_slice(rows, fraction) for fraction in samples)
        values = xp.stack(
            [eigen.solve(a, self._backend, "general", False, False).values for a in stacks]
        )
        leading = values.real.max(axis=2, keepdims=True)
        shift = leading.mean(axis=0)
        lasting = xp.where(values.real < leading - _DAMPED, 0, abs(values - shift))
        return lasting.max(axis=(0, 2)), shift[:, 0]

    def followed(self, so_far: Scaled, rows: Array, refinement: Array, run: int) -> Scaled:
        """Continue the maps of some points, with so many times the first number of steps."""
        xp = self._backend.xp
        position = xp.full(self._count, -1)
        position[rows] = xp.arange(len(rows))
        chosen = xp.flatnonzero(position[self._slices.point] >= 0)
        if not len(chosen):
            return so_far
        owner = position[self._slices.point[chosen]]
        growth = xp.where(self._exact[chosen], 1.0, refinement[owner])
        steps = xp.ceil(self._first_steps[chosen] * growth).astype(np.int64)
        ends = xp.cumsum(steps)
        total = int(ends[-1])
        length = max(1, self._block // RADAU_STAGES) if any_of(self._stiff) else self._block
        for first in range(0, total, length):
            number = xp.arange(first, min(first + length, total))
            parent = xp.searchsorted(ends, number, side="right")
            maps = self._steps(chosen[parent], number - (ends - steps)[parent], steps[parent], run)
            done, product = time_ordered_products(owner[parent], maps, xp)
            so_far[done] = product @ so_far[done]
        return so_far

    def _steps(self, slices: Array, number: Array, steps: Array, run: int) -> Scaled:
        """Each is the map of step `number` of a slice that is cut into `steps`."""
        xp, size = self._backend.xp, self._static.shape[1]
        point, start, width = self._slices.take(slices)
        width = width / steps

        def samples(rows: Array, factor: Array, fraction: float) -> Array:
            time = start[rows] + (number[rows] + fraction) * width[rows]
            return self._at(point[rows], time) * (width[rows, None, None] * factor)

        stiff = xp.flatnonzero(self._stiff[slices])
        if not len(stiff):
            return magnus(partial(samples, slice(None), 1.0), xp)
        maps = Scaled.identity(len(slices), size, self._static.dtype, xp)
        # Slow modes can be sensitive to the rounding of the large entries. Rounding them
        # differently in each run makes that a part of the estimated error.
        jitter = xp.asarray(
            1 + EPSILON * np.random.default_rng(run).choice([-2, 0, 2], (size, size))
        )
        shift = (self._shift[slices] / steps)[stiff]
        maps[stiff] = radau(partial(samples, stiff, jitter), shift, xp)
        if len(rest := xp.flatnonzero(~self._stiff[slices])):
            maps[rest] = magnus(partial(samples, rest, 1.0), xp)
        return maps
