"""The map of x' = A(t) x across one segment, at a batch of points and a chosen resolution."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Rows
from gpuflow.backends.exponential import Scaled
from gpuflow.backends.stacks import any_of
from gpuflow.dynamics.dissipative import runge_kutta, taylor
from gpuflow.dynamics.dissipative.balancing import in_units
from gpuflow.dynamics.dissipative.steps import RADAU_STAGES, magnus, radau
from gpuflow.dynamics.dissipative.stiffness import FEWEST_STEPS, MOST_FIRST_STEPS, StiffnessSurvey
from gpuflow.dynamics.slices import cut, time_ordered_products
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.drives import Drives
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Real

_COPIES = 40  # of a step's matrix that exist at once, generously
_SHADOW_ROUNDING = 8 * EPSILON
_SHADOW_UNDERFLOW = 1e-280  # of a matrix's norm
_SHADOW_PATTERNS = 1021


class SegmentIntegrator:
    """`terms` holds each drive's matrices (points, m, m), with the static ones under ONE.

    A proper is the leading `size` rows and columns. Any rows below only integrate over x.
    `can_amplify` says that a mode may grow, and with it an earlier rounding error.
    """

    def __init__(
        self,
        segment: Segment,
        terms: Mapping[Real, Array],
        size: int,
        usable: Array,
        can_amplify: bool,
        points: Points,
    ) -> None:
        backend = self._backend = points.backend
        xp, self._count = backend.xp, len(points)
        self._static, self.can_amplify = terms[ONE], can_amplify
        self._drives = Drives([drive for drive in terms if drive != ONE])
        self._driven = [terms[drive] for drive in self._drives.functions]
        self._inputs = self._drives.inputs(points)
        start, duration = points.value(segment.start), points.value(segment.duration)
        slices, unresolved = cut(self._drives, self._inputs, start, duration, backend)
        room = min(backend.block_bytes, backend.batch_bytes() // _COPIES)
        self._block = max(1, room // self._static[0].nbytes)

        bandwidth = self._drives.bandwidth
        survey = StiffnessSurvey(
            lambda point, time: self._at(point, time)[:, :size, :size],
            bool(self._driven),
            None if bandwidth is None else points.value(bandwidth),
            self._block,
            backend,
        )
        slices, rates = survey.rates(slices.take(usable[slices.point]), self._count)
        self._slices, self._stiff, self._shift = slices, rates.is_stiff, rates.shift
        steps = xp.maximum(xp.ceil(rates.radians + rates.for_drives), FEWEST_STEPS)
        is_constant = ~self._stiff & (not self._driven)
        # One step is exact for a constant A, but only several show what rounding does to it.
        self._exact = is_constant & (not can_amplify)
        self._first_steps = xp.where(is_constant, FEWEST_STEPS if can_amplify else 1.0, steps)
        shape = (2, _SHADOW_PATTERNS, self._static.shape[1])
        self._shadow_factors = xp.asarray(np.random.default_rng(0).standard_normal(shape))
        self.first_steps = slices.total(self._first_steps, self._count, xp)
        self.radians = slices.total(rates.radians, self._count, xp)
        self.unresolved = unresolved | ~(self.first_steps <= MOST_FIRST_STEPS)
        self._fused: runge_kutta.FusedSteps | None = None
        self._is_fused = xp.zeros(len(steps), bool)
        self._size, self._by_series = size, False

    def fuse(self, sparsity: runge_kutta.Sparsity, integrated: Sequence[Real]) -> None:
        """Give the kernel the points that are not stiff. It has no shadow: A must not amplify."""
        xp, terms = (
            self._backend.xp,
            dict(zip((*self._drives.functions, ONE), (*self._driven, self._static), strict=True)),
        )
        self._fused = runge_kutta.FusedSteps(
            sparsity, terms, integrated, self._drives, self._inputs, self._backend
        )
        is_unfit = self._stiff | (self._first_steps > runge_kutta.MOST_FIRST_STEPS)
        self._is_fused = (self._slices.total(1.0 * is_unfit, self._count, xp) == 0)[
            self._slices.point
        ]

    def use_series(self) -> None:
        """Take Taylor steps in place of Magnus steps. A must be real, and must not amplify."""
        if self._driven:
            xp, self._by_series = self._backend.xp, True
            fewer = xp.maximum(xp.ceil(self._first_steps / taylor.RADIANS_PER_STEP), 2)
            self._first_steps = xp.where(self._stiff, self._first_steps, fewer)

    def methods(self) -> set[str]:
        if not len(self._stiff):
            return set()
        used = {
            "Taylor steps" if self._by_series else "sixth-order Magnus steps": ~self._stiff
            & ~self._is_fused,
            "Radau IIA steps": self._stiff,
            "eighth-order Runge-Kutta steps in a fused CUDA kernel": self._is_fused,
        }
        return {name for name, slices in used.items() if any_of(slices)}

    def _at(self, point: Array, time: Array) -> Array:
        total = self._static[point]
        if not self._driven:
            return total
        values = self._drives.values(self._inputs[:, point], time, self._backend.xp)
        for f, matrices in zip(values, self._driven, strict=True):
            total += f[:, None, None] * matrices[point]
        return total

    def follow(
        self, maps: Scaled, shadow: Scaled | None, rows: Array, refinement: Array, run: int
    ) -> None:
        """Continue the maps of some points, with so many times the first number of steps.

        The shadow takes the same steps, each disturbed as rounding and underflow might.
        """
        xp = self._backend.xp
        position = xp.full(self._count, -1)
        position[rows] = xp.arange(len(rows))
        is_wanted = position[self._slices.point] >= 0
        if self._fused is not None:
            whole = xp.flatnonzero(is_wanted & self._is_fused)
            for some in (whole[k : k + self._count] for k in range(0, len(whole), self._count)):
                owner = position[self._slices.point[some]]
                steps = xp.ceil(self._first_steps[some] * refinement[owner]).astype(np.int64)
                _continue(maps, owner, self._fused.maps(self._slices.take(some), steps), xp)
        chosen = xp.flatnonzero(is_wanted & ~self._is_fused)
        if not len(chosen):
            return
        owner = position[self._slices.point[chosen]]
        growth = xp.where(self._exact[chosen], 1.0, refinement[owner])
        steps = xp.ceil(self._first_steps[chosen] * growth).astype(np.int64)
        ends = xp.cumsum(steps)
        total = int(ends[-1])
        length = max(1, self._block // RADAU_STAGES) if any_of(self._stiff) else self._block
        for first in range(0, total, length):
            number = xp.arange(first, min(first + length, total))
            parent = xp.searchsorted(ends, number, side="right")
            number -= (ends - steps)[parent]
            factors = self._steps(chosen[parent], number, steps[parent], run)
            if shadow is not None:
                _continue(shadow, owner[parent], self._disturbed(factors, number), xp)
            _continue(maps, owner[parent], factors, xp)

    def _disturbed(self, steps: Scaled, number: Array) -> Scaled:
        """Each entry changes in proportion to itself, so modes that nothing couples stay apart."""
        by_row, by_column = self._shadow_factors[:, number % _SHADOW_PATTERNS]
        noise = _SHADOW_ROUNDING * by_row[:, :, None] * by_column[:, None, :]
        return Scaled(steps.matrix * (1 + noise) + _SHADOW_UNDERFLOW, steps.log.copy())

    def _steps(self, slices: Array, number: Array, steps: Array, run: int) -> Scaled:
        """Each is the map of step `number` of a slice that is cut into `steps`."""
        xp, size = self._backend.xp, self._static.shape[1]
        point, start, width = whole = self._slices.take(slices)
        width, latest = width / steps, whole.inside(1.0, xp)

        def samples(rows: Rows, factor: Array | float, fraction: float) -> Array:
            time = xp.minimum(start[rows] + (number[rows] + fraction) * width[rows], latest[rows])
            return self._at(point[rows], time) * (width[rows, None, None] * factor)

        def explicit(rows: Rows) -> Scaled:
            if not self._by_series:
                return magnus(partial(samples, rows, 1.0), xp)
            own, h = point[rows], width[rows]
            times = start[rows] + (number[rows] + xp.asarray(taylor.FRACTIONS)[:, None]) * h
            matrices = [x[own] * h[:, None, None] for x in (self._static, *self._driven)]
            drives = self._drives.values(self._inputs[:, own], times, xp)
            return taylor.steps(matrices, drives, self._size, xp)

        stiff = xp.flatnonzero(self._stiff[slices])
        if not len(stiff):
            return explicit(slice(None))
        maps = Scaled.identity(len(slices), size, self._static.dtype, xp)
        # Slow modes can be sensitive to the rounding of the large entries. Rounding them
        # differently in each run makes that a part of the estimated error.
        roundings = np.random.default_rng(run).choice([-2, 0, 2], (size, size))
        jitter = xp.asarray(1 + EPSILON * roundings)
        shift = (self._shift[slices] / steps)[stiff]
        maps[stiff] = radau(partial(samples, stiff, jitter), shift, xp)
        if len(rest := xp.flatnonzero(~self._stiff[slices])):
            maps[rest] = explicit(rest)
        return maps


def integrators_of(
    system: System,
    rows: Mapping[Real, Array] | None,
    units: Array | None,
    sparsities: Mapping[Segment, runge_kutta.Sparsity | None],
    usable: Array,
    points: Points,
) -> tuple[list[SegmentIntegrator], Scaled]:
    """One for each segment, and the map before the first.

    A Lindblad equation has `rows` to go below each drive's matrix, and any other has `units`.
    """
    xp, size = points.backend.xp, system.size
    whole = size + max((x.shape[-2] for x in (rows or {}).values()), default=0)
    own = [
        {drive: points.matrix(matrix) for drive, matrix in segment.matrices.items()}
        for segment in system.segments
    ]
    dtype = np.result_type(float, *{x.dtype for terms in own for x in terms.values()})

    def integrator(segment: Segment, matrices: dict[Real, Array]) -> SegmentIntegrator:
        below = {} if rows is None or segment.is_kick else rows
        drives = dict.fromkeys((ONE, *matrices, *below))
        terms = {drive: xp.zeros((len(points), whole, whole), dtype) for drive in drives}
        for drive, matrix in matrices.items():
            terms[drive][:, :size, :size] = matrix if units is None else in_units(matrix, units)
        for drive, values in below.items():
            terms[drive][:, size:, :size] = values
        found = SegmentIntegrator(segment, terms, size, usable, rows is None, points)
        if sparsity := sparsities.get(segment):
            found.fuse(sparsity, list(below))
        return found

    integrators = [integrator(*pair) for pair in zip(system.segments, own, strict=True)]
    return integrators, Scaled.identity(len(points), whole, dtype, xp)


def _continue(maps: Scaled, owner: Array, factors: Scaled, xp: ArrayModule) -> None:
    done, product = time_ordered_products(owner, factors, xp)
    maps[done] = product @ maps[done]
