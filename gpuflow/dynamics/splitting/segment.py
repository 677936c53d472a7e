"""The propagator of one segment, at a batch of points."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend
from gpuflow.backends.stacks import all_of, any_of, dagger, matmul
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.slices import Slices, time_ordered_products
from gpuflow.dynamics.splitting.array_stepper import ArrayStepper
from gpuflow.dynamics.splitting.fused_stepper import FusedStepper, Structure
from gpuflow.dynamics.splitting.parts import Basis, changed_basis
from gpuflow.dynamics.splitting.paths import Path
from gpuflow.dynamics.splitting.schemes import SIXTH_ORDER, TENTH_ORDER, Scheme
from gpuflow.dynamics.splitting.splitter import Split, Splitter
from gpuflow.dynamics.splitting.step_control import PROBES, StepControl, Stepper, StepRequirements
from gpuflow.dynamics.survey import Fault, Survey, Surveyor
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points

_TIGHT_TOLERANCE = 1e-9  # from here down, tenth order takes fewer stages than sixth
_MOST_EXACT_STEPS = 2**22
_MOST_STAGES = 10 * 2**22  # for one point in one segment
# Of the fastest phase. Ten stages alias what turns by 2π in them, and below that their error falls
# steadily. The steps that are kept are at least twice as many as the first.
_RADIANS_PER_FIRST_STAGE = 0.8
_FEWEST_STAGES = 30
_FIRST_STAGES_PER_SLICE = 640  # a longer stretch is cut up, and its pieces run side by side
_MOST_PIECES = 1024
_MOST_GROWTH = 64  # from the first step count; a slice that needs more is not converging
_COPIES = 6  # of a slice's matrix that exist at once

_Settle = Callable[[Stepper, Slices, StepRequirements], tuple[Array, Array, Array]]


class SegmentPropagator:
    """Built once on each worker. `tolerance` is this segment's share. It adds to `methods`.

    A path that `is_followed` is taken in many short stretches, which only short steps suit.
    """

    def __init__(
        self,
        system: System,
        segment: Segment,
        tolerance: float,
        backend: Backend,
        methods: set[str],
        is_followed: bool = False,
    ) -> None:
        self._system, self._methods = system, methods
        self._segment, self._tolerance, self._backend = segment, tolerance, backend
        self._size = segment.hamiltonian.size
        self._surveyor = Surveyor(segment, tolerance)
        self._splitter = Splitter(segment, backend)
        self._controls = {
            x: StepControl(x, self._size, self._splitter.part_count, backend)
            for x in (SIXTH_ORDER, TENTH_ORDER)
        }
        # Without probes the finer run is kept, and trusting that takes the steadier method.
        self._may_take_long_steps = self._size > PROBES and not is_followed
        self.is_exact = not len(segment.drives)
        methods |= {"exact exponentials"} if self.is_exact else set()

    def after(
        self,
        earlier: Array | None,
        points: Points,
        tightening: Array | float | None = 1.0,
        fraction: float = 1.0,
    ) -> Propagation:
        """U V, where i dU/dt = H(t) U and V (points, n, n) is an earlier propagator, or None for 1.

        `tightening` (points,) is a factor on the tolerance. None asks for rough steps, whose error
        is not counted. A segment without a drive may be cut short to a fraction of its duration.
        """
        xp, scheme, is_rough = self._backend.xp, self.scheme_for(tightening), tightening is None
        tightening = 0.0 if tightening is None else tightening
        survey, split = self._surveyor.survey(points, tightening), self._splitter.split(points)
        duration = fraction * points.value(self._segment.duration)
        error = survey.neglected + EPSILON * (2 * abs(split.offset) * duration + self._size**0.5)
        if self.is_exact:
            (row,) = split.rows
            error += (4 * EPSILON * abs(row.levels).max(axis=1) + row.slack) * duration
            radians = xp.ptp(row.levels, axis=1)[survey.slices.point] * survey.slices.width
            steps = xp.ceil(xp.fmin(radians, _MOST_EXACT_STEPS)).astype(np.int64) + 1
            path = self._path(SIXTH_ORDER, points, split, survey, survey.slices, steps)
            factors = split.basis if isinstance(split.basis, tuple) else [split.basis]
            symmetric = xp.full(len(points), all(x is None or x.dtype.kind == "f" for x in factors))
            matrix, fault = path.evolved(earlier, duration, xp), survey.fault
        else:
            settle = self._controls[scheme].rough if is_rough else self._controls[scheme].settle
            matrix, error, fault, path = self._integrate(
                scheme, points, survey, split, error, tightening * self._tolerance, settle
            )
            # The slices have run side by side, and a mirrored segment is only half done.
            matrix = _unfolded(_in_users_basis(matrix, split.basis, xp), survey.mirrored, xp)
            matrix *= xp.exp(-1j * split.offset * duration)[:, None, None]
            matrix, symmetric = matrix if earlier is None else matrix @ earlier, survey.mirrored
        return Propagation(
            self._system, points, error, fault, matrix, is_symmetric=symmetric, paths=(path,)
        )

    def scheme_for(self, tightening: Array | float | None) -> Scheme:
        """It never depends on what single points ask for, and so not on their batch."""
        if tightening is None or not self._may_take_long_steps:
            return SIXTH_ORDER
        tolerance = self._tolerance * (tightening if isinstance(tightening, float) else 1)
        return TENTH_ORDER if tolerance <= _TIGHT_TOLERANCE else SIXTH_ORDER

    def _path(
        self,
        scheme: Scheme,
        points: Points,
        split: Split,
        survey: Survey,
        slices: Slices,
        steps: Array,
    ) -> Path:
        stepping = (
            survey.inputs,
            self._stepper(scheme, points, split, survey),
            self._controls[scheme],
        )
        return Path(self._segment, split, *stepping, slices, steps, survey.mirrored)

    def _integrate(
        self,
        scheme: Scheme,
        points: Points,
        survey: Survey,
        split: Split,
        error: Array,
        tolerance: Array | float,
        settle: _Settle,
    ) -> tuple[Array, Array, Array, Path]:
        xp, count, slices = self._backend.xp, len(points), survey.slices
        radians, coupling, rounding, slack = self._rates(points, survey, split)
        halves = xp.where(survey.mirrored, 2.0, 1.0)
        error = error + halves * slices.total(rounding + slack, count, xp)
        steps = radians / (_RADIANS_PER_FIRST_STAGE * scheme.stages)
        hopeless = ~(slices.total(steps, count, xp) <= _MOST_STAGES / scheme.stages / 8)
        fault = xp.maximum(survey.fault, xp.where(hopeless, Fault.UNRESOLVED.value, 0))
        if any_of(hopeless):
            kept = xp.flatnonzero(~hopeless[slices.point])
            slices, steps = slices.take(kept), steps[kept]
            coupling, rounding = coupling[kept], rounding[kept]
        if not len(steps):
            nothing = xp.full((count, self._size, self._size), math.nan, complex)
            path = self._path(scheme, points, split, survey, slices, slices.point)
            return nothing, error, fault, path

        budget = xp.maximum(tolerance - error, 0.1 * tolerance) / halves
        slices, required = self._requirements(scheme, slices, steps, coupling, rounding, budget)
        path = self._path(scheme, points, split, survey, slices, required.first_steps)
        if len(slices.point) == count and all_of(slices.point == xp.arange(count)):
            matrix, step_error, steps = settle(path.stepper, slices, required)
        else:
            matrix, step_error, steps = self._chain(settle, path.stepper, slices, required, count)
        error = error + halves * slices.total(step_error, count, xp)
        return matrix, error, fault, path._replace(steps=steps)

    def _rates(self, points: Points, survey: Survey, split: Split) -> tuple[Array, ...]:
        """Over each slice: the fastest phase, the couplings' action, the rounding, ∫slack dt."""
        xp, slices = self._backend.xp, survey.slices
        reach, driven, static, largest_static, slack = xp.zeros((5, len(slices.point)))
        for row in split.rows:
            size = abs(row.levels).max(axis=1)[slices.point]
            peak = 1.0 if row.drive == STATIC else survey.peaks[row.drive]
            reach += peak * row.reach[slices.point]
            slack += peak * row.slack[slices.point]
            if row.drive == STATIC:
                static, largest_static = static + size, xp.maximum(largest_static, size)
            else:
                driven += peak * size
        if (bandwidth := self._segment.drives.bandwidth) is not None:
            # A drive's frequencies add to any gap, and its first few harmonics count as well.
            highest = points.value(bandwidth)[slices.point]
            reach = xp.maximum(reach + highest, 4 * highest)
        # A time is only known to a rounding of its own size, however narrow its slice is.
        rounding = EPSILON * (4 * (static + driven) * slices.width + driven * abs(slices.start))
        coupling = (driven + static - largest_static) * slices.width
        return reach * slices.width, coupling, rounding, slack * slices.width

    def _requirements(
        self,
        scheme: Scheme,
        slices: Slices,
        steps: Array,
        coupling: Array,
        rounding: Array,
        budget: Array,
    ) -> tuple[Slices, StepRequirements]:
        xp, stages = self._backend.xp, scheme.stages
        if steps.max() > (longest := _FIRST_STAGES_PER_SLICE / stages):
            pieces = xp.clip(xp.ceil(steps / longest), 1, _MOST_PIECES)
            slices, parent = slices.subdivided(pieces.astype(np.int64), self._backend)
            steps, coupling, rounding = ((x / pieces)[parent] for x in (steps, coupling, rounding))
        steps = xp.maximum(xp.ceil(steps), math.ceil(_FEWEST_STAGES / stages))
        siblings = slices.counts(len(budget), xp)[slices.point]
        room = xp.floor(_MOST_STAGES / stages / siblings)
        most = xp.minimum(_MOST_GROWTH * xp.maximum(steps, 16), room)
        most = xp.maximum(most, 8 * steps)
        share = budget[slices.point] / siblings
        return slices, StepRequirements(steps.astype(np.int64), most, share, coupling, rounding)

    def _stepper(self, scheme: Scheme, points: Points, split: Split, survey: Survey) -> Stepper:
        backend, drives = self._backend, self._segment.drives
        by_arrays = partial(ArrayStepper, scheme, split, drives, survey.inputs, backend)
        if self.is_exact:
            return by_arrays()
        structure, launcher = Structure.of(scheme, split, drives), backend.launcher
        if launcher is not None and structure.has_kernel(launcher.capability):
            self._methods.add(f"{scheme.name} splitting in a fused CUDA kernel")
            # The probes have a kernel of their own, and so have any rough steps afterwards.
            wanted = [(structure, x) for x in (min(PROBES, self._size), self._size)]
            wanted.append((replace(structure, scheme=SIXTH_ORDER), self._size))
            launcher.compile_ahead(x.kernel(columns, launcher.capability) for x, columns in wanted)
            return FusedStepper(structure, split, survey.inputs, backend, launcher)
        self._methods.add(f"{scheme.name} splitting by {backend.name} matrix products")
        return by_arrays(points.grid.size)

    def _chain(
        self,
        settle: _Settle,
        stepper: Stepper,
        slices: Slices,
        required: StepRequirements,
        count: int,
    ) -> tuple[Array, Array, Array]:
        """Each point's product of slices, NaN if it has none; each slice's error and steps."""
        xp, size = self._backend.xp, self._size
        result = xp.full((count, size, size), math.nan, complex)
        errors, steps = xp.empty(len(slices.point)), xp.empty_like(slices.point)
        length = max(count, self._backend.batch_bytes() // (_COPIES * result[0].nbytes))
        for first in range(0, len(errors), length):
            block = slice(first, first + length)
            point = slices.point[block]
            own = StepRequirements(*(column[block] for column in required))
            some = slices.take(block)
            matrices, errors[block], steps[block] = settle(stepper, some, own)
            if first and slices.point[first - 1] == point[0]:
                matrices[0] = matrices[0] @ result[point[0]]
            point, matrices = time_ordered_products(point, matrices, xp)
            result[point] = matrices
        return result, errors, steps


def _in_users_basis(matrix: Array, basis: Basis, xp: ArrayModule) -> Array:
    if isinstance(basis, tuple):
        return changed_basis(basis, dagger(changed_basis(basis, dagger(matrix), xp)), xp)
    return matrix if basis is None else matmul(basis, matmul(matrix, dagger(basis), xp), xp)


def _unfolded(matrix: Array, mirrored: Array, xp: ArrayModule) -> Array:
    """UᵀU where U covers only the first half of a mirrored segment."""
    if not any_of(mirrored):
        return matrix
    whole = matmul(matrix.swapaxes(1, 2), matrix, xp)
    return whole if all_of(mirrored) else xp.where(mirrored[:, None, None], whole, matrix)
