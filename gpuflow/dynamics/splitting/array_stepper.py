"""Splitting steps as array operations: on the CPU, and on the GPU above the fused kernels' sizes.

The columns of many slices lie side by side, so a link that all points share is one wide product.
Phases do not depend on the columns, so those of many flows are computed at once. A flow then costs
only two calls, which matters for a single point.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel
from gpuflow.backends.stacks import dagger, on_device, sum_of
from gpuflow.dynamics.slices import Slices, ranks, time_ordered_products
from gpuflow.dynamics.splitting.schemes import Scheme, flows
from gpuflow.dynamics.splitting.splitter import Split
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import STATIC
from gpuflow.operators.kronecker import merged_for

# Orders in memory of (slice, level, column).
_STACKED, _WIDE, _INTERLEAVED = (0, 1, 2), (1, 0, 2), (1, 2, 0)
# A block goes on with its finished slices until only this share is left, since a new one is dear.
_LEAST_ACTIVE = 0.85
_FEWEST_STEPS_IN_A_PIECE = 3


PHASE_KERNEL = Kernel(Path(__file__).with_name("apply_phases.cu"), {})


class ArrayStepper:
    def __init__(
        self,
        scheme: Scheme,
        split: Split,
        drives: Drives,
        inputs: Array,
        backend: Backend,
        points: int | None = None,
    ) -> None:
        """With few `points`, slices are taken in pieces. They are those of the whole sweep, so
        that no batch changes a point's rounding."""
        self.split, self.drives, self.inputs, self.backend = split, drives, inputs, backend
        self._pieces = backend.tuning.entries_of_a_call // (points * split.size**2) if points else 0
        self.parts, *sums = flows(scheme, len(split.links) + 1)
        self.stages, self.weights = (on_device(x, backend.xp) for x in sums)
        self.nodes = backend.xp.asarray(scheme.nodes)[:, None]
        self.links = {}  # each as its Kronecker factors, of which most have one
        for part, link in enumerate(split.links):
            factors = merged_for(link, backend.xp) if split.is_factored else [link]
            self.links[part, part + 1] = [backend.xp.ascontiguousarray(x) for x in factors]
            self.links[part + 1, part] = [backend.xp.ascontiguousarray(dagger(x)) for x in factors]

    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        """U x (slices, n, k) for columns x (n, k) or (slices, n, k), in `steps` (slices,)."""
        xp, (size, width) = self.backend.xp, columns.shape[-2:]
        fewest_pieces = 2 * size / width  # that pay, since a piece must carry all n columns
        if self._pieces < fewest_pieces or not len(steps):
            return self._in_blocks(slices, steps, columns)
        pieces = self._pieces // xp.bincount(slices.point)[slices.point]
        is_cut, result = pieces >= fewest_pieces, xp.empty((len(steps), size, width), complex)
        columns = xp.broadcast_to(columns, result.shape)
        if len(rows := xp.flatnonzero(is_cut)):
            matrices = self._in_pieces(slices.take(rows), steps[rows], pieces[rows])
            result[rows] = matrices @ columns[rows]
        if len(rows := xp.flatnonzero(~is_cut)):
            result[rows] = self._in_blocks(slices.take(rows), steps[rows], columns[rows])
        return result

    def _in_pieces(self, slices: Slices, steps: Array, pieces: Array) -> Array:
        """U (slices, n, n). A few slices would leave the calls nearly empty, so the same steps
        are taken in up to so many pieces, side by side."""
        xp = self.backend.xp
        each = xp.maximum(-(-steps // pieces), _FEWEST_STEPS_IN_A_PIECE)
        cut, parent = slices.subdivided(-(-steps // each), self.backend)
        before, h = each[parent] * ranks(parent, xp), (slices.width / steps)[parent]
        own = xp.minimum(steps[parent] - before, each[parent])
        cut = Slices(cut.point, slices.start[parent] + before * h, own * h)
        matrices = self._in_blocks(cut, own, xp.eye(self.split.size, dtype=complex))
        return time_ordered_products(parent, matrices, xp)[1]

    def _in_blocks(self, slices: Slices, steps: Array, columns: Array) -> Array:
        xp, (size, width) = self.backend.xp, columns.shape[-2:]
        result = xp.empty((len(steps), size, width), complex)
        order = xp.argsort(-steps)
        # A step's phases take the room of about half as many columns as it has flows.
        length = max(1, self.backend.block_bytes // (16 * size * max(width, len(self.parts) // 2)))
        for first in range(0, len(order), length):
            rows = order[first : first + length]
            own = columns[rows] if columns.ndim == 3 else columns
            self._advance_block(slices.take(rows), steps[rows], own, rows, result)
        return result

    def _advance_block(
        self, slices: Slices, steps: Array, columns: Array, rows: Array, result: Array
    ) -> None:
        """The slices come by falling step count, so those that finish leave from the end."""
        counts, finishing = np.unique(self.backend.to_host(steps), return_counts=True)
        state = self.backend.xp.broadcast_to(columns, (len(steps), *columns.shape[-2:]))
        block, done, active = _Block(self, slices, steps, state), 0, len(steps)
        for count, leaving in zip(counts.tolist(), finishing.tolist(), strict=True):
            if active < _LEAST_ACTIVE * len(block.columns):
                some = slice(active)
                block = _Block(self, slices.take(some), steps[some], block.columns[some])
            block.advance(range(done, count))
            finished = slice(active - leaving, active)
            result[rows[finished]] = block.columns[finished]
            done, active = count, active - leaving


class _BoundFlow(NamedTuple):
    products: Sequence[Callable[[], Array]]  # that lead to its part's basis
    state: Array  # the buffer in which they leave the columns
    part: int
    number: int  # among that part's flows


class _Block:
    """Slices that advance together. `columns` (slices, n, k) is their state between steps."""

    def __init__(self, stepper: ArrayStepper, slices: Slices, steps: Array, state: Array) -> None:
        xp = self._xp = stepper.backend.xp
        self._stepper, self._launcher = stepper, stepper.backend.launcher
        if any(factors[0].ndim == 3 for factors in stepper.links.values()):
            self._order = _STACKED
        else:  # NumPy's loops are slow over a short last dimension
            is_narrow = self._launcher is None and state.shape[2] < len(steps)
            self._order = _INTERLEAVED if is_narrow else _WIDE
        own = state.transpose(self._order).copy(order="C")
        self.columns = own.transpose(np.argsort(self._order).tolist())
        self._flows = self._bound_flows(own, slices.point)
        self._start, self._h, self._last_step = slices.start, slices.width / steps, steps - 1
        self._inputs = stepper.inputs[:, slices.point]
        self._rows = defaultdict(list)
        for row in stepper.split.rows:
            angles = xp.ascontiguousarray(row.levels[slices.point].T) * self._h
            self._rows[row.part].append((row.drive, angles))
        self._static_phases = {
            part: self._phases(part, [])[0]
            for part, rows in self._rows.items()
            if all(drive == STATIC for drive, _ in rows)
        }
        step_bytes = 8 * len(self._flows) * state.shape[1] * len(steps)
        self._steps_at_once = max(1, stepper.backend.tuning.stacked_bytes // step_bytes)

    def _bound_flows(self, state: Array, point: Array) -> list[_BoundFlow]:
        """Products go from one buffer to the other. A step ends in the one in which it began."""
        parts, spare, bound = self._stepper.parts, self._xp.empty_like(state), []
        rows = self._stepper.split.link_rows
        links = {
            hop: [x[rows[point]] if x.ndim == 3 else x for x in factors]
            for hop, factors in self._stepper.links.items()
        }
        for number, hop in enumerate(pairwise([parts[0], *parts])):
            outer, products = len(state) if self._order == _STACKED else 1, []
            for factor in links.get(hop, ()):
                size = factor.shape[-1]
                shape = (size, -1) if outer == 1 and factor.ndim == 2 else (outer, size, -1)
                old, new = (x.reshape(shape).view(factor.dtype) for x in (state, spare))
                products.append(partial(self._xp.matmul, factor, old, out=new))
                state, spare, outer = spare, state, outer * size
            bound.append(_BoundFlow(products, state, hop[1], parts[:number].count(hop[1])))
        return bound

    def advance(self, steps: range) -> None:
        xp, width = self._xp, np.int32(self.columns.shape[2])
        for first in steps[:: self._steps_at_once]:
            numbers = xp.arange(first, min(first + self._steps_at_once, steps.stop))
            # A finished slice repeats its last step, since its drives may not exist beyond that.
            numbers = xp.minimum(numbers[:, None, None], self._last_step)
            times = self._start + (numbers + self._stepper.nodes) * self._h
            f = self._stepper.drives.values(self._inputs, times, xp)
            driven = {x: self._phases(x, f) for x in self._rows if x not in self._static_phases}
            for step in range(len(numbers)):
                phases = self._static_phases | {part: x[step] for part, x in driven.items()}
                for products, state, part, number in self._flows:
                    for product in products:
                        product()
                    if self._launcher:
                        self._launcher.run(
                            PHASE_KERNEL, state.size, state, phases[part][number], width
                        )
                    else:
                        state *= phases[part][number]

    def _phases(self, part: int, f: list[Array]) -> Array:
        """(steps, flows, ...), for drives f (steps, stages, slices). A kernel takes the angles."""
        stages, weights = self._stepper.stages[part], self._stepper.weights[part][:, :, None]

        def weighted(drive: int) -> Array:
            if drive == STATIC:
                return weights.sum(axis=0)[None]
            return sum_of(w * f[drive][:, own] for own, w in zip(stages, weights, strict=True))

        angles = sum_of(weighted(drive)[:, :, None] * levels for drive, levels in self._rows[part])
        if self._launcher:
            is_stacked = self._order == _STACKED
            return self._xp.ascontiguousarray(angles.swapaxes(2, 3) if is_stacked else angles)
        by_slice = _phase_factors(angles).swapaxes(2, 3)[..., None]
        return by_slice.transpose(0, 1, *(2 + x for x in self._order))


def _phase_factors(angles: np.ndarray) -> np.ndarray:
    """exp(-i angles), which it overwrites. A tangent costs under half of a sine and a cosine."""
    tangent = np.tan(np.multiply(angles, -0.5, out=angles), out=angles)
    scale = tangent * tangent
    np.divide(2, np.add(scale, 1, out=scale), out=scale)
    phases = np.empty(angles.shape, complex)
    np.subtract(scale, 1, out=phases.real)
    np.multiply(scale, tangent, out=phases.imag)
    return phases
