"""Splitting steps as array operations: on the CPU, and on the GPU above the fused kernels' sizes.

The columns of many slices lie side by side, so a link that all points share is one wide product.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.splitting import scheme
from gpuflow.dynamics.splitting.splitter import Split
from gpuflow.expr.drives import Drives
from gpuflow.expr.operators import STATIC
from gpuflow.operators.kronecker import merged_for

# Orders in memory of (slice, level, column).
_STACKED, _WIDE, _INTERLEAVED = (0, 1, 2), (1, 0, 2), (1, 2, 0)


def phase_kernel(columns: int) -> Kernel:
    return Kernel(Path(__file__).with_name("apply_phases.cu"), {"COLUMNS": columns})


class ArrayStepper:
    def __init__(self, split: Split, drives: Drives, inputs: Array, backend: Backend) -> None:
        self.split, self.drives, self.inputs, self.backend = split, drives, inputs, backend
        self.flows = scheme.flows(len(split.links) + 1)
        self.links = {}  # each as its Kronecker factors, of which most have one
        for part, link in enumerate(split.links):
            factors = merged_for(link, backend.xp) if split.is_factored else [link]
            self.links[part, part + 1] = [backend.xp.ascontiguousarray(x) for x in factors]
            self.links[part + 1, part] = [backend.xp.ascontiguousarray(dagger(x)) for x in factors]

    def advance(self, slices: Slices, steps: Array, columns: Array) -> Array:
        """U x (slices, n, k) for columns x (n, k) or (slices, n, k), in `steps` (slices,)."""
        xp = self.backend.xp
        result = xp.empty((len(steps), *columns.shape[-2:]), complex)
        order = xp.argsort(-steps)
        length = max(1, self.backend.block_bytes // result[0].nbytes)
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
        done, active = 0, len(steps)
        for count, leaving in zip(counts.tolist(), finishing.tolist(), strict=True):
            block = _Block(self, slices.take(slice(active)), steps[:active], state[:active])
            for step in range(done, count):
                block.step(step)
            state, done = block.columns(), count
            result[rows[active - leaving : active]] = state[active - leaving :]
            active -= leaving


class _Block:
    """Slices that advance together."""

    def __init__(self, stepper: ArrayStepper, slices: Slices, steps: Array, state: Array) -> None:
        xp = self._xp = stepper.backend.xp
        self._stepper = stepper
        launcher = self._launcher = stepper.backend.launcher
        width = state.shape[2]
        self._phase_kernel = phase_kernel(width)
        if any(factors[0].ndim == 3 for factors in stepper.links.values()):
            self._order = _STACKED
        else:  # NumPy's loops are slow over a short last dimension
            self._order = _INTERLEAVED if launcher is None and width < len(steps) else _WIDE
        self._state = state.transpose(self._order).copy(order="C")
        self._spare = xp.empty_like(self._state)
        self._links = {
            hop: [x[slices.point] if x.ndim == 3 else x for x in factors]
            for hop, factors in stepper.links.items()
        }
        self._start, self._h = slices.start, slices.width / steps
        self._nodes = xp.asarray(scheme.NODES)[:, None]
        self._inputs = stepper.inputs[:, slices.point]
        self._rows = defaultdict(list)
        for row in stepper.split.rows:
            angles = xp.ascontiguousarray(row.levels[slices.point].T) * self._h
            self._rows[row.part].append((row.drive, angles))
        self._static_phases: dict[int, Array] = {}

    def columns(self) -> Array:
        return self._state.transpose(np.argsort(self._order).tolist())

    def step(self, step: int) -> None:
        flows = self._stepper.flows
        times = self._start + (step + self._nodes) * self._h
        f = self._stepper.drives.values(self._inputs, times, self._xp)
        for number, flow in enumerate(flows):
            if number:
                self._change_basis(self._links[flows[number - 1].part, flow.part])
            phases = self._static_phases.get(number)
            if phases is None:
                phases = self._phases(self._angles(flow, f))
                if all(drive == STATIC for drive, _ in self._rows[flow.part]):
                    self._static_phases[number] = phases
            self._apply_phases(phases)

    def _angles(self, flow: scheme.Flow, f: list[Array]) -> Array:
        """(n, slices)"""
        terms = []
        for drive, angles in self._rows[flow.part]:
            weights = [w if drive == STATIC else w * f[drive][stage] for stage, w in flow.weights]
            terms.append(angles * sum(weights[1:], start=weights[0]))
        return sum(terms[1:], start=terms[0])

    def _phases(self, angles: Array) -> Array:
        """What `_apply_phases` needs to multiply by exp(-i angles)."""
        if self._launcher:
            return self._xp.ascontiguousarray(angles.T if self._order == _STACKED else angles)
        # One tangent costs less than half as much as a sine and a cosine.
        tangent = np.tan(-0.5 * angles)
        scale = 2 / (1 + tangent * tangent)
        phases = np.empty(angles.shape, complex)
        np.subtract(scale, 1, out=phases.real)
        np.multiply(scale, tangent, out=phases.imag)
        return phases.T[:, :, None].transpose(self._order)

    def _apply_phases(self, phases: Array) -> None:
        if self._launcher:
            self._launcher.run(self._phase_kernel, self._state.size, self._state, phases)
        else:
            self._state *= phases

    def _change_basis(self, factors: list[Array]) -> None:
        outer = len(self._state) if self._order == _STACKED else 1
        for factor in factors:
            size = factor.shape[-1]
            shape = (size, -1) if outer == 1 and factor.ndim == 2 else (outer, size, -1)
            old, new = self._state.reshape(shape), self._spare.reshape(shape)
            if factor.dtype.kind == "f":
                old, new = old.view(float), new.view(float)
            self._xp.matmul(factor, old, out=new)
            self._state, self._spare = self._spare, self._state
            outer *= size
